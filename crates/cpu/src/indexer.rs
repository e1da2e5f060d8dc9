//! The indexer of sparse attention: a key for each group of positions, and each row's best groups.

use std::ops::Range;

use blockdraft_backend::{Layout, Norm, Segment, Sparsity};
use blockdraft_parallel::{Isa, LANES, Simd, ThreadPool, accumulate_runs, vectorize};

use crate::buffer::Buffer;
use crate::cache::Kv;
use crate::{Cpu, light, rows};

/// Rows that share one reading of the keys. More would push their queries out of the caches.
pub(crate) const ROWS_AT_ONCE: usize = 16;
const KEYS_PER_TASK: usize = 256;
const KEYS_PER_TILE: usize = 16;

type Vector = [f32; LANES];

#[inline(always)]
pub(crate) fn store<S: Simd>(
    s: S,
    (trail, layer): (&mut Kv, usize),
    (keys, norm): (&Buffer, &Norm<Cpu>),
    angles: &Buffer,
    Sparsity { group_len, .. }: Sparsity,
    layout: &Layout,
) {
    let mut member = vec![[0.0; LANES]; keys.columns().div_ceil(LANES)];
    for (row, (segment, node)) in layout.nodes().enumerate() {
        let position = segment.position(node);
        let slot = segment.slot_at(node, position);
        trail.store_row(layer, slot, keys.row(row));
        if (position + 1).is_multiple_of(group_len) {
            let mut mean = vec![0.0; keys.columns()];
            for earlier in position + 1 - group_len..=position {
                trail.load_row(s, layer, segment.slot_at(node, earlier), &mut member);
                let values = mean.iter_mut().zip(member.as_flattened());
                values.for_each(|(mean, value)| *mean += value / group_len as f32);
            }
            rows::normalise(s, &mut mean, norm);
            light::rotate(&mut mean, angles.row(row));
            trail.store_row(layer, slot, &mean);
        }
    }
}

/// One call's arguments.
pub(crate) struct Choice<'a> {
    pub(crate) queries: &'a Buffer,
    pub(crate) trail: &'a Kv,
    pub(crate) layer: usize,
    pub(crate) sparsity: Sparsity,
}

/// The keys of a sequence: those of its committed groups, and then one for each node that ends a group.
struct Keys<'a> {
    segment: &'a Segment,
    group_len: usize,
    committed: usize,
    ends: Vec<usize>,
}

impl<'a> Keys<'a> {
    fn of(segment: &'a Segment, Sparsity { group_len, .. }: Sparsity) -> Self {
        let ends_a_group = |&node: &usize| (segment.position(node) + 1).is_multiple_of(group_len);
        let ends = (0..segment.tree.width()).filter(ends_a_group).collect();
        Keys { segment, group_len, committed: segment.committed / group_len, ends }
    }

    fn slot(&self, key: usize) -> usize {
        self.segment.slot(match key.checked_sub(self.committed) {
            None => (key + 1) * self.group_len - 1,
            Some(end) => self.segment.committed + self.ends[end],
        })
    }

    /// The key of each of a node's whole groups.
    fn seen_by(&self, node: usize) -> impl Iterator<Item = usize> {
        let own = self.segment.lineage(node).filter_map(|own| self.ends.binary_search(&own).ok());
        let own = Vec::from_iter(own.map(|end| self.committed + end));
        (0..self.committed).chain(own.into_iter().rev())
    }
}

