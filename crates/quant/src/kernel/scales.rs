//! The scales of one block of each of a panel's 16 rows, lane by lane.

use blockdraft_parallel::{Floats, Ints, LANES, Simd};
use bytemuck::{Pod, Zeroable};
use half::f16;

use crate::block::{Block, SIX_BIT_ZERO};

/// How a slice's two vectors `[a, b]` turn its codes into weights.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rule {
    /// `a * (code - centre)`.
    Centred,
    /// `a * code + b`.
    Affine,
    /// `a * (code - centre)` for the first 16 inputs, and the same with `b` for the rest.
    CentredHalves,
    /// `a * code` for the first 16 inputs and `b * code` for the rest, plus a minimum for each.
    AffineHalves,
}

impl Rule {
    pub(crate) const fn is_halved(self) -> bool {
        matches!(self, Rule::CentredHalves | Rule::AffineHalves)
    }
}

pub(crate) trait Scales: Pod {
    /// Slices of 32 inputs in a block.
    const SLICES: usize;
    const RULE: Rule;
    fn put(&mut self, lane: usize, block: &Block);
    fn get<S: Simd>(&self, s: S, slice: usize) -> [S::F32; 2];

    /// The minimums of `Rule::AffineHalves`.
    #[inline(always)]
    fn mins<S: Simd>(&self, s: S, _slice: usize) -> [S::F32; 2] {
        [s.splat(0.0); 2]
    }
}

type Halves = [u8; 2 * LANES];
/// A little-endian word for each lane.
type Words = [u8; 4 * LANES];

fn put_half(halves: &mut Halves, lane: usize, value: f16) {
    halves.as_chunks_mut().0[lane] = value.to_le_bytes();
}

/// Q8_0, Q4_0, Q5_0 and IQ4_NL.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Centred {
    scale: Halves,
}

impl Scales for Centred {
    const SLICES: usize = 1;
    const RULE: Rule = Rule::Centred;

    fn put(&mut self, lane: usize, block: &Block) {
        put_half(&mut self.scale, lane, block.scale);
    }

    #[inline(always)]
    fn get<S: Simd>(&self, s: S, _: usize) -> [S::F32; 2] {
        [s.load_f16(&self.scale); 2]
    }
}

/// Q4_1 and Q5_1.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Affine {
    scale: Halves,
    min: Halves,
}

impl Scales for Affine {
    const SLICES: usize = 1;
    const RULE: Rule = Rule::Affine;

    fn put(&mut self, lane: usize, block: &Block) {
        put_half(&mut self.scale, lane, block.scale);
        put_half(&mut self.min, lane, block.min);
    }

    #[inline(always)]
    fn get<S: Simd>(&self, s: S, _: usize) -> [S::F32; 2] {
        [s.load_f16(&self.scale), s.load_f16(&self.min)]
    }
}

/// Q4_K and Q5_K.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct AffineGroups {
    scale: Halves,
    negated_min: Halves,
    /// The eight scales and then the eight minimums, of six bits each. A word has five, so that most
    /// take one shift and one mask, and its top two bits are a third of the last.
    steps: [Words; 3],
}

impl AffineGroups {
    #[inline(always)]
    fn steps<S: Simd>(&self, s: S, index: usize) -> S::F32 {
        const PLACES: [(usize, u32); 15] = {
            let (mut places, mut index) = ([(0, 0); 15], 0);
            while index < 15 {
                places[index] = (index / 5, index as u32 % 5 * 6);
                index += 1;
            }
            places
        };
        if let Some(&(word, shift)) = PLACES.get(index) {
            // The remainder changes nothing, but spares a test for a shift past the word.
            return (s.load_bytes(&self.steps[word]) >> (shift % 32) & s.splat_int(63)).to_floats();
        }
        let [low, middle, high] = &self.steps;
        let upper = s.load_bytes(high) >> 30 << 2 | s.load_bytes(middle) >> 30;
        (upper << 2 | s.load_bytes(low) >> 30).to_floats()
    }
}

impl Scales for AffineGroups {
    const SLICES: usize = 8;
    const RULE: Rule = Rule::Affine;

    fn put(&mut self, lane: usize, block: &Block) {
        put_half(&mut self.scale, lane, block.scale);
        put_half(&mut self.negated_min, lane, -block.min);
        for (index, (words, five)) in self.steps.iter_mut().zip(block.groups.chunks(5)).enumerate()
        {
            let third = u32::from(block.groups[15] >> (2 * index) & 3);
            let word = five.iter().rev().fold(third, |word, &own| word << 6 | u32::from(own));
            words.as_chunks_mut().0[lane] = word.to_le_bytes();
        }
    }

