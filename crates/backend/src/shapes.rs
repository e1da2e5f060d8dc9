//! The arguments of operations.

use std::{fmt, str::FromStr};

use crate::Backend;

/// How cached keys and values are stored.
#[allow(non_camel_case_types)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum KvFormat {
    /// Single precision.
    F32,
    /// Half precision, clamped to its finite range.
    #[default]
    F16,
    /// 8 bits, with a scale for each 32 channels of a head.
    Q8_0,
    /// 4 bits, likewise.
    Q4_0,
}

impl KvFormat {
    /// Every format.
    pub const ALL: &[KvFormat] = &[KvFormat::F32, KvFormat::F16, KvFormat::Q8_0, KvFormat::Q4_0];

    /// The name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            KvFormat::F32 => "f32",
            KvFormat::F16 => "f16",
            KvFormat::Q8_0 => "q8_0",
            KvFormat::Q4_0 => "q4_0",
        }
    }

    /// The bytes of one head's key, or value, at one position. It takes room for whole 16 channels.
    pub fn head_bytes(self, head_dim: usize) -> usize {
        let head_dim = head_dim.next_multiple_of(16);
        match self {
            KvFormat::F32 => 4 * head_dim,
            KvFormat::F16 => 2 * head_dim,
            KvFormat::Q8_0 => head_dim + 2 * head_dim.div_ceil(32),
            KvFormat::Q4_0 => head_dim / 2 + 2 * head_dim.div_ceil(32),
        }
    }
}

impl fmt::Display for KvFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for KvFormat {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL
            .iter()
            .copied()
            .find(|format| format.name().eq_ignore_ascii_case(name))
            .ok_or_else(|| {
                let names: Vec<_> = Self::ALL.iter().map(|format| format.name()).collect();
                format!("the supported cache formats are {}", names.join(", "))
            })
    }
}

/// The dimensions of a KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KvShape {
    /// Attention layers.
    pub layers: usize,
    /// Key and value heads in a layer.
    pub heads: usize,
    /// Channels in a head: a multiple of 8.
    pub head_dim: usize,
    /// How they are stored.
    pub format: KvFormat,
    /// The values in a row, if it is a [trail](Self::trail).
    pub trail_columns: Option<usize>,
}

impl KvShape {
    /// A shape from its fields.
    pub fn new(layers: usize, heads: usize, head_dim: usize, format: KvFormat) -> Self {
        KvShape { layers, heads, head_dim, format, trail_columns: None }
    }

    /// A *trail* is a cache with one plain row for each position, in F32 or F16, which later positions
    /// look back at. Its heads only give it room. Slots and pages move as in any other cache.
    pub fn trail(layers: usize, columns: usize, format: KvFormat) -> Self {
        assert!(matches!(format, KvFormat::F32 | KvFormat::F16), "a trail in {format}");
        let head_dim = columns.div_ceil(2).next_multiple_of(16).min(256);
        let heads = columns.div_ceil(2 * head_dim);
        KvShape { layers, heads, head_dim, format, trail_columns: Some(columns) }
    }

    /// The bytes of one position.
    pub fn slot_bytes(&self) -> usize {
        2 * self.layers * self.heads * self.format.head_bytes(self.head_dim)
    }
}

/// Which keys of its own sequence a row attends to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mask {
    /// Whether a row sees only its ancestors and itself among the pass's rows, rather than all.
    pub causal: bool,
    /// Hides the keys that are this many positions away, or more.
    pub window: Option<usize>,
}

impl Mask {
    /// The committed positions, the row's ancestors and the row itself.
    pub const TREE: Mask = Mask { causal: true, window: None };
    /// The committed positions and every row of the draft block, which must be a chain.
    pub const BLOCK: Mask = Mask { causal: false, window: None };

    /// The same, within a window.
    pub fn with_window(self, window: Option<usize>) -> Mask {
        Mask { window, ..self }
    }
}

/// The weights of an RMS norm.
#[non_exhaustive]
pub struct Norm<B: Backend> {
    /// One factor for each channel.
    pub gain: B::Vector,
    /// Added to the mean square.
    pub epsilon: f32,
}

impl<B: Backend> Norm<B> {
    /// A norm from its fields.
    pub fn new(gain: B::Vector, epsilon: f32) -> Self {
        Norm { gain, epsilon }
    }
}

