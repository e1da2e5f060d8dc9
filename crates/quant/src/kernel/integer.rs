//! Quantized weights, multiplied by byte inputs with exact integer dot products.
//!
//! A panel is a run of blocks. A block is its [`Scales`], then a slice of [`Codes`] for each 32 inputs.
//!
//! One row is bound by memory. With AVX2, eight are bound by its byte multiplies.

use std::marker::PhantomData;

use blockdraft_parallel::{Floats, Ints, LANES, Simd};

use super::ahead::Ahead;
use super::codes::{Codes, sign_flip};
use super::pairs;
use super::scales::{Rule, Scales};
use super::slice::{self, Factors, Stored, Weights};
use super::{Activation, Input, Kernel};
use crate::Format;
use crate::block::Block;

/// Fewer rows than this unpack a slice again for each tile, which is quicker than storing it.
const ROWS_TO_UNPACK_FOR: usize = 18;

/// Some rows' inputs for one slice, and their sums.
type Rows<'a> = (&'a [Activation], &'a mut [[f32; LANES]]);

pub(crate) struct Integer<Sc, C>(PhantomData<(Sc, C)>);

impl<Sc: Scales, C: Codes> Integer<Sc, C> {
    const BLOCK_BYTES: usize = size_of::<Sc>() + Sc::SLICES * C::BYTES;

    /// Whether rows go in tiles of several sizes. AVX2 cannot hold a slice in its registers, so its speed
    /// depends on how many rows share each load of one. Codes that are dear to unpack gain little.
    const fn is_tiled<S: Simd>() -> bool {
        S::NARROW_SUMS && C::IS_CHEAP
    }

    #[inline(always)]
    fn split(block: &[u8]) -> (&Sc, &[u8]) {
        let (scales, slices) = block.split_at(size_of::<Sc>());
        (bytemuck::from_bytes(scales), slices)
    }

    /// A [slice](Self::slice), after prefetching what lies `ahead`.
    #[inline(always)]
    fn read_slice<'a, S: Simd>(
        s: S,
        block: &'a [u8],
        index: usize,
        ahead: &mut Ahead<'_>,
    ) -> Stored<'a, S, C> {
        ahead.fetch(Self::BLOCK_BYTES / Sc::SLICES);
        Self::slice(s, block, index)
    }

    /// The slice of a block with this index.
    #[inline(always)]
    fn slice<S: Simd>(s: S, block: &[u8], index: usize) -> Stored<'_, S, C> {
        let (scales, slices) = Self::split(block);
        let factors = Factors { scales: scales.get(s, index), mins: scales.mins(s, index) };
        Stored { bytes: &slices[index * C::BYTES..][..C::BYTES], factors, codes: PhantomData }
    }

    /// Adds a slice's products with `R` rows at a time, and returns the rows that are left.
    #[inline(always)]
    fn add_tiles<'a, S: Simd, const R: usize>(
        s: S,
        w: &impl Weights<S, R>,
        (rows, sums): Rows<'a>,
    ) -> Rows<'a> {
        let ((tiles, rest), (tile_sums, rest_sums)) = (rows.as_chunks(), sums.as_chunks_mut());
        for (x, sums) in tiles.iter().zip(tile_sums) {
            slice::add::<S, Sc, C, R>(s, w, x.each_ref(), sums.each_mut());
        }
        (rest, rest_sums)
    }

    /// A whole panel by `R` rows, whose sums and weights stay in registers as far as there are any.
    #[inline(always)]
    fn multiply_few<S: Simd, const R: usize>(
        s: S,
        panel: &[u8],
        input: Input<'_>,
        sums: &mut [[f32; LANES]],
    ) {
        let sums: &mut [_; R] = sums.as_mut_array().expect("a sum for each row");
        let (mut held, mut ahead) = (*sums, Ahead::alone(panel, input.in_streams));
        let inputs = input.quantized.as_chunks::<R>().0.chunks_exact(Sc::SLICES);
        for (block, inputs) in panel.chunks_exact(Self::BLOCK_BYTES).zip(inputs) {
            for (index, x) in inputs.iter().enumerate() {
                let w = Self::read_slice(s, block, index, &mut ahead);
                slice::add::<S, Sc, C, R>(s, &w, x.each_ref(), held.each_mut());
            }
        }
        *sums = held;
    }

    /// A whole panel by rows that are in [pairs].
    #[inline(always)]
    fn multiply_paired<S: Simd>(s: S, panel: &[u8], input: Input<'_>, sums: &mut [[f32; LANES]]) {
        let mut inputs = input.quantized.chunks_exact(sums.len());
        let (paired_sums, odd_sum) = sums.as_chunks_mut();
        pairs::join_sums(s, paired_sums);
        for block in panel.chunks_exact(Self::BLOCK_BYTES) {
            for (index, rows) in (0..Sc::SLICES).zip(&mut inputs) {
                let (paired, odd) = rows.as_chunks::<2>();
                let paired = bytemuck::cast_slice(paired);
                // Each use reads the slice afresh, so that only its own part is ever held.
                pairs::add::<S, Sc, C, 0>(
                    s,
                    &Self::slice(s, block, index).unpack(s),
                    paired,
                    paired_sums,
                );
                pairs::add::<S, Sc, C, 1>(
                    s,
                    &Self::slice(s, block, index).unpack(s),
                    paired,
                    paired_sums,
                );
                if let ([x], [sum]) = (odd, &mut *odd_sum) {
                    slice::add::<S, Sc, C, 1>(
                        s,
                        &Self::slice(s, block, index).unpack(s),
                        [x],
                        [sum],
                    );
                }
            }
        }
        pairs::part_sums(s, paired_sums);
    }
}

