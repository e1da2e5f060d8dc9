//! The launches of attention. cuda/splits.cuh explains tiles and splits.

use blockdraft_backend::{KvFormat, Mask, Result};
use blockdraft_kv::PAGE_LEN;

use crate::Cuda;
use crate::args::*;
use crate::batch::Batch;
use crate::buffer::Buffer;
use crate::cache::Kv;
use crate::kernels::Kernel;
use crate::queue::Grid;

/// Stands for no window, and leaves room to add a position.
const NO_WINDOW: usize = 1 << 30;
/// Up to this window, splits keep their shortest length.
const SHORT_WINDOW: usize = 8192;

fn split_of(position: usize, octave_bits: u32) -> usize {
    let unit = position / PAGE_LEN / SPLIT_TILES as usize;
    let doublings = unit.max(1).ilog2().saturating_sub(octave_bits);
    ((doublings as usize) << octave_bits) + (unit >> doublings)
}

/// A launch of the tensor-core kernel for runs of up to `queries` queries.
fn tiled_grid(queries: usize, blocks: [usize; 2], padded_dim: usize) -> Grid {
    let runs = queries.div_ceil(8 * 16);
    // With few queries, the other warps still help to copy.
    let threads = 32 * queries.div_ceil(16 * runs).max(4);
    let (tiles, parked) =
        (4 * PAGE_LEN * (2 * padded_dim + 16), padded_dim.saturating_sub(128) * threads);
    Grid {
        blocks: [runs, blocks[0], blocks[1]],
        threads: [threads, 1, 1],
        shared_bytes: tiles + parked,
    }
}

impl Cuda {
    pub(crate) fn launch_attention(
        &mut self,
        out: &mut Buffer,
        (queries, gates): (&Buffer, Option<&Buffer>),
        (kv, layer): (&Kv, usize),
        mask: Mask,
        batch: &Batch,
    ) -> Result<()> {
        let (shape, segments, device) = (kv.shape, &batch.segments, &self.queue.device);
        let (heads, is_f32) = (queries.columns / shape.head_dim, shape.format == KvFormat::F32);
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
        let Some(widest) = segments.iter().map(|segment| segment.width as usize).max() else {
            return Ok(());
        };

        let window = mask.window.map_or(NO_WINDOW, |window| window.min(NO_WINDOW));
        // Fewer KV heads need more splits to fill the card.
        let octave_bits =
            if window <= SHORT_WINDOW { 24 } else { (64 / shape.heads).max(8).ilog2() };
        let unfolded = || segments.iter().filter(|segment| segment.is_folded == 0 || is_f32);
        let needed = unfolded().map(|segment| {
            let (start, width) = (segment.committed as usize, segment.width as usize);
            split_of(start + width - 1, octave_bits) + 1
                - split_of((start + 1).saturating_sub(window), octave_bits)
        });
        // Rounded up, so that the context can grow for long under the same graph.
        let splits = needed
            .max()
            .map_or(1, |splits| splits.next_power_of_two().clamp(8, splits.next_multiple_of(32)));
        let splits = if is_f32 { F32_SPLITS as usize } else { splits };
        let unfolded_rows: usize = unfolded().map(|segment| segment.width as usize).sum();
        let partials = (unfolded_rows * splits + batch.rows - unfolded_rows) * heads;
        let padded_dim = shape.head_dim.next_power_of_two().max(64);

        let args = AttendArgs {
            tables: batch.tables,
            kv: kv.layer(layer),
            queries: queries.address(),
            gates: gates.map_or(0, Buffer::address),
            sums: self.scratch.sums.reserve(device, 4 * partials * padded_dim)?,
            totals: self.scratch.totals.reserve(device, 8 * partials)?,
            out,
            heads: heads as i32,
            causal: mask.causal.into(),
            window: window as i32,
            splits: splits as i32,
            octave_bits: octave_bits as i32,
            tails: 0,
            padded_dim: padded_dim as i32,
            unused: 0,
        };
        if is_f32 {
            let grid = Grid::new([batch.rows, heads], 32 * F32_SPLITS as usize);
            self.queue.launch(Kernel::new("attention_f32", "attend_f32"), grid, args)?;
        } else {
            let name = ["attend_64", "attend_128", "attend_256"][padded_dim / 128];
            let (kernel, group) = (Kernel::new("attention", name), heads / shape.heads);
            let shared =
                tiled_grid(widest * group, [segments.len() * shape.heads, splits], padded_dim);
            self.queue.launch(kernel, shared, args)?;
            if segments.iter().any(|segment| segment.is_chain == 0) {
                let tails = tiled_grid(group, [batch.rows * shape.heads, 1], padded_dim);
                self.queue.launch(kernel, tails, AttendArgs { tails: 1, ..args })?;
            }
        }
        let grid = Grid::over_steps(batch.rows, queries.columns);
        self.queue.launch(Kernel::new("attention_merge", "merge_splits"), grid, args)
    }
}
