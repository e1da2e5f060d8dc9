//! AVX2 with FMA and F16C. A vector is two 256-bit registers.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Floats, Ints, LANES, Sealed, Simd};

/// Proof that this CPU has AVX2, FMA and F16C: only [`Avx2::detect`] makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx2(());
#[derive(Clone, Copy)]
pub struct F32([__m256; 2]);
#[derive(Clone, Copy)]
pub struct I32([__m256i; 2]);

impl Sealed for Avx2 {}
impl Sealed for F32 {}
impl Sealed for I32 {}

impl Avx2 {
    pub(crate) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Avx2(()))
    }
}

/// Applies an intrinsic to the low halves of its arguments, then to the high halves.
macro_rules! both {
    ($intrinsic:expr, $($halves:expr),+) => {
        proven!([$intrinsic($($halves[0]),+), $intrinsic($($halves[1]),+)])
    };
}

impl Simd for Avx2 {
    type F32 = F32;
    type I32 = I32;
    const REGISTERS: usize = 8;
    const NARROW_SUMS: bool = true;

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce(Self) -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn run<R>(token: Avx2, kernel: impl FnOnce(Avx2) -> R) -> R {
            kernel(token)
        }
        proven!(run(self, kernel))
    }
    #[inline(always)]
    fn splat(self, value: f32) -> F32 {
        F32([proven!(_mm256_set1_ps(value)); 2])
    }
    #[inline(always)]
    fn splat_int(self, value: i32) -> I32 {
        I32([proven!(_mm256_set1_epi32(value)); 2])
    }
    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> F32 {
        F32(cast(*values))
    }
    #[inline(always)]
    fn load_bytes(self, bytes: &[u8; 4 * LANES]) -> I32 {
        I32(cast(*bytes))
    }
    #[inline(always)]
    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> F32 {
        let halves: [__m128i; 2] = cast(*bytes);
        F32(both!(_mm256_cvtph_ps, halves))
    }
    #[inline(always)]
    fn load_bf16(self, bytes: &[u8; 2 * LANES]) -> F32 {
        let halves: [__m128i; 2] = cast(*bytes);
        (I32(both!(_mm256_cvtepu16_epi32, halves)) << 16).as_floats()
    }
    #[inline(always)]
    fn load_i8(self, bytes: &[u8; LANES]) -> F32 {
        let [low, high]: [i64; 2] = cast(*bytes);
        let halves: [__m128i; 2] = [cast([low, 0]), cast([high, 0])];
        I32(both!(_mm256_cvtepi8_epi32, halves)).to_floats()
    }
}

operator!(F32, Add, add, |a, b: F32| F32(both!(_mm256_add_ps, a.0, b.0)));
operator!(F32, Sub, sub, |a, b: F32| F32(both!(_mm256_sub_ps, a.0, b.0)));
operator!(F32, Mul, mul, |a, b: F32| F32(both!(_mm256_mul_ps, a.0, b.0)));
operator!(F32, Div, div, |a, b: F32| F32(both!(_mm256_div_ps, a.0, b.0)));
operator!(I32, Add, add, |a, b: I32| I32(both!(_mm256_add_epi32, a.0, b.0)));
operator!(I32, BitAnd, bitand, |a, b: I32| I32(both!(_mm256_and_si256, a.0, b.0)));
operator!(I32, BitOr, bitor, |a, b: I32| I32(both!(_mm256_or_si256, a.0, b.0)));
operator!(I32, BitXor, bitxor, |a, b: I32| I32(both!(_mm256_xor_si256, a.0, b.0)));
operator!(I32, Shl, shl, |a, bits: u32| I32(both!(_mm256_sllv_epi32, a.0, shift(bits))));
operator!(I32, Shr, shr, |a, bits: u32| I32(both!(_mm256_srlv_epi32, a.0, shift(bits))));

