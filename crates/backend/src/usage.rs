//! The memory that a backend holds.

/// Bytes, by what they are for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Matrices and vectors.
    pub weights: usize,
    /// Copies of some of the experts that are in `host`.
    pub experts: usize,
    /// Keys and values.
    pub cache: usize,
    /// Recurrent state.
    pub state: usize,
    /// Activations, tables, and the notes of recurrent layers.
    pub scratch: usize,
    /// What an allocator adds to those by rounding.
    pub rounding: usize,
    /// The highest that the total has been.
    pub peak: usize,
    /// What a card holds in the host's memory, which is no part of the total.
    pub host: usize,
}

impl Usage {
    /// All that is held now.
    pub fn total(&self) -> usize {
        self.weights + self.experts + self.cache + self.state + self.scratch + self.rounding
    }
}
