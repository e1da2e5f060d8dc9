//! Operations along rows.

use super::math::{rms_norm, silu};
use super::{Buffer, Reference};
use crate::{Activation, Convolution, Layout, Norm, Rotation};

pub(super) fn layer_norm(x: &[f32], norm: &Norm<Reference>, bias: &[f32]) -> Vec<f32> {
    let mean = x.iter().map(|&x| f64::from(x)).sum::<f64>() / x.len() as f64;
    let centred = Vec::from_iter(x.iter().map(|x| x - mean as f32));
    add_bias(&rms_norm(&centred, norm), bias, Activation::Identity)
}

pub(super) fn add_bias(x: &[f32], bias: &[f32], activation: Activation) -> Vec<f32> {
    assert_eq!(x.len(), bias.len(), "a bias for each channel");
    let activate = |x: f32| match activation {
        Activation::Identity => x,
        Activation::Gelu => x * ((1.0 + libm::erff(x * std::f32::consts::FRAC_1_SQRT_2)) / 2.0),
        Activation::Silu => silu(x),
        Activation::GeluTanh => {
            let inner = (2.0 / std::f32::consts::PI).sqrt() * (x + 0.044_715 * x.powi(3));
            x * ((1.0 + inner.tanh()) / 2.0)
        }
    };
    x.iter().zip(bias).map(|(x, bias)| activate(x + bias)).collect()
}

/// The cosines and then the sines of one node.
pub(super) fn angles_at(place: [usize; 3], rotation: &Rotation<Reference>) -> Vec<f32> {
    let parts = &rotation.frequencies;
    let pairs = parts.len() / 2;
    let frequency = |pair: usize| f64::from(parts[pair]) + f64::from(parts[pairs + pair]);
    let angles = (0..pairs).map(|pair| place[rotation.axis_of(pair)] as f64 * frequency(pair));
    let both = angles.clone().map(f64::cos).chain(angles.map(f64::sin));
    both.map(|value| rotation.gain * value as f32).collect()
}

pub(super) fn rotate(head: &mut [f32], angles: &[f32]) {
    let pairs = angles.len() / 2;
    for pair in 0..pairs {
        let cos = angles[pair];
        let sin = angles[pairs + pair];
        let first = head[pair];
        let second = head[pairs + pair];
        head[pair] = first * cos - second * sin;
        head[pairs + pair] = second * cos + first * sin;
    }
}

/// One side's sums, before they are added to anything.
pub(super) fn convolve(
    x: &Buffer,
    weights: &Convolution<'_, Reference>,
    layout: &Layout,
) -> Buffer {
    let taps = weights.base.len() / (2 * x.columns);
    let groups = weights.offsets.columns / (2 * taps);
    let convolve_row = |(row, (_, node)): (usize, (_, usize))| {
        let mut sums = vec![0.0; x.columns];
        for tap in (0..taps).filter(|&tap| tap <= node) {
            let kernel = weights.side * taps + tap;
            let earlier = &x.rows[row - tap];
            for (channel, sum) in sums.iter_mut().enumerate() {
                let group = channel / (x.columns / groups);
                let base = weights.base[kernel * x.columns + channel];
                let offset = weights.offsets.rows[row][kernel * groups + group];
                *sum += (base + offset) * earlier[channel];
            }
        }
        sums
    };
    Buffer::from_rows(layout.nodes().enumerate().map(convolve_row), x.columns)
}
