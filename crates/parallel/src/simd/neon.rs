//! NEON with its byte dot products. A vector is four 128-bit registers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;

use super::{Floats, Ints, LANES, Sealed, Simd};

/// Proof that this CPU has `sdot`, and with `I8MM` also `smmla`: only [`Neon::detect`] makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neon<const I8MM: bool>(());
#[derive(Clone, Copy)]
pub struct F32([float32x4_t; 4]);
#[derive(Clone, Copy)]
pub struct I32([int32x4_t; 4]);

impl<const I8MM: bool> Sealed for Neon<I8MM> {}
impl Sealed for F32 {}
impl Sealed for I32 {}

impl<const I8MM: bool> Neon<I8MM> {
    pub(crate) fn detect() -> Option<Self> {
        let present = is_aarch64_feature_detected!("dotprod")
            && (!I8MM || is_aarch64_feature_detected!("i8mm"));
        present.then_some(Neon(()))
    }
}

/// Applies an intrinsic to each quarter of its arguments.
macro_rules! each {
    ($intrinsic:expr, $($quarters:expr),+) => {
        proven!([
            $intrinsic($($quarters[0]),+),
            $intrinsic($($quarters[1]),+),
            $intrinsic($($quarters[2]),+),
            $intrinsic($($quarters[3]),+),
        ])
    };
}

/// Defines a function for an instruction that adds to its first operand, and has no stable intrinsic.
macro_rules! accumulating {
    ($name:ident $(<$lane:ident>)?, $feature:literal, $template:literal) => {
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name$(<const $lane: usize>)?(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
            // SAFETY: the function has the instruction's feature, and that touches only these registers.
            unsafe {
                asm!($template, inout(vreg) sums, in(vreg) a, in(vreg) b, $(const $lane,)?
                    options(pure, nomem, nostack, preserves_flags))
            };
            sums
        }
    };
}
accumulating!(sdot, "dotprod", "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b");
accumulating!(sdot_lane<LANE>, "dotprod", "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[{3}]");
accumulating!(smmla, "i8mm", "smmla {0:v}.4s, {1:v}.16b, {2:v}.16b");

