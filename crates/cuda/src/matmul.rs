//! The shapes of a matmul's launches.
//!
//! A 4-bit matmul is bound by memory at few rows, and then by issuing the instructions that apply its
//! scales: from 16 rows on an H200, and at 32 on an H100.

use blockdraft_backend::Result;
use blockdraft_quant::Format;
use bytemuck::Zeroable;

use crate::Cuda;
use crate::args::*;
use crate::buffer::{Buffer, groups, groups_per_block, is_wide};
use crate::device::Card;
use crate::error::unsupported;
use crate::kernels::Kernel;
use crate::matrix::Matrix;
use crate::pack::{Packing, TILE};
use crate::queue::Grid;

/// Warps that keep a multiprocessor busy.
const BUSY_WARPS: usize = 16;
/// The most warps in a block.
const WARPS: usize = 12;
/// The limit of a grid's second dimension.
const MOST_BLOCKS: usize = 65_535;

/// For 1, 2, 4 and 8 groups of rows a block.
const KERNELS: [&str; 4] = ["matmul_8", "matmul_16", "matmul_32", "matmul_64"];
/// Those that have the last of them.
const WIDE_FORMATS: [Format; 4] = [Format::Q4_K, Format::Q5_K, Format::Q6_K, Format::IQ4_XS];

/// For experts in `FORMATS_WITH_MINS`, likewise.
const IN_ORDER_KERNELS: [&str; 3] = ["in_order_8", "in_order_16", "in_order_32"];
const FORMATS_WITH_MINS: [Format; 4] = [Format::Q4_1, Format::Q5_1, Format::Q4_K, Format::Q5_K];

/// A matrix, the address of its output, and the number of its outputs to compute.
pub(crate) type Product<'a> = (&'a Matrix, u64, usize);

/// What a launch does with its products.
#[derive(Clone, Copy)]
pub(crate) enum Mode {
    Set,
    /// It then starts this norm, unless that is null.
    Add(NormStart),
    /// They are a gate and an up matrix, and these rows take the result.
    Gate(Rows),
    /// As `Set`, side by side with other launches, which have `all_tiles` tiles together.
    Shared {
        is_first: bool,
        all_tiles: usize,
    },
}

/// Says that a launch's rows are batches, and its matrices stacks of experts.
#[derive(Clone, Copy)]
pub(crate) struct Batches {
    /// The address of an `ExpertBatch` for each.
    pub(crate) table: u64,
    /// The rows that each has room for.
    pub(crate) rows: usize,
    /// The experts of one row.
    pub(crate) chosen: usize,
    /// The address of each stack's scales.
    pub(crate) scales: [u64; 2],
    /// For stacks that are lent: the address of each expert's home, and the one that homes count from.
    pub(crate) homes: [u64; 2],
}

