//! Spreads the kernels over threads, a panel to a task.

use std::cell::RefCell;

use blockdraft_parallel::{Disjoint, Floats, Isa, LANES, Simd, ThreadPool, exp, vectorize};
use bytemuck::{Pod, Zeroable};

use crate::Packed;
use crate::kernel::activation::Activation;
use crate::kernel::{Input, Kernel, with_kernel};

/// Groups of 32 inputs that are worth a task of their own to quantize.
const GROUPS_PER_TASK: usize = 96;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f32; LANES]);

thread_local! {
    /// A task's running sums.
    static SUMS: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) };
}

/// Computes `y = W x` for each row `x` of a row-major batch.
///
/// For quantized weights, inputs are rounded to 8 bits with a scale per 32 values. Every method
/// panics unless the slices hold the same number of whole rows.
pub struct Matmul {
    isa: Isa,
    quantized: [Vec<Activation>; 2],
}

impl Matmul {
    /// Uses the kernels of `isa`.
    pub fn new(isa: Isa) -> Self {
        Matmul { isa, quantized: Default::default() }
    }

    /// Sets each output to its matrix times `x`. Neighbours of one format share the rounding of
    /// `x` and one fork of the pool.
    pub fn multiply(
        &mut self,
        pool: &ThreadPool,
        x: &[f32],
        outputs: &mut [(&Packed, &mut [f32])],
    ) {
        for outputs in outputs.chunk_by_mut(|a, b| a.0.format() == b.0.format()) {
            let isa = self.isa;
            let input = prepare(isa, pool, outputs[0].0, x, &mut self.quantized[0]);
            let outputs: Vec<_> = outputs.iter_mut().map(|(w, y)| Output::new(w, x, y)).collect();
            pool.run(outputs.iter().map(|out| out.matrix.panels()).sum(), |mut panel| {
                let mut out = &outputs[..];
                while panel >= out[0].matrix.panels() {
                    panel -= out[0].matrix.panels();
                    out = &out[1..];
                }
                with_sums(out[0].rows, |sums| {
                    multiply_panel(isa, out[0].matrix, panel, input, sums);
                    // SAFETY: `run` gives each panel of each matrix to one task.
                    unsafe { out[0].store(isa, panel, sums, false) };
                });
            });
        }
    }

    /// Adds `matrix` times `x` to `y`.
    pub fn multiply_add(&mut self, pool: &ThreadPool, x: &[f32], matrix: &Packed, y: &mut [f32]) {
        let (isa, out) = (self.isa, Output::new(matrix, x, y));
        let input = prepare(isa, pool, matrix, x, &mut self.quantized[0]);
        pool.run(matrix.panels(), |panel| {
            with_sums(out.rows, |sums| {
                multiply_panel(isa, matrix, panel, input, sums);
                // SAFETY: `run` gives each panel to one task.
                unsafe { out.store(isa, panel, sums, true) };
            });
        });
    }

    /// Sets `y` to `silu(gate x) * (up x)`.
    pub fn multiply_gated(
        &mut self,
        pool: &ThreadPool,
        x: &[f32],
        gate: &Packed,
        up: &Packed,
        y: &mut [f32],
    ) {
        assert_eq!(gate.shape(), up.shape(), "gate and up");
        let (isa, out) = (self.isa, Output::new(gate, x, y));
        let [for_gate, for_up] = &mut self.quantized;
        let gate_input = prepare(isa, pool, gate, x, for_gate);
        let up_input = if up.format() == gate.format() {
            gate_input
        } else {
            prepare(isa, pool, up, x, for_up)
        };
        pool.run(gate.panels(), |panel| {
            with_sums(2 * out.rows, |sums| {
                let (gates, ups) = sums.split_at_mut(out.rows);
                multiply_panel(isa, gate, panel, gate_input, gates);
                multiply_panel(isa, up, panel, up_input, ups);
                vectorize!(isa, |s| apply_gate(s, gates, ups));
                // SAFETY: `run` gives each panel to one task.
                unsafe { out.store(isa, panel, ups, false) };
            });
        });
    }
}