impl<const I8MM: bool> Simd for Neon<I8MM> {
    type F32 = F32;
    type I32 = I32;
    const REGISTERS: usize = 8;
    const NARROW_SUMS: bool = false;
    const SIGNED_CODES: bool = true;
    const PAIRS_ROWS: bool = true;

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce(Self) -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn with_dots<S, R>(token: S, kernel: impl FnOnce(S) -> R) -> R {
            kernel(token)
        }
        #[target_feature(enable = "dotprod,i8mm")]
        fn with_matrices<S, R>(token: S, kernel: impl FnOnce(S) -> R) -> R {
            kernel(token)
        }
        proven!(if I8MM { with_matrices(self, kernel) } else { with_dots(self, kernel) })
    }
    #[inline(always)]
    fn splat(self, value: f32) -> F32 {
        F32([proven!(vdupq_n_f32(value)); 4])
    }
    #[inline(always)]
    fn splat_int(self, value: i32) -> I32 {
        I32([proven!(vdupq_n_s32(value)); 4])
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
        let [low, high]: [uint16x8_t; 2] = cast(*bytes);
        let bits = proven!([
            vget_low_u16(low),
            vget_high_u16(low),
            vget_low_u16(high),
            vget_high_u16(high)
        ]);
        let halves = each!(vreinterpret_f16_u16, bits);
        F32(each!(vcvt_f32_f16, halves))
    }
    #[inline(always)]
    fn load_bf16(self, bytes: &[u8; 2 * LANES]) -> F32 {
        let halves: [uint16x4_t; 4] = cast(*bytes);
        F32(cast(each!(vshll_n_u16::<16>, halves)))
    }
    #[inline(always)]
    fn load_i8(self, bytes: &[u8; LANES]) -> F32 {
        let bytes: int8x16_t = cast(*bytes);
        let halves: [int16x4_t; 4] =
            cast(proven!([vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes)]));
        I32(each!(vmovl_s16, halves)).to_floats()
    }
    #[inline(always)]
    fn add_quad_dots(self, sums: I32, codes: I32, quads: &[i32; 8], quad: usize) -> I32 {
        let four = [cast(quads.as_chunks::<4>().0[quad / 4]); 4];
        I32(match quad % 4 {
            0 => each!(sdot_lane::<0>, sums.0, codes.0, four),
            1 => each!(sdot_lane::<1>, sums.0, codes.0, four),
            2 => each!(sdot_lane::<2>, sums.0, codes.0, four),
            _ => each!(sdot_lane::<3>, sums.0, codes.0, four),
        })
    }
    // `smmla` gives two outputs for two rows, so with it the rows take turns. Without, each has two registers.
    #[inline(always)]
    fn join_rows(self, [first, second]: [I32; 2], half: usize) -> I32 {
        let ([a, b], [c, d]) = (first.half(half), second.half(half));
        I32(match I8MM {
            true => {
                proven!([vzip1q_s32(a, c), vzip2q_s32(a, c), vzip1q_s32(b, d), vzip2q_s32(b, d)])
            }
            false => [a, b, c, d],
        })
    }
    #[inline(always)]
    fn part_rows(self, halves: [I32; 2], row: usize) -> I32 {
        let [[a, b, c, d], [e, f, g, h]] = [halves[0].0, halves[1].0];
        match row {
            _ if !I8MM => self.join_rows(halves, row),
            0 => I32(each!(vuzp1q_s32, [a, c, e, g], [b, d, f, h])),
            _ => I32(each!(vuzp2q_s32, [a, c, e, g], [b, d, f, h])),
        }
    }
    #[inline(always)]
    fn splat_pair(self, pair: [i32; 2]) -> I32 {
        match I8MM {
            true => I32([cast(proven!(vdupq_n_u64(cast(pair)))); 4]),
            false => {
                let [a, b] =
                    proven!([vdupq_lane_s32::<0>(cast(pair)), vdupq_lane_s32::<1>(cast(pair))]);
                I32([a, a, b, b])
            }
        }
    }
    #[inline(always)]
    fn add_pair_dots(self, sums: I32, codes: [I32; 2], half: usize, quads: &[i32; 4]) -> I32 {
        let x = cast(*quads);
        if I8MM {
            // Each output's eight codes side by side. The compiler takes this out of a loop over rows.
            return I32(each!(smmla, sums.0, self.join_rows(codes, half).0, [x; 4]));
        }
        let ([a, b], [c, d]) = (codes[0].half(half), codes[1].half(half));
        I32(proven!([
            sdot_lane::<1>(sdot_lane::<0>(sums.0[0], a, x), c, x),
            sdot_lane::<1>(sdot_lane::<0>(sums.0[1], b, x), d, x),
            sdot_lane::<3>(sdot_lane::<2>(sums.0[2], a, x), c, x),
            sdot_lane::<3>(sdot_lane::<2>(sums.0[3], b, x), d, x),
        ]))
    }
}

operator!(F32, Add, add, |a, b: F32| F32(each!(vaddq_f32, a.0, b.0)));
operator!(F32, Sub, sub, |a, b: F32| F32(each!(vsubq_f32, a.0, b.0)));
operator!(F32, Mul, mul, |a, b: F32| F32(each!(vmulq_f32, a.0, b.0)));
operator!(F32, Div, div, |a, b: F32| F32(each!(vdivq_f32, a.0, b.0)));
operator!(I32, Add, add, |a, b: I32| I32(each!(vaddq_s32, a.0, b.0)));
operator!(I32, BitAnd, bitand, |a, b: I32| I32(each!(vandq_s32, a.0, b.0)));
operator!(I32, BitOr, bitor, |a, b: I32| I32(each!(vorrq_s32, a.0, b.0)));
operator!(I32, BitXor, bitxor, |a, b: I32| I32(each!(veorq_s32, a.0, b.0)));
operator!(I32, Shl, shl, |a, bits: u32| a.shifted(bits as i32));
operator!(I32, Shr, shr, |a, bits: u32| a.shifted(-(bits as i32)));

impl I32 {
    #[inline(always)]
    fn half(self, half: usize) -> [int32x4_t; 2] {
        [self.0[2 * half], self.0[2 * half + 1]]
    }

    /// To the left, or for a negative count to the right.
    #[inline(always)]
    fn shifted(self, bits: i32) -> I32 {
        let (lanes, counts): ([uint32x4_t; 4], [int32x4_t; 4]) =
            (cast(self.0), cast([bits; LANES]));
        I32(cast(each!(vshlq_u32, lanes, counts)))
    }
}

