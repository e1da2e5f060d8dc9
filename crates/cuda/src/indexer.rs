//! The launches of cuda/indexer.cu.

use blockdraft_backend::{KvFormat, Norm, Result, Sparsity};

use crate::Cuda;
use crate::args::*;
use crate::batch::Batch;
use crate::buffer::Buffer;
use crate::cache::{Kv, MOST_HEAD_DIM};
use crate::error::unsupported;
use crate::kernels::Kernel;
use crate::queue::Grid;

/// A pass whose scores would take more than this goes a slice of its rows at a time.
const MOST_SCORE_BYTES: usize = 32 << 20;
/// A float for each channel of a key, or a count for each value of a byte.
const SHARED_BYTES: usize = 1024;

/// A group's positions, and the most groups, as kernels take them.
pub(crate) fn checked(Sparsity { group_len, most_groups, .. }: Sparsity) -> Result<[i32; 2]> {
    match group_len.saturating_mul(most_groups) {
        1..0x1000_0000 => Ok([group_len as i32, most_groups as i32]),
        _ => Err(unsupported(format!("attention to {most_groups} groups of {group_len}"))),
    }
}

fn key_len(trail: &Kv) -> Result<usize> {
    match trail.shape.trail_columns.expect("an indexer's keys are in a trail") {
        len if len.is_multiple_of(8) && len <= MOST_HEAD_DIM => Ok(len),
        len => Err(unsupported(format!(
            "an indexer with heads of size {len}, only multiples of 8 up to {MOST_HEAD_DIM}"
        ))),
    }
}

impl Cuda {
    pub(crate) fn launch_group_keys(
        &mut self,
        (trail, layer): (&Kv, usize),
        (keys, norm): (&Buffer, &Norm<Self>),
        angles: &Buffer,
        sparsity: Sparsity,
        batch: &Batch,
    ) -> Result<()> {
        let len = key_len(trail)?;
        batch.assert_prepared_for(trail);
        assert_eq!(keys.shape(), (batch.rows, len), "a key for each row");
        assert!(angles.rows == batch.rows && angles.columns <= len, "angles for each row");
        let args = GroupsArgs {
            tables: batch.tables,
            trail: trail.layer(layer),
            keys: keys.address(),
            gain: norm.gain.address(len),
            angles: angles.address(),
            epsilon: norm.epsilon,
            key_len: len as i32,
            pairs: angles.columns as i32 / 2,
            group_len: checked(sparsity)?[0],
        };
        let grid = Grid::new([batch.rows, 1], len.next_multiple_of(32));
        let grid = Grid { shared_bytes: SHARED_BYTES, ..grid };
        self.queue.launch(Kernel::new("indexer", "store_groups"), grid, args)
    }

    pub(crate) fn launch_choice(
        &mut self,
        out: &mut Buffer,
        queries: &Buffer,
        (trail, layer): (&Kv, usize),
        sparsity: Sparsity,
        batch: &Batch,
    ) -> Result<()> {
        let (len, [group_len, most_groups]) = (key_len(trail)?, checked(sparsity)?);
        batch.assert_prepared_for(trail);
        assert!(queries.rows == batch.rows && queries.columns.is_multiple_of(len), "whole queries");
        let ends = batch.segments.iter().map(|own| (own.committed + own.width) / group_len);
        let groups = ends.max().unwrap_or(0) as usize;
        // Rounded up, so that the context can grow for long under the same graph.
        let stride = groups.max(sparsity.most_groups).next_power_of_two();
        let slice = (MOST_SCORE_BYTES / (4 * stride)).clamp(1, batch.rows.max(1));
        let device = &self.queue.device;
        let args = ChooseArgs {
            tables: batch.tables,
            trail: trail.layer(layer),
            queries: queries.address(),
            scores: self.scratch.group_scores.reserve(device, 4 * slice * stride)?,
            out: out.reshape(device, batch.rows, sparsity.most_groups)?.values,
            heads: (queries.columns / len) as i32,
            key_len: len as i32,
            group_len,
            most_groups,
            score_stride: stride as i32,
            first_row: 0,
        };
        // A block scores 64 groups at a time, after loading its row's queries.
        let sharers = (4 * device.card.multiprocessors / slice).clamp(1, stride.div_ceil(64));
        let is_f32 = trail.shape.format == KvFormat::F32;
        let score =
            Kernel::new("indexer", if is_f32 { "score_groups_f32" } else { "score_groups" });
        for first in (0..batch.rows).step_by(slice) {
            let rows = slice.min(batch.rows - first);
            let args = ChooseArgs { first_row: first as i32, ..args };
            if groups > sparsity.most_groups {
                self.queue.launch(score, Grid::new([rows, sharers], ROW_THREADS as usize), args)?;
            }
            let grid = Grid::new([rows, 1], (stride / 4).clamp(32, CHOOSE_THREADS as usize));
            let grid = Grid { shared_bytes: SHARED_BYTES, ..grid };
            self.queue.launch(Kernel::new("indexer", "choose_groups"), grid, args)?;
        }
        Ok(())
    }
}
