//! The arguments of Gated DeltaNet, the recurrent layer of Qwen3.5.
//!
//! A row's queries, keys and values pass a short causal convolution and SiLU, and queries and keys
//! are scaled to unit length. Each value head then updates its state `S`, of `[key_dim, value_dim]`:
//! `S = decay * S`, `S += k * (beta * (v - Sᵀk))ᵀ`. Its output is `norm(Sᵀq / sqrt(key_dim)) * silu(gate)`.

use blockdraft_verify::Tree;

use crate::{Backend, Norm};

/// The dimensions of a model's recurrent layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StateShape {
    /// Recurrent layers.
    pub layers: usize,
    /// Query and key heads.
    pub key_heads: usize,
    /// Channels in each of those.
    pub key_dim: usize,
    /// Value heads: a multiple of the key heads.
    pub value_heads: usize,
    /// Channels in each of those.
    pub value_dim: usize,
    /// The positions that the convolution spans.
    pub taps: usize,
    /// Whether value heads take the key heads in turn, as in a GGUF, rather than in runs.
    pub takes_turns: bool,
    /// Whether the output's gate goes through a sigmoid, rather than SiLU.
    pub has_sigmoid_gate: bool,
}

impl StateShape {
    /// One layer, with `[heads, channels]` of keys and of values.
    pub fn new(
        [key_heads, key_dim]: [usize; 2],
        [value_heads, value_dim]: [usize; 2],
        taps: usize,
    ) -> Self {
        StateShape {
            layers: 1,
            key_heads,
            key_dim,
            value_heads,
            value_dim,
            taps,
            takes_turns: false,
            has_sigmoid_gate: false,
        }
    }

    /// A row's queries, keys and values together.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
    }

    /// The floats of one layer of one sequence: each head's `S`, and then the last rows before the
    /// convolution, by position modulo `taps`.
    pub fn state_len(&self) -> usize {
        self.value_heads * self.key_dim * self.value_dim + self.taps * self.channels()
    }

    /// The floats that one layer notes for a node until the commit: its channels before and after
    /// the convolution, and each head's decay and beta.
    pub fn note_len(&self) -> usize {
        (2 * self.channels() + 2 * self.value_heads).next_multiple_of(4)
    }
}

/// The weights of a recurrent layer, besides its matrices.
#[non_exhaustive]
pub struct DeltaNet<B: Backend> {
    /// `[taps, channels]`, the oldest position first.
    pub convolution: B::Vector,
    /// `[2, value_heads]`: `decay = exp(first * softplus(input + second))`.
    pub decay: B::Vector,
    /// Over each head's output.
    pub norm: Norm<B>,
}

impl<B: Backend> DeltaNet<B> {
    /// Weights from their fields.
    pub fn new(convolution: B::Vector, decay: B::Vector, norm: Norm<B>) -> Self {
        DeltaNet { convolution, decay, norm }
    }
}

/// The paths from the root to each leaf. Running each from the committed state gives every node the
/// bits that plain decoding would, and needs no state for each node.
#[doc(hidden)]
pub fn paths_to_leaves(tree: &Tree) -> Vec<Vec<usize>> {
    let mut is_leaf = vec![true; tree.width()];
    (0..tree.width())
        .filter_map(|node| tree.parent(node))
        .for_each(|parent| is_leaf[parent] = false);
    let path = |leaf| {
        let mut path = Vec::from_iter(std::iter::successors(Some(leaf), |&node| tree.parent(node)));
        path.reverse();
        path
    };
    (0..tree.width()).filter(|&node| is_leaf[node]).map(path).collect()
}
