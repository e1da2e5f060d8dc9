//! Inputs rounded to signed bytes, with a scale per 32.
//!
//! One scale for 256 would let a K-quant block add up in integers, 10 to 30% faster. But an outlier then
//! coarsens all 256, which raises SmolLM2-1.7B's perplexity by 7%.

use blockdraft_parallel::{Floats, Ints, LANES, Simd};
use bytemuck::{Pod, Zeroable};

use super::codes::sign_flip;
use super::scales::Rule;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Activation {
    /// Four consecutive values each.
    pub(crate) quads: [i32; 8],
    pub(crate) scale: f32,
    /// What the weights' offset contributes, by their `Rule`:
    /// - `Centred`: `[-centre * sum, _]`;
    /// - `CentredHalves`: that for each half;
    /// - `Affine`: `[the bits of scale * sum, _]`;
    /// - `AffineHalves`: that for each half.
    ///
    /// [Narrow](Self::has_narrow_offsets) ones differ.
    pub(crate) offsets: [i32; 2],
}

impl Activation {
    /// Whether each half has an offset of two 16-bit sums, for its dot product to start from. Sixteen codes
    /// of 6 or 8 bits fit such sums only if they are centred: those may wrap on the way, but end in range.
    pub(crate) const fn has_narrow_offsets<S: Simd>(bits: usize) -> bool {
        S::NARROW_SUMS && (bits == 6 || bits == 8)
    }

    /// Whether dot products start from the offsets. Codes that are multiplied as signed have no centre.
    pub(crate) const fn starts_dots<S: Simd>(rule: Rule, bits: usize) -> bool {
        matches!(rule, Rule::Centred | Rule::CentredHalves) && sign_flip::<S>(bits) == 0
    }

    /// Whether inputs usually get a coarser scale, to [make room](room_for_bytes) for codes of `bits` bits.
    pub(crate) const fn makes_room<S: Simd>(bits: usize) -> bool {
        S::NARROW_SUMS && bits == 8
    }

    /// Rounds `values` for weights of `bits` bits, which may be multiplied `by_nibbles`.
    #[inline(always)]
    pub(crate) fn new<S: Simd>(
        s: S,
        values: &[f32; 32],
        (rule, bits): (Rule, usize),
        by_nibbles: bool,
    ) -> Activation {
        let by_nibbles = by_nibbles && Self::makes_room::<S>(bits);
        let halves = values.as_chunks().0;
        let (first, second, zero) = (s.load(&halves[0]), s.load(&halves[1]), s.splat(0.0));
        let scale = if Self::makes_room::<S>(bits) && !by_nibbles {
            room_for_bytes(s, first).max(room_for_bytes(s, second)).largest()
        } else {
            first.max(second).max(zero - first.min(second)).largest() * (1.0 / 127.0)
        };
        let inverse = s.splat(if scale >= f32::MIN_POSITIVE { 1.0 / scale } else { 0.0 });
        let (first, second) = ((first * inverse).round(), (second * inverse).round());
        let centre = -(1i32 << (bits - 1));
        let offsets = match rule {
            _ if Self::has_narrow_offsets::<S>(bits) && !by_nibbles => {
                [narrow_offset(first.to_array(), centre), narrow_offset(second.to_array(), centre)]
            }
            Rule::Centred => [centre.wrapping_mul((first + second).sum()), 0],
            Rule::CentredHalves => {
                [centre.wrapping_mul(first.sum()), centre.wrapping_mul(second.sum())]
            }
            Rule::Affine => [(scale * (first + second).sum() as f32).to_bits() as i32, 0],
            Rule::AffineHalves => {
                [first.sum(), second.sum()].map(|sum| (scale * sum as f32).to_bits() as i32)
            }
        };
        Activation { quads: bytemuck::cast([first.to_i8(), second.to_i8()]), scale, offsets }
    }
}

/// Joins each quad's first value, then each one's second, and so on.
#[inline(always)]
fn across_quads<T: Copy>(values: [T; LANES], add: impl Fn(T, T) -> T) -> [T; 4] {
    let join = |i: usize| add(add(values[i], values[i + 8]), add(values[i + 4], values[i + 12]));
    [join(0), join(1), join(2), join(3)]
}

/// Scales, of which the largest keeps the 16-bit sums of 16 values times codes of 8 bits in range.
///
/// A pair of neighbours meets codes of up to 255 in a product that would saturate, so it may total 128.
/// Every other pair shares a sum, with centred codes of up to 128, so their sizes may total 255. Rounding
/// adds up to a half for each value.
#[inline(always)]
fn room_for_bytes<S: Simd>(s: S, values: S::F32) -> S::F32 {
    let (zero, pairs) = (s.splat(0.0), values + values.swap_pairs());
    let (sizes, pairs) = (values.max(zero - values), pairs.max(zero - pairs));
    let shared = across_quads((sizes + sizes.swap_pairs()).to_array(), |a, b| a + b);
    let shared = s.load(&bytemuck::cast([shared; 4]));
    (sizes.max(pairs) * s.splat(1.0 / 127.0)).max(shared * s.splat(1.0 / 251.0))
}

/// `centre` times the sum of each quad's first two values, and above that the same for its last two.
#[inline(always)]
fn narrow_offset(values: [i32; LANES], centre: i32) -> i32 {
    let [a, b, c, d] = across_quads(values, i32::wrapping_add);
    let (low, high) =
        (centre.wrapping_mul(a.wrapping_add(b)), centre.wrapping_mul(c.wrapping_add(d)));
    high << 16 | low & 0xffff
}
