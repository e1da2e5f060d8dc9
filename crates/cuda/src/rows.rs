//! The launches of cuda/rows.cu.

use blockdraft_backend::{Convolution, Norm, Result};
use bytemuck::{Pod, Zeroable};

use crate::Cuda;
use crate::args::*;
use crate::batch::Batch;
use crate::buffer::Buffer;
use crate::kernels::Kernel;
use crate::queue::Grid;

impl Cuda {
    pub(crate) fn launch_rows(
        &mut self,
        name: &'static str,
        (rows, columns): (usize, usize),
        args: impl Pod,
    ) -> Result<()> {
        self.queue.launch(Kernel::new("rows", name), Grid::over_rows(rows, columns), args)
    }

    /// With `added` it adds to `out`, and then starts that norm unless it is null.
    pub(crate) fn launch_norm(
        &mut self,
        out: Rows,
        x: &Buffer,
        norm: &Norm<Self>,
        added: Option<NormStart>,
    ) -> Result<()> {
        let args = NormArgs {
            out,
            x: x.address(),
            gain: norm.gain.address(x.columns),
            epsilon: norm.epsilon,
            adds: added.is_some().into(),
            next: added.unwrap_or(NormStart::zeroed()),
        };
        self.launch_rows("rms_norm", x.shape(), args)
    }

    pub(crate) fn launch_convolution(
        &mut self,
        out: &mut Buffer,
        x: &Buffer,
        &Convolution { base, offsets, side, .. }: &Convolution<'_, Self>,
        batch: &Batch,
    ) -> Result<()> {
        assert!(side < 2, "a convolution has sides 0 and 1, not {side}");
        let taps = base.len / (2 * x.columns);
        let groups = offsets.columns / (2 * taps);
        assert!(x.rows == batch.rows && x.rows == offsets.rows, "offsets for each row");
        assert!(
            offsets.columns == 2 * taps * groups && x.columns.is_multiple_of(groups),
            "whole groups"
        );
        assert!(side == 0 || out.shape() == x.shape(), "the residual's shape");
        let args = ConvolveArgs {
            // What comes before a sublayer feeds its matmul.
            out: if side == 0 {
                out.reshape_rounded(&self.queue.device, x.rows, x.columns)?
            } else {
                out.modify()
            },
            x: x.address(),
            base: base.address(2 * taps * x.columns),
            offsets: offsets.address(),
            rows: batch.tables.rows,
            taps: taps as i32,
            groups: groups as i32,
            side: side as i32,
            unused: 0,
        };
        self.launch_rows("convolve", x.shape(), args)
    }
}