/// What follows a bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// Nothing.
    Identity,
    /// `x * (1 + erf(x / √2)) / 2`, not its approximation by tanh.
    Gelu,
    /// That approximation: `x * (1 + tanh(√(2 / π) * (x + 0.044715 x³))) / 2`.
    GeluTanh,
    /// `x * sigmoid(x)`.
    Silu,
}

/// RoPE's frequencies.
#[non_exhaustive]
pub struct Rotation<B: Backend> {
    /// Radians per position, and then what rounding each to a float left out. Single precision alone
    /// would be a hundredth of a radian off by position 262,143.
    pub frequencies: B::Vector,
    /// Multiplies every cosine and sine.
    pub gain: f32,
    /// How many pairs turn with an image's rows, and how many with its columns.
    pub image_pairs: [usize; 2],
}

impl<B: Backend> Rotation<B> {
    /// Loads a frequency for each pair of channels.
    pub fn new(backend: &mut B, frequencies: &[f64], gain: f32) -> crate::Result<Self> {
        let (high, low) = (|&x: &f64| x as f32, |&x: &f64| (x - f64::from(x as f32)) as f32);
        let parts = Vec::from_iter(frequencies.iter().map(high).chain(frequencies.iter().map(low)));
        Ok(Rotation { frequencies: backend.vector(&parts)?, gain, image_pairs: [0; 2] })
    }

    /// The same, with some pairs for the rows and the columns of images.
    pub fn with_image_pairs(self, image_pairs: [usize; 2]) -> Self {
        Rotation { image_pairs, ..self }
    }

    /// Which of a node's [`coordinates`](crate::Segment::coordinates) turns a pair. Pairs are dealt to
    /// the three in turn, and the first takes those that the others have no use for.
    pub fn axis_of(&self, pair: usize) -> usize {
        let axis = pair % 3;
        if axis > 0 && pair / 3 < self.image_pairs[axis - 1] { axis } else { 0 }
    }
}

/// Rows of heads that RoPE turns in place, and the norm that each head gets first.
type Turned<'a, B> = (&'a mut <B as Backend>::Buffer, Option<&'a Norm<B>>);

/// A layer's projections, on their way to attention and the cache.
#[non_exhaustive]
pub struct Heads<'a, B: Backend> {
    /// None if the rows are only cached.
    pub queries: Option<Turned<'a, B>>,
    /// The keys.
    pub keys: Turned<'a, B>,
    /// The values, which are stored as they are.
    pub values: &'a B::Buffer,
    /// From [`rope_angles`](Backend::rope_angles), if the layer has RoPE.
    pub angles: Option<&'a B::Buffer>,
    /// Channels in a head.
    pub head_dim: usize,
}

impl<'a, B: Backend> Heads<'a, B> {
    /// Heads from their fields.
    pub fn new(
        queries: Option<Turned<'a, B>>,
        keys: Turned<'a, B>,
        values: &'a B::Buffer,
        angles: Option<&'a B::Buffer>,
        head_dim: usize,
    ) -> Self {
        Heads { queries, keys, values, angles, head_dim }
    }
}

/// One side of DFlash2's depthwise convolution, whose kernel differs from row to row:
/// `Σ_tap (base[side, tap, channel] + offsets[row, side, tap, group]) * x[row - tap, channel]`.
#[non_exhaustive]
pub struct Convolution<'a, B: Backend> {
    /// `[2, taps, channels]`.
    pub base: &'a B::Vector,
    /// `[rows, 2 * taps * groups]`, where a group is a run of channels.
    pub offsets: &'a B::Buffer,
    /// 0 sets the output. 1 follows a sublayer, and adds to the output, which is the residual.
    pub side: usize,
}

impl<'a, B: Backend> Convolution<'a, B> {
    /// The side before a sublayer.
    pub fn before(base: &'a B::Vector, offsets: &'a B::Buffer) -> Self {
        Convolution { base, offsets, side: 0 }
    }

    /// The side after it.
    pub fn after(base: &'a B::Vector, offsets: &'a B::Buffer) -> Self {
        Convolution { base, offsets, side: 1 }
    }
}

/// The weights that score a lattice's edges.
#[non_exhaustive]
pub struct Selector<B: Backend> {
    /// `[vocabulary, rank]`.
    pub predecessors: B::Matrix,
    /// `[vocabulary, rank]`.
    pub successors: B::Matrix,
    /// Candidates at each position.
    pub top_k: usize,
}

impl<B: Backend> Selector<B> {
    /// A selector from its fields.
    pub fn new(predecessors: B::Matrix, successors: B::Matrix, top_k: usize) -> Self {
        Selector { predecessors, successors, top_k }
    }
}
