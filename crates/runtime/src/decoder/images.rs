//! The images of a sequence. Their tokens are all alike, so the cache goes by pixels.

use std::ops::Range;
use std::sync::Arc;

use blockdraft_backend::Backend;
use blockdraft_formats::Checkpoint;
use blockdraft_models::VisionTower;

use super::Decoder;
use crate::error::Result;
use crate::image_prompt::Placed;

/// An image in the sequence, with a row of embeddings for each of its positions.
pub(super) struct Shown {
    image: Placed,
    embeddings: Arc<Vec<f32>>,
}

impl Shown {
    pub(super) fn ends_by(&self, position: usize) -> bool {
        self.image.positions.end <= position
    }
}

/// The embeddings that fall in a pass over `positions`, each run with its first row in the pass.
pub(super) fn rows_within(images: &[Shown], positions: Range<usize>) -> Vec<(usize, &[f32])> {
    let runs = images.iter().filter_map(|Shown { image, embeddings }| {
        let (own, width) = (&image.positions, embeddings.len() / image.positions.len());
        let (start, end) = (own.start.max(positions.start), own.end.min(positions.end));
        let rows = || &embeddings[(start - own.start) * width..(end - own.start) * width];
        (start < end).then(|| (start - positions.start, rows()))
    });
    runs.collect()
}

impl<B: Backend> Decoder<B> {
    pub(crate) fn with_vision(mut self, tower: Option<&Checkpoint>) -> Result<Self> {
        let load =
            |tower| VisionTower::load(&mut self.backend, tower, self.model.config(), self.options);
        self.tower = tower.map(load).transpose()?;
        Ok(self)
    }

    /// Runs the tower on those of `images` that the last request did not have.
    pub(super) fn embed_images(
        &mut self,
        sequence: usize,
        images: &[Placed],
    ) -> Result<Vec<Shown>> {
        let embed = |image: &Placed| {
            let known = self.sequences[sequence]
                .images
                .iter()
                .find(|shown| shown.image.pixels == image.pixels);
            let embeddings = match known {
                Some(shown) => shown.embeddings.clone(),
                None => {
                    let tower = self.tower.as_ref().expect("only a tower lets images be placed");
                    let patches = tower.config().patches(&image.pixels);
                    Arc::new(tower.embed(&mut self.backend, &patches)?)
                }
            };
            Ok(Shown { image: image.clone(), embeddings })
        };
        images.iter().map(embed).collect()
    }
}

/// The first position at which `images` differ from those `shown`, or `usize::MAX`.
pub(super) fn first_other(shown: &[Shown], images: &[Placed]) -> usize {
    let held = shown.iter().map(|shown| &shown.image);
    let alike = held.clone().zip(images).take_while(|(held, new)| held == new).count();
    let others = held.skip(alike).chain(&images[alike..]);
    others.map(|image| image.positions.start).min().unwrap_or(usize::MAX)
}
