//! A mixture of experts: gated feed-forwards, of which each row goes through a few.

use crate::Backend;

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
}

/// Rows on their way through experts. A row's result is the weighted sum of its experts', best first,
/// and then of the shared one's. It is complete before it is added to anything, so that it has the same bits
/// when it comes from another device.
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
