//! The launches of attention. cuda/splits.cuh explains tiles, stripes and splits.

use std::ops::Range;

use blockdraft_backend::{KvFormat, KvShape, Mask, Result, Sparsity};
use blockdraft_kv::PAGE_LEN;

use crate::args::*;
use crate::batch::Batch;
use crate::buffer::Buffer;
use crate::cache::Kv;
use crate::device::Card;
use crate::kernels::Kernel;
use crate::queue::Grid;
use crate::{Cuda, indexer};

/// Stands for no window, and leaves room to add a position.
const NO_WINDOW: usize = 1 << 30;
const STRIPE: usize = STRIPE_TILES as usize * PAGE_LEN;
/// A pass whose partial results would take more than this goes a slice of its rows at a time.
pub(crate) const MOST_PARTIAL_BYTES: usize = 128 << 20;
/// Scratch is sized for a card this large, so that a memory plan holds for any card.
const MOST_MULTIPROCESSORS: usize = 256;
const WARPS: usize = ATTEND_THREADS as usize / 32;
/// For each padded size of head: the kernels for teams of 1, 2 and 4 warps, and for a tree's tails.
const KERNELS: [[&str; 4]; 3] = [
    ["attend_64_by_1", "attend_64_by_2", "attend_64_by_4", "attend_64_tails"],
    ["attend_128_by_1", "attend_128_by_2", "attend_128_by_4", "attend_128_tails"],
    ["attend_256_by_1", "attend_256_by_2", "attend_256_by_4", "attend_256_tails"],
];
const SPARSE_KERNELS: [&str; 3] = ["attend_64_chosen", "attend_128_chosen", "attend_256_chosen"];

/// One for each multiprocessor, with all KV heads together. It sets the order of the sums, so it
/// must not depend on the pass.
fn splits_for(multiprocessors: usize, shape: KvShape) -> usize {
    match shape.format {
        KvFormat::F32 => F32_SPLITS as usize,
        _ => (multiprocessors.min(MOST_MULTIPROCESSORS) / shape.heads).max(1),
    }
}

fn padded_dim(shape: KvShape) -> usize {
    shape.head_dim.next_power_of_two().max(64)
}

/// The bytes of a tile of halves in shared memory.
fn tile_bytes(shape: KvShape) -> usize {
    2 * PAGE_LEN * (2 * padded_dim(shape) + TILE_PADDING as usize)
}

/// How the blocks of a launch share each sequence's queries.
#[derive(Clone, Copy, Debug)]
struct Plan {
    runs: usize,
    run_queries: usize,
    team_warps: usize,
    stages: usize,
    shared_bytes: usize,
}

impl Plan {
    /// For `blocks` blocks a run. There are more runs than the queries need if that fills the card.
    fn new(card: &Card, shape: KvShape, queries: usize, blocks: usize) -> Plan {
        let teams = queries.div_ceil(TEAM_QUERIES as usize);
        let run_teams = teams.div_ceil(teams.div_ceil(WARPS).max(card.multiprocessors / blocks));
        let team_warps = (WARPS / run_teams.next_power_of_two()).min(LARGEST_TEAM as usize);

        let (widened, stage) = match shape.format {
            KvFormat::F16 => (0, tile_bytes(shape)),
            format => (tile_bytes(shape), 2 * PAGE_LEN * format.head_bytes(shape.head_dim)),
        };
        let exchange = if team_warps > 1 { EXCHANGE_BYTES as usize } else { 0 };
        let fixed = 8 * LISTED_PAGES as usize + exchange + widened;
        let stages = ((card.shared_bytes - fixed) / stage).min(MOST_STAGES as usize);
        Plan {
            runs: teams.div_ceil(run_teams),
            run_queries: run_teams * TEAM_QUERIES as usize,
            team_warps,
            stages,
            shared_bytes: fixed + stages * stage,
        }
    }
}

fn rows_of(segment: &SegmentInfo) -> Range<usize> {
    segment.first_row as usize..(segment.first_row + segment.width) as usize
}

/// The stripes that a sequence's rows see.
fn stripes_of(segment: &SegmentInfo, window: usize) -> usize {
    let (start, width) = (segment.committed as usize, segment.width as usize);
    (start + width).div_ceil(STRIPE) - (start + 1).saturating_sub(window) / STRIPE
}

