//! Matmul by a stack of matrices, in which each row chooses its own. A matrix that any rows choose is
//! read once for all of them, and the others are not read at all.

use std::ops::Range;

use blockdraft_parallel::{Disjoint, Isa, LANES, ThreadPool, vectorize};

use super::{
    Matmul, Output, Rounding, apply_gate, arrange, is_streamed, multiply_panels, prepare, with_sums,
};
use crate::kernel::Input;
use crate::kernel::activation::Activation;
use crate::paged::Held;
use crate::{Packed, SourceError};

/// The panels in a task. It is even, for kernels that take them in pairs.
const PANELS_PER_TASK: usize = 4;
/// With fewer values than this, gathering them is not worth a fork.
const GATHERED_BY_ONE_THREAD: usize = 1 << 16;

/// Matrices of one shape as one, with the rows of each in turn. Each has a multiple of 16 rows.
#[derive(Clone, Copy)]
pub struct Stacked<'a> {
    /// Their rows.
    pub packed: &'a Packed,
    /// A further factor for each.
    pub scales: &'a [f32],
}

/// The products that a call makes, in the order of their results.
#[derive(Clone, Debug, Default)]
pub(super) struct Routes {
    /// Each one's row of the input.
    rows: Vec<usize>,
    batches: Vec<Batch>,
}

/// A run of products with one matrix.
#[derive(Clone, Debug)]
struct Batch {
    matrix: usize,
    products: Range<usize>,
}

impl Routes {
    /// From each product's matrix and row. Neighbours with one matrix share a reading of it.
    pub(super) fn new(products: &[(usize, usize)]) -> Routes {
        let mut batches = Vec::new();
        let mut first = 0;
        for run in products.chunk_by(|one, next| one.0 == next.0) {
            for own in run.chunks(run.len().div_ceil(run.len().div_ceil(Matmul::MOST_ROWS))) {
                batches.push(Batch { matrix: own[0].0, products: first..first + own.len() });
                first += own.len();
            }
        }
        Routes { rows: products.iter().map(|&(_, row)| row).collect(), batches }
    }

    /// The same matrices, for an input that has a row for each product.
    pub(super) fn onward(self) -> Routes {
        Routes { rows: (0..self.rows.len()).collect(), ..self }
    }
}

/// Each batch's inputs in turn, in the form that a kernel reads.
#[derive(Default)]
pub(super) struct Gathered {
    floats: Vec<f32>,
    quantized: Vec<Activation>,
    columns: usize,
    is_float: bool,
    by_nibbles: bool,
}

impl Gathered {
    fn fill(
        &mut self,
        (isa, pool): (Isa, &ThreadPool),
        routes: &Routes,
        matrix: &Packed,
        x: Input<'_>,
    ) {
        (self.columns, self.is_float) = (matrix.shape().1, matrix.format().is_float());
        self.by_nibbles = x.by_nibbles;
        let (columns, all_rows) = (self.columns, x.floats.len() / self.columns);
        if self.is_float {
            self.floats.clear();
            routes
                .rows
                .iter()
                .for_each(|row| self.floats.extend(&x.floats[row * columns..][..columns]));
            return;
        }
        let (groups, len) = (columns / 32, routes.rows.len() * (columns / 32));
        self.quantized.resize(self.quantized.len().max(len), Activation::default());
        let out = Disjoint::new(&mut self.quantized);
        let gather = |batch: usize| {
            let Range { start, end } = routes.batches[batch].products;
            // SAFETY: each batch is gathered once, and their products differ.
            let out = unsafe { out.slice(start * groups..end * groups) };
            for (out, all) in out.chunks_mut(end - start).zip(x.quantized.chunks(all_rows)) {
                out.iter_mut()
                    .zip(&routes.rows[start..end])
                    .for_each(|(out, &row)| *out = all[row]);
            }
            vectorize!(isa, |s| arrange(s, out, end - start));
        };
        match 32 * len {
            ..GATHERED_BY_ONE_THREAD => (0..routes.batches.len()).for_each(gather),
            _ => pool.run(routes.batches.len(), gather),
        }
    }

    fn of(&self, Batch { products, .. }: &Batch) -> Input<'_> {
        let range = |len: usize| products.start * len..products.end * len;
        let (floats, quantized) = match self.is_float {
            true => (&self.floats[range(self.columns)], &[][..]),
            false => (&[][..], &self.quantized[range(self.columns / 32)]),
        };
        Input {
            floats,
            quantized,
            in_streams: is_streamed(products.len()),
            by_nibbles: self.by_nibbles,
        }
    }
}

