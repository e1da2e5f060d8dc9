//! Repacks weights into the records that cuda/weights.cuh describes, without loss or growth.

use blockdraft_backend::Result;
use blockdraft_quant::Format::{self, *};
use blockdraft_quant::block::Block;

use crate::args::{FLOAT_BYTES, FLOAT_STEP, ROUNDED_BYTES, ROUNDED_STEP, TILE_OUTPUTS};
use crate::error::unsupported;

pub(crate) const TILE: usize = TILE_OUTPUTS as usize;
const STEP: usize = ROUNDED_STEP as usize;
const LINE: usize = 512;

#[derive(Clone, Copy, PartialEq)]
enum Scales {
    None,
    Halves,
    HalvesAndMins,
    SixBitsAndMins,
    Bytes,
}

/// How a format's weights lie on the card.
#[derive(Clone, Copy)]
pub(crate) struct Packing {
    pub(crate) format: Format,
    scales: Scales,
}

impl Packing {
    pub(crate) fn of(format: Format) -> Result<Packing> {
        let scales = match format {
            F32 | F16 | BF16 => Scales::None,
            Q8_0 | Q4_0 | Q5_0 => Scales::Halves,
            Q4_1 | Q5_1 => Scales::HalvesAndMins,
            Q4_K | Q5_K => Scales::SixBitsAndMins,
            Q6_K => Scales::Bytes,
            _ => return Err(unsupported(format!("weights in {format}"))),
        };
        Ok(Packing { format, scales })
    }

    /// The inputs in a step.
    pub(crate) fn step(self) -> usize {
        (if self.format.is_float() { FLOAT_STEP } else { ROUNDED_STEP }) as usize
    }

    /// The bytes of a step's activations, for a group of rows.
    pub(crate) fn input_bytes(self) -> usize {
        (if self.format.is_float() { FLOAT_BYTES } else { ROUNDED_BYTES }) as usize
    }

    pub(crate) fn record_bytes(self) -> usize {
        TILE * self.format.bytes_for(self.step())
    }

    /// Writes one output's `row`, as a file has it, into its tile's zeroed `records`.
    pub(crate) fn pack_row(self, row: &[u8], output: usize, records: &mut [u8]) {
        let steps = row.chunks(self.format.bytes_for(self.step()));
        for (bytes, record) in steps.zip(records.chunks_mut(self.record_bytes())) {
            match self.format.bits() {
                4 => self.pack_blocks::<4>(bytes, output, record),
                5 => self.pack_blocks::<5>(bytes, output, record),
                6 => self.pack_blocks::<6>(bytes, output, record),
                8 => self.pack_blocks::<8>(bytes, output, record),
                bits => pack_floats(bytes, bits as usize / 2, output, record),
            }
        }
    }

    fn pack_blocks<const BITS: usize>(self, bytes: &[u8], output: usize, record: &mut [u8]) {
        let (lines, scales) = record.split_at_mut(BITS * LINE);
        let (mut block, mut codes, len) = (Block::EMPTY, [0; STEP], self.format.block_len());
        for (index, bytes) in bytes.chunks(self.format.block_bytes()).enumerate() {
            block.read(self.format, bytes);
            codes[index * len..][..len].copy_from_slice(&block.codes[..len]);
            self.pack_scales(&block, index, output, scales);
        }
        if matches!(self.scales, Scales::Halves | Scales::Bytes) {
            // Centred codes become two's complement.
            codes.iter_mut().for_each(|code| *code ^= 1 << (BITS - 1));
        }
        pack_codes::<BITS>(bytemuck::cast(codes), output, lines);
    }

    /// `index` is the block's place in its step.
    fn pack_scales(self, block: &Block, index: usize, output: usize, scales: &mut [u8]) {
        let (first, second) = scales.split_at_mut(16 * TILE);
        let (own, scale, min) =
            (&mut first[16 * output..][..16], block.scale.to_le_bytes(), block.min.to_le_bytes());
        match self.scales {
            Scales::None => {}
            Scales::Halves => own[2 * index..][..2].copy_from_slice(&scale),
            Scales::HalvesAndMins => {
                own[2 * index..][..2].copy_from_slice(&scale);
                second[16 * output + 2 * index..][..2].copy_from_slice(&min);
            }
            Scales::SixBitsAndMins => {
                own[..4].copy_from_slice([scale, min].as_flattened());
                for (group, (scale, min)) in block.groups.iter().zip(&block.groups[8..]).enumerate()
                {
                    own[4 + group] = scale | (min >> 4) << 6;
                    own[12 + group / 2] |= (min & 15) << (group % 2 * 4);
                }
            }
            Scales::Bytes => {
                own.copy_from_slice(&block.groups.map(|scale| scale ^ 0x80));
                second[2 * output..][..2].copy_from_slice(&scale);
            }
        }
    }
}

/// The reverse of `Codes::operand`. `codes` is `[16 columns][t]`, four to a word.
fn pack_codes<const BITS: usize>(codes: [[u32; 4]; STEP / 16], output: usize, lines: &mut [u8]) {
    let (words, mut above) = (lines.as_chunks_mut::<4>().0, 0);
    for width in [8, 4, 2, 1].into_iter().filter(|width| BITS & width != 0) {
        let (fields, mask) = (8 / width, ((1 << width) - 1) * 0x0101_0101_u32);
        for (sixteen, quads) in codes.iter().enumerate() {
            let operand = 2 * sixteen + output / 8;
            let (word, shift) = (operand / fields, 8 - width - operand % fields * width);
            let lanes =
                &mut words[(above + word / 4) * LINE / 4 + output % 8 * 16 + word % 4..][..13];
            for (t, quad) in quads.iter().enumerate() {
                let field = (u32::from_le(*quad) >> (BITS - above - width) & mask) << shift;
                lanes[4 * t] = (u32::from_le_bytes(lanes[4 * t]) | field).to_le_bytes();
            }
        }
        above += width;
    }
}

/// `quad_bytes` is the size of four values.
fn pack_floats(bytes: &[u8], quad_bytes: usize, output: usize, record: &mut [u8]) {
    for (index, quad) in bytes.chunks(quad_bytes).enumerate() {
        let (sixteen, lane, lower) = (index / 4, output % 8 * 4 + index % 4, output / 8);
        let at = match quad_bytes {
            16 => (2 * sixteen + lower) * LINE + 16 * lane,
            _ => sixteen * LINE + 16 * lane + 8 * lower,
        };
        record[at..][..quad.len()].copy_from_slice(quad);
    }
}
