//! How a tower wants its images, as its image processor's settings say.

use blockdraft_formats::{Checkpoint, Fields};

use super::config::bounded;
use super::grid;
use super::resize::Filter;
use crate::error::Result;
use crate::parts::positive;

/// For files that do not say. It is what was published for Glimmer, and llama.cpp's limit for Qwen.
const DEFAULT_MOST_TOKENS: usize = 4096;
/// llama.cpp's other limit for Qwen.
const DEFAULT_LEAST_TOKENS: usize = 8;
const MOST_TOKENS: usize = 1 << 16;

#[derive(Clone, Debug)]
pub(super) struct Processor {
    pub(super) most_tokens: usize,
    pub(super) filter: Filter,
    /// The least and the most pixels, if it takes the [nearest](grid::nearest) grid within those.
    areas: Option<[usize; 2]>,
    rescale: f32,
    mean: [f32; 3],
    deviation: [f32; 3],
}

impl Processor {
    /// An mmproj file has the settings among the `tower`'s keys. `sizes` are its patch, merge and frames.
    pub(super) fn limited_in_tokens(
        checkpoint: &Checkpoint,
        tower: &Fields<'_>,
        sizes: [usize; 3],
    ) -> Result<Processor> {
        let keys = settings(checkpoint, tower);
        let usual = Processor::read(&keys, sizes, Filter::Lanczos)?;
        let most_tokens = bounded(&keys, "max_image_tokens", DEFAULT_MOST_TOKENS, MOST_TOKENS)?;
        Ok(Processor { most_tokens, ..usual })
    }

    /// The same for a processor whose limits are areas.
    pub(super) fn limited_in_pixels(
        checkpoint: &Checkpoint,
        tower: &Fields<'_>,
        sizes @ [patch, merge, _]: [usize; 3],
    ) -> Result<Processor> {
        let keys = settings(checkpoint, tower);
        let usual = Processor::read(&keys, sizes, Filter::Bicubic)?;
        let (size, token) = (keys.object("size"), (patch * merge).pow(2));
        // In transformers the older keys win, and the areas are called edges.
        let limit = |[older, short, long]: [&str; 3], default: usize, [low, high]: [usize; 2]| {
            let places = [(&keys, older), (&keys, short)];
            let (holder, key) =
                places.into_iter().find(|(keys, key)| keys.has(key)).unwrap_or((&size, long));
            match holder.get(key)?.unwrap_or(default.min(high)) {
                pixels if (low..=high).contains(&pixels) => Ok(pixels),
                _ => Err(holder.refuse(key, format!("from {low} to {high} pixels"))),
            }
        };
        let most_keys = ["max_pixels", "image_max_pixels", "longest_edge"];
        let most = limit(most_keys, DEFAULT_MOST_TOKENS * token, [token, MOST_TOKENS * token])?;
        let least_keys = ["min_pixels", "image_min_pixels", "shortest_edge"];
        let least = limit(least_keys, DEFAULT_LEAST_TOKENS * token, [1, most])?;
        Ok(Processor { most_tokens: most / token, areas: Some([least, most]), ..usual })
    }

    /// All but the limits on an image's size.
    fn read(keys: &Fields<'_>, [patch, merge, frames]: [usize; 3], filter: Filter) -> Result<Self> {
        keys.expect("do_resize", true)?;
        keys.expect("resample", filter as usize)?;
        for (key, size) in
            [("patch_size", patch), ("merge_size", merge), ("temporal_patch_size", frames)]
        {
            if keys.get::<usize>(key)?.is_some_and(|found| found != size) {
                return Err(keys.refuse(key, format!("{size}, as the tower has it")).into());
            }
        }
        let rescale = match keys.get("do_rescale")? {
            Some(false) => 1.0,
            _ => positive(keys, "rescale_factor", Some(1.0 / 255.0))? as f32,
        };
        let (mean, deviation) = match keys.get("do_normalize")? {
            Some(false) => ([0.0; 3], [1.0; 3]),
            _ => (per_channel(keys, "image_mean", f32::MIN)?, per_channel(keys, "image_std", 0.0)?),
        };
        let most_tokens = DEFAULT_MOST_TOKENS;
        Ok(Processor { most_tokens, filter, areas: None, rescale, mean, deviation })
    }

    /// The rows and columns of tokens, each `side` pixels square, for an image of this height and width.
    pub(super) fn grid(&self, size: [usize; 2], side: usize) -> [usize; 2] {
        match self.areas {
            Some(areas) => grid::nearest(size, side, areas),
            None => grid::best_shaped(size, side, self.most_tokens),
        }
    }

    /// What the tower reads for one level of a colour.
    pub(super) fn value(&self, level: u8, channel: usize) -> f32 {
        (f32::from(level) * self.rescale - self.mean[channel]) / self.deviation[channel]
    }
}

fn settings<'a>(checkpoint: &'a Checkpoint, tower: &Fields<'a>) -> Fields<'a> {
    let nested = checkpoint.settings("processor_config.json");
    let nested = nested.filter(|keys| keys.has("image_processor"));
    let keys = nested.map(|keys| keys.object("image_processor"));
    keys.or(checkpoint.settings("preprocessor_config.json")).unwrap_or(tower.clone())
}

fn per_channel(keys: &Fields<'_>, key: &str, above: f32) -> Result<[f32; 3]> {
    let values = match keys.get::<Vec<f32>>(key)?.as_deref() {
        None => Some([0.5; 3]),
        Some(&[all]) => Some([all; 3]),
        Some(each) => each.try_into().ok(),
    };
    let values = values.filter(|values| values.iter().all(|&value| value > above));
    Ok(values.ok_or_else(|| keys.refuse(key, "a usable number for each of 3 colours"))?)
}
