//! The partial softmax of a group of rows over one chunk.
//!
//! A tree leaves a row's ancestors in other slots than plain decoding would, among nodes that the row
//! must not see. None of the three reductions can tell: a maximum has no order, the weights are
//! summed as integers, and values are summed in slot order, which for ancestors is the order of
//! position, with a weight of exactly 0 for everything else.

use std::cell::RefCell;
use std::ops::Range;

use blockdraft_backend::{KvFormat, Segment};
use blockdraft_kv::PAGE_LEN;
use blockdraft_parallel::{
    Floats, Ints, Isa, LANES, Simd, accumulate_halves, accumulate_runs, exp, vectorize,
};

use super::{Attention, CHUNK, Group, Vector, at_least};
use crate::cache::Side;

/// A weight of 1 as an integer. A whole chunk of them fits in 31 bits.
const UNIT: f32 = ((1 << 30) / CHUNK) as f32;
const _: () = assert!(CHUNK == u128::BITS as usize && PAGE_LEN == u32::BITS as usize);
const TILES_PER_PAGE: usize = PAGE_LEN / LANES;
/// More queries than this repay widening a plane once for all of them.
const MOST_DIRECT_QUERIES: usize = 12;

thread_local! {
    static SCRATCH: RefCell<[Vec<Vector>; 4]> = const { RefCell::new([const { Vec::new() }; 4]) };
}

