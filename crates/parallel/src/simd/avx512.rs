//! AVX-512 with VNNI. A vector is one register.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::avx2::{Avx2, fold_halves};
use super::{Floats, Ints, LANES, Sealed, Simd};

/// Proof that this CPU has AVX-512 F, BW, DQ, VL and VNNI: only [`Avx512::detect`] makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx512(());
#[derive(Clone, Copy)]
pub struct F32(__m512);
#[derive(Clone, Copy)]
pub struct I32(__m512i);

impl Sealed for Avx512 {}
impl Sealed for F32 {}
impl Sealed for I32 {}

impl Avx512 {
    pub(crate) fn detect() -> Option<Self> {
        let present = Avx2::detect().is_some()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Avx512(()))
    }
}

impl Simd for Avx512 {
    type F32 = F32;
    type I32 = I32;
    const REGISTERS: usize = 32;
    const NARROW_SUMS: bool = false;

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce(Self) -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn run<R>(token: Avx512, kernel: impl FnOnce(Avx512) -> R) -> R {
            kernel(token)
        }
        proven!(run(self, kernel))
    }
    #[inline(always)]
    fn splat(self, value: f32) -> F32 {
        F32(proven!(_mm512_set1_ps(value)))
    }
    #[inline(always)]
    fn splat_int(self, value: i32) -> I32 {
        I32(proven!(_mm512_set1_epi32(value)))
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
        F32(proven!(_mm512_cvtph_ps(cast(*bytes))))
    }
    #[inline(always)]
    fn load_bf16(self, bytes: &[u8; 2 * LANES]) -> F32 {
        (I32(proven!(_mm512_cvtepu16_epi32(cast(*bytes)))) << 16).as_floats()
    }
    #[inline(always)]
    fn load_i8(self, bytes: &[u8; LANES]) -> F32 {
        I32(proven!(_mm512_cvtepi8_epi32(cast(*bytes)))).to_floats()
    }
}

operator!(F32, Add, add, |a, b: F32| F32(proven!(_mm512_add_ps(a.0, b.0))));
operator!(F32, Sub, sub, |a, b: F32| F32(proven!(_mm512_sub_ps(a.0, b.0))));
operator!(F32, Mul, mul, |a, b: F32| F32(proven!(_mm512_mul_ps(a.0, b.0))));
operator!(F32, Div, div, |a, b: F32| F32(proven!(_mm512_div_ps(a.0, b.0))));
operator!(I32, Add, add, |a, b: I32| I32(proven!(_mm512_add_epi32(a.0, b.0))));
operator!(I32, BitAnd, bitand, |a, b: I32| I32(proven!(_mm512_and_si512(a.0, b.0))));
operator!(I32, BitOr, bitor, |a, b: I32| I32(proven!(_mm512_or_si512(a.0, b.0))));
operator!(I32, BitXor, bitxor, |a, b: I32| I32(proven!(_mm512_xor_si512(a.0, b.0))));
operator!(I32, Shl, shl, |a, bits: u32| I32(proven!(_mm512_sllv_epi32(a.0, cast([bits; LANES])))));
operator!(I32, Shr, shr, |a, bits: u32| I32(proven!(_mm512_srlv_epi32(a.0, cast([bits; LANES])))));

impl F32 {
    #[inline(always)]
    fn halves(self) -> [__m256; 2] {
        proven!([_mm512_castps512_ps256(self.0), _mm512_extractf32x8_ps::<1>(self.0)])
    }
}

impl Floats for F32 {
    type Ints = I32;

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        cast(self.0)
    }
    #[inline(always)]
    fn to_f16(self) -> [u8; 2 * LANES] {
        cast(proven!(_mm512_cvtps_ph::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(self.0)))
    }
    #[inline(always)]
    fn mul_add(self, factor: F32, addend: F32) -> F32 {
        F32(proven!(_mm512_fmadd_ps(self.0, factor.0, addend.0)))
    }
    #[inline(always)]
    fn max(self, other: F32) -> F32 {
        F32(proven!(_mm512_max_ps(self.0, other.0)))
    }
    #[inline(always)]
    fn min(self, other: F32) -> F32 {
        F32(proven!(_mm512_min_ps(self.0, other.0)))
    }
    #[inline(always)]
    fn swap_pairs(self) -> F32 {
        F32(proven!(_mm512_permute_ps::<0b10_11_00_01>(self.0)))
    }
    #[inline(always)]
    fn greater(self, other: F32) -> u16 {
        proven!(_mm512_cmp_ps_mask::<_CMP_GT_OQ>(self.0, other.0))
    }
    #[inline(always)]
    fn sum(self) -> f32 {
        fold_halves!(self.halves(), _mm256_add_ps, _mm_add_ps)
    }
    #[inline(always)]
    fn largest(self) -> f32 {
        fold_halves!(self.halves(), _mm256_max_ps, _mm_max_ps)
    }
    #[inline(always)]
    fn round(self) -> I32 {
        I32(proven!(_mm512_cvtps_epi32(self.0)))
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
        cast(proven!(_mm512_cvtsepi32_epi8(self.0)))
    }
    #[inline(always)]
    fn to_floats(self) -> F32 {
        F32(proven!(_mm512_cvtepi32_ps(self.0)))
    }
    #[inline(always)]
    fn as_floats(self) -> F32 {
        F32(proven!(_mm512_castsi512_ps(self.0)))
    }
    #[inline(always)]
    fn sum(self) -> i32 {
        proven!(_mm512_reduce_add_epi32(self.0))
    }
    #[inline(always)]
    fn look_up(self, table: &[u8; 16]) -> I32 {
        I32(proven!(_mm512_shuffle_epi8(cast([*table; 4]), self.0)))
    }
    #[inline(always)]
    fn byte_field(self, shift: u32, bits: u32) -> I32 {
        self >> shift & I32(cast([(1u8 << bits) - 1; 4 * LANES]))
    }
    #[inline(always)]
    fn add_dot(self, unsigned: I32, signed: I32) -> I32 {
        I32(proven!(_mm512_dpbusd_epi32(self.0, unsigned.0, signed.0)))
    }
    #[inline(always)]
    fn widen(self) -> I32 {
        self
    }
}
