//! How stored codes become the bytes that a dot product takes.

use std::marker::PhantomData;

use blockdraft_parallel::{Ints, LANES, Simd};

use crate::block::Block;
use crate::levels::{DOUBLED_E2M1, ODD, UNEVEN};

pub(crate) type Vector = [u8; 4 * LANES];

/// Whole bytes are stored as this architecture's fast dot products take them.
const STORED_FLIP: u8 = if cfg!(target_arch = "aarch64") { 0x80 } else { 0 };

/// What unpacked codes of `bits` bits differ by, in an exclusive or, from unsigned ones. Only those of
/// 8 bits do not fit a signed byte, and flipping their top bit takes their centre off.
pub(crate) const fn sign_flip<S: Simd>(bits: usize) -> u8 {
    if S::SIGNED_CODES && bits == 8 { 0x80 } else { 0 }
}

/// A way to store a *slice*: 32 codes of each of a panel's rows.
pub(crate) trait Codes {
    const BYTES: usize;
    /// The bits of a code as it is multiplied.
    const UNPACKED_BITS: usize;
    /// Whether a quad takes only a few instructions to unpack, and shares none with the others.
    const IS_CHEAP: bool = false;
    /// Writes one row's part of a block's slice into zeroed bytes.
    fn pack(block: &Block, slice: usize, lane: usize, bytes: &mut [u8]);
    /// One of its eight *quads*: vectors whose lanes hold four consecutive codes of one row.
    fn quad<S: Simd>(s: S, bytes: &[u8], quad: usize) -> S::I32;

    /// All eight.
    #[inline(always)]
    fn unpack<S: Simd>(s: S, bytes: &[u8]) -> [S::I32; 8] {
        let mut quads = [s.splat_int(0); 8];
        for (quad, codes) in quads.iter_mut().enumerate() {
            *codes = Self::quad(s, bytes, quad);
        }
        quads
    }
}

/// `BITS` vectors. The first 2, 4 or 8 hold that many low bits of each code, in quad order, and the
/// rest hold the remaining bits likewise.
pub(crate) struct Planes<const BITS: usize, L = Plain>(PhantomData<L>);

impl<const BITS: usize, L> Planes<BITS, L> {
    const LOW_BITS: usize = 1 << BITS.ilog2();
    const HIGH_BITS: usize = BITS - Self::LOW_BITS;
    const FLIP: u8 = if BITS == 8 { STORED_FLIP } else { 0 };

    /// The vector that holds a quad's low bits, and their place in each byte.
    #[inline(always)]
    fn low_place(quad: usize) -> (usize, u32) {
        let bit = quad * Self::LOW_BITS;
        (bit / 8, (bit % 8) as u32)
    }

    /// The same for its high bits.
    #[inline(always)]
    fn high_place(quad: usize) -> (usize, u32) {
        let bit = quad * Self::HIGH_BITS;
        (Self::LOW_BITS + bit / 8, (bit % 8) as u32)
    }
}

impl<const BITS: usize, L: Levels> Codes for Planes<BITS, L> {
    const BYTES: usize = BITS * size_of::<Vector>();
    const UNPACKED_BITS: usize = if let Some(table) = L::TABLE { table.bits } else { BITS };
    const IS_CHEAP: bool = true;

    #[inline(always)]
    fn pack(block: &Block, slice: usize, lane: usize, bytes: &mut [u8]) {
        let mut words = [0; BITS];
        for (quad, &codes) in block.codes[32 * slice..][..32].as_chunks().0.iter().enumerate() {
            let codes = u32::from_le_bytes(codes.map(|code| code ^ Self::FLIP));
            let (word, shift) = Self::low_place(quad);
            words[word] |= (codes & low_bits(Self::LOW_BITS)) << shift;
            if Self::HIGH_BITS > 0 {
                let (word, shift) = Self::high_place(quad);
                words[word] |= (codes >> Self::LOW_BITS & low_bits(Self::HIGH_BITS)) << shift;
            }
        }
        for (vector, word) in bytes.chunks_exact_mut(size_of::<Vector>()).zip(words) {
            vector.as_chunks_mut().0[lane] = word.to_le_bytes();
        }
    }

    #[inline(always)]
    fn quad<S: Simd>(s: S, bytes: &[u8], quad: usize) -> S::I32 {
        let slice: &[Vector] = bytes[..Self::BYTES].as_chunks().0;
        if BITS == 8 {
            let flips = i32::from_le_bytes([Self::FLIP ^ sign_flip::<S>(BITS); 4]);
            return s.load_bytes(&slice[quad]) ^ s.splat_int(flips);
        }
        let (vector, shift) = Self::low_place(quad);
        let mut codes = s.load_bytes(&slice[vector]).byte_field(shift, Self::LOW_BITS as u32);
        if Self::HIGH_BITS > 0 {
            let ((vector, shift), low) = (Self::high_place(quad), Self::LOW_BITS as u32);
            let high = s.load_bytes(&slice[vector]);
            let high = if shift < low { high << (low - shift) } else { high >> (shift - low) };
            codes = codes | high & s.splat_int((low_bits(Self::HIGH_BITS) << low) as i32);
        }
        match &L::TABLE {
            Some(table) => {
                codes.look_up(&table.codes.map(|code| code ^ sign_flip::<S>(table.bits)))
            }
            None => codes,
        }
    }
}

/// A mask for the low `bits` bits of each byte.
const fn low_bits(bits: usize) -> u32 {
    0x0101_0101 * ((1 << bits) - 1)
}

pub(crate) trait Levels {
    /// `None` if codes are multiplied as they are stored.
    const TABLE: Option<Table>;
}

/// Sixteen levels, as centred codes of `bits` bits.
pub(crate) struct Table {
    pub(crate) codes: [u8; 16],
    pub(crate) bits: usize,
}

impl Table {
    pub(crate) const fn new(levels: [i8; 16], bits: usize) -> Table {
        let (mut codes, mut i) = ([0; 16], 0);
        while i < 16 {
            let code = levels[i] as i32 + (1 << (bits - 1));
            assert!(code >> bits == 0, "a level needs more bits");
            codes[i] = code as u8;
            i += 1;
        }
        Table { codes, bits }
    }
}

pub(crate) struct Plain;
pub(crate) struct Uneven;
pub(crate) struct Fp4;
pub(crate) struct Odd;

impl Levels for Plain {
    const TABLE: Option<Table> = None;
}

impl Levels for Uneven {
    const TABLE: Option<Table> = Some(Table::new(UNEVEN, 8));
}

impl Levels for Fp4 {
    const TABLE: Option<Table> = Some(Table::new(DOUBLED_E2M1, 5));
}

impl Levels for Odd {
    const TABLE: Option<Table> = Some(Table::new(ODD, 5));
}
