//! A residual of several streams, and the n-grams that may enter it.

use super::{Name, Norm};

/// The residual is several streams. Each sublayer reads a gated mean of them, once each is normed, and
/// adds its output to each with a weight of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Streams {
    /// How many there are.
    pub count: usize,
    /// The width between the two matrices that give the gates.
    pub rank: usize,
}

impl Streams {
    /// The starts of the names of those matrices, before the mixer and before the feed-forward.
    pub const IN_LAYER: [Name; 2] =
        [Name("attn_hyper_connection", "hc_attn"), Name("mlp_hyper_connection", "hc_ffn")];
    /// The same, after the last layer.
    pub const FINAL: Name = Name("hyper_connection_mixer", "output_hc");
}

/// Embeddings of a position's last few tokens, which are added to the streams before a layer. All of a
/// model's have the same description.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct NGrams {
    /// The most tokens in one. Each length from 2 up has heads of its own.
    pub longest: usize,
    /// The rows of the table that each length picks.
    pub heads_per_length: usize,
    /// That of the rows of all heads, side by side.
    pub width: usize,
    /// Those of the convolution that follows, which lie `longest` positions apart.
    pub taps: usize,
    /// No n-gram reaches back past this token.
    pub end_token: u32,
    /// Over the keys, the streams and the convolution's input.
    pub norms: [Norm; 3],
    /// The tensors that safetensors cut the table into.
    pub shards: usize,
}

impl NGrams {
    /// The rows of the table that a position picks.
    pub fn heads(&self) -> usize {
        (self.longest - 1) * self.heads_per_length
    }
}
