//! The texts in the caches. The target's and the drafters' always hold the same.

use blockdraft_backend::Backend;
use blockdraft_draft::Drafter;
use blockdraft_kv::{ImageSpan, Scope, Sequences, Text};

use super::OnBackend;
use crate::Error;
use crate::error::Result;
use crate::images::Grid;

#[derive(Clone, Default)]
pub(super) struct Sequence {
    pub(super) committed: Vec<u32>,
    /// Those among the committed tokens, and in the prompt that is being read.
    images: Vec<ImageSpan>,
    /// The same images, if the model places them in grids.
    grids: Vec<Grid>,
    scope: Scope,
}

/// What the scheduler needs of the caches, besides what the prefix cache does.
pub(crate) trait Cached: Sequences {
    /// The tokens that every cache holds.
    fn committed(&self, sequence: usize) -> &[u32] {
        self.text(sequence).tokens
    }
    /// None if every cache can go back to any position, else the longest window among those that cannot.
    fn retained(&self) -> Option<usize>;
    /// Says whose prompt a sequence is about to read, and where its images are.
    fn assign(&mut self, sequence: usize, scope: Scope, images: Vec<ImageSpan>, grids: Vec<Grid>);
    /// What every pass of a sequence must be told of its images.
    fn grids(&self, sequence: usize) -> Vec<Grid>;
    /// A sequence's pages in the target's layers that see every position. The others' follow from those.
    fn pages(&self, sequence: usize) -> &[u32];
    fn pages_in_use(&self) -> usize;
}

impl<B: Backend> OnBackend<B> {
    pub(super) fn sequence(&mut self, sequence: usize) -> &mut Sequence {
        self.sequences.resize_with(self.sequences.len().max(sequence + 1), Sequence::default);
        &mut self.sequences[sequence]
    }
}

impl<B: Backend> Sequences for OnBackend<B> {
    type Error = Error;

    fn text(&self, sequence: usize) -> Text<'_> {
        match self.sequences.get(sequence) {
            Some(own) => Text { scope: own.scope, tokens: &own.committed, images: &own.images },
            None => Text::default(),
        }
    }

    fn needs_checkpoints(&self) -> bool {
        self.retained().is_some()
    }

    fn truncate(&mut self, sequence: usize, len: usize) {
        let len = len.min(self.committed(sequence).len());
        let kept = self.model.truncate(sequence, len);
        let drafters = self.active.iter().map(|&own| self.drafters[own].truncate(sequence, kept));
        let also_kept = drafters.fold(kept, usize::min);
        let Sequence { committed, images, grids, .. } = self.sequence(sequence);
        committed.truncate(also_kept);
        images.retain(|image| image.positions.start < also_kept);
        grids.retain(|grid| grid.start < also_kept);
        if also_kept != kept {
            self.truncate(sequence, 0);
        }
    }

    fn can_go_back(&self, sequence: usize, len: usize) -> bool {
        self.model.can_go_back(sequence, len)
            && self.following().all(|drafter| drafter.can_go_back(sequence, len))
    }

    fn fork(&mut self, from: usize, to: usize) -> Result<()> {
        // Should a copy fail, `to` must not claim its old text.
        self.truncate(to, 0);
        self.model.fork(&mut self.backend, from, to)?;
        for &number in &self.active {
            self.drafters[number].fork(&mut self.backend, from, to)?;
        }
        *self.sequence(to) = self.sequence(from).clone();
        Ok(())
    }
}

impl<B: Backend> Cached for OnBackend<B> {
    fn retained(&self) -> Option<usize> {
        self.following().map(Drafter::retained).fold(self.model.config().reach(), Option::max)
    }

    fn assign(&mut self, sequence: usize, scope: Scope, images: Vec<ImageSpan>, grids: Vec<Grid>) {
        let sequence = self.sequence(sequence);
        sequence.scope = scope;
        sequence.images = images;
        sequence.grids = grids;
    }

    fn grids(&self, sequence: usize) -> Vec<Grid> {
        self.sequences.get(sequence).map(|own| own.grids.clone()).unwrap_or_default()
    }

    fn pages(&self, sequence: usize) -> &[u32] {
        self.model.full_cache().pages(sequence)
    }

    fn pages_in_use(&self) -> usize {
        self.model.full_cache().pages_in_use()
    }
}
