//! Operations on a residual of several streams.

use super::math::{dot, rms_norm, sigmoid, silu};
use super::{Buffer, Kv, Reference};
use crate::{Layout, Mix, NGramGate, Norm};

pub(super) fn normed(row: &[f32], norm: &Norm<Reference>, streams: usize) -> Vec<f32> {
    assert_eq!(row.len(), norm.gain.len(), "a gain for each channel");
    let parts = row.chunks(row.len() / streams).zip(norm.gain.chunks(row.len() / streams));
    parts.flat_map(|(x, gain)| rms_norm(x, &Norm::new(gain.to_vec(), norm.epsilon))).collect()
}

pub(crate) fn add(sum: &mut Buffer, branch: &Buffer, weights: &Buffer) {
    assert_eq!(sum.shape(), [branch.rows.len(), weights.columns * branch.columns], "the streams");
    for ((sum, branch), weights) in sum.rows.iter_mut().zip(&branch.rows).zip(&weights.rows) {
        for (stream, &weight) in sum.chunks_mut(branch.len()).zip(weights) {
            stream.iter_mut().zip(branch).for_each(|(x, y)| *x += 2.0 * sigmoid(weight) * y);
        }
    }
}

pub(super) fn mix(x: &Buffer, streams: usize, mix: Mix<'_, Reference>) -> Buffer {
    let (len, mut x) = (x.columns / streams, x.clone());
    if let Mix::Gated(gates) = mix {
        x.combine(gates, |value, gate| value * sigmoid(gate));
    }
    let value = |row: &[f32], channel: usize| match mix {
        Mix::Only(stream) => row[stream * len + channel],
        _ => row[channel..].iter().step_by(len).sum::<f32>() / streams as f32,
    };
    Buffer::from_rows(x.rows.iter().map(|row| (0..len).map(|at| value(row, at)).collect()), len)
}

pub(super) fn add_ngrams(
    sum: &mut Buffer,
    [keys, values]: [&Buffer; 2],
    NGramGate { norms, convolution, dilation }: &NGramGate<Reference>,
    (trail, layer): (&mut Kv, usize),
    layout: &Layout,
) {
    let (len, streams) = (values.columns, keys.columns / values.columns);
    for (row, (segment, node)) in layout.nodes().enumerate() {
        let own_keys = normed(&keys.rows[row], &norms[0], streams);
        let queries = normed(&sum.rows[row], &norms[1], streams);
        let mut gated = Vec::new();
        for (key, query) in own_keys.chunks(len).zip(queries.chunks(len)) {
            let score = dot(key, query) / (len as f32).sqrt();
            let root =
                if score == 0.0 { 0.0 } else { score.abs().max(1e-6).sqrt().copysign(score) };
            gated.extend(values.rows[row].iter().map(|value| sigmoid(root) * value));
        }
        let position = segment.position(node);
        trail.store_row(
            segment.slot_at(node, position),
            layer,
            &normed(&gated, &norms[2], streams),
        );

        let mut convolved = vec![0.0; gated.len()];
        for (tap, weights) in convolution.chunks(gated.len()).enumerate() {
            let Some(earlier) = position.checked_sub(tap * dilation) else { break };
            let earlier = trail.row(segment.slot_at(node, earlier), layer);
            convolved.iter_mut().zip(weights).zip(earlier).for_each(|((sum, w), x)| *sum += w * x);
        }
        let added = gated.iter().zip(convolved).map(|(gated, convolved)| gated + silu(convolved));
        sum.rows[row].iter_mut().zip(added).for_each(|(sum, added)| *sum += added);
    }
}