impl Attention<'_> {
    pub(super) fn chunk(
        &self,
        isa: Isa,
        group: &Group<'_>,
        head: usize,
        chunk: usize,
        partials: &mut [Vector],
    ) {
        SCRATCH.with_borrow_mut(|scratch| {
            vectorize!(isa, |s| self.kernel(s, group, head, chunk, scratch, partials))
        });
    }

    #[inline(always)]
    fn kernel<S: Simd>(
        &self,
        s: S,
        Group { segment, nodes, .. }: &Group<'_>,
        head: usize,
        chunk: usize,
        [queries, plane, scores, limits]: &mut [Vec<Vector>; 4],
        partials: &mut [Vector],
    ) {
        let (kv, sharers, partial_len) = (self.kv, self.sharers(), self.partial_len());
        let (head_dim, count) = (kv.shape.head_dim, nodes.len() * sharers);
        let positions = chunk * CHUNK..(chunk + 1) * CHUNK;
        let wanted =
            nodes.clone().fold(0, |all, node| all | self.chosen_in(segment, node, &positions));
        if wanted == 0 {
            let partials = partials.chunks_mut(partial_len).take(count);
            return partials.for_each(|partial| weigh(s, &mut [], &[], partial));
        }
        // A page of nodes holds other positions than its place suggests.
        let is_read = |page: &usize| {
            positions.start + (page + 1) * PAGE_LEN > segment.committed
                || (wanted >> (page * PAGE_LEN)) as u32 != 0
        };
        let entries = self.entries(segment, nodes.end, &positions);
        let pages = &segment.pages[entries.start / PAGE_LEN..entries.end.div_ceil(PAGE_LEN)];
        let tiles = entries.len().div_ceil(LANES);
        // Planes in the order that they are read: the keys of every page, the values, and then the first
        // of the next head, which is this thread's next task.
        let plane_at = |step: usize| {
            let (turn, page) = (step / pages.len(), pages[step % pages.len()]);
            let head = (head + turn / 2).min(kv.shape.heads - 1);
            let side = if turn == 1 { Side::Values } else { Side::Keys };
            kv.plane(page, self.layer * kv.shape.heads + head, side)
        };
        let is_direct = kv.shape.format == KvFormat::F16 && count <= MOST_DIRECT_QUERIES;

        let queries = at_least(queries, count * head_dim / LANES).as_flattened_mut();
        let scale = 1.0 / (kv.channels as f32).sqrt();
        for (scaled, node) in queries.chunks_mut(sharers * head_dim).zip(nodes.clone()) {
            let given = &self.queries.row(segment.first_row + node)[head * sharers * kv.channels..];
            for (scaled, given) in scaled.chunks_mut(head_dim).zip(given.chunks(kv.channels)) {
                scaled.iter_mut().zip(given).for_each(|(scaled, given)| *scaled = given * scale);
                scaled[kv.channels..].iter_mut().for_each(|padding| *padding = 0.0);
            }
        }

        let (plane, scores) =
            (at_least(plane, TILES_PER_PAGE * head_dim), at_least(scores, count * tiles));
        scores.fill([0.0; LANES]);
        for page in (0..pages.len()).filter(is_read) {
            let (stored, next, first) = (plane_at(page), plane_at(page + 1), page * TILES_PER_PAGE);
            let len = TILES_PER_PAGE.min(tiles - first) * head_dim;
            let (sums, x) = ((&mut scores[first..], tiles), (&*queries, head_dim));
            if is_direct {
                let keys = (&stored.as_chunks().0[..len], head_dim, head_dim);
                accumulate_halves(s, count, sums, x, keys, next);
            } else {
                kv.decode(s, Side::Keys, stored, next, plane);
                accumulate_runs(s, count, sums, x, (&plane[..len], head_dim, head_dim));
            }
        }

        let limits = at_least(limits, tiles);
        for (row, node) in nodes.clone().enumerate() {
            self.mark_visible(segment, node, &positions, limits.as_flattened_mut());
            for query in row * sharers..(row + 1) * sharers {
                weigh(
                    s,
                    &mut scores[query * tiles..][..tiles],
                    limits,
                    &mut partials[query * partial_len..][..partial_len],
                );
            }
        }

        for page in (0..pages.len()).filter(is_read) {
            let (stored, next) = (plane_at(pages.len() + page), plane_at(pages.len() + page + 1));
            // Slots past the last entry may hold anything, and 0 times NaN is NaN.
            let used = PAGE_LEN.min(entries.len() - page * PAGE_LEN);
            let weights = (&scores.as_flattened()[page * PAGE_LEN..], tiles * LANES);
            let sums = (&mut partials[2..], partial_len);
            if is_direct {
                let values = (stored.as_chunks().0, PAGE_LEN, used);
                accumulate_halves(s, count, sums, weights, values, next);
            } else {
                kv.decode(s, Side::Values, stored, next, plane);
                accumulate_runs(s, count, sums, weights, (plane, PAGE_LEN, used));
            }
        }
    }

    /// The entries of the sequence's pages that hold `positions` for the nodes below `end`.
    fn entries(&self, segment: &Segment, end: usize, positions: &Range<usize>) -> Range<usize> {
        let end = if self.mask.causal { end } else { segment.tree.width() };
        let last = (0..end).rev().find(|&node| segment.position(node) < positions.end);
        positions.start..last.map_or(positions.end, |node| segment.committed + node + 1)
    }

    /// A bit for each of a chunk's positions, which is clear if a node's choice of groups hides it.
    fn chosen_in(&self, segment: &Segment, node: usize, positions: &Range<usize>) -> u128 {
        let Some((chosen, sparsity)) = self.chosen else { return u128::MAX };
        let position = segment.position(node);
        let groups = sparsity.chosen(chosen.row(segment.first_row + node), position);
        let span = |group: &f32| sparsity.positions(*group as usize);
        let first = groups.partition_point(|group| span(group).end <= positions.start);
        let spans = groups[first..].iter().map(span).take_while(|own| own.start < positions.end);
        let unfinished = sparsity.positions(sparsity.whole_groups(position)).start..position + 1;
        let from = |own: usize| {
            u128::MAX.unbounded_shl(own.saturating_sub(positions.start).min(CHUNK) as u32)
        };
        spans.chain([unfinished]).fold(0, |bits, own| bits | from(own.start) & !from(own.end))
    }

    /// For each entry from the chunk's first: infinity if `node` sees it here, else minus infinity.
    #[inline(always)]
    fn mark_visible(
        &self,
        segment: &Segment,
        node: usize,
        positions: &Range<usize>,
        limits: &mut [f32],
    ) {
        let visible = self.visible(segment, node);
        let visible = visible.start.max(positions.start)..visible.end.min(positions.end);
        limits.fill(f32::NEG_INFINITY);
        let committed = visible.start..visible.end.min(segment.committed);
        if !committed.is_empty() {
            limits[committed.start - positions.start..][..committed.len()].fill(f32::INFINITY);
        }
        let chosen = self.chosen_in(segment, node, positions);
        let is_chosen = |position: usize| chosen >> (position - positions.start) & 1 == 1;
        if chosen != u128::MAX {
            for hidden in committed.filter(|&position| !is_chosen(position)) {
                limits[hidden - positions.start] = f32::NEG_INFINITY;
            }
        }
        let is_seen = |position: usize| visible.contains(&position) && is_chosen(position);
        if visible.end > segment.committed {
            let deepest = if self.mask.causal { node } else { segment.tree.width() - 1 };
            for seen in segment.lineage(deepest).filter(|&seen| is_seen(segment.position(seen))) {
                limits[segment.committed + seen - positions.start] = f32::INFINITY;
            }
        }
    }
}

/// Turns one query's scores into weights, and starts its partial.
#[inline(always)]
fn weigh<S: Simd>(s: S, scores: &mut [Vector], limits: &[Vector], partial: &mut [Vector]) {
    // Finite, so that a query that sees nothing here gets weights of 0, not NaN.
    let mut largest = s.splat(f32::MIN);
    for (score, limit) in scores.iter_mut().zip(limits) {
        let masked = s.load(score).min(s.load(limit));
        largest = largest.max(masked);
        *score = masked.to_array();
    }
    let (largest, mut total) = (s.splat(largest.largest()), s.splat_int(0));
    for score in scores {
        let weight = exp(s, s.load(score) - largest);
        total = total + (weight * s.splat(UNIT)).round();
        *score = weight.to_array();
    }
    partial.fill([0.0; LANES]);
    (partial[0], partial[1]) = (largest.to_array(), [total.sum() as f32 / UNIT; LANES]);
}
