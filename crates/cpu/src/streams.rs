//! Kernels for a residual of several streams.

use blockdraft_backend::{Layout, Mix, NGramGate, Norm};
use blockdraft_parallel::{Floats, LANES, Simd};

use crate::buffer::Buffer;
use crate::cache::Kv;
use crate::{Cpu, light, rows};

#[inline(always)]
pub(crate) fn normalise<S: Simd>(s: S, row: &mut [f32], streams: usize, norm: &Norm<Cpu>) {
    assert_eq!(row.len(), norm.gain.len(), "a gain for each channel");
    let len = row.len() / streams;
    for (stream, gains) in row.chunks_mut(len).zip(norm.gain.chunks(len)) {
        rows::normalise_with(s, stream, gains, norm.epsilon);
    }
}

pub(crate) fn add(sum: &mut [f32], branch: &[f32], weights: &[f32]) {
    for (stream, &weight) in sum.chunks_mut(branch.len()).zip(weights) {
        let weight = 2.0 * light::sigmoid(weight);
        stream.iter_mut().zip(branch).for_each(|(x, y)| *x += weight * y);
    }
}

#[inline(always)]
pub(crate) fn mix<S: Simd>(s: S, out: &mut [f32], (x, row): (&Buffer, usize), mix: &Mix<'_, Cpu>) {
    let (len, streams) = (out.len(), x.row(row).chunks(out.len()));
    if let &Mix::Only(stream) = mix {
        return out.copy_from_slice(&x.row(row)[stream * len..][..len]);
    }
    let share = 1.0 / streams.len() as f32;
    out.fill(0.0);
    for (index, stream) in streams.enumerate() {
        match mix {
            Mix::Gated(gates) => {
                add_gated(s, out, stream, &gates.row(row)[index * len..][..len]);
            }
            _ => out.iter_mut().zip(stream).for_each(|(out, x)| *out += x),
        }
    }
    out.iter_mut().for_each(|out| *out *= share);
}

/// `sums += values * sigmoid(gates)`.
#[inline(always)]
fn add_gated<S: Simd>(s: S, sums: &mut [f32], values: &[f32], gates: &[f32]) {
    let (vectors, tail) = sums.as_chunks_mut::<LANES>();
    let ((values, last_values), (gates, last_gates)) = (values.as_chunks(), gates.as_chunks());
    for ((sum, value), gate) in vectors.iter_mut().zip(values).zip(gates) {
        *sum = s.load(value).mul_add(rows::sigmoid(s, s.load(gate)), s.load(sum)).to_array();
    }
    for ((sum, value), &gate) in tail.iter_mut().zip(last_values).zip(last_gates) {
        *sum += value * light::sigmoid(gate);
    }
}

#[inline(always)]
pub(crate) fn add_ngrams<S: Simd>(
    s: S,
    sum: &mut Buffer,
    [keys, values]: [&Buffer; 2],
    NGramGate { norms, convolution, dilation, .. }: &NGramGate<Cpu>,
    (trail, layer): (&mut Kv, usize),
    layout: &Layout,
) {
    let (columns, len) = (sum.columns(), values.columns());
    let streams = columns / len;
    let [mut own_keys, mut work] = [(); 2].map(|()| vec![0.0; columns]);
    let mut earlier = vec![[0.0; LANES]; columns.div_ceil(LANES)];
    let sums = sum.values_mut().chunks_mut(columns);
    // A node's ancestors come before it, so their rows are in the trail by its turn.
    for (row, (sum, (segment, node))) in sums.zip(layout.nodes()).enumerate() {
        own_keys.copy_from_slice(keys.row(row));
        normalise(s, &mut own_keys, streams, &norms[0]);
        work.copy_from_slice(sum);
        normalise(s, &mut work, streams, &norms[1]);
        for (stream, key) in work.chunks_mut(len).zip(own_keys.chunks(len)) {
            let dot: f32 = stream.iter().zip(key).map(|(query, key)| query * key).sum();
            let score = dot / (len as f32).sqrt();
            let root =
                if score == 0.0 { 0.0 } else { score.abs().max(1e-6).sqrt().copysign(score) };
            let gate = light::sigmoid(root);
            stream.iter_mut().zip(values.row(row)).for_each(|(gated, value)| *gated = gate * value);
        }
        sum.iter_mut().zip(&work).for_each(|(sum, gated)| *sum += gated);
        normalise(s, &mut work, streams, &norms[2]);
        let position = segment.position(node);
        trail.store_row(layer, segment.slot_at(node, position), &work);

        work.fill(0.0);
        for (position, weights) in
            (0..=position).rev().step_by(*dilation).zip(convolution.chunks(columns))
        {
            trail.load_row(s, layer, segment.slot_at(node, position), &mut earlier);
            let terms = weights.iter().zip(earlier.as_flattened());
            work.iter_mut().zip(terms).for_each(|(total, (weight, x))| *total += weight * x);
        }
        add_gated(s, sum, &work, &work);
    }
}
