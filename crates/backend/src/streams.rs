//! The arguments of the operations on a residual of several *streams*, which lie side by side in a row.

use crate::{Backend, Norm};

/// How a row's streams become one.
pub enum Mix<'a, B: Backend> {
    /// Their mean.
    Mean,
    /// The mean of each value times the sigmoid of its gate here.
    Gated(&'a B::Buffer),
    /// This one alone.
    Only(usize),
}

/// The weights with which embeddings of n-grams enter the streams.
///
/// With `d` the dot product of a stream and its key, both normed, over the root of their length, the
/// stream gains `v = sigmoid(sign(d) * √max(|d|, 1e-6)) * value`. The normed `v` goes into a
/// [trail](crate::KvShape::trail), and the stream also gains the SiLU of a convolution along that.
#[non_exhaustive]
pub struct NGramGate<B: Backend> {
    /// Over the keys, the streams and `v`, each with a gain for every channel of every stream.
    pub norms: [Norm<B>; 3],
    /// `[taps, channels]`, the newest position first. Positions before the first count as zero.
    pub convolution: B::Vector,
    /// The positions from one tap to the next.
    pub dilation: usize,
}

impl<B: Backend> NGramGate<B> {
    /// Weights from their fields.
    pub fn new(norms: [Norm<B>; 3], convolution: B::Vector, dilation: usize) -> Self {
        NGramGate { norms, convolution, dilation }
    }
}
