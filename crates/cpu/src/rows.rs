//! Kernels that work along one row.

use blockdraft_backend::{Norm, host};
use blockdraft_parallel::{Floats, LANES, Simd, exp};

use crate::Cpu;

#[inline(always)]
pub(crate) fn normalise<S: Simd>(s: S, x: &mut [f32], norm: &Norm<Cpu>) {
    assert_eq!(x.len(), norm.gain.len(), "a gain for each channel");
    let (vectors, tail) = x.as_chunks::<LANES>();
    let mut squares = s.splat(0.0);
    for vector in vectors {
        squares = s.load(vector).mul_add(s.load(vector), squares);
    }
    let total = squares.sum() + tail.iter().map(|x| x * x).sum::<f32>();
    let scale = 1.0 / (total / x.len() as f32 + norm.epsilon).sqrt();
    for (x, gain) in x.iter_mut().zip(&norm.gain) {
        *x = *x * scale * gain;
    }
}

#[inline(always)]
pub(crate) fn norm_rope<S: Simd>(
    s: S,
    row: &mut [f32],
    head_dim: usize,
    norm: Option<&Norm<Cpu>>,
    angles: &[f32],
) {
    for head in row.chunks_exact_mut(head_dim) {
        if let Some(norm) = norm {
            normalise(s, head, norm);
        }
        host::rotate(head, angles);
    }
}

#[inline(always)]
pub(crate) fn scale_logits<S: Simd>(s: S, row: &mut [f32], scale: f32, cap: Option<f32>) {
    let Some(cap) = cap else { return row.iter_mut().for_each(|logit| *logit *= scale) };
    let (vectors, tail) = row.as_chunks_mut::<LANES>();
    let mut last = [0.0; LANES];
    last[..tail.len()].copy_from_slice(tail);
    for vector in vectors.iter_mut().chain([&mut last]) {
        // tanh(x) = 1 - 2 / (e^2x + 1)
        let power = exp(s, s.load(vector) * s.splat(2.0 * scale / cap));
        *vector = (s.splat(cap) - s.splat(2.0 * cap) / (power + s.splat(1.0))).to_array();
    }
    tail.copy_from_slice(&last[..tail.len()]);
}
