//! Matrices on the card.

use std::sync::Arc;

use blockdraft_backend::Result;
use blockdraft_quant::MatrixSource;

use crate::Cuda;
use crate::args::DecodeArgs;
use crate::buffer::Buffer;
use crate::device::Device;
use crate::error::unsupported;
use crate::kernels::Kernel;
use crate::lent::Lent;
use crate::memory::{Memory, Purpose};
use crate::ownership::Resident;
use crate::pack::{Packing, TILE};
use crate::queue::Grid;

/// Weights are repacked and copied in runs of about this many bytes.
const RUN_BYTES: usize = 32 << 20;
/// Far above any model, and low enough that no size of a matrix can wrap round.
const MOST_SIDE: usize = 1 << 24;

/// Weights in the kernels' layout.
pub struct Matrix {
    /// Empty if it is `lent`.
    pub(crate) records: Memory,
    /// For a stack that the host holds: its layer's experts, and its number among their three stacks.
    pub(crate) lent: Option<(Arc<Lent>, usize)>,
    pub(crate) codebook: Memory,
    pub(crate) packing: Packing,
    pub(crate) scale: f32,
    pub(crate) outputs: usize,
    pub(crate) inputs: usize,
}

impl Resident for Matrix {
    fn is_on(&self, device: &Arc<Device>) -> bool {
        self.lent.is_none() && self.records.is_on(device)
    }
}

impl Matrix {
    /// `origin` is the address that the homes of lent experts count from.
    pub(crate) fn address(&self, origin: u64) -> u64 {
        match &self.lent {
            Some((lent, stack)) => origin + lent.offset_of(*stack) as u64,
            None => self.records.address(),
        }
    }

    pub(crate) fn tile_bytes(&self) -> usize {
        self.steps() * self.packing.record_bytes()
    }

    pub(crate) fn steps(&self) -> usize {
        self.inputs.div_ceil(self.packing.step())
    }

    pub(crate) fn shares_kernel_with(&self, other: &Matrix) -> bool {
        self.packing.format == other.packing.format
    }
}

impl Cuda {
    /// All of a matrix but its records.
    pub(crate) fn describe_matrix(&mut self, source: &dyn MatrixSource) -> Result<Matrix> {
        let (packing, (outputs, inputs)) = (Packing::of(source.format())?, source.shape());
        assert!(outputs > 0 && inputs > 0, "a matrix cannot be empty");
        if outputs > MOST_SIDE {
            return Err(unsupported(format!("a matrix of {outputs} rows")));
        }
        if inputs > MOST_SIDE {
            return Err(unsupported(format!("a matrix of {inputs} columns")));
        }
        self.queue.finish()?;
        let mut codebook =
            Memory::new(&self.queue.device, packing.codebook_bytes(), Purpose::Weights)?;
        codebook.write(0, &packing.codebook())?;
        let (records, scale) = (Memory::default(), source.scale());
        Ok(Matrix { records, lent: None, codebook, packing, scale, outputs, inputs })
    }

    pub(crate) fn load_matrix(&mut self, source: &dyn MatrixSource) -> Result<Matrix> {
        let mut matrix = self.describe_matrix(source)?;
        let (Matrix { packing, outputs, inputs, .. }, tile_bytes) = (&matrix, matrix.tile_bytes());
        let (packing, outputs, row_bytes) = (*packing, *outputs, packing.format.bytes_for(*inputs));
        let (tiles, run_tiles) = (outputs.div_ceil(TILE), RUN_BYTES.div_ceil(tile_bytes));
        matrix.records = Memory::new(&self.queue.device, tiles * tile_bytes, Purpose::Weights)?;
        if self.queue.device.is_dry() {
            return Ok(matrix);
        }
        let mut run = vec![0; run_tiles.min(tiles) * tile_bytes];
        for first in (0..tiles).step_by(run_tiles) {
            let run = &mut run[..run_tiles.min(tiles - first) * tile_bytes];
            self.pool.for_each_chunk(run, tile_bytes, |index, tile| {
                let rows = (first + index) * TILE..outputs.min((first + index + 1) * TILE);
                let mut encoded = vec![0; rows.len() * row_bytes];
                source.read(rows, &mut encoded);
                tile.fill(0);
                for (output, row) in encoded.chunks(row_bytes).enumerate() {
                    packing.pack_row(row, output, tile);
                }
            });
            matrix.records.write(first * tile_bytes, run)?;
        }
        Ok(matrix)
    }

    /// Sets `out` to the `rows` rows of `table` that `ids` numbers, with `id_stride` words between them.
    pub(crate) fn decode_rows(
        &mut self,
        out: &mut Buffer,
        table: &Matrix,
        (ids, id_stride, rows): (u64, usize, usize),
        scale: f32,
    ) -> Result<()> {
        let out = out.reshape(&self.queue.device, rows, table.inputs)?;
        let args = DecodeArgs {
            weights: table.records.address(),
            codebook: table.codebook.address(),
            ids,
            out,
            id_stride: id_stride as i32,
            scale: scale * table.scale,
        };
        let kernel = Kernel::for_format("decode_rows", table.packing.format);
        self.queue.launch(kernel, Grid::new([rows, table.steps()], 32), args)
    }
}