impl Cuda {
    pub(crate) fn launch_attention(
        &mut self,
        out: &mut Buffer,
        (queries, gates): (&Buffer, Option<&Buffer>),
        (kv, layer): (&Kv, usize),
        (mask, chosen): (Mask, Option<(&Buffer, Sparsity)>),
        batch: &Batch,
    ) -> Result<()> {
        let (shape, segments, device) = (kv.shape, &batch.segments, &self.queue.device);
        let (heads, is_f32) = (queries.columns / shape.head_dim, shape.format == KvFormat::F32);
        batch.assert_prepared_for(kv);
        assert!(mask.window != Some(0), "a window holds at least the row itself");
        assert!(queries.rows == batch.rows, "a query for each row");
        assert!(
            gates.is_none_or(|gates| gates.shape() == queries.shape()),
            "a gate for each value"
        );
        assert!(
            queries.columns.is_multiple_of(shape.heads * shape.head_dim),
            "whole groups of heads"
        );
        assert!(
            mask.causal || segments.iter().all(|segment| segment.is_chain != 0),
            "a block is a chain"
        );
        let out = out.reshape_rounded(device, queries.rows, queries.columns)?;
        let window = mask.window.map_or(NO_WINDOW, |window| window.min(NO_WINDOW));
        let Some(mut stripes) = segments.iter().map(|segment| stripes_of(segment, window)).max()
        else {
            return Ok(());
        };
        let [mut group_len, mut most_groups] = [0; 2];
        if let Some((groups, sparsity)) = chosen {
            assert_eq!(groups.shape(), (batch.rows, sparsity.most_groups), "each row's groups");
            [group_len, most_groups] = indexer::checked(sparsity)?;
            stripes =
                stripes.min(((sparsity.most_groups + 1) * sparsity.group_len).div_ceil(STRIPE));
        }

        // Rounded up, so that the context can grow for long under the same graph.
        let busy = if is_f32 { usize::MAX } else { stripes.next_multiple_of(8) };
        let [splits, most_splits] = [device.card.multiprocessors, MOST_MULTIPROCESSORS]
            .map(|multiprocessors| splits_for(multiprocessors, shape));
        let (partials, sum_bytes) = (splits.min(busy), 4 * heads * padded_dim(shape));
        let room = (batch.rows * most_splits.min(busy))
            .min((self.most_partial_bytes / sum_bytes).max(most_splits));
        let slice =
            if batch.rows * partials <= room { batch.rows } else { 1 << (room / partials).ilog2() };

        let args = AttendArgs {
            tables: batch.tables,
            kv: kv.layer(layer),
            queries: queries.address(),
            gates: gates.map_or(0, Buffer::address),
            chosen: chosen.map_or(0, |(groups, _)| groups.address()),
            group_len,
            most_groups,
            sums: self.scratch.sums.reserve(device, room * sum_bytes)?,
            totals: self.scratch.totals.reserve(device, room * 8 * heads)?,
            out,
            heads: heads as i32,
            causal: mask.causal.into(),
            window: window as i32,
            splits: splits as i32,
            partials: partials as i32,
            padded_dim: padded_dim(shape) as i32,
            ..bytemuck::Zeroable::zeroed()
        };
        for first in (0..batch.rows).step_by(slice) {
            let rows = first..batch.rows.min(first + slice);
            let args = AttendArgs { first_row: first as i32, end_row: rows.end as i32, ..args };
            if is_f32 {
                let grid = Grid::new([rows.len(), heads], 32 * F32_SPLITS as usize);
                self.queue.launch(Kernel::new("attention_f32", "attend_f32"), grid, args)?;
            } else if chosen.is_some() {
                let kernel =
                    Kernel::new("attention_chosen", SPARSE_KERNELS[padded_dim(shape) / 128]);
                self.launch_paths(kernel, args, shape, partials)?;
            } else {
                self.launch_tiles(args, shape, segments, rows.clone())?;
            }
            let mut grid = Grid::over_steps(rows.len(), queries.columns);
            (grid.threads[1], grid.shared_bytes) =
                (MERGE_PARTS as usize, MERGE_SHARED_BYTES as usize);
            self.queue.launch(Kernel::new("attention_merge", "merge_splits"), grid, args)?;
        }
        Ok(())
    }

    /// Queues the partial results of `rows`, on the tensor cores.
    fn launch_tiles(
        &mut self,
        args: AttendArgs,
        shape: KvShape,
        segments: &[SegmentInfo],
        rows: Range<usize>,
    ) -> Result<()> {
        let first_segment = segments.partition_point(|segment| rows_of(segment).end <= rows.start);
        let end_segment = segments.partition_point(|segment| rows_of(segment).start < rows.end);
        let segments = &segments[first_segment..end_segment];
        let widths = segments.iter().map(rows_of);
        let widest = widths.map(|own| own.end.min(rows.end) - own.start.max(rows.start)).max();
        let (group, names) = (args.heads as usize / shape.heads, KERNELS[padded_dim(shape) / 128]);
        let threads = [ATTEND_THREADS as usize, 1, 1];

        let blocks = [segments.len() * shape.heads, args.partials as usize];
        let queries = widest.expect("a row has a sequence") * group;
        let plan = Plan::new(&self.queue.device.card, shape, queries, blocks[0] * blocks[1]);
        self.queue.launch(
            Kernel::new("attention", names[plan.team_warps / 2]),
            Grid {
                blocks: [plan.runs, blocks[0], blocks[1]],
                threads,
                shared_bytes: plan.shared_bytes,
            },
            AttendArgs {
                first_segment: first_segment as i32,
                run_queries: plan.run_queries as i32,
                stages: plan.stages as i32,
                ..args
            },
        )?;

        let trees = segments.iter().filter(|segment| segment.is_chain == 0);
        let Some(nodes) = trees.map(|tree| tree.width as usize).max() else { return Ok(()) };
        let stripes = (nodes.div_ceil(STRIPE) + 1).min(args.splits as usize);
        self.launch_paths(Kernel::new("attention", names[3]), args, shape, stripes)
    }

