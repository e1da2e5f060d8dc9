//! Sixteen-lane vectors. Holding an instruction set's token, or a vector made from one, proves
//! that the CPU has it; that is why every operation is safe.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Shl, Shr, Sub};

/// Implements an operator for a vector type from an expression over its two operands.
macro_rules! operator {
    ($ty:ident, $trait:ident, $method:ident, |$a:ident, $b:ident: $rhs:ty| $body:expr) => {
        impl std::ops::$trait<$rhs> for $ty {
            type Output = $ty;
            #[inline(always)]
            fn $method(self, $b: $rhs) -> $ty {
                let $a = self;
                $body
            }
        }
    };
}

/// Calls intrinsics from a method of an instruction set's token or of one of its vectors.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! proven {
    ($call:expr) => {{
        // SAFETY: the method's receiver descends from its instruction set's `detect`, so the CPU
        // has the features. No intrinsic called this way takes a pointer.
        unsafe { $call }
    }};
}

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod scalar;

/// Lanes in a vector, on every instruction set.
pub const LANES: usize = 16;

mod sealed {
    pub trait Sealed {}
}
use sealed::Sealed;

/// An instruction set's token: makes vectors. Get one from [`vectorize!`](crate::vectorize).
pub trait Simd: Copy + Sealed {
    /// Sixteen `f32`.
    type F32: Floats<Ints = Self::I32>;
    /// Sixteen `i32`, or 64 bytes.
    type I32: Ints<Floats = Self::F32>;

    /// How many vectors the register file holds.
    const REGISTERS: usize;
    /// Whether [`Ints::add_dot`] passes through 16-bit sums.
    const NARROW_SUMS: bool;
    /// Whether dot products take their codes as signed bytes. Those below 128 mean the same everywhere.
    const SIGNED_CODES: bool = false;
    /// Whether [`add_pair_dots`](Self::add_pair_dots) is the fast way to multiply several rows.
    const PAIRS_ROWS: bool = false;

    /// Runs `kernel` in a function compiled for this instruction set.
    fn enable<R>(self, kernel: impl FnOnce(Self) -> R) -> R;
    /// Every lane `value`.
    fn splat(self, value: f32) -> Self::F32;
    /// Every lane `value`.
    fn splat_int(self, value: i32) -> Self::I32;
    /// Loads floats.
    fn load(self, values: &[f32; LANES]) -> Self::F32;
    /// Loads four little-endian bytes per lane.
    fn load_bytes(self, bytes: &[u8; 4 * LANES]) -> Self::I32;
    /// Widens little-endian half-precision floats.
    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> Self::F32;
    /// Widens little-endian bfloat16 values.
    fn load_bf16(self, bytes: &[u8; 2 * LANES]) -> Self::F32;
    /// Widens signed bytes.
    fn load_i8(self, bytes: &[u8; LANES]) -> Self::F32;

    /// [`Ints::add_dot`], with `quads[quad]` in every lane.
    #[inline(always)]
    fn add_quad_dots(
        self,
        sums: Self::I32,
        codes: Self::I32,
        quads: &[i32; 8],
        quad: usize,
    ) -> Self::I32 {
        sums.add_dot(codes, self.splat_int(quads[quad]))
    }
    /// A *pair vector*: the first or second `half` of the lanes of two rows, in an order that suits
    /// [`add_pair_dots`](Self::add_pair_dots).
    #[inline(always)]
    fn join_rows(self, rows: [Self::I32; 2], half: usize) -> Self::I32 {
        let halves =
            rows.map(|row| bytemuck::cast::<_, [[u8; 2 * LANES]; 2]>(row.to_array())[half]);
        self.load_bytes(&bytemuck::cast(halves))
    }
    /// One row, from the pair vectors of both halves.
    #[inline(always)]
    fn part_rows(self, halves: [Self::I32; 2], row: usize) -> Self::I32 {
        self.join_rows(halves, row)
    }
    /// The pair vector of two rows that each have one value in every lane.
    #[inline(always)]
    fn splat_pair(self, [first, second]: [i32; 2]) -> Self::I32 {
        self.join_rows([self.splat_int(first), self.splat_int(second)], 0)
    }
    /// Adds to a pair vector the dot products of one `half` of two vectors of codes, with the first two
    /// `quads` for one row and the last two for the other. Its sums are never narrow.
    #[inline(always)]
    fn add_pair_dots(
        self,
        sums: Self::I32,
        codes: [Self::I32; 2],
        half: usize,
        quads: &[i32; 4],
    ) -> Self::I32 {
        let dot = |quad: usize| {
            self.splat_int(0).add_dot(codes[quad % 2], self.splat_int(quads[quad])).widen()
        };
        sums + self.join_rows([dot(0) + dot(1), dot(2) + dot(3)], half)
    }
}

