//! Spreads the kernels over threads, a panel or two to a task.

mod experts;
mod stacked;

use std::cell::RefCell;
use std::sync::LazyLock;

use blockdraft_parallel::{Disjoint, Floats, Isa, LANES, Simd, ThreadPool, exp, vectorize};
use bytemuck::{Pod, Zeroable};

use self::stacked::Gathered;
pub use self::stacked::Stacked;
use crate::Packed;
use crate::kernel::activation::Activation;
use crate::kernel::ahead::prefers_streams;
use crate::kernel::pairs::pair_up;
use crate::kernel::{Input, Kernel, with_kernel};

/// Groups of 32 inputs that are worth a task of their own to quantize.
const GROUPS_PER_TASK: usize = 96;

/// With fewer rows memory is the limit, and some CPUs read one stream of weights faster than two.
const ROWS_FOR_PAIRS: usize = 3;

static IN_STREAMS: LazyLock<bool> = LazyLock::new(prefers_streams);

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
    is_portable: bool,
    quantized: [Vec<Activation>; 2],
    gathered: [Gathered; 2],
    /// Between an expert's two matmuls.
    expanded: Vec<f32>,
}

impl Matmul {
    /// The most rows that it rounds and multiplies at a time. Their sums then stay in the first cache,
    /// and their inputs in the second.
    pub const MOST_ROWS: usize = 64;

    /// Uses the kernels of `isa`.
    pub fn new(isa: Isa) -> Self {
        let (quantized, gathered, expanded) = Default::default();
        Matmul { isa, is_portable: false, quantized, gathered, expanded }
    }

    /// The same, with the bits that every instruction set gives, and that a card gives an expert of a
    /// [portable](crate::Format::is_portable) format. With AVX2 that costs codes of 8 bits twice the multiplies.
    pub fn portable(isa: Isa) -> Self {
        Matmul { is_portable: true, ..Self::new(isa) }
    }

    fn rounding(&self) -> Rounding {
        Rounding { isa: self.isa, is_portable: self.is_portable, is_final: true }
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
            let mut all = Vec::from_iter(outputs.iter_mut().map(|(w, y)| (*w, strips(w, x, y))));
            while let Some((x, y)) = all[0].1.next() {
                let mut outputs = vec![Output::new(self.isa, all[0].0, y)];
                for (matrix, strips) in &mut all[1..] {
                    assert_eq!(matrix.shape().1, outputs[0].matrix.shape().1, "inputs");
                    outputs.extend(strips.next().map(|(_, y)| Output::new(self.isa, matrix, y)));
                }
                self.fill(pool, x, &outputs, false);
            }
        }
    }

    /// Multiplies one strip by matrices of one format.
    fn fill(&mut self, pool: &ThreadPool, x: &[f32], outputs: &[Output<'_>], add: bool) {
        let input = prepare(self.rounding(), pool, outputs[0].matrix, x, &mut self.quantized[0]);
        pool.run(outputs.iter().map(Output::tasks).sum(), |mut task| {
            let mut out = outputs;
            while task >= out[0].tasks() {
                task -= out[0].tasks();
                out = &out[1..];
            }
            // SAFETY: `run` passes each task of each matrix once, and their panels differ.
            unsafe { out[0].compute(out[0].panels_of(task), input, add) };
        });
    }

    /// Sets the columns of `y` below `first` and in `others`, and perhaps some beside them, to those of
    /// `matrix` times `x`. It leaves the rest, and reads none of their weights.
    pub fn multiply_some(
        &mut self,
        pool: &ThreadPool,
        x: &[f32],
        matrix: &Packed,
        (first, others): (usize, &[u32]),
        y: &mut [f32],
    ) {
        let mut panels = Vec::from_iter(0..first.div_ceil(LANES));
        panels.extend(others.iter().map(|&output| output as usize / LANES));
        panels.sort_unstable();
        panels.dedup();
        for (x, y) in strips(matrix, x, y) {
            let out = Output::new(self.isa, matrix, y);
            let input = prepare(self.rounding(), pool, matrix, x, &mut self.quantized[0]);
            pool.run(panels.len().div_ceil(out.span), |task| {
                let own = panels.chunks(out.span).nth(task).expect("a task has panels");
                // SAFETY: the panels differ, and `run` passes each task once.
                unsafe { out.compute((own[0], own.get(1).copied()), input, false) };
            });
        }
    }

    /// Adds `matrix` times `x` to `y`.
    pub fn multiply_add(&mut self, pool: &ThreadPool, x: &[f32], matrix: &Packed, y: &mut [f32]) {
        for (x, y) in strips(matrix, x, y) {
            self.fill(pool, x, &[Output::new(self.isa, matrix, y)], true);
        }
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
        for (x, y) in strips(gate, x, y) {
            self.fill_gated(pool, x, up, &Output::new(self.isa, gate, y));
        }
    }

    fn fill_gated(&mut self, pool: &ThreadPool, x: &[f32], up: &Packed, out: &Output<'_>) {
        let (isa, rounding, gate) = (self.isa, self.rounding(), out.matrix);
        let [for_gate, for_up] = &mut self.quantized;
        let gate_input = prepare(rounding, pool, gate, x, for_gate);
        let up_input = if up.format() == gate.format() {
            gate_input
        } else {
            prepare(rounding, pool, up, x, for_up)
        };
        pool.run(out.tasks(), |task| {
            with_sums(2 * out.span * out.rows, |sums| {
                let (panels, (gates, ups)) =
                    (out.panels_of(task), sums.split_at_mut(out.span * out.rows));
                multiply_panels(
                    isa,
                    (gate, 1.0),
                    panels,
                    gate_input,
                    gates.split_at_mut(out.rows).into(),
                );
                multiply_panels(
                    isa,
                    (up, 1.0),
                    panels,
                    up_input,
                    ups.split_at_mut(out.rows).into(),
                );
                vectorize!(isa, |s| apply_gate(s, gates, ups));
                // SAFETY: `run` passes each task once, and their panels differ.
                unsafe { out.store(panels, ups, false) };
            });
        });
    }
}