/// Does nothing, in a way that the compiler cannot see through. It would otherwise regroup a chain of
/// integer sums so that all the products come first, and spill them.
#[inline]
#[target_feature(enable = "avx")]
fn in_order(mut sum: __m256i) -> __m256i {
    // SAFETY: the template is a comment.
    unsafe {
        std::arch::asm!("/* {0} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags))
    };
    sum
}

#[inline(always)]
fn shift(bits: u32) -> [__m256i; 2] {
    cast([bits; LANES])
}

/// Folds 16 lanes to one in the order that `Floats::sum` promises.
macro_rules! fold_halves {
    ($halves:expr, $join8:ident, $join4:ident) => {
        proven!({
            let eight = $join8($halves[0], $halves[1]);
            let four = $join4(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = $join4(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32($join4(two, _mm_movehdup_ps(two)))
        })
    };
}
pub(super) use fold_halves;

impl Floats for F32 {
    type Ints = I32;

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        cast(self.0)
    }
    #[inline(always)]
    fn to_f16(self) -> [u8; 2 * LANES] {
        cast(both!(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>, self.0))
    }
    #[inline(always)]
    fn mul_add(self, factor: F32, addend: F32) -> F32 {
        F32(both!(_mm256_fmadd_ps, self.0, factor.0, addend.0))
    }
    #[inline(always)]
    fn max(self, other: F32) -> F32 {
        F32(both!(_mm256_max_ps, self.0, other.0))
    }
    #[inline(always)]
    fn min(self, other: F32) -> F32 {
        F32(both!(_mm256_min_ps, self.0, other.0))
    }
    #[inline(always)]
    fn swap_pairs(self) -> F32 {
        F32(both!(_mm256_permute_ps::<0b10_11_00_01>, self.0))
    }
    #[inline(always)]
    fn greater(self, other: F32) -> u16 {
        let masks = both!(_mm256_cmp_ps::<_CMP_GT_OQ>, self.0, other.0);
        let [low, high] = both!(_mm256_movemask_ps, masks);
        (low | high << 8) as u16
    }
    #[inline(always)]
    fn sum(self) -> f32 {
        fold_halves!(self.0, _mm256_add_ps, _mm_add_ps)
    }
    #[inline(always)]
    fn largest(self) -> f32 {
        fold_halves!(self.0, _mm256_max_ps, _mm_max_ps)
    }
    #[inline(always)]
    fn round(self) -> I32 {
        I32(both!(_mm256_cvtps_epi32, self.0))
    }
}

impl Ints for I32 {
    type Floats = F32;

    #[inline(always)]
    fn to_array(self) -> [i32; LANES] {
        cast(self.0)
    }
    #[inline(always)]
    fn to_i8(self) -> [u8; LANES] {
        cast(proven!({
            // Packing works within 128-bit halves, which leaves groups of four out of order.
            let words = _mm256_packs_epi32(self.0[0], self.0[1]);
            let bytes = _mm_packs_epi16(
                _mm256_castsi256_si128(words),
                _mm256_extracti128_si256::<1>(words),
            );
            _mm_shuffle_epi32::<0b11_01_10_00>(bytes)
        }))
    }
    #[inline(always)]
    fn to_floats(self) -> F32 {
        F32(both!(_mm256_cvtepi32_ps, self.0))
    }
    #[inline(always)]
    fn as_floats(self) -> F32 {
        F32(both!(_mm256_castsi256_ps, self.0))
    }
    #[inline(always)]
    fn sum(self) -> i32 {
        proven!({
            let eight = _mm256_add_epi32(self.0[0], self.0[1]);
            let four =
                _mm_add_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256::<1>(eight));
            let two = _mm_add_epi32(four, _mm_shuffle_epi32::<0b01_00_11_10>(four));
            _mm_cvtsi128_si32(_mm_add_epi32(two, _mm_shuffle_epi32::<1>(two)))
        })
    }
    #[inline(always)]
    fn look_up(self, table: &[u8; 16]) -> I32 {
        let tables: [__m256i; 2] = cast([*table; 4]);
        I32(both!(_mm256_shuffle_epi8, tables, self.0))
    }
    #[inline(always)]
    fn byte_field(self, shift: u32, bits: u32) -> I32 {
        self >> shift & I32(cast([(1u8 << bits) - 1; 4 * LANES]))
    }
    #[inline(always)]
    fn add_dot(self, unsigned: I32, signed: I32) -> I32 {
        let pairs = both!(_mm256_maddubs_epi16, unsigned.0, signed.0);
        let sums = both!(_mm256_add_epi16, self.0, pairs);
        I32(both!(in_order, sums))
    }
    #[inline(always)]
    fn widen(self) -> I32 {
        let ones: [__m256i; 2] = cast([1i16; 2 * LANES]);
        I32(both!(_mm256_madd_epi16, self.0, ones))
    }
}