/// Puts `x` in the form that the kernel of `matrix` reads.
fn prepare<'a>(
    isa: Isa,
    pool: &ThreadPool,
    matrix: &Packed,
    x: &'a [f32],
    quantized: &'a mut Vec<Activation>,
) -> Input<'a> {
    let (groups, rows) = (matrix.shape().1 / 32, x.len() / matrix.shape().1);
    if matrix.format().is_float() || rows == 0 {
        return Input { floats: x, quantized: &[] };
    }
    if quantized.len() < groups * rows {
        quantized.resize(groups * rows, Activation::default());
    }
    let quantized = &mut quantized[..groups * rows];
    let (values, span) = (x.as_chunks().0, GROUPS_PER_TASK.div_ceil(rows).max(4));
    pool.for_each_chunk(quantized, span * rows, |task, out| {
        with_kernel!(matrix.format(), |K| vectorize!(isa, |s| {
            let span_here = out.len() / rows;
            for row in 0..rows {
                for (group, values) in
                    values[row * groups + task * span..][..span_here].iter().enumerate()
                {
                    out[group * rows + row] = K::quantize(s, values);
                }
            }
        }));
    });
    Input { floats: x, quantized }
}

fn with_sums(len: usize, task: impl FnOnce(&mut [[f32; LANES]])) {
    SUMS.with_borrow_mut(|sums| {
        sums.clear();
        sums.resize(len, Line::zeroed());
        task(bytemuck::cast_slice_mut(sums));
    });
}

fn multiply_panel(
    isa: Isa,
    matrix: &Packed,
    panel: usize,
    input: Input<'_>,
    sums: &mut [[f32; LANES]],
) {
    let panel = matrix.panel(panel);
    if !sums.is_empty() {
        with_kernel!(matrix.format(), |K| vectorize!(isa, |s| K::multiply(s, panel, input, sums)));
    }
    if matrix.scale != 1.0 {
        sums.as_flattened_mut().iter_mut().for_each(|sum| *sum *= matrix.scale);
    }
}

#[inline(always)]
fn apply_gate<S: Simd>(s: S, gates: &[[f32; LANES]], ups: &mut [[f32; LANES]]) {
    for (gate, up) in gates.iter().zip(ups) {
        let gate = s.load(gate);
        *up = (gate / (s.splat(1.0) + exp(s, s.splat(0.0) - gate)) * s.load(up)).to_array();
    }
}

/// A matrix's row-major result, which tasks fill 16 columns at a time.
struct Output<'a> {
    matrix: &'a Packed,
    rows: usize,
    values: Disjoint<'a, f32>,
}

impl<'a> Output<'a> {
    fn new(matrix: &'a Packed, x: &[f32], y: &'a mut [f32]) -> Self {
        let (outputs, inputs) = matrix.shape();
        let rows = x.len() / inputs;
        assert!(
            x.len() == rows * inputs && y.len() == rows * outputs,
            "a {outputs} x {inputs} matrix cannot turn {} values into {}",
            x.len(),
            y.len()
        );
        Output { matrix, rows, values: Disjoint::new(y) }
    }

    /// Writes a panel's columns, or adds to them.
    ///
    /// # Safety
    /// No other thread may be storing the same panel.
    unsafe fn store(&self, isa: Isa, panel: usize, sums: &[[f32; LANES]], add: bool) {
        let outputs = self.matrix.shape().0;
        let width = LANES.min(outputs - panel * LANES);
        vectorize!(isa, |s| for (row, sum) in sums.iter().enumerate() {
            let start = row * outputs + panel * LANES;
            // SAFETY: these columns belong to this panel alone.
            let y = unsafe { self.values.slice(start..start + width) };
            match y.as_mut_array() {
                Some(y) if add => *y = (s.load(y) + s.load(sum)).to_array(),
                Some(y) => *y = *sum,
                None => y
                    .iter_mut()
                    .zip(sum)
                    .for_each(|(y, sum)| *y = if add { *y + sum } else { *sum }),
            }
        });
    }
}