/// A task's panel, and its second if it has one.
type Panels = (usize, Option<usize>);

/// Checks the sizes, and cuts a batch into even strips of at most `MOST_ROWS` rows. Each strip
/// comes with its part of `y`.
fn strips<'a>(
    matrix: &Packed,
    x: &'a [f32],
    y: &'a mut [f32],
) -> impl Iterator<Item = (&'a [f32], &'a mut [f32])> + use<'a> {
    let (outputs, inputs) = matrix.shape();
    let rows = x.len() / inputs;
    assert!(
        x.len() == rows * inputs && Some(y.len()) == rows.checked_mul(outputs),
        "a {outputs} x {inputs} matrix cannot turn {} values into {}",
        x.len(),
        y.len()
    );
    // Kernels take rows two at a time.
    let len = rows.div_ceil(rows.div_ceil(Matmul::MOST_ROWS).max(1)).max(1).next_multiple_of(2);
    x.chunks(len * inputs).zip(y.chunks_mut(len * outputs))
}

fn is_streamed(rows: usize) -> bool {
    rows < ROWS_FOR_PAIRS && *IN_STREAMS
}

#[derive(Clone, Copy)]
struct Rounding {
    isa: Isa,
    is_portable: bool,
    /// Whether the rows are multiplied as they stand, and not gathered first.
    is_final: bool,
}

/// Puts each slice's `rows` inputs in pairs, if the instruction set takes those.
#[inline(always)]
fn arrange<S: Simd>(_: S, quantized: &mut [Activation], rows: usize) {
    if S::PAIRS_ROWS {
        quantized.chunks_mut(rows).for_each(pair_up);
    }
}

/// Puts `x` in the form that the kernel of `matrix` reads.
fn prepare<'a>(
    Rounding { isa, is_portable, is_final }: Rounding,
    pool: &ThreadPool,
    matrix: &Packed,
    x: &'a [f32],
    quantized: &'a mut Vec<Activation>,
) -> Input<'a> {
    let (groups, rows) = (matrix.shape().1 / 32, x.len() / matrix.shape().1);
    let in_streams = is_streamed(rows);
    if matrix.format().is_float() {
        return Input { floats: x, quantized: &[], in_streams, by_nibbles: false };
    }
    let by_nibbles =
        is_portable && with_kernel!(matrix.format(), |K| vectorize!(isa, |s| K::makes_room(s)));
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
                    out[group * rows + row] = K::quantize(s, values, by_nibbles);
                }
            }
            if is_final {
                arrange(s, out, rows);
            }
        }));
    });
    Input { floats: x, quantized, in_streams, by_nibbles }
}

