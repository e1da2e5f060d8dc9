//! Quantized weights, multiplied by byte inputs with exact integer dot products.
//!
//! A panel is a run of blocks. A block is its [`Scales`], then a *slice* for each 32 inputs. A
//! slice unpacks to eight *quads*: vectors whose lanes hold four consecutive codes of one row. It is
//! stored as `BITS` vectors. With 8 bits those are the quads. Otherwise vector `i < 4` holds the low
//! nibbles of quads `2i` and `2i + 1`, and the rest hold the remaining bits, in quad order.

use std::marker::PhantomData;

use blockdraft_parallel::{Floats, Ints, LANES, Simd, prefetch};

use super::scales::{Rule, Scales};
use super::{Activation, Input, Kernel, PREFETCH_BYTES};
use crate::Format;
use crate::block::Block;

type Vector = [u8; 4 * LANES];

pub(crate) struct Integer<Sc, const BITS: usize>(PhantomData<Sc>);

impl<Sc: Scales, const BITS: usize> Integer<Sc, BITS> {
    const BLOCK_BYTES: usize = size_of::<Sc>() + Sc::SLICES * BITS * size_of::<Vector>();
    /// The bits of a code above its low nibble.
    const HIGH_BITS: usize = BITS - 4;

    #[inline(always)]
    fn split(block: &[u8]) -> (&Sc, &[[Vector; BITS]]) {
        let (scales, slices) = block.split_at(size_of::<Sc>());
        (bytemuck::from_bytes(scales), slices.as_chunks().0.as_chunks().0)
    }

    /// The vector that holds a quad's high bits, and their place in each byte.
    #[inline(always)]
    fn high_place(quad: usize) -> (usize, u32) {
        let bit = quad * Self::HIGH_BITS;
        (4 + bit / 8, (bit % 8) as u32)
    }

    #[inline(always)]
    fn pack_slice(codes: &[u8; 32]) -> [u32; BITS] {
        let mut words = [0; BITS];
        for (quad, &codes) in codes.as_chunks().0.iter().enumerate() {
            let codes = u32::from_le_bytes(codes);
            if BITS == 8 {
                words[quad] = codes;
                continue;
            }
            words[quad / 2] |= (codes & 0x0f0f_0f0f) << (quad % 2 * 4);
            if Self::HIGH_BITS > 0 {
                let (word, shift) = Self::high_place(quad);
                words[word] |= (codes >> 4 & 0x0f0f_0f0f) << shift;
            }
        }
        words
    }

    #[inline(always)]
    fn unpack_slice<S: Simd>(s: S, slice: &[Vector; BITS]) -> [S::I32; 8] {
        let mut quads = [s.splat_int(0); 8];
        for (quad, codes) in quads.iter_mut().enumerate() {
            if BITS == 8 {
                *codes = s.load_bytes(&slice[quad]);
                continue;
            }
            *codes =
                s.load_bytes(&slice[quad / 2]) >> (quad as u32 % 2 * 4) & s.splat_int(0x0f0f_0f0f);
            if Self::HIGH_BITS > 0 {
                let (vector, shift) = Self::high_place(quad);
                let high = s.load_bytes(&slice[vector]);
                let high = if shift < 4 { high << (4 - shift) } else { high >> (shift - 4) };
                *codes = *codes | high & s.splat_int(0x1010_1010 * ((1 << Self::HIGH_BITS) - 1));
            }
        }
        quads
    }

    /// Adds one slice's products with one row to `sum`.
    #[inline(always)]
    fn add_slice<S: Simd>(
        s: S,
        w: &[S::I32; 8],
        [a, b]: [S::F32; 2],
        x: &Activation,
        sum: S::F32,
    ) -> S::F32 {
        let scale = s.splat(x.scale);
        let start = s.splat_int(if Sc::RULE == Rule::Affine { 0 } else { x.offsets[0] });
        if Sc::RULE == Rule::CentredHalves {
            let first = dot(s, dot(s, start, w, x, [0, 1]), w, x, [2, 3]);
            let second = dot(s, dot(s, s.splat_int(x.offsets[1]), w, x, [4, 5]), w, x, [6, 7]);
            return second.to_floats().mul_add(b, first.to_floats() * a).mul_add(scale, sum);
        }
        // Each group of quads is as long as a 16-bit sum allows: 2 * len * code * 127 < 2^15.
        // For 8 bits, `Activation::new` makes the room.
        let total = match BITS {
            4 => dot(s, start, w, x, [0, 1, 2, 3, 4, 5, 6, 7]),
            5 => dot(s, dot(s, start, w, x, [0, 1, 2, 3]), w, x, [4, 5, 6, 7]),
            _ => {
                let mut total = start;
                for quad in 0..4 {
                    total = dot(s, total, w, x, [quad, quad + 4]);
                }
                total
            }
        };
        let sum = (total.to_floats() * scale).mul_add(a, sum);
        if Sc::RULE == Rule::Affine {
            s.splat_int(x.offsets[0]).as_floats().mul_add(b, sum)
        } else {
            sum
        }
    }
}

