//! Attention over the paged cache, with the same bits for a row in any batch.
//!
//! Positions are cut into *chunks* at fixed multiples. A task gives the partial softmax of a group of
//! rows over one chunk of one KV head, and a row's partials are folded in the order of position.

mod chunk;

use std::ops::Range;

use blockdraft_backend::{Layout, Mask, Segment, Sparsity};
use blockdraft_parallel::{Disjoint, Floats, Isa, LANES, Simd, ThreadPool, exp, vectorize};

use crate::buffer::Buffer;
use crate::cache::Kv;

const CHUNK: usize = 128;
/// Query heads that share one decoding of a page: enough to repay it, and few enough for the L1 cache.
const QUERIES_PER_TASK: usize = 48;
/// Bounds the partials that are held at once, whatever the length of the context.
const WAVE_VECTORS: usize = 1 << 14;

type Vector = [f32; LANES];

/// One call's arguments.
pub(crate) struct Attention<'a> {
    pub(crate) queries: &'a Buffer,
    pub(crate) kv: &'a Kv,
    pub(crate) layer: usize,
    pub(crate) mask: Mask,
    /// Each row's groups, if it sees only some.
    pub(crate) chosen: Option<(&'a Buffer, Sparsity)>,
}

/// Some rows of one sequence.
struct Group<'a> {
    segment: &'a Segment,
    nodes: Range<usize>,
    /// The chunks that any of them can see.
    chunks: Range<usize>,
}

/// Memory that calls share. Each query's partial is a vector whose lanes all hold its largest score,
/// one with the sum of its weights, and then its weighted values.
#[derive(Default)]
pub(crate) struct Partials {
    /// `[group][KV head][query]`.
    totals: Vec<Vector>,
    /// `[chunk of the wave][group][KV head][query]`, so that a thread reads its pages in order.
    wave: Vec<Vector>,
}

