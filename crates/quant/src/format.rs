//! The weight formats, and conversion between their bytes and floats.

use std::{fmt, str::FromStr};

use half::{bf16, f16, slice::HalfFloatSliceExt};

use crate::block::Block;

/// How a row of weights is stored. The names and bytes are GGUF's.
#[allow(non_camel_case_types)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// Single precision.
    F32,
    /// Half precision.
    F16,
    /// bfloat16.
    BF16,
    /// 8 bits, with a scale per 32.
    Q8_0,
    /// 4 bits, with a scale per 32.
    Q4_0,
    /// 4 bits, with a scale and a minimum per 32.
    Q4_1,
    /// 5 bits, with a scale per 32.
    Q5_0,
    /// 5 bits, with a scale and a minimum per 32.
    Q5_1,
    /// 4 bits in blocks of 256, with a 6-bit scale and minimum per 32.
    Q4_K,
    /// 5 bits in blocks of 256, with a 6-bit scale and minimum per 32.
    Q5_K,
    /// 6 bits in blocks of 256, with an 8-bit scale per 16.
    Q6_K,
    /// 2 bits in blocks of 256, with a 4-bit scale and minimum per 16.
    Q2_K,
    /// 3 bits in blocks of 256, with a 6-bit scale per 16.
    Q3_K,
    /// Signs, and 9 bits for each four magnitudes, in blocks of 256 with a 4-bit scale per 32.
    IQ3_S,
    /// 4 bits for unevenly spaced levels, with a scale per 32.
    IQ4_NL,
    /// The levels of `IQ4_NL` in blocks of 256, with a 6-bit scale per 32.
    IQ4_XS,
    /// 4-bit floats, with a power of two per 32.
    MXFP4,
    /// 4-bit floats in blocks of 64, with an 8-bit float per 16.
    NVFP4,
    /// Signs, and 8 bits for each four magnitudes, in blocks of 256 with a 4-bit scale per 32.
    IQ3_XXS,
    /// Signs, and 10 bits for each eight magnitudes, in blocks of 256 with a 4-bit scale per 16.
    IQ2_S,
    /// The same with 9 bits.
    IQ2_XS,
    /// The same with 8 bits, and a scale per 32.
    IQ2_XXS,
    /// 12 bits for each eight weights, in blocks of 256 with a 3-bit scale per 16.
    IQ1_M,
    /// 11 bits for each eight weights, in blocks of 256 with a 3-bit scale and a shift per 32.
    IQ1_S,
}

use Format::*;

impl Format {
    /// Every format.
    pub const ALL: &[Format] = &[
        F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K, Q2_K, Q3_K, IQ3_S, IQ4_NL,
        IQ4_XS, MXFP4, NVFP4, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, IQ1_M, IQ1_S,
    ];

    /// Name, values per block and bytes per block.
    const fn facts(self) -> (&'static str, usize, usize) {
        match self {
            F32 => ("F32", 1, 4),
            F16 => ("F16", 1, 2),
            BF16 => ("BF16", 1, 2),
            Q8_0 => ("Q8_0", 32, 34),
            Q4_0 => ("Q4_0", 32, 18),
            Q4_1 => ("Q4_1", 32, 20),
            Q5_0 => ("Q5_0", 32, 22),
            Q5_1 => ("Q5_1", 32, 24),
            Q4_K => ("Q4_K", 256, 144),
            Q5_K => ("Q5_K", 256, 176),
            Q6_K => ("Q6_K", 256, 210),
            Q2_K => ("Q2_K", 256, 84),
            Q3_K => ("Q3_K", 256, 110),
            IQ3_S => ("IQ3_S", 256, 110),
            IQ4_NL => ("IQ4_NL", 32, 18),
            IQ4_XS => ("IQ4_XS", 256, 136),
            MXFP4 => ("MXFP4", 32, 17),
            NVFP4 => ("NVFP4", 64, 36),
            IQ3_XXS => ("IQ3_XXS", 256, 98),
            IQ2_S => ("IQ2_S", 256, 82),
            IQ2_XS => ("IQ2_XS", 256, 74),
            IQ2_XXS => ("IQ2_XXS", 256, 66),
            IQ1_M => ("IQ1_M", 256, 56),
            IQ1_S => ("IQ1_S", 256, 50),
        }
    }

