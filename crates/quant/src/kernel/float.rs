//! Unquantized weights, multiplied in single precision. A panel is `[cols][16]` values.

use blockdraft_parallel::{Floats, LANES, Simd, accumulate, prefetch};
use bytemuck::Pod;

use super::ahead::PREFETCH_BYTES;
use super::{Activation, Input, Kernel};
use crate::Format;

/// Inputs widened at a time, for all rows to share.
const SLAB: usize = 32;

pub(crate) trait Float {
    /// The bytes of 16 values.
    type Vector: Pod;
    fn load<S: Simd>(s: S, vector: &Self::Vector) -> S::F32;
}

pub(crate) struct Single;
pub(crate) struct Half;
pub(crate) struct Bfloat;

impl Float for Single {
    type Vector = [u8; 4 * LANES];
    #[inline(always)]
    fn load<S: Simd>(s: S, vector: &Self::Vector) -> S::F32 {
        blockdraft_parallel::Ints::as_floats(s.load_bytes(vector))
    }
}

impl Float for Half {
    type Vector = [u8; 2 * LANES];
    #[inline(always)]
    fn load<S: Simd>(s: S, vector: &Self::Vector) -> S::F32 {
        s.load_f16(vector)
    }
}

impl Float for Bfloat {
    type Vector = [u8; 2 * LANES];
    #[inline(always)]
    fn load<S: Simd>(s: S, vector: &Self::Vector) -> S::F32 {
        s.load_bf16(vector)
    }
}

impl<F: Float> Kernel for F {
    fn pack(_: Format, row: &[u8], lane: usize, panel: &mut [u8]) {
        let size = size_of::<F::Vector>() / LANES;
        for (value, vector) in row.chunks_exact(size).zip(panel.chunks_exact_mut(size * LANES)) {
            vector[lane * size..][..size].copy_from_slice(value);
        }
    }

    #[inline(always)]
    fn decode<S: Simd>(s: S, panel: &[u8], lane: usize, values: &mut [f32]) {
        for (value, vector) in values.iter_mut().zip(bytemuck::cast_slice(panel)) {
            *value = F::load(s, vector).to_array()[lane];
        }
    }

    fn quantize<S: Simd>(_: S, _: &[f32; 32], _: bool) -> Activation {
        unreachable!("float weights read float inputs")
    }

    #[inline(always)]
    fn multiply<S: Simd>(s: S, panel: &[u8], input: Input<'_>, sums: &mut [[f32; LANES]]) {
        let vectors: &[F::Vector] = bytemuck::cast_slice(panel);
        let mut widened = [[0.0; LANES]; SLAB];
        for (index, slab) in vectors.chunks(SLAB).enumerate() {
            for (wide, vector) in widened.iter_mut().zip(slab) {
                prefetch(vector, PREFETCH_BYTES);
                *wide = F::load(s, vector).to_array();
            }
            let x = (&input.floats[index * SLAB..], vectors.len());
            accumulate(s, sums.len(), (sums, 1), x, &widened[..slab.len()]);
        }
    }
}
