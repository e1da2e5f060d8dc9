//! Kernels that work along one row.

use blockdraft_backend::{Activation, Norm};
use blockdraft_parallel::{Floats, LANES, Simd, exp};

use crate::{Cpu, light};

#[inline(always)]
pub(crate) fn normalise<S: Simd>(s: S, x: &mut [f32], norm: &Norm<Cpu>) {
    normalise_with(s, x, &norm.gain, norm.epsilon);
}

#[inline(always)]
pub(crate) fn normalise_with<S: Simd>(s: S, x: &mut [f32], gains: &[f32], epsilon: f32) {
    assert_eq!(x.len(), gains.len(), "a gain for each channel");
    let (vectors, tail) = x.as_chunks::<LANES>();
    let mut squares = s.splat(0.0);
    for vector in vectors {
        squares = s.load(vector).mul_add(s.load(vector), squares);
    }
    let total = squares.sum() + tail.iter().map(|x| x * x).sum::<f32>();
    let scale = 1.0 / (total / x.len() as f32 + epsilon).sqrt();
    for (x, gain) in x.iter_mut().zip(gains) {
        *x = *x * scale * gain;
    }
}

#[inline(always)]
pub(crate) fn layer_norm<S: Simd>(s: S, x: &mut [f32], norm: &Norm<Cpu>, bias: &[f32]) {
    let (vectors, tail) = x.as_chunks::<LANES>();
    let mut sums = s.splat(0.0);
    for vector in vectors {
        sums = sums + s.load(vector);
    }
    let mean = (sums.sum() + tail.iter().sum::<f32>()) / x.len() as f32;
    x.iter_mut().for_each(|x| *x -= mean);
    normalise(s, x, norm);
    add_bias(s, x, bias, Activation::Identity);
}

#[inline(always)]
pub(crate) fn add_bias<S: Simd>(s: S, row: &mut [f32], bias: &[f32], activation: Activation) {
    assert_eq!(row.len(), bias.len(), "a bias for each channel");
    row.iter_mut().zip(bias).for_each(|(x, bias)| *x += bias);
    if activation != Activation::Identity {
        let (vectors, tail) = row.as_chunks_mut::<LANES>();
        let mut last = [0.0; LANES];
        last[..tail.len()].copy_from_slice(tail);
        for vector in vectors.iter_mut().chain([&mut last]) {
            let x = s.load(vector);
            let y = match activation {
                Activation::Identity => x,
                Activation::Gelu => gelu(s, x),
                Activation::GeluTanh => gelu_tanh(s, x),
                Activation::Silu => x * sigmoid(s, x),
            };
            *vector = y.to_array();
        }
        tail.copy_from_slice(&last[..tail.len()]);
    }
}

/// `max(x, 0) - |x| erfc(|x| / √2) / 2`, with erfc to 1.5e-7 by Abramowitz and Stegun's 7.1.26.
#[inline(always)]
fn gelu<S: Simd>(s: S, x: S::F32) -> S::F32 {
    let (zero, one) = (s.splat(0.0), s.splat(1.0));
    // Past this the tail is below 1e-21, and soon after it would be slow subnormal arithmetic.
    let magnitude = s.splat(10.0).min((zero - x).max(x));
    let z = magnitude * s.splat(std::f32::consts::FRAC_1_SQRT_2);
    let t = one / z.mul_add(s.splat(0.327_591_1), one);
    let mut series = zero;
    for factor in [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = (series + s.splat(factor)) * t;
    }
    zero.max(x) - s.splat(0.5) * magnitude * series * exp(s, zero - z * z)
}

/// `(1 + tanh(y)) / 2` is `sigmoid(2y)`.
#[inline(always)]
fn gelu_tanh<S: Simd>(s: S, x: S::F32) -> S::F32 {
    x * sigmoid(s, x * (x * x).mul_add(s.splat(0.071_354_82), s.splat(1.595_769)))
}

#[inline(always)]
pub(crate) fn sigmoid<S: Simd>(s: S, x: S::F32) -> S::F32 {
    // Past this it is within 1e-21 of its limit.
    let near = s.splat(50.0).min(s.splat(-50.0).max(x));
    s.splat(1.0) / (s.splat(1.0) + exp(s, s.splat(0.0) - near))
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
        light::rotate(head, angles);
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