fn tiles_of(products: &[Product<'_>]) -> usize {
    products.iter().map(|(.., outputs)| outputs.div_ceil(TILE)).sum()
}

/// The shape of a block.
#[derive(Clone, Copy, Debug)]
struct Plan {
    /// Of 8 rows each.
    groups: usize,
    tiles: usize,
    /// The runs of inputs that are summed apart.
    splits: usize,
    /// One for each split, or one for all in the wide kernel.
    teams: usize,
    /// The steps that it holds in shared memory.
    stages: usize,
}

impl Plan {
    /// `splits` sets the order of the sums, so it must not depend on `rows`.
    fn new(
        card: &Card,
        packing: Packing,
        all_tiles: usize,
        steps: usize,
        rows: usize,
        [gated, may_split]: [bool; 2],
    ) -> Plan {
        let blocks_on_busiest = |tiles| all_tiles.div_ceil(tiles).div_ceil(card.multiprocessors);
        let choices: &[usize] = if gated { &[4] } else { &[4, 3, 6, 5] };
        let tiles = choices
            .iter()
            .copied()
            .min_by_key(|&tiles| tiles * blocks_on_busiest(tiles))
            .unwrap_or(4);
        let fits = |plan: &Plan, blocks| {
            // The driver keeps 1 KiB for each block.
            plan.tiles * plan.teams <= WARPS
                && blocks * (plan.shared_bytes(packing) + 1024) <= card.shared_bytes + 1024
        };

        let resident = blocks_on_busiest(tiles);
        let with_splits = |splits| Plan { groups: 4, tiles, splits, teams: splits, stages: 2 };
        let most_splits =
            (BUSY_WARPS / (tiles * resident)).clamp(1, if may_split { steps.min(4) } else { 1 });
        let fitting = (1..=most_splits).rev().map(with_splits).find(|plan| fits(plan, 1));
        let plan = Plan { groups: groups_per_block(rows), ..fitting.unwrap_or(with_splits(1)) };
        let better = match rows {
            _ if is_wide(rows) && WIDE_FORMATS.contains(&packing.format) => {
                let (groups, tiles) = (WIDE_GROUPS as usize, WIDE_TILES as usize);
                Some(Plan { groups, tiles, teams: 1, ..plan })
            }
            // More tiles share each copy of the activations.
            33.. if !gated => {
                (tiles..=6).rev().map(|tiles| Plan { tiles, ..plan }).find(|plan| fits(plan, 1))
            }
            33.. => None,
            _ => Some(Plan { stages: 3, ..plan }).filter(|plan| fits(plan, resident)),
        };
        better.unwrap_or(plan)
    }

    fn rows(self) -> usize {
        self.groups * GROUP_ROWS as usize
    }

    /// Any codebook and the teams' rings, which later hold their sums.
    fn ring_bytes(self, packing: Packing) -> usize {
        let stage = self.groups * packing.input_bytes() + self.tiles * packing.record_bytes();
        packing.codebook_bytes() + self.teams * self.stages * stage
    }

    /// Those, and a scale for each row.
    fn shared_bytes(self, packing: Packing) -> usize {
        self.ring_bytes(packing) + 4 * self.rows()
    }
}

impl Cuda {
    /// Multiplies `x` by any matrices, with a launch for each format.
    pub(crate) fn multiply_all(&mut self, x: &Buffer, mut waiting: Vec<Product<'_>>) -> Result<()> {
        // A launch that stages the input would come between the others.
        let is_staged = x.view().rounded != 0
            && !waiting.iter().any(|(matrix, ..)| matrix.packing.format.is_float());
        let (all_tiles, mut launches) = (tiles_of(&waiting), Vec::<Vec<_>>::new());
        while let Some(&(first, ..)) = waiting.first() {
            let alike = waiting.extract_if(.., |(matrix, ..)| matrix.shares_kernel_with(first));
            launches.push(alike.take(MOST_PARTS as usize).collect());
        }
        launches.sort_by_key(|products| std::cmp::Reverse(tiles_of(products)));
        let is_shared = launches.len() > 1 && is_staged && self.queue.device.card.overlaps_launches;
        for (index, products) in launches.iter().enumerate() {
            let mode = if is_shared {
                Mode::Shared { is_first: index == 0, all_tiles }
            } else {
                Mode::Set
            };
            self.multiply(x, products, mode, None)?;
        }
        Ok(())
    }

    /// Multiplies `x` by a few matrices of one format.
    pub(crate) fn multiply(
        &mut self,
        x: &Buffer,
        matrices: &[Product<'_>],
        mode: Mode,
        batches: Option<Batches>,
    ) -> Result<()> {
        assert!(
            matrices.iter().all(|(matrix, ..)| matrix.inputs == x.columns),
            "inputs of {}",
            x.columns
        );
        let (first, _, outputs) = matrices[0];
        let mut args = MatmulArgs::zeroed();
        let mut all_tiles = tiles_of(matrices) * batches.map_or(1, |batches| batches.chosen);
        match mode {
            Mode::Set => {}
            Mode::Add(next) => {
                x.assert_finished();
                (args.mode, args.next) = (MATMUL_ADD as i32, next);
            }
            Mode::Gate(out) => (args.mode, args.next.out) = (MATMUL_GATE as i32, out),
            Mode::Shared { is_first, all_tiles: together } => {
                args.order = if is_first { ORDER_FIRST } else { ORDER_BESIDE } as i32;
                all_tiles = together;
            }
        }
        let (packing, steps, is_gated) =
            (first.packing, first.steps(), matches!(mode, Mode::Gate(_)));
        let (device, rows) = (&self.queue.device, batches.map_or(x.rows, |batches| batches.rows));
        // The host adds up an expert's inputs in one run.
        let plan =
            Plan::new(&device.card, packing, all_tiles, steps, rows, [is_gated, batches.is_none()]);
        let [homes, origin] = batches.map_or([0; 2], |batches| batches.homes);

        let mut blocks = 0;
        args.parts.iter_mut().for_each(|part| part.first_block = i32::MAX);
        for (part, &(matrix, out, outputs)) in args.parts.iter_mut().zip(matrices) {
            *part = MatmulPart {
                weights: matrix.address(origin),
                out,
                outputs: outputs as i32,
                first_block: blocks as i32,
                scale: matrix.scale,
                inverse_scale: matrix.scale.recip(),
            };
            blocks += if is_gated { 0 } else { outputs.div_ceil(plan.tiles * TILE) };
        }
        // The blocks past the matrix write the rounded copy's zeros.
        let padded = outputs.next_multiple_of(ROUNDED_STEP as usize);
        if is_gated {
            blocks = padded / (plan.tiles / 2 * TILE);
        } else if args.next.gain != 0 {
            blocks = padded.div_ceil(plan.tiles * TILE);
            let counters = x.rows.div_ceil(4) * (padded / 32);
            args.arrivals = self.scratch.arrivals.reserve_counters(device, counters)?;
        }
        if blocks > MOST_BLOCKS {
            return Err(unsupported(format!("a matrix of {outputs} rows")));
        }

        let args = MatmulArgs {
            x: self.staged(x, packing, steps)?,
            codebook: first.codebook.address(),
            norm: x.norm_end(),
            batches: batches.map_or(0, |batches| batches.table),
            expert_scales: batches.map_or([0; 2], |batches| batches.scales),
            homes,
            groups: groups(x.rows) as i32,
            rows: x.rows as i32,
            steps: steps as i32,
            stages: plan.stages as i32,
            splits: plan.splits as i32,
            row_scales_at: plan.ring_bytes(packing) as i32,
            ..args
        };
        let grid = Grid {
            blocks: [x.rows.div_ceil(plan.rows()), blocks, 1],
            threads: [32, plan.tiles, plan.teams],
            shared_bytes: plan.shared_bytes(packing),
        };
        let is_in_order = batches.is_some() && FORMATS_WITH_MINS.contains(&packing.format);
        let name = if is_in_order { &IN_ORDER_KERNELS[..] } else { &KERNELS }
            [plan.groups.ilog2() as usize];
        self.queue.launch(Kernel::for_format(name, packing.format), grid, args)
    }

    /// The address of `x` in the form that a matmul reads, which its producer may have left already.
    fn staged(&mut self, x: &Buffer, packing: Packing, steps: usize) -> Result<u64> {
        let (view, as_floats) = (x.view(), packing.format.is_float());
        if view.rounded != 0 && !as_floats {
            return Ok(view.rounded);
        }
        let bytes = steps * groups(x.rows) * packing.input_bytes();
        let rounded = self.scratch.staged.reserve(&self.queue.device, bytes)?;
        let args =
            StageArgs { x: Rows { rounded, ..view }, as_floats: as_floats.into(), unused: 0 };
        self.queue.launch(
            Kernel::new("rows", "stage_rows"),
            Grid::over_rows(x.rows, x.columns),
            args,
        )?;
        Ok(rounded)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_plan_fits_its_card_and_splits_alike_at_every_width() {
        for card in Card::samples() {
            for packing in Format::ALL.iter().map(|&format| Packing::of(format).unwrap()) {
                for (tiles, gated) in
                    (1..2500).step_by(7).flat_map(|tiles| [(tiles, false), (tiles, true)])
                {
                    let plans = [1, 9, 17, 100, 512]
                        .map(|rows| Plan::new(&card, packing, tiles, 20, rows, [gated, true]));
                    for plan in plans {
                        let sums = plan.teams * plan.rows() * (plan.tiles * TILE + 4) * 4;
                        assert!(sums <= plan.ring_bytes(packing), "{plan:?}");
                        assert!(plan.shared_bytes(packing) <= card.shared_bytes, "{plan:?}");
                        assert!(plan.tiles >= 3 && plan.tiles * plan.teams <= WARPS, "{plan:?}");
                        assert_eq!(plan.splits, plans[0].splits);
                    }
                }
            }
        }
    }
}
