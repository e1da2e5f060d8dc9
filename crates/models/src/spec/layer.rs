//! One layer: something that mixes positions and then a feed-forward, each added to the residual.

use blockdraft_backend::{Mask, Routing, Sparsity, StateShape};

use super::{NGrams, Name, Norm, Norms, Streams};
use crate::parts::Rope;

/// What one layer computes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerSpec {
    /// How positions see each other.
    pub mixer: Mixer,
    /// What each position then does alone.
    pub feed_forward: FeedForward,
    /// The norms around those two.
    pub norms: Norms,
    /// Those of the residual, if it has several. All of a model's layers have the same.
    pub streams: Option<Streams>,
    /// What is added to the streams first, if anything. Only a recurrent layer may have them.
    pub ngrams: Option<NGrams>,
}

impl LayerSpec {
    /// The number of streams in the residual.
    pub fn stream_count(&self) -> usize {
        self.streams.map_or(1, |streams| streams.count)
    }
}

/// How positions see each other.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "a model has few, and most are attention")]
pub enum Mixer {
    /// Grouped-query attention over cached keys and values.
    Attention(Attention),
    /// Gated DeltaNet, which keeps a state of fixed size.
    DeltaNet(StateShape),
}

/// Grouped-query attention.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Attention {
    /// How queries and keys turn with their position, if they do.
    pub rope: Option<Rope>,
    /// How queries grow with their position, if they do.
    pub temperature: Option<Temperature>,
    /// How many of the latest keys a position sees, its own included, unless that is all.
    pub window: Option<usize>,
    /// Whether a row sees no later row of its pass. Only a drafter's may.
    pub is_causal: bool,
    /// Over each query head and each key head, before RoPE.
    pub head_norms: Option<[Norm; 2]>,
    /// Where the gates are whose sigmoids multiply the result, if there are any.
    pub gate: Option<Gate>,
    /// Multiplies the scores, besides the usual `1 / √head_dim`.
    pub query_scale: f32,
    /// Multiplies what it adds to the residual.
    pub output_scale: f32,
    /// Whether the queries, keys and values have biases.
    pub has_biases: bool,
    /// Whether the file has rows `j` and `j + d/2` of each query and key head at `2j` and `2j + 1`.
    pub has_paired_rows: bool,
    /// What chooses the positions that a row sees, unless it sees all. It needs RoPE and no window, and
    /// all of a model's attention has the same.
    pub indexer: Option<Indexer>,
}

/// Scores groups of positions, with small queries and keys of its own that turn by the attention's RoPE.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Indexer {
    /// Query heads, which share one key.
    pub heads: usize,
    /// Channels in each.
    pub head_dim: usize,
    /// The groups, and how many of them a row sees.
    pub sparsity: Sparsity,
    /// Over each query head, and over a group's mean key.
    pub norms: [Norm; 2],
}

/// Where a file keeps attention's gates.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Gate {
    /// In the matrix of the queries, where each head is followed by its gates.
    AfterQueries,
    /// In a matrix of their own.
    Apart(Name),
}

/// Multiplies the queries at position `p` by `1 + slope * ln(1 + floor(p / period))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Temperature {
    /// The weight of the logarithm.
    pub slope: f32,
    /// The positions between two steps. It is at least 1.
    pub period: usize,
}

/// What each position does alone.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum FeedForward {
    /// `down(silu(gate(x)) * up(x))`.
    Gated {
        /// The outputs of `gate` and of `up`.
        width: usize,
    },
    /// Many of those, of which a router chooses a few for each position.
    Experts(Experts),
}

/// A mixture of gated feed-forwards.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Experts {
    /// How many there are, and how they are chosen.
    pub routing: Routing,
    /// That of each.
    pub width: usize,
    /// That of one more, which every position goes through and which has a gate of its own.
    pub shared_width: Option<usize>,
    /// Multiplies what they add to the residual.
    pub output_scale: f32,
    /// Where safetensors keep them.
    pub names: ExpertNames,
}

/// A mixture's tensors in safetensors, after their layer's prefix. A file that lacks the stacks has each
/// kind of matrix apart, or each expert's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExpertNames {
    /// The router.
    pub router: &'static str,
    /// The stack in which each expert's gate matrix is followed by its up matrix.
    pub gate_up: &'static str,
    /// The stack of down matrices.
    pub down: &'static str,
}

impl ExpertNames {
    /// Those of most architectures.
    pub const USUAL: ExpertNames = ExpertNames {
        router: "mlp.gate.weight",
        gate_up: "mlp.experts.gate_up_proj",
        down: "mlp.experts.down_proj",
    };
}

impl FeedForward {
    /// Its description, if it is a mixture.
    pub fn experts(&self) -> Option<&Experts> {
        match self {
            FeedForward::Gated { .. } => None,
            FeedForward::Experts(experts) => Some(experts),
        }
    }

    /// The widths that one position goes through, together.
    pub fn active_width(&self) -> usize {
        match self {
            FeedForward::Gated { width } => *width,
            FeedForward::Experts(own) => {
                own.routing.chosen * own.width + own.shared_width.unwrap_or(0)
            }
        }
    }
}

impl Attention {
    /// Causal attention over every position, with RoPE and nothing more.
    pub fn plain(rope: Rope) -> Self {
        Attention {
            rope: Some(rope),
            temperature: None,
            window: None,
            is_causal: true,
            head_norms: None,
            gate: None,
            query_scale: 1.0,
            output_scale: 1.0,
            has_biases: false,
            has_paired_rows: false,
            indexer: None,
        }
    }

    /// The keys that a row sees.
    pub fn mask(&self) -> Mask {
        if self.is_causal { Mask::TREE } else { Mask::BLOCK }.with_window(self.window)
    }
}

impl Mixer {
    /// Its description, if it is attention.
    pub fn attention(&self) -> Option<&Attention> {
        match self {
            Mixer::Attention(attention) => Some(attention),
            Mixer::DeltaNet(_) => None,
        }
    }
}

impl Temperature {
    pub(crate) fn at(self, position: usize) -> f32 {
        1.0 + self.slope * ((1 + position / self.period) as f32).ln()
    }
}
