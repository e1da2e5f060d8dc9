//! What sets each architecture apart: its settings, and how its layers load.

pub(crate) mod glimmer;
pub(crate) mod llama;
pub(crate) mod qwen35;

use blockdraft_backend::StateShape;
use blockdraft_formats::{Fields, FormatError};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Architecture {
    Llama,
    /// Llama with a norm over each query and key head.
    Qwen3,
    Qwen35(StateShape),
    Glimmer(glimmer::Settings),
}

/// Which layers have full attention; the others are recurrent or have a window. It repeats.
#[derive(Clone, Debug)]
pub(crate) struct Pattern(Vec<bool>);

impl Pattern {
    pub(crate) fn all_full() -> Pattern {
        Pattern(vec![true])
    }

    pub(crate) fn is_full(&self, layer: usize) -> bool {
        self.0[layer % self.0.len()]
    }

    /// Every layer that leaves `remainder` when divided by the number at `key`, or by 4.
    fn periodic(
        keys: &Fields<'_>,
        key: &str,
        remainder: impl Fn(usize) -> usize,
    ) -> Result<Pattern, FormatError> {
        let period = keys.size(key, Some(4))?;
        if period > 1024 {
            return Err(keys.refuse(key, "at most 1024"));
        }
        Ok(Pattern((0..period).map(|layer| layer == remainder(period)).collect()))
    }

    /// A `layer_types` list whose other kind is `other`, or a GGUF's list of which layers are that.
    fn listed(
        keys: &Fields<'_>,
        gguf_key: &str,
        other: &str,
        layers: usize,
    ) -> Result<Option<Pattern>, FormatError> {
        let (key, full) =
            match (keys.get::<Vec<&str>>("layer_types")?, keys.get::<Vec<bool>>(gguf_key)) {
                (Some(kinds), _)
                    if kinds.iter().any(|&kind| kind != other && kind != "full_attention") =>
                {
                    return Err(
                        keys.refuse("layer_types", format!("a list of {other} and full_attention"))
                    );
                }
                (Some(kinds), _) => {
                    ("layer_types", Vec::from_iter(kinds.iter().map(|&kind| kind != other)))
                }
                (None, Ok(Some(others))) => (gguf_key, others.iter().map(|other| !other).collect()),
                _ => return Ok(None),
            };
        if full.len() < layers {
            return Err(
                keys.refuse(key, format!("a list with an entry for each of the {layers} layers"))
            );
        }
        Ok(Some(Pattern(full)))
    }
}