/// Not `fmax`, which gives NaN where either is.
#[inline]
#[target_feature(enable = "neon")]
fn larger(a: float32x4_t, b: float32x4_t) -> float32x4_t {
    vbslq_f32(vcgtq_f32(a, b), a, b)
}

/// Folds 16 lanes to one in the order that `Floats::sum` promises.
macro_rules! fold_halves {
    ($quarters:expr, $join:ident) => {
        proven!({
            let [a, b, c, d] = $quarters;
            let four = $join($join(a, c), $join(b, d));
            let two = $join(four, vextq_f32::<2>(four, four));
            vgetq_lane_f32::<0>($join(two, vrev64q_f32(two)))
        })
    };
}

impl Floats for F32 {
    type Ints = I32;

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        cast(self.0)
    }
    #[inline(always)]
    fn to_f16(self) -> [u8; 2 * LANES] {
        let halves = each!(vcvt_f16_f32, self.0);
        cast(each!(vreinterpret_u16_f16, halves))
    }
    #[inline(always)]
    fn mul_add(self, factor: F32, addend: F32) -> F32 {
        F32(each!(vfmaq_f32, addend.0, self.0, factor.0))
    }
    #[inline(always)]
    fn max(self, other: F32) -> F32 {
        F32(each!(larger, self.0, other.0))
    }
    #[inline(always)]
    fn min(self, other: F32) -> F32 {
        let is_less = each!(vcltq_f32, self.0, other.0);
        F32(each!(vbslq_f32, is_less, self.0, other.0))
    }
    #[inline(always)]
    fn swap_pairs(self) -> F32 {
        F32(each!(vrev64q_f32, self.0))
    }
    #[inline(always)]
    fn greater(self, other: F32) -> u16 {
        const BITS: [i32; LANES] =
            [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16_384, 32_768];
        (I32(cast(each!(vcgtq_f32, self.0, other.0))) & I32(cast(BITS))).sum() as u16
    }
    #[inline(always)]
    fn sum(self) -> f32 {
        fold_halves!(self.0, vaddq_f32)
    }
    #[inline(always)]
    fn largest(self) -> f32 {
        fold_halves!(self.0, larger)
    }
    #[inline(always)]
    fn round(self) -> I32 {
        I32(each!(vcvtnq_s32_f32, self.0))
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
        let [a, b, c, d] = self.0;
        cast(proven!({
            let (low, high) =
                (vqmovn_high_s32(vqmovn_s32(a), b), vqmovn_high_s32(vqmovn_s32(c), d));
            vqmovn_high_s16(vqmovn_s16(low), high)
        }))
    }
    #[inline(always)]
    fn to_floats(self) -> F32 {
        F32(each!(vcvtq_f32_s32, self.0))
    }
    #[inline(always)]
    fn as_floats(self) -> F32 {
        F32(cast(self.0))
    }
    #[inline(always)]
    fn sum(self) -> i32 {
        let [a, b, c, d] = self.0;
        proven!(vaddvq_s32(vaddq_s32(vaddq_s32(a, b), vaddq_s32(c, d))))
    }
    #[inline(always)]
    fn look_up(self, table: &[u8; 16]) -> I32 {
        let (tables, bytes): ([uint8x16_t; 4], [uint8x16_t; 4]) = (cast([*table; 4]), cast(self.0));
        I32(cast(each!(vqtbl1q_u8, tables, bytes)))
    }
    #[inline(always)]
    fn byte_field(self, shift: u32, bits: u32) -> I32 {
        // A shift of bytes needs no mask for the top field.
        let (bytes, counts): ([uint8x16_t; 4], [int8x16_t; 4]) =
            (cast(self.0), cast([-(shift as i8); 4 * LANES]));
        I32(cast(each!(vshlq_u8, bytes, counts))) & I32(cast([(1u8 << bits) - 1; 4 * LANES]))
    }
    #[inline(always)]
    fn add_dot(self, codes: I32, signed: I32) -> I32 {
        I32(each!(sdot, self.0, codes.0, signed.0))
    }
    #[inline(always)]
    fn widen(self) -> I32 {
        self
    }
}
