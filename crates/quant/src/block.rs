//! One quantized block with its fields unpacked: the meeting point of file bytes, floats and the
//! kernels' layouts. Shared within this workspace; not part of the API.

use half::f16;

use crate::Format::{self, *};
use crate::levels::{halved_e4m3, halved_e8m0};
use crate::{codebook, iq3};

/// The signed scales of Q3_K, IQ3_S and IQ4_XS are held this much higher.
pub(crate) const SIX_BIT_ZERO: u8 = 32;

pub struct Block {
    /// One unsigned code per value. Formats with neither a minimum nor a table of levels are
    /// centred on half their range.
    pub codes: [u8; 256],
    pub scale: f16,
    /// Q4_1 and Q5_1 add this. Q2_K, Q4_K and Q5_K subtract it, times the group's minimum.
    pub min: f16,
    /// - Q2_K: sixteen bytes, each a minimum above a scale.
    /// - Q4_K and Q5_K: eight scales, then eight minimums.
    /// - Q6_K: sixteen signed scales.
    /// - Q3_K: sixteen signed scales, plus 32. IQ3_S and IQ4_XS: eight of those.
    /// - MXFP4: an exponent. NVFP4: four 7-bit floats.
    /// - With a codebook: `n` for each group of `2n + 1` steps.
    pub groups: [u8; 16],
    /// With a codebook, these stand in for the codes: the index of each point, and a bit for each
    /// negative value.
    pub points: [u16; 64],
    pub signs: [u8; 32],
}

impl Format {
    /// Bits in a code.
    #[doc(hidden)]
    pub const fn bits(self) -> u32 {
        match self {
            Q2_K => 2,
            Q3_K => 3,
            Q4_0 | Q4_1 | Q4_K | IQ3_S | IQ4_NL | IQ4_XS | MXFP4 | NVFP4 => 4,
            IQ3_XXS | IQ2_S | IQ2_XS | IQ2_XXS | IQ1_M | IQ1_S => 4,
            Q5_0 | Q5_1 | Q5_K => 5,
            Q6_K => 6,
            Q8_0 => 8,
            F16 | BF16 => 16,
            F32 => 32,
        }
    }
}

impl Block {
    pub const EMPTY: Block = Block {
        codes: [0; 256],
        scale: f16::ZERO,
        min: f16::ZERO,
        groups: [0; 16],
        points: [0; 64],
        signs: [0; 32],
    };

    pub(crate) fn decode(&self, format: Format, values: &mut [f32]) {
        if let Some(book) = format.codebook() {
            return book.decode(self, values);
        }
        let (scale, min) = (self.scale.to_f32(), self.min.to_f32());
        for (i, (values, codes)) in values.chunks_mut(16).zip(self.codes.chunks(16)).enumerate() {
            let (per_16, per_32) = (self.groups[i], self.groups[i / 2]);
            let signed = |steps| scale * (f32::from(steps) - f32::from(SIX_BIT_ZERO));
            let (scale, min) = match format {
                Q4_1 | Q5_1 => (scale, Some(min)),
                Q2_K => (scale * f32::from(per_16 & 15), Some(-min * f32::from(per_16 >> 4))),
                Q4_K | Q5_K => {
                    (scale * f32::from(per_32), Some(-min * f32::from(self.groups[8 + i / 2])))
                }
                Q6_K => (scale * f32::from(per_16 as i8), None),
                Q3_K => (signed(per_16), None),
                IQ3_S | IQ4_XS => (signed(per_32), None),
                MXFP4 => (halved_e8m0(per_32), None),
                NVFP4 => (halved_e4m3(per_16), None),
                _ => (scale, None),
            };
            for (value, &code) in values.iter_mut().zip(codes) {
                *value = match min {
                    Some(min) => scale * f32::from(code) + min,
                    None => scale * format.level(code),
                };
            }
        }
    }