impl Attention<'_> {
    pub(crate) fn run(
        &self,
        isa: Isa,
        pool: &ThreadPool,
        layout: &Layout,
        partials: &mut Partials,
        out: &mut Buffer,
    ) {
        let (heads, columns) = (self.kv.shape.heads, self.queries.columns());
        let groups = self.groups(layout);
        let units = groups.len() * heads;
        let unit_len = groups.iter().map(|group| group.nodes.len()).max().unwrap_or(1)
            * self.sharers()
            * self.partial_len();
        let longest = groups.iter().map(|group| group.chunks.len()).max().unwrap_or(1);
        let wave_len = (WAVE_VECTORS / (units * unit_len).max(1)).clamp(1, longest);
        let totals = at_least(&mut partials.totals, units * unit_len);
        let wave = at_least(&mut partials.wave, units * wave_len * unit_len);
        let out = Disjoint::new(out.reshape(layout.rows(), columns));

        for done in (0..longest).step_by(wave_len) {
            let chunks = |group: &Group<'_>| group.chunks.clone().skip(done).take(wave_len);
            pool.for_each_chunk(wave, unit_len, |task, partial| {
                let (unit, step) = (task % units, task / units);
                let group = &groups[unit / heads];
                if let Some(chunk) = chunks(group).nth(step) {
                    self.chunk(isa, group, unit % heads, chunk, partial);
                }
            });
            // A narrow pass has too little to fold to be worth a fork.
            let units_per_task = if wave.len() < 1 << 10 { units.max(1) } else { 1 };
            pool.for_each_chunk(totals, units_per_task * unit_len, |task, totals| {
                for (unit, totals) in (task * units_per_task..).zip(totals.chunks_mut(unit_len)) {
                    let group = &groups[unit / heads];
                    let totals =
                        &mut totals[..group.nodes.len() * self.sharers() * self.partial_len()];
                    let partials =
                        wave[unit * unit_len..].chunks(units * unit_len).take(chunks(group).len());
                    vectorize!(isa, |s| for (step, partial) in partials.enumerate() {
                        match done + step {
                            0 => totals.copy_from_slice(&partial[..totals.len()]),
                            _ => self.fold(s, totals, partial),
                        }
                    });
                    if done + wave_len >= longest {
                        let width = columns / heads;
                        for (node, totals) in group
                            .nodes
                            .clone()
                            .zip(totals.chunks(self.sharers() * self.partial_len()))
                        {
                            let start =
                                (group.segment.first_row + node) * columns + unit % heads * width;
                            // SAFETY: this row's columns for this KV head belong to this unit alone.
                            let out = unsafe { out.slice(start..start + width) };
                            vectorize!(isa, |s| self.divide(s, totals, out));
                        }
                    }
                }
            });
        }
    }

    /// Query heads for each KV head.
    fn sharers(&self) -> usize {
        self.queries.columns() / (self.kv.shape.heads * self.kv.channels)
    }

    fn partial_len(&self) -> usize {
        2 + self.kv.shape.head_dim / LANES
    }

    /// The positions that a node can see.
    fn visible(&self, segment: &Segment, node: usize) -> Range<usize> {
        let (position, window) = (segment.position(node), self.mask.window.unwrap_or(usize::MAX));
        let end =
            if self.mask.causal { position + 1 } else { segment.committed + segment.tree.width() };
        (position + 1).saturating_sub(window)..end.min(position.saturating_add(window))
    }

    fn groups<'a>(&self, layout: &'a Layout) -> Vec<Group<'a>> {
        let mut groups = Vec::new();
        for segment in layout.segments() {
            let width = segment.tree.width();
            let group_len =
                width.div_ceil(width.div_ceil((QUERIES_PER_TASK / self.sharers()).max(1)));
            for first in (0..width).step_by(group_len) {
                let nodes = first..width.min(first + group_len);
                let seen = nodes.clone().map(|node| self.visible(segment, node));
                let seen =
                    seen.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default();
                groups.push(Group {
                    segment,
                    nodes,
                    chunks: seen.start / CHUNK..seen.end.div_ceil(CHUNK),
                });
            }
        }
        groups
    }

    /// A partial that saw no key is scaled by exactly 0 and the other by exactly 1, so chunks that
    /// only a row's neighbours can see change nothing.
    #[inline(always)]
    fn fold<S: Simd>(&self, s: S, totals: &mut [Vector], partials: &[Vector]) {
        for (total, partial) in
            totals.chunks_mut(self.partial_len()).zip(partials.chunks(self.partial_len()))
        {
            let (old, new) = (s.load(&total[0]), s.load(&partial[0]));
            let largest = old.max(new);
            let (old, new) = (exp(s, old - largest), exp(s, new - largest));
            total[0] = largest.to_array();
            for (total, partial) in total[1..].iter_mut().zip(&partial[1..]) {
                *total = s.load(partial).mul_add(new, s.load(total) * old).to_array();
            }
        }
    }

    #[inline(always)]
    fn divide<S: Simd>(&self, s: S, totals: &[Vector], out: &mut [f32]) {
        for (total, out) in totals.chunks(self.partial_len()).zip(out.chunks_mut(self.kv.channels))
        {
            let inverse = s.splat(1.0 / total[1][0]);
            let (vectors, tail) = out.as_chunks_mut();
            for (out, sum) in vectors.iter_mut().zip(&total[2..]) {
                *out = (s.load(sum) * inverse).to_array();
            }
            for (out, sum) in tail.iter_mut().zip(&total[total.len() - 1]) {
                *out = sum * (1.0 / total[1][0]);
            }
        }
    }
}

/// `len` stale vectors that start on a cache line.
fn at_least(store: &mut Vec<Vector>, len: usize) -> &mut [Vector] {
    if store.len() <= len {
        store.resize(len + 1, [0.0; LANES]);
    }
    let floats = store.as_flattened_mut();
    let skip = floats.as_ptr().align_offset(size_of::<Vector>()) % LANES;
    &mut floats[skip..].as_chunks_mut().0[..len]
}