    #[inline(always)]
    fn get<S: Simd>(&self, s: S, slice: usize) -> [S::F32; 2] {
        [
            s.load_f16(&self.scale) * self.steps(s, slice),
            s.load_f16(&self.negated_min) * self.steps(s, 8 + slice),
        ]
    }
}

/// Q6_K.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct CentredGroups {
    scale: Halves,
    steps: [[u8; LANES]; 16],
}

impl Scales for CentredGroups {
    const SLICES: usize = 8;
    const RULE: Rule = Rule::CentredHalves;

    fn put(&mut self, lane: usize, block: &Block) {
        put_half(&mut self.scale, lane, block.scale);
        for (steps, &group) in self.steps.iter_mut().zip(&block.groups) {
            steps[lane] = group;
        }
    }

    #[inline(always)]
    fn get<S: Simd>(&self, s: S, slice: usize) -> [S::F32; 2] {
        let scale = s.load_f16(&self.scale);
        [scale * s.load_i8(&self.steps[2 * slice]), scale * s.load_i8(&self.steps[2 * slice + 1])]
    }
}

/// Sets field `index` of a lane, in zeroed words that are cut into fields of `bits` bits.
fn put_field(words: &mut [Words], lane: usize, bits: usize, index: usize, value: u8) {
    let at = index * bits;
    words[at / 32][4 * lane + at % 32 / 8] |= value << (at % 8);
}

#[inline(always)]
fn field<S: Simd>(s: S, words: &[Words], bits: usize, index: usize) -> S::I32 {
    let at = index * bits;
    s.load_bytes(&words[at / 32]) >> (at % 32) as u32 & s.splat_int((1 << bits) - 1)
}

/// Q2_K.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct NibbleGroups {
    scale: Halves,
    negated_min: Halves,
    /// Nibbles: each group's scale, then its minimum.
    steps: [Words; 4],
}

impl NibbleGroups {
    #[inline(always)]
    fn scaled<S: Simd>(&self, s: S, by: &Halves, first: usize) -> [S::F32; 2] {
        let by = s.load_f16(by);
        [
            by * field(s, &self.steps, 4, first).to_floats(),
            by * field(s, &self.steps, 4, first + 2).to_floats(),
        ]
    }
}

impl Scales for NibbleGroups {
    const SLICES: usize = 8;
    const RULE: Rule = Rule::AffineHalves;

    fn put(&mut self, lane: usize, block: &Block) {
        put_half(&mut self.scale, lane, block.scale);
        put_half(&mut self.negated_min, lane, -block.min);
        for (i, &group) in block.groups.iter().enumerate() {
            put_field(&mut self.steps, lane, 8, i, group);
        }
    }

    #[inline(always)]
    fn get<S: Simd>(&self, s: S, slice: usize) -> [S::F32; 2] {
        self.scaled(s, &self.scale, 4 * slice)
    }

    #[inline(always)]
    fn mins<S: Simd>(&self, s: S, slice: usize) -> [S::F32; 2] {
        self.scaled(s, &self.negated_min, 4 * slice + 1)
    }
}

#[inline(always)]
fn signed_steps<S: Simd>(s: S, low: S::I32, high: S::I32) -> S::F32 {
    ((low | high << 4) + s.splat_int(-i32::from(SIX_BIT_ZERO))).to_floats()
}

/// Q3_K.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SixBitsPer16 {
    scale: Halves,
    low_bits: [Words; 2],
    high_bits: [Words; 1],
}

impl SixBitsPer16 {
    #[inline(always)]
    fn steps<S: Simd>(&self, s: S, group: usize) -> S::F32 {
        signed_steps(s, field(s, &self.low_bits, 4, group), field(s, &self.high_bits, 2, group))
    }
}

impl Scales for SixBitsPer16 {
    const SLICES: usize = 8;
    const RULE: Rule = Rule::CentredHalves;

    fn put(&mut self, lane: usize, block: &Block) {
        put_half(&mut self.scale, lane, block.scale);
        for (i, group) in block.groups.iter().enumerate() {
            put_field(&mut self.low_bits, lane, 4, i, group & 15);
            put_field(&mut self.high_bits, lane, 2, i, group >> 4);
        }
    }

