//! Plain Rust: the definition that the other instruction sets are tested against.

use std::array::from_fn;

use half::{bf16, f16};

use super::{Floats, Ints, LANES, Sealed, Simd};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scalar;
#[derive(Clone, Copy)]
pub struct F32([f32; LANES]);
#[derive(Clone, Copy)]
pub struct I32([i32; LANES]);

impl Sealed for Scalar {}
impl Sealed for F32 {}
impl Sealed for I32 {}

impl Simd for Scalar {
    type F32 = F32;
    type I32 = I32;
    const REGISTERS: usize = 8;
    const NARROW_SUMS: bool = false;

    #[inline(never)]
    fn enable<R>(self, kernel: impl FnOnce(Self) -> R) -> R {
        kernel(self)
    }
    #[inline]
    fn splat(self, value: f32) -> F32 {
        F32([value; LANES])
    }
    #[inline]
    fn splat_int(self, value: i32) -> I32 {
        I32([value; LANES])
    }
    #[inline]
    fn load(self, values: &[f32; LANES]) -> F32 {
        F32(*values)
    }
    #[inline]
    fn load_bytes(self, bytes: &[u8; 4 * LANES]) -> I32 {
        I32(from_fn(|i| i32::from_le_bytes(bytes.as_chunks().0[i])))
    }
    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> F32 {
        F32(from_fn(|i| f16::from_le_bytes(bytes.as_chunks().0[i]).to_f32()))
    }
    #[inline]
    fn load_bf16(self, bytes: &[u8; 2 * LANES]) -> F32 {
        F32(from_fn(|i| bf16::from_le_bytes(bytes.as_chunks().0[i]).to_f32()))
    }
    #[inline]
    fn load_i8(self, bytes: &[u8; LANES]) -> F32 {
        F32(bytes.map(|byte| f32::from(byte as i8)))
    }
}

operator!(F32, Add, add, |a, b: F32| F32(from_fn(|i| a.0[i] + b.0[i])));
operator!(F32, Sub, sub, |a, b: F32| F32(from_fn(|i| a.0[i] - b.0[i])));
operator!(F32, Mul, mul, |a, b: F32| F32(from_fn(|i| a.0[i] * b.0[i])));
operator!(F32, Div, div, |a, b: F32| F32(from_fn(|i| a.0[i] / b.0[i])));
operator!(I32, Add, add, |a, b: I32| I32(from_fn(|i| a.0[i].wrapping_add(b.0[i]))));
operator!(I32, BitAnd, bitand, |a, b: I32| I32(from_fn(|i| a.0[i] & b.0[i])));
operator!(I32, BitOr, bitor, |a, b: I32| I32(from_fn(|i| a.0[i] | b.0[i])));
operator!(I32, BitXor, bitxor, |a, b: I32| I32(from_fn(|i| a.0[i] ^ b.0[i])));
operator!(I32, Shl, shl, |a, bits: u32| I32(a.0.map(|lane| lane << bits)));
operator!(I32, Shr, shr, |a, bits: u32| I32(a.0.map(|lane| (lane as u32 >> bits) as i32)));

#[inline]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

#[inline]
fn fold_halves(mut lanes: [f32; LANES], join: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for i in 0..half {
            lanes[i] = join(lanes[i], lanes[i + half]);
        }
    }
    lanes[0]
}

impl Floats for F32 {
    type Ints = I32;

    #[inline]
    fn to_array(self) -> [f32; LANES] {
        self.0
    }
    fn to_f16(self) -> [u8; 2 * LANES] {
        bytemuck::cast(self.0.map(|lane| f16::from_f32(lane).to_le_bytes()))
    }
    #[inline]
    fn mul_add(self, factor: F32, addend: F32) -> F32 {
        F32(from_fn(|i| self.0[i].mul_add(factor.0[i], addend.0[i])))
    }
    #[inline]
    fn max(self, other: F32) -> F32 {
        F32(from_fn(|i| larger(self.0[i], other.0[i])))
    }
    #[inline]
    fn min(self, other: F32) -> F32 {
        F32(from_fn(|i| if self.0[i] < other.0[i] { self.0[i] } else { other.0[i] }))
    }
    #[inline]
    fn swap_pairs(self) -> F32 {
        F32(from_fn(|i| self.0[i ^ 1]))
    }
    #[inline]
    fn greater(self, other: F32) -> u16 {
        (0..LANES).map(|i| u16::from(self.0[i] > other.0[i]) << i).sum()
    }
    #[inline]
    fn sum(self) -> f32 {
        fold_halves(self.0, |a, b| a + b)
    }
    #[inline]
    fn largest(self) -> f32 {
        fold_halves(self.0, larger)
    }
    #[inline]
    fn round(self) -> I32 {
        I32(self.0.map(|lane| lane.round_ties_even() as i32))
    }
}

impl Ints for I32 {
    type Floats = F32;

    #[inline]
    fn to_array(self) -> [i32; LANES] {
        self.0
    }
    #[inline]
    fn to_i8(self) -> [u8; LANES] {
        self.0.map(|lane| lane.clamp(-128, 127) as u8)
    }
    #[inline]
    fn to_floats(self) -> F32 {
        F32(self.0.map(|lane| lane as f32))
    }
    #[inline]
    fn as_floats(self) -> F32 {
        F32(bytemuck::cast(self.0))
    }
    #[inline]
    fn sum(self) -> i32 {
        self.0.into_iter().fold(0, i32::wrapping_add)
    }
    #[inline]
    fn look_up(self, table: &[u8; 16]) -> I32 {
        let bytes: [u8; 4 * LANES] = bytemuck::cast(self.0);
        I32(bytemuck::cast(bytes.map(|byte| table[usize::from(byte & 15)])))
    }
    #[inline]
    fn byte_field(self, shift: u32, bits: u32) -> I32 {
        self >> shift & I32(bytemuck::cast([(1u8 << bits) - 1; 4 * LANES]))
    }
    fn add_dot(mut self, unsigned: I32, signed: I32) -> I32 {
        for (lane, sum) in self.0.iter_mut().enumerate() {
            for (u, i) in
                unsigned.0[lane].to_le_bytes().into_iter().zip(signed.0[lane].to_le_bytes())
            {
                *sum = sum.wrapping_add(i32::from(u) * i32::from(i as i8));
            }
        }
        self
    }
    #[inline(always)]
    fn widen(self) -> I32 {
        self
    }
}
