//! Loading the three stacks of a layer's experts.

use std::ops::Range;
use std::sync::Arc;

use blockdraft_backend::{Backend, Experts, MatrixSource, Routing, StackSource};
use blockdraft_formats::{Matrix, Zeros};

use super::Weights;
use super::weights::check_shape;
use crate::error::Result;

/// One matrix of each expert, as a file has them.
pub(super) struct Stored {
    /// The tensor that stacks them, or one for each.
    pub(super) names: Vec<String>,
    /// That of each, and the rows to take of it.
    pub(super) shape: [usize; 2],
    pub(super) kept: Range<usize>,
    /// Multiplies every weight.
    pub(super) scale: f32,
}

impl<B: Backend> Weights<'_, B> {
    /// Experts from their gate, up and down matrices, as far as there is room for them.
    pub(super) fn experts(&mut self, routing: Routing, stored: [Stored; 3]) -> Result<Experts<B>> {
        const ZEROS: [Zeros; 3] = [Zeros::Few, Zeros::Few, Zeros::All];
        let count = routing.experts;
        let mut stacks = Vec::new();
        for (Stored { names, shape, kept, scale }, zeros) in stored.into_iter().zip(ZEROS) {
            let matrices = self.stacked(&names, count, shape)?;
            let scales =
                Vec::from_iter(matrices.iter().flat_map(Matrix::scales).map(|own| own * scale));
            let (first, len) = (kept.start, kept.len());
            let place = move |row: usize| row / len * shape[0] + first + row % len;
            stacks
                .push((Arc::new(self.source(matrices, zeros, (count * len, place, 1.0))), scales));
        }
        let sources =
            [0, 1, 2].map(|own| StackSource::new(stacks[own].0.clone(), stacks[own].1.clone()));
        let experts = self.backend.experts(routing, sources, self.residence)?;

        let mut bytes = 0;
        for ((source, _), zeros) in stacks.iter().zip(ZEROS) {
            bytes += self.settle(source, zeros)?;
        }
        // A plan takes every expert to be as likely as any other.
        let is_portable = stacks.iter().all(|(source, _)| source.format().is_portable());
        let kept = self
            .residence
            .on_card
            .map_or(count, |slots| slots.min(count) * usize::from(is_portable));
        let read = bytes / count * routing.chosen;
        self.count_reads([kept, count - kept].map(|experts| read * experts / count));
        Ok(experts)
    }

    fn stacked(&self, names: &[String], count: usize, shape: [usize; 2]) -> Result<Vec<Matrix>> {
        let first = self.checkpoint().tensor(&names[0])?;
        if names.len() == count && first.shape().len() == 2 {
            return names.iter().map(|name| self.checked(name, shape)).collect();
        }
        check_shape(first, first.shape(), &[count, shape[0], shape[1]])?;
        Ok(vec![self.checkpoint().stack(&names[0])?])
    }
}