    /// The name in upper case, such as `Q4_K`.
    pub const fn name(self) -> &'static str {
        self.facts().0
    }

    /// Values in a block. A row is a whole number of blocks.
    pub const fn block_len(self) -> usize {
        self.facts().1
    }

    /// Bytes in a block.
    pub const fn block_bytes(self) -> usize {
        self.facts().2
    }

    /// Whether values are stored one by one, unquantized.
    pub const fn is_float(self) -> bool {
        self.block_len() == 1
    }

    /// Whether an expert in it has the same bits on a card and on the host. Tensor cores add up floats
    /// in a way of their own, and Q2_K's minimums in another order.
    pub const fn is_portable(self) -> bool {
        !self.is_float() && !matches!(self, Format::Q2_K)
    }

    /// The bytes that `values` values take. Panics unless they make whole blocks.
    pub fn bytes_for(self, values: usize) -> usize {
        assert!(
            values.is_multiple_of(self.block_len()),
            "{values} values are not whole {self} blocks"
        );
        values / self.block_len() * self.block_bytes()
    }

    /// The bytes that `values` values take once loaded, on any backend. That is what they take in a
    /// file, except that `IQ3_S` is widened to the size of `IQ4_XS`, and the smaller IQ formats grow
    /// by up to 8%.
    pub fn packed_bytes_for(self, values: usize) -> usize {
        match self.codebook() {
            Some(book) => self.bytes_for(values) / self.block_bytes() * book.packed_bytes(),
            None => if self == IQ3_S { IQ4_XS } else { self }.bytes_for(values),
        }
    }

    /// Decodes `bytes` into `values`. Panics unless their lengths correspond.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        assert_eq!(bytes.len(), self.bytes_for(values.len()), "{self} bytes");
        match self {
            F32 => fill(values, bytes.as_chunks().0, f32::from_le_bytes),
            BF16 => fill(values, bytes.as_chunks().0, |two| {
                f32::from_bits(u32::from(u16::from_le_bytes(two)) << 16)
            }),
            F16 => {
                // Through an aligned copy, for `half`'s vectorised conversion.
                let mut halves = [f16::ZERO; 64];
                for (values, bytes) in values.chunks_mut(64).zip(bytes.chunks(128)) {
                    fill(&mut halves, bytes.as_chunks().0, f16::from_le_bytes);
                    halves[..values.len()].convert_to_f32_slice(values);
                }
            }
            _ => {
                let mut block = Block::EMPTY;
                for (values, bytes) in
                    values.chunks_mut(self.block_len()).zip(bytes.chunks(self.block_bytes()))
                {
                    block.read(self, bytes);
                    block.decode(self, values);
                }
            }
        }
    }

    /// Rounds `values` into `bytes`. Panics unless their lengths correspond.
    pub fn encode(self, values: &[f32], bytes: &mut [u8]) {
        assert_eq!(bytes.len(), self.bytes_for(values.len()), "{self} bytes");
        match self {
            F32 => fill(bytes.as_chunks_mut().0, values, f32::to_le_bytes),
            F16 => fill(bytes.as_chunks_mut().0, values, |v| f16::from_f32(v).to_le_bytes()),
            BF16 => fill(bytes.as_chunks_mut().0, values, |v| bf16::from_f32(v).to_le_bytes()),
            _ => {
                let mut block = Block::EMPTY;
                for (values, bytes) in
                    values.chunks(self.block_len()).zip(bytes.chunks_mut(self.block_bytes()))
                {
                    block.quantize(self, values);
                    block.write(self, bytes);
                }
            }
        }
    }
}

fn fill<T, U: Copy>(to: &mut [T], from: &[U], convert: impl Fn(U) -> T) {
    for (to, &from) in to.iter_mut().zip(from) {
        *to = convert(from);
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A name that is not one of [`Format::ALL`].
#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not a supported weight format; those are {list}", list = all_names())]
pub struct UnknownFormat(String);

fn all_names() -> String {
    Format::ALL.iter().map(|format| format.name()).collect::<Vec<_>>().join(", ")
}

impl FromStr for Format {
    type Err = UnknownFormat;

    /// Parses a name in either case.
    fn from_str(name: &str) -> Result<Self, UnknownFormat> {
        let found = Format::ALL.iter().find(|format| format.name().eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| UnknownFormat(name.to_owned()))
    }
}
