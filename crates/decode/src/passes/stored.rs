//! A sequence as pieces of bytes: the target's parts, and then the drafters'.

use std::ops::Range;

use blockdraft_backend::{Backend, Extent, Part};
use blockdraft_kv::Sequences;

use super::{ALONE, OnBackend};
use crate::error::Result;

/// A part, and one of its pieces.
pub(crate) type Place = (usize, usize);

pub(crate) trait Stored {
    fn extents(&mut self) -> Vec<Extent>;
    /// A piece of a sequence's first `len` tokens, unless it has moved on too far from them.
    fn read_piece(&mut self, sequence: usize, len: usize, place: Place) -> Result<Option<Vec<u8>>>;
    /// Grows a sequence to `len` tokens, and returns the pieces of each part that it lacks. It counts as
    /// empty until `restored`, so that nothing uses it and any truncation frees it.
    fn lay_out(&mut self, sequence: usize, len: usize) -> Result<Vec<Range<usize>>>;
    fn write_piece(&mut self, sequence: usize, place: Place, bytes: &[u8]) -> Result<()>;
    fn restored(&mut self, sequence: usize, tokens: &[u32]);
}

impl<B: Backend> OnBackend<B> {
    fn parts(&mut self, sequence: usize) -> (Vec<Part<'_, B>>, &mut B) {
        let mut parts = self.model.parts();
        for (number, drafter) in self.drafters.iter_mut().enumerate() {
            if self.active.contains(&number) {
                parts.extend(drafter.parts(sequence));
            }
        }
        (parts, &mut self.backend)
    }

    fn settle(&mut self, sequence: usize) -> Result<()> {
        for &number in &self.active {
            self.drafters[number].settle(&mut self.backend, sequence)?;
        }
        Ok(())
    }
}

impl<B: Backend> Stored for OnBackend<B> {
    fn extents(&mut self) -> Vec<Extent> {
        self.parts(ALONE).0.iter().map(Part::extent).collect()
    }

    fn read_piece(
        &mut self,
        sequence: usize,
        len: usize,
        (part, piece): Place,
    ) -> Result<Option<Vec<u8>>> {
        self.settle(sequence)?;
        if !self.can_go_back(sequence, len) {
            return Ok(None);
        }
        let (mut parts, b) = self.parts(sequence);
        Ok(parts[part].read(b, sequence, piece)?)
    }

    fn lay_out(&mut self, sequence: usize, len: usize) -> Result<Vec<Range<usize>>> {
        self.settle(sequence)?;
        self.sequence(sequence).committed.clear();
        let lacking =
            self.parts(sequence).0.iter_mut().map(|part| part.lay_out(sequence, len)).collect();
        for &number in &self.active {
            self.drafters[number].laid_out(sequence, len);
        }
        Ok(lacking)
    }

    fn write_piece(&mut self, sequence: usize, (part, piece): Place, bytes: &[u8]) -> Result<()> {
        let (mut parts, b) = self.parts(sequence);
        Ok(parts[part].write(b, sequence, piece, bytes)?)
    }

    fn restored(&mut self, sequence: usize, tokens: &[u32]) {
        self.sequence(sequence).committed = tokens.to_vec();
    }
}
