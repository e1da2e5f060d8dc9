//! A mixture of experts: gated feed-forwards, of which each row goes through a few.

use std::sync::Arc;

use crate::{Backend, MatrixSource, Result};

/// One matrix of each expert.
#[non_exhaustive]
pub struct Stack<B: Backend> {
    /// Their rows, one expert after another.
    pub matrix: B::Matrix,
    /// A further factor for each expert.
    pub scales: B::Vector,
}

impl<B: Backend> Stack<B> {
    /// A stack from its fields.
    pub fn new(matrix: B::Matrix, scales: B::Vector) -> Self {
        Stack { matrix, scales }
    }
}

/// What a [`Stack`] is loaded from. A backend may keep it, to read again later.
#[non_exhaustive]
pub struct StackSource {
    /// Its matrix.
    pub rows: Arc<dyn MatrixSource + Send>,
    /// Its scales.
    pub scales: Vec<f32>,
}

impl StackSource {
    /// A source from its fields.
    pub fn new(rows: Arc<dyn MatrixSource + Send>, scales: Vec<f32>) -> Self {
        StackSource { rows, scales }
    }
}

/// How many of a layer's experts there is room for. None is all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Residence {
    /// On a card. With a number here, which may be 0, the host has them all, and runs those that the card lacks.
    pub on_card: Option<usize>,
    /// In the host's memory: at least 1. The others are read from their source as they are needed.
    pub in_memory: Option<usize>,
}

/// How a row's scores choose its experts. The best are chosen, and of two that tie, the earlier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Routing {
    /// The experts.
    pub experts: usize,
    /// How many a row goes through.
    pub chosen: usize,
    /// Whether their weights are a softmax over their own scores, rather than over all.
    pub renormalises: bool,
}

impl Routing {
    /// A routing from its fields.
    pub fn new(experts: usize, chosen: usize, renormalises: bool) -> Self {
        assert!((1..=experts).contains(&chosen), "{chosen} of {experts} experts");
        Routing { experts, chosen, renormalises }
    }
}

/// The weights of a layer's experts. Each gives `down(silu(gate(x)) * up(x))`.
#[non_exhaustive]
pub struct Experts<B: Backend> {
    /// How they are chosen.
    pub routing: Routing,
    /// `[experts * width, hidden]`.
    pub gate: Stack<B>,
    /// Likewise.
    pub up: Stack<B>,
    /// `[experts * hidden, width]`.
    pub down: Stack<B>,
}

impl<B: Backend> Experts<B> {
    /// An expert's width, and the rows that it reads, are multiples of this. No tile of a stack then
    /// holds rows of two experts.
    pub const SIZE_STEP: usize = 16;

    /// Experts from their routing, and their gate, up and down matrices.
    pub fn new(routing: Routing, [gate, up, down]: [Stack<B>; 3]) -> Self {
        Experts { routing, gate, up, down }
    }

    /// Loads all of them, as plain matrices.
    pub fn whole(b: &mut B, routing: Routing, sources: [StackSource; 3]) -> Result<Self> {
        Self::load(b, routing, sources, |b, rows| b.matrix(&*rows))
    }

    /// Loads each stack's matrix with `load`.
    pub fn load(
        b: &mut B,
        routing: Routing,
        [gate, up, down]: [StackSource; 3],
        mut load: impl FnMut(&mut B, Arc<dyn MatrixSource + Send>) -> Result<B::Matrix>,
    ) -> Result<Self> {
        let mut stack = |own: StackSource| -> Result<_> {
            Ok(Stack::new(load(b, own.rows)?, b.vector(&own.scales)?))
        };
        Ok(Experts::new(routing, [stack(gate)?, stack(up)?, stack(down)?]))
    }
}

/// Rows on their way through experts. A row's result is the weighted sum of its experts', best first,
/// and then of the shared one's. It is complete before it is added to anything.
#[non_exhaustive]
pub struct Mixture<'a, B: Backend> {
    /// The experts.
    pub experts: &'a Experts<B>,
    /// `[rows, hidden]`.
    pub x: &'a B::Buffer,
    /// Each row's score for each expert. With a shared expert there is one more, whose sigmoid weighs it.
    pub scores: &'a B::Buffer,
    /// The results of an expert that every row goes through.
    pub shared: Option<&'a B::Buffer>,
}

impl<'a, B: Backend> Mixture<'a, B> {
    /// A mixture from its fields.
    pub fn new(
        experts: &'a Experts<B>,
        x: &'a B::Buffer,
        scores: &'a B::Buffer,
        shared: Option<&'a B::Buffer>,
    ) -> Self {
        Mixture { experts, x, scores, shared }
    }
}