#[inline(always)]
fn dot<S: Simd, const N: usize>(
    s: S,
    sum: S::I32,
    w: &[S::I32; 8],
    x: &Activation,
    quads: [usize; N],
) -> S::I32 {
    let (mut unsigned, mut signed) = ([sum; N], [sum; N]);
    for i in 0..N {
        (unsigned[i], signed[i]) = (w[quads[i]], s.splat_int(x.quads[quads[i]]));
    }
    sum.dot_bytes(unsigned, signed)
}

impl<Sc: Scales, const BITS: usize> Kernel for Integer<Sc, BITS> {
    fn pack(format: Format, row: &[u8], lane: usize, panel: &mut [u8]) {
        let mut block = Block::EMPTY;
        for (bytes, packed) in
            row.chunks(format.block_bytes()).zip(panel.chunks_mut(Self::BLOCK_BYTES))
        {
            block.read(format, bytes);
            let (scales, vectors) = packed.split_at_mut(size_of::<Sc>());
            bytemuck::from_bytes_mut::<Sc>(scales).put(lane, &block);
            let slices: &mut [[Vector; BITS]] = vectors.as_chunks_mut().0.as_chunks_mut().0;
            for (slice, codes) in slices.iter_mut().zip(block.codes.as_chunks().0) {
                for (vector, word) in slice.iter_mut().zip(Self::pack_slice(codes)) {
                    vector.as_chunks_mut().0[lane] = word.to_le_bytes();
                }
            }
        }
    }

    #[inline(always)]
    fn decode<S: Simd>(s: S, panel: &[u8], lane: usize, values: &mut [f32]) {
        let centre = (1 << (BITS - 1)) as f32;
        for (block, values) in
            panel.chunks(Self::BLOCK_BYTES).zip(values.chunks_mut(Sc::SLICES * 32))
        {
            let (scales, slices) = Self::split(block);
            for (index, (slice, values)) in slices.iter().zip(values.chunks_mut(32)).enumerate() {
                let [a, b] = scales.get(s, index);
                let (a, b) = (a.to_array()[lane], b.to_array()[lane]);
                for (quad, codes) in Self::unpack_slice(s, slice).into_iter().enumerate() {
                    for (i, code) in codes.to_array()[lane].to_le_bytes().into_iter().enumerate() {
                        values[4 * quad + i] = match Sc::RULE {
                            Rule::Affine => a * f32::from(code) + b,
                            Rule::CentredHalves if quad >= 4 => b * (f32::from(code) - centre),
                            _ => a * (f32::from(code) - centre),
                        };
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn quantize<S: Simd>(s: S, values: &[f32; 32]) -> Activation {
        Activation::new(s, values, Sc::RULE, BITS)
    }

    #[inline(always)]
    fn multiply<S: Simd>(s: S, panel: &[u8], input: Input<'_>, sums: &mut [[f32; LANES]]) {
        let mut inputs = input.quantized;
        for block in panel.chunks_exact(Self::BLOCK_BYTES) {
            let (scales, slices) = Self::split(block);
            for (index, slice) in slices.iter().enumerate() {
                let stride = Self::BLOCK_BYTES / Sc::SLICES;
                for line in 0..stride.div_ceil(64) {
                    prefetch(&block[0], PREFETCH_BYTES + index * stride + line * 64);
                }
                let (quads, scales) = (Self::unpack_slice(s, slice), scales.get(s, index));
                let (rows, rest) = inputs.split_at(sums.len());
                inputs = rest;
                for (sum, x) in sums.iter_mut().zip(rows) {
                    *sum = Self::add_slice(s, &quads, scales, x, s.load(sum)).to_array();
                }
            }
        }
    }
}