fn with_sums(len: usize, task: impl FnOnce(&mut [[f32; LANES]])) {
    SUMS.with_borrow_mut(|sums| {
        sums.clear();
        sums.resize(len, Line::zeroed());
        task(bytemuck::cast_slice_mut(sums));
    });
}

fn multiply_panels(
    isa: Isa,
    (matrix, factor): (&Packed, f32),
    (first, second): Panels,
    input: Input<'_>,
    [sums, more]: [&mut [[f32; LANES]]; 2],
) {
    let first = matrix.panel(first);
    match second.map(|second| [first, matrix.panel(second)]) {
        // The instruction sets that need this take no pairs.
        None if input.by_nibbles => with_kernel!(matrix.format(), |K| vectorize!(isa, |s| {
            K::multiply_by_nibbles(s, first, input, sums)
        })),
        None => with_kernel!(matrix.format(), |K| vectorize!(isa, |s| K::multiply(
            s, first, input, sums
        ))),
        Some(pair) => with_kernel!(matrix.format(), |K| vectorize!(isa, |s| {
            multiply_pair::<K, _>(s, pair, input, [sums, more])
        })),
    }
    let scale = matrix.scale * factor;
    if scale != 1.0 {
        sums.iter_mut().chain(more).flatten().for_each(|sum| *sum *= scale);
    }
}

/// Whether an instruction set has the registers for two panels.
const fn takes_pairs<S: Simd>(_: S) -> bool {
    S::REGISTERS >= 32
}

/// Compiles the kernel for pairs only where it can run.
#[inline(always)]
fn multiply_pair<K: Kernel, S: Simd>(
    s: S,
    pair: [&[u8]; 2],
    input: Input<'_>,
    sums: [&mut [[f32; LANES]]; 2],
) {
    assert!(takes_pairs(s));
    K::multiply_pair(s, pair, input, sums);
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
    isa: Isa,
    matrix: &'a Packed,
    rows: usize,
    columns: usize,
    /// The panels in a task.
    span: usize,
    values: Disjoint<'a, f32>,
}

impl<'a> Output<'a> {
    fn new(isa: Isa, matrix: &'a Packed, y: &'a mut [f32]) -> Self {
        Self::of_width(isa, matrix, matrix.shape().0, y)
    }

    /// For one matrix of a stack.
    fn of_width(isa: Isa, matrix: &'a Packed, columns: usize, y: &'a mut [f32]) -> Self {
        let rows = y.len() / columns;
        let span = 1 + usize::from(rows >= ROWS_FOR_PAIRS && vectorize!(isa, |s| takes_pairs(s)));
        Output { isa, matrix, rows, columns, span, values: Disjoint::new(y) }
    }

    fn tasks(&self) -> usize {
        self.columns.div_ceil(self.span * LANES)
    }

    fn panels_of(&self, task: usize) -> Panels {
        let first = task * self.span;
        (first, Some(first + 1).filter(|&second| self.span == 2 && second * LANES < self.columns))
    }

    /// Multiplies some panels, and [stores](Self::store) them.
    ///
    /// # Safety
    /// No other thread may be storing the same panels.
    unsafe fn compute(&self, panels: Panels, input: Input<'_>, add: bool) {
        with_sums(self.span * self.rows, |sums| {
            multiply_panels(
                self.isa,
                (self.matrix, 1.0),
                panels,
                input,
                sums.split_at_mut(self.rows).into(),
            );
            // SAFETY: the caller's promise.
            unsafe { self.store(panels, sums, add) };
        });
    }

    /// Writes some panels' columns, or adds to them.
    ///
    /// # Safety
    /// No other thread may be storing the same panels.
    unsafe fn store(&self, (first, second): Panels, sums: &[[f32; LANES]], add: bool) {
        for (panel, sums) in [first].into_iter().chain(second).zip(sums.chunks(self.rows)) {
            let outputs = self.columns;
            let width = LANES.min(outputs - panel * LANES);
            vectorize!(self.isa, |s| for (row, sum) in sums.iter().enumerate() {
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
}
