//! The scales of one block of each of a panel's 16 rows, lane by lane.

use blockdraft_parallel::{Ints, LANES, Simd};
use bytemuck::{Pod, Zeroable};
use half::f16;

use crate::block::Block;

/// How a slice's two vectors `[a, b]` turn its codes into weights.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rule {
    /// `a * (code - centre)`.
    Centred,
    /// `a * code + b`.
    Affine,
    /// `a * (code - centre)` for the first 16 inputs, and the same with `b` for the rest.
    CentredHalves,
}

pub(crate) trait Scales: Pod {
    /// Slices of 32 inputs in a block.
    const SLICES: usize;
    const RULE: Rule;
    fn put(&mut self, lane: usize, block: &Block);
    fn get<S: Simd>(&self, s: S, slice: usize) -> [S::F32; 2];
}

type Halves = [u8; 2 * LANES];

fn put_half(halves: &mut Halves, lane: usize, value: f16) {
    halves.as_chunks_mut().0[lane] = value.to_le_bytes();
}

/// Q8_0, Q4_0 and Q5_0.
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
    /// Per lane, the low four bits of the eight scales; then of the eight minimums.
    low_bits: [[u8; 4 * LANES]; 2],
    /// Per lane, the top two bits of all sixteen.
    high_bits: [u8; 4 * LANES],
}

impl AffineGroups {
    #[inline(always)]
    fn steps<S: Simd>(&self, s: S, side: usize, slice: u32) -> S::F32 {
        let low = s.load_bytes(&self.low_bits[side]) >> (4 * slice) & s.splat_int(0xf);
        let high = s.load_bytes(&self.high_bits) >> (16 * side as u32 + 2 * slice) & s.splat_int(3);
        (low | high << 4).to_floats()
    }
}

impl Scales for AffineGroups {
    const SLICES: usize = 8;
    const RULE: Rule = Rule::Affine;

    fn put(&mut self, lane: usize, block: &Block) {
        put_half(&mut self.scale, lane, block.scale);
        put_half(&mut self.negated_min, lane, -block.min);
        for (i, group) in block.groups.iter().enumerate() {
            self.low_bits[i / 8][4 * lane + i % 8 / 2] |= (group & 0xf) << (i % 2 * 4);
            self.high_bits[4 * lane + i / 4] |= (group >> 4) << (i % 4 * 2);
        }
    }

    #[inline(always)]
    fn get<S: Simd>(&self, s: S, slice: usize) -> [S::F32; 2] {
        [
            s.load_f16(&self.scale) * self.steps(s, 0, slice as u32),
            s.load_f16(&self.negated_min) * self.steps(s, 1, slice as u32),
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
