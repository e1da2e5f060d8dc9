//! What codes and scale bytes stand for, where that is not simply their number.

use crate::Format::{self, *};

/// Closer together near zero, as weights are.
pub(crate) const UNEVEN: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice each E2M1 float, which makes them integers. Their scales are halved to match.
pub(crate) const DOUBLED_E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
pub(crate) const ODD: [i8; 16] = [-15, -13, -11, -9, -7, -5, -3, -1, 1, 3, 5, 7, 9, 11, 13, 15];

impl Format {
    /// What each code is worth before scaling, if the format has a table for that.
    #[doc(hidden)]
    pub const fn levels(self) -> Option<&'static [i8; 16]> {
        match self {
            IQ4_NL | IQ4_XS => Some(&UNEVEN),
            MXFP4 | NVFP4 => Some(&DOUBLED_E2M1),
            IQ3_S => Some(&ODD),
            _ => None,
        }
    }

    /// What a code is worth before scaling, in a format without minimums.
    #[inline]
    pub(crate) fn level(self, code: u8) -> f32 {
        match self.levels() {
            Some(levels) => f32::from(levels[usize::from(code)]),
            None => f32::from(code) - (1 << (self.bits() - 1)) as f32,
        }
    }
}

/// Half of MXFP4's scale. As in a float, the lowest exponent (2^-127) reads as zero, and the highest
/// is not finite.
pub(crate) fn halved_e8m0(byte: u8) -> f32 {
    f32::from_bits(u32::from(byte) << 23) * 0.5
}

/// Half of NVFP4's scale, which has seven bits.
pub(crate) fn halved_e4m3(byte: u8) -> f32 {
    half::f16::from_bits(u16::from(byte) << 7).to_f32() * 128.0
}
