//! Which layers have full attention, and the window of the others, as files say it.

use blockdraft_formats::FormatError;

use super::Settings;

type Result<T> = std::result::Result<T, FormatError>;

pub(super) const LAYER_TYPES: &str = "layer_types";
pub(super) const SLIDING: &str = "sliding_attention";
const FULL: &str = "full_attention";

impl Settings<'_> {
    /// Whether each layer is one of the `full` kinds, by a `layer_types` list whose other kind is `other`.
    fn full_by_types(&self, full: &[&str], other: &str) -> Result<Option<Vec<bool>>> {
        let Some(kinds) = self.keys.get::<Vec<&str>>(LAYER_TYPES)? else { return Ok(None) };
        if kinds.iter().any(|kind| *kind != other && !full.contains(kind)) {
            let full = full.join(" or ");
            return Err(self.keys.refuse(LAYER_TYPES, format!("a list of {other} and {full}")));
        }
        self.for_each_layer(LAYER_TYPES, kinds.iter().map(|&kind| kind != other).collect())
            .map(Some)
    }

    /// The same, or else by the flags at a GGUF's `key`, which are set for the other kind.
    pub(super) fn full_by_list(&self, other: &str, key: &str) -> Result<Option<Vec<bool>>> {
        self.full_by_names(&[FULL], other, key)
    }

    /// The same, where a full layer may have any of these names.
    pub(super) fn full_by_names(
        &self,
        full: &[&str],
        other: &str,
        key: &str,
    ) -> Result<Option<Vec<bool>>> {
        match (self.full_by_types(full, other)?, self.keys.flags(key)?) {
            (None, Some(others)) => {
                self.for_each_layer(key, others.iter().map(|other| !other).collect()).map(Some)
            }
            (listed, _) => Ok(listed),
        }
    }

    /// One layer in each period is set, and `first` is one of them. The period is at `key`, or is 4.
    pub(super) fn periodic(&self, key: &str, first: impl Fn(usize) -> usize) -> Result<Vec<bool>> {
        let period = self.keys.size(key, Some(4))?;
        Ok((0..self.layers).map(|layer| layer % period == first(period) % period).collect())
    }

    /// The flags that came from `key`, if each layer has one.
    pub(super) fn for_each_layer(&self, key: &str, mut flags: Vec<bool>) -> Result<Vec<bool>> {
        if flags.len() < self.layers {
            let needed = format!("a list with an entry for each of the {} layers", self.layers);
            return Err(self.keys.refuse(key, needed));
        }
        flags.truncate(self.layers);
        Ok(flags)
    }

    /// A `config.json`'s `sliding_window`. To transformers a null is none, and only its absence is `usual`.
    pub(super) fn sliding_window(&self, usual: Option<usize>) -> Result<Option<usize>> {
        const KEY: &str = "sliding_window";
        match self.keys.has(KEY) {
            true => self.keys.size(KEY, None).map(Some),
            false if self.names.is_gguf() => Ok(None),
            false => Ok(usual.filter(|_| self.keys.entries().all(|(key, _)| key != KEY))),
        }
    }

    /// Each layer's window. Those that `layer_types` lists as sliding have it, or without a list, those
    /// that `slides`.
    pub(super) fn windows(
        &self,
        window: Option<usize>,
        slides: impl Fn(usize) -> bool,
    ) -> Result<Vec<Option<usize>>> {
        let Some(full) = self.full_by_types(&[FULL], SLIDING)? else {
            return Ok((0..self.layers).map(|layer| window.filter(|_| slides(layer))).collect());
        };
        if window.is_none() && full.contains(&false) {
            let needed = format!("all {FULL}, since no sliding window is switched on");
            return Err(self.keys.refuse(LAYER_TYPES, needed));
        }
        Ok(full.iter().map(|is_full| window.filter(|_| !is_full)).collect())
    }

    /// For an architecture in which every layer sees every position.
    pub(super) fn refuse_windows(&self) -> Result<()> {
        if self.keys.get::<Vec<&str>>(LAYER_TYPES)?.iter().flatten().any(|&kind| kind != FULL) {
            let needed = format!("all {FULL}: nothing else is supported in this architecture");
            return Err(self.keys.refuse(LAYER_TYPES, needed));
        }
        self.keys.expect("use_sliding_window", false)
    }
}