/// Sixteen `f32` lanes.
pub trait Floats:
    Copy + Sealed + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// The integer vector of the same instruction set.
    type Ints;

    /// The lanes.
    fn to_array(self) -> [f32; LANES];
    /// The lanes as little-endian half-precision floats, rounded to nearest.
    fn to_f16(self) -> [u8; 2 * LANES];
    /// `self * factor + addend`, rounded once.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The larger of each pair; `other` where either is NaN.
    fn max(self, other: Self) -> Self;
    /// The smaller of each pair; `other` where either is NaN.
    fn min(self, other: Self) -> Self;
    /// Exchanges lanes `2i` and `2i + 1`.
    fn swap_pairs(self) -> Self;
    /// Bit `i` is set where lane `i` is greater than `other`'s.
    fn greater(self, other: Self) -> u16;
    /// The sum of the lanes, folding the upper half onto the lower four times.
    fn sum(self) -> f32;
    /// The largest lane.
    fn largest(self) -> f32;
    /// Rounds to the nearest integer, ties to even. Lanes out of range are unspecified.
    fn round(self) -> Self::Ints;
}

/// Sixteen `i32` lanes. Addition wraps, and `>>` shifts in zeros.
pub trait Ints:
    Copy
    + Sealed
    + Add<Output = Self>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
    + Shl<u32, Output = Self>
    + Shr<u32, Output = Self>
{
    /// The float vector of the same instruction set.
    type Floats;

    /// The lanes.
    fn to_array(self) -> [i32; LANES];
    /// The lanes as signed bytes, saturated.
    fn to_i8(self) -> [u8; LANES];
    /// Converts each lane's value.
    fn to_floats(self) -> Self::Floats;
    /// Reads each lane's bits as a float.
    fn as_floats(self) -> Self::Floats;
    /// The wrapping sum of the lanes.
    fn sum(self) -> i32;
    /// Replaces each byte by its entry in `table`. Bytes from 16 up give unspecified results.
    fn look_up(self, table: &[u8; 16]) -> Self;
    /// Replaces each byte by `bits` of its bits, fewer than 8, from bit `shift` up.
    fn byte_field(self, shift: u32, bits: u32) -> Self;
    /// Adds to each lane the dot product of its four bytes in `codes`, which are *unsigned* unless
    /// [`Simd::SIGNED_CODES`], and its four *signed* bytes in `signed`.
    ///
    /// With [`Simd::NARROW_SUMS`], a lane is two 16-bit sums, one for bytes 0 and 1 and one for bytes
    /// 2 and 3. They are exact if they cannot overflow, and [`widen`](Self::widen) joins them.
    fn add_dot(self, codes: Self, signed: Self) -> Self;
    /// Turns the result of [`add_dot`](Self::add_dot) into one 32-bit sum per lane.
    fn widen(self) -> Self;
}

/// `e^x` to a relative error of 3e-7. Exactly 0 from -88 down, and clamped above 88.
#[inline(always)]
pub fn exp<S: Simd>(s: S, x: S::F32) -> S::F32 {
    // ln 2 in two parts, so that `n * HIGH` is exact.
    const HIGH: f32 = 355.0 / 512.0;
    const LOW: f32 = (std::f64::consts::LN_2 - HIGH as f64) as f32;
    let x = s.splat(88.0).min(s.splat(-88.0).max(x));
    let power = (x * s.splat(std::f32::consts::LOG2_E)).round();
    let n = power.to_floats();
    let rest = n.mul_add(s.splat(-LOW), n.mul_add(s.splat(-HIGH), x));
    let mut series = s.splat(1.0 / 720.0);
    for term in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(rest, s.splat(term));
    }
    series * ((power + s.splat_int(127)) << 23).as_floats()
}

/// Hints that the cache line `offset` bytes past `from` will be read soon. It need not exist. Only
/// x86-64 takes the hint: its gain has not been measured elsewhere.
#[inline(always)]
pub fn prefetch<T>(from: &T, offset: usize) {
    let address = std::ptr::from_ref(from).cast::<i8>().wrapping_add(offset);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults, whatever the address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
