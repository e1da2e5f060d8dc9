//! Operations too light to be worth vectorising by hand or spreading over threads.

use blockdraft_backend::{Layout, Rotation};

use crate::Cpu;
use crate::buffer::Buffer;

pub(crate) fn embed(
    out: &mut Buffer,
    columns: usize,
    decode_row: impl Fn(usize, &mut [f32]),
    scale: f32,
    layout: &Layout,
) {
    for (out, (segment, node)) in out.fill(layout.rows(), columns).zip(layout.nodes()) {
        decode_row(segment.tree.tokens()[node] as usize, out);
        out.iter_mut().for_each(|value| *value *= scale);
    }
}

pub(crate) fn pick_rows(out: &mut Buffer, x: &Buffer, layout: &Layout) {
    for (out, &row) in out.fill(layout.picks().len(), x.columns()).zip(layout.picks()) {
        out.copy_from_slice(x.row(row));
    }
}

pub(crate) fn copy_columns(out: &mut Buffer, x: &Buffer, part: usize, parts: usize) {
    for (row, out) in out.fill(x.rows(), parts * x.columns()).enumerate() {
        out[part * x.columns()..][..x.columns()].copy_from_slice(x.row(row));
    }
}

pub(crate) fn rope_angles(out: &mut Buffer, rotation: &Rotation<Cpu>, layout: &Layout) {
    let Rotation { frequencies, gain, .. } = rotation;
    let (high, low) = frequencies.split_at(frequencies.len() / 2);
    for (out, (segment, node)) in out.fill(layout.rows(), frequencies.len()).zip(layout.nodes()) {
        let place = segment.coordinates(node);
        for (pair, (&high_part, &low_part)) in high.iter().zip(low).enumerate() {
            let (sin, cos) = (place[rotation.axis_of(pair)] as f64
                * (f64::from(high_part) + f64::from(low_part)))
            .sin_cos();
            out[pair] = gain * cos as f32;
            out[high.len() + pair] = gain * sin as f32;
        }
    }
}

/// Turns one head by one row of `rope_angles`.
#[inline(always)]
pub(crate) fn rotate(head: &mut [f32], angles: &[f32]) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    let (firsts, seconds) = head.split_at_mut(cosines.len());
    for ((a, b), (cos, sin)) in firsts.iter_mut().zip(seconds).zip(cosines.iter().zip(sines)) {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    }
}

pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

pub(crate) fn gate(out: &mut Buffer, gates: Option<&Buffer>) {
    if let Some(gates) = gates {
        assert_eq!(out.values().len(), gates.values().len(), "a gate for each value");
        out.values_mut()
            .iter_mut()
            .zip(gates.values())
            .for_each(|(value, &gate)| *value *= sigmoid(gate));
    }
}

pub(crate) fn convolve(
    out: &mut Buffer,
    x: &Buffer,
    (base, offsets, side): (&[f32], &Buffer, usize),
    layout: &Layout,
) {
    let taps = base.len() / (2 * x.columns());
    let groups = offsets.columns() / (2 * taps);
    let group_len = x.columns() / groups;
    for (row, (out, (_, node))) in out.fill(x.rows(), x.columns()).zip(layout.nodes()).enumerate() {
        if side == 0 {
            out.fill(0.0);
        }
        for tap in 0..taps.min(node + 1) {
            let bases = base[(side * taps + tap) * x.columns()..].chunks(group_len);
            let inputs = bases.zip(x.row(row - tap).chunks(group_len));
            let offsets = &offsets.row(row)[(side * taps + tap) * groups..];
            for ((out, (base, x)), offset) in out.chunks_mut(group_len).zip(inputs).zip(offsets) {
                out.iter_mut()
                    .zip(base)
                    .zip(x)
                    .for_each(|((out, base), x)| *out += (base + offset) * x);
            }
        }
    }
}
