//! The indexer of sparse attention.

use super::math::{dot, rms_norm};
use super::{Buffer, Kv, Reference, rows};
use crate::{Layout, Norm, Segment, Sparsity};

pub(super) fn store_groups(
    (trail, layer): (&mut Kv, usize),
    (keys, norm): (&Buffer, &Norm<Reference>),
    angles: &Buffer,
    Sparsity { group_len, .. }: Sparsity,
    layout: &Layout,
) {
    for (row, (segment, node)) in layout.nodes().enumerate() {
        let position = segment.position(node);
        let slot = segment.slot_at(node, position);
        trail.store_row(slot, layer, &keys.rows[row]);
        if (position + 1).is_multiple_of(group_len) {
            let mut mean = vec![0.0; keys.columns];
            for member in position + 1 - group_len..=position {
                let key = trail.row(segment.slot_at(node, member), layer);
                mean.iter_mut().zip(key).for_each(|(mean, key)| *mean += key / group_len as f32);
            }
            let mut key = rms_norm(&mean, norm);
            rows::rotate(&mut key, &angles.rows[row]);
            trail.store_row(slot, layer, &key);
        }
    }
}

pub(super) fn choose_groups(
    queries: &[f32],
    (trail, layer): (&Kv, usize),
    sparsity: Sparsity,
    (segment, node): (&Segment, usize),
) -> Vec<f32> {
    let score = |group: usize| {
        let key = trail.row(segment.slot_at(node, sparsity.positions(group).end - 1), layer);
        queries.chunks(key.len()).fold(0.0, |sum: f32, query| sum + dot(query, key).max(0.0))
    };
    let scores = Vec::from_iter((0..sparsity.whole_groups(segment.position(node))).map(score));
    let mut groups = Vec::from_iter(0..scores.len());
    groups.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    groups.truncate(sparsity.most_groups);
    groups.sort();
    let mut row = Vec::from_iter(groups.iter().map(|&group| group as f32));
    row.resize(sparsity.most_groups, 0.0);
    row
}

/// The slots that a node sees, in the order of their positions.
pub(super) fn visible_slots(
    chosen: &[f32],
    sparsity: Sparsity,
    (segment, node): (&Segment, usize),
) -> Vec<usize> {
    let position = segment.position(node);
    let groups = sparsity.chosen(chosen, position).iter();
    let unfinished = sparsity.positions(sparsity.whole_groups(position)).start..=position;
    let seen = groups.flat_map(|&group| sparsity.positions(group as usize)).chain(unfinished);
    seen.map(|position| segment.slot_at(node, position)).collect()
}