impl Stacked<'_> {
    /// Calls `read` with the [panels](Packed::panels) of one matrix. Only a paged stack can fail.
    pub fn with_panels<T>(
        self,
        pool: &ThreadPool,
        matrix: usize,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<T, SourceError> {
        let mut held = Held::new(self, &[], 0);
        held.hold(pool, &[matrix])?;
        let ((packed, _), first) = held.find(matrix);
        Ok(read(packed.panels(first..first + self.outputs() / LANES)))
    }

    pub(crate) fn outputs(&self) -> usize {
        let (rows, count) = (self.packed.shape().0, self.scales.len());
        assert!(rows.is_multiple_of(count * LANES), "{rows} rows of {count} matrices");
        rows / count
    }
}

impl Matmul {
    /// Sets each row of `y` to its product of `routes`: `W x`, or with a `gate`, `silu(gate x) * (W x)`.
    pub(super) fn multiply_stacked(
        &mut self,
        pool: &ThreadPool,
        (x, routes): (&[f32], &Routes),
        (gate, stack): (Option<Stacked<'_>>, Stacked<'_>),
        y: &mut [f32],
    ) -> Result<(), SourceError> {
        let (rounding, outputs) =
            (Rounding { is_final: false, ..self.rounding() }, stack.outputs());
        assert_eq!(y.len(), routes.rows.len() * outputs, "a row for each product");
        assert!(x.len().is_multiple_of(stack.packed.shape().1), "whole rows");
        assert!(gate.is_none_or(|gate| gate.packed.shape() == stack.packed.shape()), "gate and up");
        if y.is_empty() {
            return Ok(());
        }
        let unlike = gate.filter(|gate| gate.packed.format() != stack.packed.format());
        for (gathered, own) in self.gathered.iter_mut().zip([stack].into_iter().chain(unlike)) {
            let x = prepare(rounding, pool, own.packed, x, &mut self.quantized[0]);
            gathered.fill((self.isa, pool), routes, own.packed, x);
        }
        let inputs = [&self.gathered[0], &self.gathered[usize::from(unlike.is_some())]];

        let uses =
            Vec::from_iter(routes.batches.iter().map(|own| (own.matrix, own.products.len())));
        let rows = x.len() / stack.packed.shape().1;
        let mut held =
            Vec::from_iter([stack].into_iter().chain(gate).map(|own| Held::new(own, &uses, rows)));
        let at_once = held.iter().map(Held::at_once).min().expect("there is a stack");
        let mut rest = y;
        for batches in routes.batches.chunks(at_once) {
            let matrices = Vec::from_iter(batches.iter().map(|batch| batch.matrix));
            held.iter_mut().try_for_each(|own| own.hold(pool, &matrices))?;
            let results = Vec::from_iter(batches.iter().map(|batch| {
                let own = rest.split_off_mut(..batch.products.len() * outputs);
                Output::of_width(
                    self.isa,
                    stack.packed,
                    outputs,
                    own.expect("the size was checked"),
                )
            }));
            multiply_batches(pool, (batches, &results), &held, inputs);
        }
        Ok(())
    }
}

/// `stacks` are one that is multiplied, and perhaps its gate. They hold the batches' matrices.
fn multiply_batches(
    pool: &ThreadPool,
    (batches, results): (&[Batch], &[Output<'_>]),
    stacks: &[Held<'_>],
    inputs: [&Gathered; 2],
) {
    let Output { isa, columns: outputs, .. } = results[0];
    let tasks = (outputs / LANES).div_ceil(PANELS_PER_TASK);
    pool.run(results.len() * tasks, |task| {
        let (batch, out) = (&batches[task / tasks], &results[task / tasks]);
        let steps = PANELS_PER_TASK / out.span;
        let own = task % tasks * steps..out.tasks().min((task % tasks + 1) * steps);
        for panels in own.map(|step| out.panels_of(step)) {
            let multiply = |stack: usize, sums: &mut [[f32; LANES]]| {
                let (scaled, first) = stacks[stack].find(batch.matrix);
                let stored = (first + panels.0, panels.1.map(|second| first + second));
                let sums = sums.split_at_mut(out.rows).into();
                multiply_panels(isa, scaled, stored, inputs[stack].of(batch), sums);
            };
            with_sums(2 * out.span * out.rows, |sums| {
                let (gates, sums) = sums.split_at_mut(out.span * out.rows);
                multiply(0, sums);
                if stacks.len() > 1 {
                    multiply(1, gates);
                    vectorize!(isa, |s| apply_gate(s, gates, sums));
                }
                // SAFETY: `run` passes each task once, and their batches or panels differ.
                unsafe { out.store(panels, sums, false) };
            });
        }
    });
}