    pub fn read(&mut self, format: Format, bytes: &[u8]) {
        match format {
            IQ3_S => iq3::read(self, bytes),
            _ if format.codebook().is_some() => codebook::read(self, format, bytes),
            MXFP4 | NVFP4 => {
                self.transfer(format, &mut Reader(bytes));
                // A card has no code for negative zero, and every layout holds the same bits.
                let codes = self.codes[..format.block_len()].iter_mut();
                codes.for_each(|code| *code = if *code == 8 { 0 } else { *code });
            }
            _ => self.transfer(format, &mut Reader(bytes)),
        }
    }

    pub(crate) fn write(&mut self, format: Format, bytes: &mut [u8]) {
        bytes.fill(0);
        match format {
            IQ3_S => iq3::write(self, bytes),
            _ if format.codebook().is_some() => codebook::write(self, format, bytes),
            _ => self.transfer(format, &mut Writer(bytes)),
        }
    }

    /// Each format's byte layout, stated once for both directions.
    #[inline(always)]
    fn transfer(&mut self, format: Format, io: &mut impl Transfer) {
        let Block { codes, scale, min, groups, .. } = self;
        match format {
            F32 | F16 | BF16 => unreachable!("{format} has no blocks"),
            IQ3_S | IQ3_XXS | IQ2_S | IQ2_XS | IQ2_XXS | IQ1_M | IQ1_S => {
                unreachable!("{format}'s codes are not fields of its bytes")
            }
            Q8_0 => {
                io.half(scale, 0);
                io.signed(&mut codes[..32], 2);
            }
            Q4_0 | Q4_1 | Q5_0 | Q5_1 | IQ4_NL => {
                io.half(scale, 0);
                let mut header = 2;
                if matches!(format, Q4_1 | Q5_1) {
                    io.half(min, 2);
                    header = 4;
                }
                io.nibbles(&mut codes[..32], format.block_bytes() - 16);
                if format.bits() == 5 {
                    for i in 0..32 {
                        io.bits(&mut codes[i..=i], 4..5, header + i / 8, i % 8);
                    }
                }
            }
            Q4_K | Q5_K => {
                io.half(scale, 0);
                io.half(min, 2);
                // The first four of each are whole. The others fill the bits left over.
                for (side, groups) in groups.chunks_mut(8).enumerate() {
                    io.bits(&mut groups[..4], 0..6, 4 + 4 * side, 0);
                    io.bits(&mut groups[4..], 0..4, 12, 4 * side);
                    io.bits(&mut groups[4..], 4..6, 4 + 4 * side, 6);
                }
                let nibbles = format.block_bytes() - 128;
                for (group, codes) in codes.as_chunks_mut::<32>().0.iter_mut().enumerate() {
                    io.bits(codes, 0..4, nibbles + group / 2 * 32, group % 2 * 4);
                    if format == Q5_K {
                        io.bits(codes, 4..5, 16, group);
                    }
                }
            }
            Q6_K => {
                for (i, codes) in codes.as_chunks_mut::<32>().0.iter_mut().enumerate() {
                    let (half, quarter) = (i / 4, i % 4);
                    io.bits(codes, 0..4, half * 64 + quarter % 2 * 32, quarter / 2 * 4);
                    io.bits(codes, 4..6, 128 + half * 32, quarter * 2);
                }
                io.bits(groups, 0..8, 192, 0);
                io.half(scale, 208);
            }
            Q2_K => {
                io.bits(groups, 0..8, 0, 0);
                for (i, codes) in codes.as_chunks_mut::<32>().0.iter_mut().enumerate() {
                    io.bits(codes, 0..2, 16 + i / 4 * 32, i % 4 * 2);
                }
                io.half(scale, 80);
                io.half(min, 82);
            }
            Q3_K => {
                for (i, codes) in codes.as_chunks_mut::<32>().0.iter_mut().enumerate() {
                    io.bits(codes, 0..2, 32 + i / 4 * 32, i % 4 * 2);
                    io.bits(codes, 2..3, 0, i);
                }
                io.nibbles(groups, 96);
                for (i, groups) in groups.chunks_mut(4).enumerate() {
                    io.bits(groups, 4..6, 104, 2 * i);
                }
                io.half(scale, 108);
            }
            IQ4_XS => {
                io.half(scale, 0);
                for (i, codes) in codes.as_chunks_mut::<32>().0.iter_mut().enumerate() {
                    io.bits(&mut groups[i..=i], 0..4, 4 + i / 2, i % 2 * 4);
                    io.bits(&mut groups[i..=i], 4..6, 2 + i / 4, i % 4 * 2);
                    io.nibbles(codes, 8 + 16 * i);
                }
            }
            MXFP4 => {
                io.bits(&mut groups[..1], 0..8, 0, 0);
                io.nibbles(&mut codes[..32], 1);
            }
            NVFP4 => {
                io.bits(&mut groups[..4], 0..8, 0, 0);
                for (i, codes) in codes[..64].chunks_mut(16).enumerate() {
                    // 0x7F is E4M3's NaN, which GGUF reads as zero. It ignores the sign.
                    groups[i] = if groups[i] == 0x7f { 0 } else { groups[i] & 0x7f };
                    io.nibbles(codes, 4 + 8 * i);
                }
            }
        }
    }
}

