//! The cache of keys and values, and attention over it.

use blockdraft_kv::{Move, PAGE_LEN};
use blockdraft_quant::{Encoded, Format};
use half::f16;

use super::Buffer;
use super::math::{dot, sigmoid};
use crate::{KvFormat, KvShape, Mask, Segment};

/// One position's keys and values in one layer, already rounded.
#[derive(Clone, Debug, Default)]
struct Entry {
    keys: Vec<f32>,
    values: Vec<f32>,
}

/// The reference's keys and values.
#[derive(Debug)]
pub struct Kv {
    shape: KvShape,
    /// `[slot][layer]`.
    slots: Vec<Vec<Entry>>,
}

impl Kv {
    pub(super) fn new(shape: KvShape) -> Kv {
        Kv { shape, slots: Vec::new() }
    }

    pub(super) fn grow(&mut self, pages: usize) {
        let slots = self.slots.len().max(pages * PAGE_LEN);
        self.slots.resize(slots, vec![Entry::default(); self.shape.layers]);
    }

    pub(super) fn store(&mut self, slot: usize, layer: usize, keys: &[f32], values: &[f32]) {
        let KvShape { head_dim, format, .. } = self.shape;
        let round =
            |row: &[f32]| row.chunks(head_dim).flat_map(|head| round_head(head, format)).collect();
        self.slots[slot][layer] = Entry { keys: round(keys), values: round(values) };
    }

    pub(super) fn store_row(&mut self, slot: usize, layer: usize, row: &[f32]) {
        assert_eq!(Some(row.len()), self.shape.trail_columns, "a row of a trail");
        self.slots[slot][layer].keys = round_head(row, self.shape.format);
    }

    pub(super) fn row(&self, slot: usize, layer: usize) -> &[f32] {
        &self.slots[slot][layer].keys
    }

    pub(super) fn move_slot(&mut self, copy: Move) {
        self.slots[copy.to] = self.slots[copy.from].clone();
    }

    /// Each row of queries, attending to its slots.
    pub(super) fn attend_rows(
        &self,
        (queries, gates): (&Buffer, Option<&Buffer>),
        slots: impl Iterator<Item = Vec<usize>>,
        layer: usize,
    ) -> Buffer {
        let rows =
            queries.rows.iter().zip(slots).map(|(row, slots)| self.attend(row, &slots, layer));
        let mut out = Buffer::from_rows(rows, queries.columns);
        if let Some(gates) = gates {
            out.combine(gates, |value, gate| value * sigmoid(gate));
        }
        out
    }

    fn attend(&self, queries: &[f32], slots: &[usize], layer: usize) -> Vec<f32> {
        let head_dim = self.shape.head_dim;
        let group = queries.len() / head_dim / self.shape.heads;
        let entries = Vec::from_iter(slots.iter().map(|&slot| &self.slots[slot][layer]));
        let mut out = Vec::new();
        for (head, query) in queries.chunks(head_dim).enumerate() {
            let channels = head / group * head_dim..(head / group + 1) * head_dim;
            let score = |entry: &&Entry| {
                dot(query, &entry.keys[channels.clone()]) / (head_dim as f32).sqrt()
            };
            let scores = Vec::from_iter(entries.iter().map(score));
            let largest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let weights = Vec::from_iter(scores.iter().map(|score| (score - largest).exp()));
            let total = weights.iter().map(|&weight| f64::from(weight)).sum::<f64>() as f32;
            for channel in channels {
                let values = Vec::from_iter(entries.iter().map(|entry| entry.values[channel]));
                out.push(dot(&weights, &values) / total);
            }
        }
        out
    }
}

/// The slots that a node sees, in the order of their positions.
pub(super) fn visible_slots(segment: &Segment, node: usize, mask: Mask) -> Vec<usize> {
    let deepest = if mask.causal { node } else { segment.tree.width() - 1 };
    let mut nodes = Vec::from_iter(segment.lineage(deepest));
    nodes.reverse();
    let entries = (0..segment.committed).chain(nodes.iter().map(|node| segment.committed + node));
    let is_in_window = |position: usize| {
        mask.window.is_none_or(|window| position.abs_diff(segment.position(node)) < window)
    };
    let visible = entries.enumerate().filter(|&(position, _)| is_in_window(position));
    visible.map(|(_, entry)| segment.slot(entry)).collect()
}

fn round_head(head: &[f32], format: KvFormat) -> Vec<f32> {
    match format {
        KvFormat::F32 => head.to_vec(),
        KvFormat::F16 => {
            head.iter().map(|&x| f16::from_f32(x).clamp(f16::MIN, f16::MAX).to_f32()).collect()
        }
        KvFormat::Q8_0 | KvFormat::Q4_0 => {
            let blocks = if format == KvFormat::Q8_0 { Format::Q8_0 } else { Format::Q4_0 };
            let mut padded = head.to_vec();
            padded.resize(head.len().next_multiple_of(32), 0.0);
            Encoded::from_floats(blocks, &padded, padded.len()).decode_row(0, &mut padded);
            padded[..head.len()].to_vec()
        }
    }
}