impl<Sc: Scales, C: Codes> Kernel for Integer<Sc, C> {
    fn pack(format: Format, row: &[u8], lane: usize, panel: &mut [u8]) {
        let mut block = Block::EMPTY;
        for (bytes, packed) in
            row.chunks(format.block_bytes()).zip(panel.chunks_mut(Self::BLOCK_BYTES))
        {
            block.read(format, bytes);
            let (scales, vectors) = packed.split_at_mut(size_of::<Sc>());
            bytemuck::from_bytes_mut::<Sc>(scales).put(lane, &block);
            for (slice, bytes) in vectors.chunks_exact_mut(C::BYTES).enumerate() {
                C::pack(&block, slice, lane, bytes);
            }
        }
    }

    #[inline(always)]
    fn decode<S: Simd>(s: S, panel: &[u8], lane: usize, values: &mut [f32]) {
        let centre = (1 << (C::UNPACKED_BITS - 1)) as f32;
        for (block, values) in
            panel.chunks(Self::BLOCK_BYTES).zip(values.chunks_mut(Sc::SLICES * 32))
        {
            let (scales, slices) = Self::split(block);
            for (index, (slice, values)) in
                slices.chunks(C::BYTES).zip(values.chunks_mut(32)).enumerate()
            {
                let [a, b] = scales.get(s, index).map(|scales| scales.to_array()[lane]);
                let mins = scales.mins(s, index).map(|mins| mins.to_array()[lane]);
                for (quad, codes) in C::unpack(s, slice).into_iter().enumerate() {
                    for (i, code) in codes.to_array()[lane].to_le_bytes().into_iter().enumerate() {
                        let code = code ^ sign_flip::<S>(C::UNPACKED_BITS);
                        values[4 * quad + i] = match Sc::RULE {
                            Rule::Affine => a * f32::from(code) + b,
                            Rule::AffineHalves => {
                                [a, b][quad / 4] * f32::from(code) + mins[quad / 4]
                            }
                            Rule::CentredHalves if quad >= 4 => b * (f32::from(code) - centre),
                            _ => a * (f32::from(code) - centre),
                        };
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn quantize<S: Simd>(s: S, values: &[f32; 32], by_nibbles: bool) -> Activation {
        Activation::new(s, values, (Sc::RULE, C::UNPACKED_BITS), by_nibbles)
    }

    fn makes_room<S: Simd>(_: S) -> bool {
        Activation::makes_room::<S>(C::UNPACKED_BITS)
    }

    #[inline(always)]
    fn multiply_by_nibbles<S: Simd>(
        s: S,
        panel: &[u8],
        input: Input<'_>,
        sums: &mut [[f32; LANES]],
    ) {
        assert!(const { Activation::makes_room::<S>(C::UNPACKED_BITS) });
        let mut inputs = input.quantized.chunks_exact(sums.len());
        let mut ahead = Ahead::alone(panel, input.in_streams);
        for block in panel.chunks_exact(Self::BLOCK_BYTES) {
            for (index, rows) in (0..Sc::SLICES).zip(&mut inputs) {
                let w = Self::read_slice(s, block, index, &mut ahead).unpack(s);
                slice::add_by_nibbles(s, w, rows, sums);
            }
        }
    }

    #[inline(always)]
    fn multiply<S: Simd>(s: S, panel: &[u8], input: Input<'_>, sums: &mut [[f32; LANES]]) {
        if S::PAIRS_ROWS {
            return match sums.len() {
                1 if C::IS_CHEAP => Self::multiply_few::<S, 1>(s, panel, input, sums),
                _ => Self::multiply_paired(s, panel, input, sums),
            };
        }
        if const { Self::is_tiled::<S>() } {
            match sums.len() {
                1 => return Self::multiply_few::<S, 1>(s, panel, input, sums),
                2 => return Self::multiply_few::<S, 2>(s, panel, input, sums),
                3 => return Self::multiply_few::<S, 3>(s, panel, input, sums),
                _ => {}
            }
        }
        let mut inputs = input.quantized;
        let mut ahead = Ahead::alone(panel, input.in_streams);
        for block in panel.chunks_exact(Self::BLOCK_BYTES) {
            for index in 0..Sc::SLICES {
                let w = Self::read_slice(s, block, index, &mut ahead);
                let mut rows =
                    (inputs.split_off(..sums.len()).expect("inputs for each row"), &mut *sums);
                if const { !Self::is_tiled::<S>() } {
                    let w = w.unpack(s);
                    Self::add_tiles::<S, 1>(s, &w, Self::add_tiles::<S, 2>(s, &w, rows));
                } else {
                    // Whole bytes need no unpacking.
                    if const { C::BYTES < 32 * LANES } && rows.0.len() >= ROWS_TO_UNPACK_FOR {
                        rows = Self::add_tiles::<S, 6>(s, &w.unpack(s), rows);
                    }
                    rows = Self::add_tiles::<S, 2>(s, &w, Self::add_tiles::<S, 4>(s, &w, rows));
                    Self::add_tiles::<S, 1>(s, &w, rows);
                }
            }
        }
    }

    #[inline(always)]
    fn multiply_pair<S: Simd>(
        s: S,
        [left, right]: [&[u8]; 2],
        input: Input<'_>,
        [left_sums, right_sums]: [&mut [[f32; LANES]]; 2],
    ) {
        let mut inputs = input.quantized;
        let [mut left_ahead, mut right_ahead] = [left, right].map(Ahead::in_pair);
        let blocks =
            left.chunks_exact(Self::BLOCK_BYTES).zip(right.chunks_exact(Self::BLOCK_BYTES));
        for (left, right) in blocks {
            for index in 0..Sc::SLICES {
                let w = [
                    Self::read_slice(s, left, index, &mut left_ahead).unpack(s),
                    Self::read_slice(s, right, index, &mut right_ahead).unpack(s),
                ];
                let rows = &inputs[..left_sums.len()];
                inputs = &inputs[left_sums.len()..];
                for ((x, left_sum), right_sum) in
                    rows.iter().zip(&mut *left_sums).zip(&mut *right_sums)
                {
                    slice::add::<S, Sc, C, 2>(s, &w, [x, x], [left_sum, right_sum]);
                }
            }
        }
    }
}