/// Moves fields to or from the bytes that start at offset `at`.
trait Transfer {
    fn half(&mut self, field: &mut f16, at: usize);
    /// Signed bytes, whose codes are 128 higher.
    fn signed(&mut self, codes: &mut [u8], at: usize);
    /// Bits `bits` of each field, which lie `shift` bits up in consecutive bytes. A field's lowest
    /// bits must go first.
    fn bits(&mut self, fields: &mut [u8], bits: std::ops::Range<u32>, at: usize, shift: usize);

    /// The low four bits of each field: the first half in low nibbles, and the rest in high ones.
    #[inline(always)]
    fn nibbles(&mut self, fields: &mut [u8], at: usize) {
        let (first, second) = fields.split_at_mut(fields.len() / 2);
        self.bits(first, 0..4, at, 0);
        self.bits(second, 0..4, at, 4);
    }
}

struct Reader<'a>(&'a [u8]);
struct Writer<'a>(&'a mut [u8]);

impl Transfer for Reader<'_> {
    #[inline(always)]
    fn half(&mut self, field: &mut f16, at: usize) {
        *field = f16::from_le_bytes([self.0[at], self.0[at + 1]]);
    }
    #[inline(always)]
    fn signed(&mut self, codes: &mut [u8], at: usize) {
        let bytes = &self.0[at..][..codes.len()];
        codes.iter_mut().zip(bytes).for_each(|(code, byte)| *code = byte ^ 0x80);
    }
    #[inline(always)]
    fn bits(&mut self, fields: &mut [u8], bits: std::ops::Range<u32>, at: usize, shift: usize) {
        let bytes = &self.0[at..][..fields.len()];
        for (field, byte) in fields.iter_mut().zip(bytes) {
            let lower = if bits.start == 0 { 0 } else { *field };
            *field = lower | (byte >> shift & 0xff >> (8 - bits.len())) << bits.start;
        }
    }
}

impl Transfer for Writer<'_> {
    #[inline(always)]
    fn half(&mut self, field: &mut f16, at: usize) {
        self.0[at..at + 2].copy_from_slice(&field.to_le_bytes());
    }
    #[inline(always)]
    fn signed(&mut self, codes: &mut [u8], at: usize) {
        let bytes = &mut self.0[at..][..codes.len()];
        bytes.iter_mut().zip(codes).for_each(|(byte, code)| *byte = *code ^ 0x80);
    }
    #[inline(always)]
    fn bits(&mut self, fields: &mut [u8], bits: std::ops::Range<u32>, at: usize, shift: usize) {
        let bytes = &mut self.0[at..][..fields.len()];
        for (byte, field) in bytes.iter_mut().zip(fields) {
            *byte |= (*field >> bits.start & 0xff >> (8 - bits.len())) << shift;
        }
    }
}