    /// Queues a kernel of cuda/attention_paths.cuh, with this many blocks for each row and KV head.
    fn launch_paths(
        &mut self,
        kernel: Kernel,
        args: AttendArgs,
        shape: KvShape,
        stripes: usize,
    ) -> Result<()> {
        let run_queries = WARPS / LARGEST_TEAM as usize * TEAM_QUERIES as usize;
        let (group, rows) = (args.heads as usize / shape.heads, args.end_row - args.first_row);
        let grid = Grid {
            blocks: [group.div_ceil(run_queries), rows as usize * shape.heads, stripes],
            threads: [ATTEND_THREADS as usize, 1, 1],
            shared_bytes: EXCHANGE_BYTES as usize + tile_bytes(shape),
        };
        self.queue.launch(kernel, grid, AttendArgs { run_queries: run_queries as i32, ..args })
    }
}

#[cfg(all(test, feature = "emulated"))]
mod tests {
    use blockdraft_backend::{Backend, Layout, Paged};
    use blockdraft_testkit::random_floats;
    use blockdraft_verify::Tree;

    use super::*;

    /// One layer's attention, with heads of 32, for a tree on each sequence.
    fn attend(cuda: &mut Cuda, cache: &mut Paged<Cuda>, trees: &[Tree]) -> Buffer {
        let (mut layout, mut batch) = (Layout::new(), Batch::default());
        for (sequence, tree) in trees.iter().enumerate() {
            cache.place(&mut layout, sequence, tree.clone());
        }
        let (rows, heads) =
            (trees.iter().map(Tree::width).sum::<usize>(), cache.storage.shape.heads);
        let [mut x, mut queries, mut out] = Default::default();
        cuda.write(&mut x, &random_floats(1, rows * heads * 32), heads * 32).unwrap();
        cuda.write(&mut queries, &random_floats(2, rows * heads * 64), heads * 64).unwrap();
        cuda.prepare(&mut batch, &layout, &mut cache.storage).unwrap();
        cuda.store_kv(&mut cache.storage, 0, [&x, &x], &batch).unwrap();
        cuda.attend(&mut out, (&queries, None), &cache.storage, 0, Mask::TREE, &batch).unwrap();
        cuda.finish().unwrap();
        out
    }

    #[test]
    fn slicing_a_pass_changes_no_bit() {
        let mut tree = Tree::new(0);
        (0..20).for_each(|node| _ = tree.push(node / 2, node as u32));
        let trees = [Tree::chain(&[0; 139]), tree, Tree::chain(&[0; 3])];
        for format in [KvFormat::F32, KvFormat::F16, KvFormat::Q8_0] {
            let [(whole, few), (sliced, many)] = [MOST_PARTIAL_BYTES, 0].map(|bytes| {
                let mut cuda = Cuda::emulated().unwrap();
                cuda.most_partial_bytes = bytes;
                let mut cache = Paged::new(&mut cuda, KvShape::new(1, 2, 32, format)).unwrap();
                let out = attend(&mut cuda, &mut cache, &trees);
                (cuda.read(&out).unwrap(), cuda.kernel_launches())
            });
            assert!(whole == sliced && few < many, "{format}");
        }
    }

    #[test]
    fn every_plan_fits_and_fills_its_card() {
        for card @ Card { multiprocessors, .. } in Card::samples() {
            for format in [KvFormat::F16, KvFormat::Q8_0, KvFormat::Q4_0] {
                for (heads, group, d) in [(4, 6, 256), (2, 16, 128), (8, 4, 128), (3, 3, 64)] {
                    let shape = KvShape::new(1, heads, d, format);
                    let blocks = heads * splits_for(multiprocessors, shape);
                    assert!(blocks <= multiprocessors && blocks + heads > multiprocessors);
                    for rows in 1..=512 {
                        let plan = Plan::new(&card, shape, rows * group, blocks);
                        assert!(
                            plan.shared_bytes <= card.shared_bytes && plan.stages >= 2,
                            "{plan:?}"
                        );
                        assert!(plan.runs * plan.run_queries >= rows * group, "{plan:?}");
                        assert!(
                            plan.run_queries / TEAM_QUERIES as usize * plan.team_warps <= WARPS,
                            "{plan:?}"
                        );
                    }
                }
            }
        }
    }
}