impl Choice<'_> {
    pub(crate) fn run(
        &self,
        (isa, pool): (Isa, &ThreadPool),
        layout: &Layout,
        scores: &mut Vec<f32>,
        out: &mut Buffer,
    ) {
        let most = self.sparsity.most_groups;
        let mut runs = out.reshape(layout.rows(), most);
        for segment in layout.segments() {
            let (keys, width) = (Keys::of(segment, self.sparsity), segment.tree.width());
            let groups_at = |node| self.sparsity.whole_groups(segment.position(node));
            for first in (0..width).step_by(ROWS_AT_ONCE) {
                let nodes = first..width.min(first + ROWS_AT_ONCE);
                if nodes.clone().any(|node| groups_at(node) > most) {
                    let queries = self.by_channel(segment.first_row + first, nodes.len());
                    scores.resize((keys.committed + keys.ends.len()) * nodes.len(), 0.0);
                    pool.for_each_chunk(scores, KEYS_PER_TASK * nodes.len(), |task, scores| {
                        let first = task * KEYS_PER_TASK;
                        let own = first..first + scores.len() / nodes.len();
                        vectorize!(isa, |s| self.score(s, &queries, (&keys, own), scores));
                    });
                }
                let run = runs.split_off_mut(..nodes.len() * most).expect("a row for each node");
                pool.for_each_chunk(run, most, |row, out| match groups_at(first + row) {
                    groups if groups > most => {
                        let seen = keys.seen_by(first + row);
                        keep_best(seen.map(|key| scores[key * nodes.len() + row]), out);
                    }
                    groups => {
                        out.fill(0.0);
                        (0..groups).for_each(|group| out[group] = group as f32);
                    }
                });
            }
        }
    }

    fn key_len(&self) -> usize {
        self.trail.shape.trail_columns.expect("an indexer's keys are in a trail")
    }

    /// Some rows' queries as `[queries / 16][channels]`, so that no key has to be transposed.
    fn by_channel(&self, first_row: usize, rows: usize) -> Vec<Vector> {
        let (len, columns) = (self.key_len(), self.queries.columns());
        let queries = self.queries.values()[first_row * columns..][..rows * columns].chunks(len);
        let mut vectors = vec![[0.0; LANES]; queries.len().div_ceil(LANES) * len];
        for (index, query) in queries.enumerate() {
            let channels = vectors[index / LANES * len..].iter_mut().zip(query);
            channels.for_each(|(vector, &value)| vector[index % LANES] = value);
        }
        vectors
    }

    /// Fills `scores`, which is `[keys][rows]`. Each dot product has a lane to itself, so its bits do not
    /// depend on the other rows.
    #[inline(always)]
    fn score<S: Simd>(
        &self,
        s: S,
        queries: &[Vector],
        (keys, own): (&Keys<'_>, Range<usize>),
        scores: &mut [f32],
    ) {
        let (len, rows) = (self.key_len(), scores.len() / own.len());
        let (heads, runs, padded) =
            (self.queries.columns() / len, queries.len() / len, len.div_ceil(LANES));
        let mut tile = vec![[0.0; LANES]; KEYS_PER_TILE * padded];
        let mut dots = vec![[0.0; LANES]; KEYS_PER_TILE * runs];
        for (first, scores) in
            own.step_by(KEYS_PER_TILE).zip(scores.chunks_mut(KEYS_PER_TILE * rows))
        {
            let count = scores.len() / rows;
            for (key, out) in (first..first + count).zip(tile.chunks_mut(padded)) {
                self.trail.load_row(s, self.layer, keys.slot(key), out);
            }
            dots.fill([0.0; LANES]);
            let x = (tile.as_flattened(), padded * LANES);
            accumulate_runs(s, count, (&mut dots, runs), x, (queries, len, len));
            for (scores, dots) in scores.chunks_mut(rows).zip(dots.chunks(runs)) {
                for (score, dots) in scores.iter_mut().zip(dots.as_flattened().chunks(heads)) {
                    *score = dots.iter().fold(0.0, |sum, dot| sum + dot.max(0.0));
                }
            }
        }
    }
}

/// Fills `out` with the places of the best of more scores than that, none of which is below 0.
fn keep_best(scores: impl Iterator<Item = f32>, out: &mut [f32]) {
    // Such scores order as their bits do, and the low half breaks a tie.
    let rank = |(group, score): (usize, f32)| u64::from(!score.to_bits()) << 32 | group as u64;
    let mut ranks = Vec::from_iter(scores.enumerate().map(rank));
    let (best, ..) = ranks.select_nth_unstable(out.len());
    best.sort_unstable_by_key(|&rank| rank as u32);
    out.iter_mut().zip(best).for_each(|(out, rank)| *out = *rank as u32 as f32);
}
