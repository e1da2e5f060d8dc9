//! Slices of the formats that have a [codebook](crate::codebook).
//!
//! A slice is the indices of its points, lane by lane in one stream of bits, and then a vector of
//! signs if there are any. Even one row is bound by looking the points up, and not by memory.

use std::marker::PhantomData;

use blockdraft_parallel::{Ints, LANES, Simd};

use super::codes::{Codes, Table, Vector};
use crate::Format;
use crate::block::Block;
use crate::codebook::Codebook;

pub(crate) trait Book {
    const BOOK: Codebook;
    /// Each point's codes. Byte `i` has that of weight `i`, below that of weight `i + 4`.
    const WORDS: &[u32];
}

const fn words<const LEN: usize>(book: Codebook) -> [u32; LEN] {
    let (mut words, mut at) = ([0; LEN], 0);
    while at < LEN * book.point_len {
        let (index, weight) = (at / book.point_len, at % book.point_len);
        words[index] |= (book.code(index, weight) as u32) << (weight % 4 * 8 + weight / 4 * 4);
        at += 1;
    }
    words
}

macro_rules! books {
    ($($name:ident => $format:ident),+) => {$(
        pub(crate) struct $name;

        impl Book for $name {
            const BOOK: Codebook = Format::$format.codebook().unwrap();
            const WORDS: &[u32] = {
                static WORDS: [u32; 1 << $name::BOOK.index_bits()] = words($name::BOOK);
                &WORDS
            };
        }
    )+};
}
books!(Iq1 => IQ1_S, Iq2Xxs => IQ2_XXS, Iq2Xs => IQ2_XS, Iq2S => IQ2_S, Iq3Xxs => IQ3_XXS);

pub(crate) struct Points<B>(PhantomData<B>);

impl<B: Book> Points<B> {
    const INDEX_BITS: usize = B::BOOK.index_bits();
    /// A lane's points in a slice.
    const POINTS: usize = 32 / B::BOOK.point_len;
    const INDEX_BYTES: usize = Self::POINTS * LANES * Self::INDEX_BITS / 8;
    const TABLE: Table = Table::new(B::BOOK.levels, Self::UNPACKED_BITS);

    /// The word of the index at this place in the stream.
    #[inline(always)]
    fn word(indices: &[u8], at: usize) -> u32 {
        if Self::INDEX_BITS == 8 {
            return B::WORDS[usize::from(indices[at])].to_le();
        }
        let bit = at * Self::INDEX_BITS;
        let two = u16::from_le_bytes(*indices[bit / 8..].first_chunk().expect("two bytes"));
        B::WORDS[usize::from(two >> (bit % 8)) % B::WORDS.len()].to_le()
    }

    /// The words of one point of each lane.
    #[inline(always)]
    fn words<S: Simd>(s: S, indices: &[u8], point: usize) -> S::I32 {
        // The compiler would not unroll a loop.
        macro_rules! each_lane {
            ($($lane:literal)+) => { [$(Self::word(indices, point * LANES + $lane)),+] };
        }
        s.load_bytes(&bytemuck::cast(each_lane!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)))
    }

    /// The two quads of one run of eight weights.
    #[inline(always)]
    fn quads<S: Simd>(s: S, bytes: &[u8], eight: usize) -> [S::I32; 2] {
        let (indices, signs) = bytes[..Self::BYTES].split_at(Self::INDEX_BYTES);
        let mut codes = if B::BOOK.point_len == 8 {
            Self::words(s, indices, eight)
        } else {
            Self::words(s, indices, 2 * eight) | Self::words(s, indices, 2 * eight + 1) << 4
        };
        if let Some(signs) = signs.first_chunk() {
            let flips = s.splat_int(0x8888_8888_u32 as i32);
            codes = codes | s.load_bytes(signs) << (3 - eight as u32) & flips;
        }
        let nibble = s.splat_int(0x0f0f_0f0f);
        [
            (codes & nibble).look_up(&Self::TABLE.codes),
            (codes >> 4 & nibble).look_up(&Self::TABLE.codes),
        ]
    }
}

impl<B: Book> Codes for Points<B> {
    const BYTES: usize =
        Self::INDEX_BYTES + if B::BOOK.has_signs { size_of::<Vector>() } else { 0 };
    const UNPACKED_BITS: usize = if B::BOOK.has_signs { 7 } else { 5 };

    #[inline(always)]
    fn pack(block: &Block, slice: usize, lane: usize, bytes: &mut [u8]) {
        let (indices, signs) = bytes.split_at_mut(Self::INDEX_BYTES);
        for (point, &index) in
            block.points[slice * Self::POINTS..][..Self::POINTS].iter().enumerate()
        {
            let at = (point * LANES + lane) * Self::INDEX_BITS;
            let [low, high] = (index << (at % 8)).to_le_bytes();
            indices[at / 8] |= low;
            indices[(at + Self::INDEX_BITS - 1) / 8] |= high;
        }
        if B::BOOK.has_signs {
            // A sign lies in the nibble of its code, and each eight weights have a bit of those.
            let spread = |four: u8| (u32::from(four) * 0x0020_4081) & 0x0101_0101;
            let eights = block.signs[4 * slice..][..4].iter();
            let word = eights
                .rfold(0, |word, eight| word << 1 | spread(eight & 15) | spread(eight >> 4) << 4);
            signs.as_chunks_mut().0[lane] = word.to_le_bytes();
        }
    }

    #[inline(always)]
    fn quad<S: Simd>(s: S, bytes: &[u8], quad: usize) -> S::I32 {
        Self::unpack(s, bytes)[quad]
    }

    #[inline(always)]
    fn unpack<S: Simd>(s: S, bytes: &[u8]) -> [S::I32; 8] {
        let ([a, b], [c, d]) = (Self::quads(s, bytes, 0), Self::quads(s, bytes, 1));
        let ([e, f], [g, h]) = (Self::quads(s, bytes, 2), Self::quads(s, bytes, 3));
        [a, b, c, d, e, f, g, h]
    }
}
