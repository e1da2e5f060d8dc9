//! Inputs rounded to signed bytes, with a scale per 32.
//!
//! One scale for 256 would let a K-quant block add up in integers, 10 to 30% faster. But an outlier then
//! coarsens all 256, which raises SmolLM2-1.7B's perplexity by 7%.

use blockdraft_parallel::{Floats, Ints, Simd};

use super::scales::Rule;

#[derive(Clone, Copy, Default)]
pub(crate) struct Activation {
    /// Four consecutive values each.
    pub(crate) quads: [i32; 8],
    pub(crate) scale: f32,
    /// What the weights' offset contributes, by their `Rule`:
    /// - `Centred`: `[-centre * sum, _]`;
    /// - `CentredHalves`: that for each half, which [may be](Self::has_narrow_offsets) in two parts;
    /// - `Affine`: `[the bits of scale * sum, _]`;
    /// - `AffineHalves`: that for each half.
    pub(crate) offsets: [i32; 2],
}

impl Activation {
    /// Whether an offset is two 16-bit sums, for a dot product to start from. Sixteen codes of 6 bits
    /// fit such sums only if they are centred: those may wrap on the way, but end in range.
    pub(crate) const fn has_narrow_offsets<S: Simd>(rule: Rule, bits: usize) -> bool {
        S::NARROW_SUMS && matches!(rule, Rule::CentredHalves) && bits == 6
    }

    /// Rounds `values` for weights of `bits` bits.
    #[inline(always)]
    pub(crate) fn new<S: Simd>(s: S, values: &[f32; 32], rule: Rule, bits: usize) -> Activation {
        let halves = values.as_chunks().0;
        let (first, second, zero) = (s.load(&halves[0]), s.load(&halves[1]), s.splat(0.0));
        let scale = if S::NARROW_SUMS && bits == 8 {
            // Values 2i, 2i + 1, 2i + 16 and 2i + 17 meet codes of up to 255 in one 16-bit sum. It
            // cannot overflow if those of one sign total 128 at most, and rounding adds up to 2.
            let positive = zero.max(first) + zero.max(second);
            let negative = zero - zero.min(first) - zero.min(second);
            let total = (positive + positive.swap_pairs()).max(negative + negative.swap_pairs());
            total.largest() * (1.0 / 126.0)
        } else {
            first.max(second).max(zero - first.min(second)).largest() * (1.0 / 127.0)
        };
        let inverse = s.splat(if scale >= f32::MIN_POSITIVE { 1.0 / scale } else { 0.0 });
        let (first, second) = ((first * inverse).round(), (second * inverse).round());
        let centre = -(1i32 << (bits - 1));
        let offsets = match rule {
            _ if Self::has_narrow_offsets::<S>(rule, bits) => {
                [narrow_offset(s, first, centre), narrow_offset(s, second, centre)]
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

/// `centre` times the sum of each quad's first two values, and above that the same for its last two.
#[inline(always)]
fn narrow_offset<S: Simd>(s: S, values: S::I32, centre: i32) -> i32 {
    const FIRST_TWO: [[i32; 4]; 4] = [[-1, -1, 0, 0]; 4];
    let low = (values & s.load_bytes(&bytemuck::cast(FIRST_TWO))).sum();
    let [low, high] = [low, values.sum().wrapping_sub(low)].map(|sum| centre.wrapping_mul(sum));
    high << 16 | low & 0xffff
}
