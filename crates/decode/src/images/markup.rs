//! Where a prompt's images go.

use std::ops::Range;
use std::sync::Arc;

use blockdraft_formats::Checkpoint;
use blockdraft_kv::ImageSpan;
use blockdraft_models::{ModelConfig, Pixels, VisionConfig};
use blockdraft_text::Tokenizer;

use super::Grid;
use crate::error::Result;
use crate::{Error, Image};

/// Whether `tower` holds a vision tower that fits `target`. It reads no weights.
pub fn has_vision(tower: &Checkpoint, target: &Checkpoint) -> bool {
    ModelConfig::read(target).is_ok_and(|target| VisionConfig::read(tower, &target).is_ok())
}

/// An image in a prompt.
#[derive(Clone)]
pub(crate) struct Placed {
    pub(crate) span: ImageSpan,
    pub(crate) grid: Option<Grid>,
    pub(crate) pixels: Arc<Pixels>,
}

/// How a model writes an image in tokens.
pub(crate) struct ImageMarkup {
    config: VisionConfig,
    start: u32,
    patch: u32,
    end: u32,
}

impl ImageMarkup {
    pub(crate) fn read(
        tower: &Checkpoint,
        target: &Checkpoint,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let id = |token| match tokenizer.encode(token)[..] {
            [id] => Ok(id),
            _ => Err(Error::NoImageToken { model: target.name().to_owned(), token }),
        };
        let config = VisionConfig::read(tower, &ModelConfig::read(target)?)?;
        let [start, patch, end] = config.markers().map(id);
        Ok(ImageMarkup { config, start: start?, patch: patch?, end: end? })
    }

    /// The span of each image's place, which is a lone patch token or a run of them, and whether it is
    /// *framed*: after a start token.
    fn places(&self, prompt: &[u32]) -> Vec<(Range<usize>, bool)> {
        let mut places: Vec<(Range<usize>, bool)> = Vec::new();
        for at in (0..prompt.len()).filter(|&at| prompt[at] == self.patch) {
            match places.last_mut() {
                Some((run, true)) if run.end == at => run.end += 1,
                _ => places.push((at..at + 1, prompt[..at].ends_with(&[self.start]))),
            }
        }
        places
    }

    /// Moves lengths of starts of `prompt` to where they end once its images are `placed`.
    pub(crate) fn move_marks(&self, prompt: &[u32], placed: &[Placed], marks: &mut [usize]) {
        let places = self.places(prompt);
        for mark in marks {
            let before = places.iter().zip(placed).rfind(|((span, _), _)| span.end <= *mark);
            if let Some(((span, is_framed), image)) = before {
                *mark += image.span.positions.end + usize::from(!is_framed) - span.end;
            }
        }
    }

    pub(crate) fn expand(
        &self,
        prompt: &[u32],
        images: &[Image],
    ) -> Result<(Vec<u32>, Vec<Placed>)> {
        let places = self.places(prompt);
        let [start_marker, patch_marker, _] = self.config.markers();
        if places.len() != images.len() {
            return Err(Error::ImagePlaces {
                places: places.len(),
                marker: patch_marker,
                patch: self.patch,
                images: images.len(),
                files: Vec::from_iter(images.iter().map(|image| image.name.as_str())).join(", "),
            });
        }
        let mut tokens = Vec::new();
        let mut placed = Vec::new();
        let mut copied = 0;
        for ((span, is_framed), image) in places.into_iter().zip(images) {
            let found = span.len();
            let [rows, columns] = self.config.grid(&image.pixels);
            let needed = rows * columns;
            let is_from_template = found == 1 && self.config.is_framed_by_templates();
            if is_framed && found != needed && !is_from_template {
                let file = image.name.clone();
                return Err(Error::PatchTokens { file, found, needed, marker: start_marker });
            }
            tokens.extend(&prompt[copied..span.start]);
            tokens.extend((!is_framed).then_some(self.start));
            let positions = tokens.len()..tokens.len() + needed;
            tokens.resize(positions.end, self.patch);
            tokens.extend((!is_framed).then_some(self.end));
            let grid = Grid { start: positions.start, rows, columns };
            placed.push(Placed {
                grid: self.config.has_grid_positions().then_some(grid),
                span: ImageSpan { positions, digest: image.digest },
                pixels: image.pixels.clone(),
            });
            copied = span.end;
        }
        tokens.extend(&prompt[copied..]);
        Ok((tokens, placed))
    }
}
