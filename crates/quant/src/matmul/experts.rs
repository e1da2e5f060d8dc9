//! Rows through the experts that were chosen for them.

use blockdraft_parallel::ThreadPool;

use super::stacked::Routes;
use super::{Matmul, Stacked};
use crate::SourceError;

impl Matmul {
    /// Sets each row of `y` to `down(silu(gate(row)) * up(row))`, for one of `products`: an expert and a row
    /// of `x`. Neighbours with one expert share a reading of it, and the other experts are not read at all.
    /// Only a [paged](crate::Packed::stack) stack can fail.
    pub fn multiply_experts(
        &mut self,
        pool: &ThreadPool,
        (x, products): (&[f32], &[(usize, usize)]),
        [gate, up, down]: [Stacked<'_>; 3],
        y: &mut [f32],
    ) -> Result<(), SourceError> {
        let (routes, len) = (Routes::new(products), products.len() * down.packed.shape().1);
        let mut expanded = std::mem::take(&mut self.expanded);
        expanded.resize(expanded.len().max(len), 0.0);
        self.multiply_stacked(pool, (x, &routes), (Some(gate), up), &mut expanded[..len])?;
        self.multiply_stacked(pool, (&expanded[..len], &routes.onward()), (None, down), y)?;
        self.expanded = expanded;
        Ok(())
    }
}