    #[inline(always)]
    fn get<S: Simd>(&self, s: S, slice: usize) -> [S::F32; 2] {
        let scale = s.load_f16(&self.scale);
        [scale * self.steps(s, 2 * slice), scale * self.steps(s, 2 * slice + 1)]
    }
}

/// IQ3_S and IQ4_XS.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SixBitsPer32 {
    scale: Halves,
    low_bits: [Words; 1],
    high_bits: [[u8; LANES]; 2],
}

impl Scales for SixBitsPer32 {
    const SLICES: usize = 8;
    const RULE: Rule = Rule::Centred;

    fn put(&mut self, lane: usize, block: &Block) {
        put_half(&mut self.scale, lane, block.scale);
        for (i, group) in block.groups[..8].iter().enumerate() {
            put_field(&mut self.low_bits, lane, 4, i, group & 15);
            self.high_bits[i / 4][lane] |= (group >> 4) << (i % 4 * 2);
        }
    }

    #[inline(always)]
    fn get<S: Simd>(&self, s: S, slice: usize) -> [S::F32; 2] {
        let high = s.load_i8(&self.high_bits[slice / 4]).round();
        let high = high >> (slice % 4 * 2) as u32 & s.splat_int(3);
        [s.load_f16(&self.scale) * signed_steps(s, field(s, &self.low_bits, 4, slice), high); 2]
    }
}

/// The formats with a codebook. A slice has `GROUPS` groups, and levels are `PARTS` times too large.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub(crate) struct OddSteps<const GROUPS: usize, const PARTS: usize> {
    scale: Halves,
    nibbles: [Words; GROUPS],
}

// SAFETY: its fields are arrays of bytes, so it has no padding and any bits are valid.
unsafe impl<const GROUPS: usize, const PARTS: usize> Pod for OddSteps<GROUPS, PARTS> {}

impl<const GROUPS: usize, const PARTS: usize> Scales for OddSteps<GROUPS, PARTS> {
    const SLICES: usize = 8;
    const RULE: Rule = if GROUPS == 1 { Rule::Centred } else { Rule::CentredHalves };

    fn put(&mut self, lane: usize, block: &Block) {
        put_half(&mut self.scale, lane, block.scale);
        for (i, &steps) in block.groups[..8 * GROUPS].iter().enumerate() {
            put_field(&mut self.nibbles[i % GROUPS..], lane, 4, i / GROUPS, steps);
        }
    }

    #[inline(always)]
    fn get<S: Simd>(&self, s: S, slice: usize) -> [S::F32; 2] {
        let step = s.load_f16(&self.scale) * s.splat(1.0 / PARTS as f32);
        let first = field(s, &self.nibbles, 4, slice).to_floats();
        let last = field(s, &self.nibbles[GROUPS - 1..], 4, slice).to_floats();
        [first.mul_add(step + step, step), last.mul_add(step + step, step)]
    }
}

/// MXFP4.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Exponents([u8; LANES]);

impl Scales for Exponents {
    const SLICES: usize = 1;
    const RULE: Rule = Rule::Centred;

    fn put(&mut self, lane: usize, block: &Block) {
        self.0[lane] = block.groups[0];
    }

    #[inline(always)]
    fn get<S: Simd>(&self, s: S, _: usize) -> [S::F32; 2] {
        let exponents = s.load_i8(&self.0).round() & s.splat_int(0xff);
        [(exponents << 23).as_floats() * s.splat(0.5); 2]
    }
}

/// NVFP4.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ByteFloats([Words; 1]);

impl ByteFloats {
    /// `halved_e4m3`, without passing through subnormal floats, which are slow.
    #[inline(always)]
    fn halved<S: Simd>(&self, s: S, group: usize) -> S::F32 {
        let normal = ((field(s, &self.0, 8, group) << 20) + s.splat_int(119 << 23)).as_floats();
        // Exponent 0 has no leading one. Only there is the second value the smaller.
        normal.min(normal.mul_add(s.splat(2.0), s.splat(-1.0 / 128.0)))
    }
}

impl Scales for ByteFloats {
    const SLICES: usize = 2;
    const RULE: Rule = Rule::CentredHalves;

    fn put(&mut self, lane: usize, block: &Block) {
        self.0[0][4 * lane..][..4].copy_from_slice(&block.groups[..4]);
    }

    #[inline(always)]
    fn get<S: Simd>(&self, s: S, slice: usize) -> [S::F32; 2] {
        [self.halved(s, 2 * slice), self.halved(s, 2 * slice + 1)]
    }
}
