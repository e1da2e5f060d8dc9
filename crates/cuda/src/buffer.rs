//! Activations on the card.

use std::sync::Arc;

use blockdraft_backend::{Norm, Result};

use crate::Cuda;
use crate::args::{GROUP_ROWS, NormEnd, NormStart, ROUNDED_BYTES, ROUNDED_STEP, Rows, WIDE_GROUPS};
use crate::device::Device;
use crate::error::unsupported;
use crate::memory::Memory;
use crate::ownership::Resident;

/// Kernels count rows and columns in 32 bits, and this leaves them room to round up.
const LONGEST_SIDE: usize = 1 << 30;

/// Rows of floats, and perhaps their rounded copy for a quantized matmul.
#[derive(Default)]
pub struct Buffer {
    pub(crate) values: Memory,
    rounded: Memory,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    is_rounded: bool,
    squares: Memory,
    /// The epsilon of a norm that its readers must finish from `squares`: see cuda/deferred_norm.cuh.
    deferred: Option<f32>,
}

/// Whether a pass has enough rows for the wide matmul's blocks to fill a card.
pub(crate) fn is_wide(rows: usize) -> bool {
    rows > 128
}

/// The groups of 8 rows that one block of any other matmul takes.
pub(crate) fn groups_per_block(rows: usize) -> usize {
    rows.div_ceil(GROUP_ROWS as usize).next_power_of_two().min(4)
}

/// The groups that a matmul's input has room for: a whole number of blocks.
pub(crate) fn groups(rows: usize) -> usize {
    let step = if is_wide(rows) { WIDE_GROUPS as usize } else { groups_per_block(rows) };
    rows.div_ceil(GROUP_ROWS as usize).next_multiple_of(step)
}

impl Resident for Buffer {
    fn is_on(&self, device: &Arc<Device>) -> bool {
        self.values.is_on(device) && self.rounded.is_on(device)
    }
}

impl Buffer {
    /// Sets the shape, for a kernel that writes only floats. The values are stale unless the shape
    /// is unchanged.
    pub(crate) fn reshape(
        &mut self,
        device: &Arc<Device>,
        rows: usize,
        columns: usize,
    ) -> Result<Rows> {
        if rows.max(columns) > LONGEST_SIDE {
            return Err(unsupported(format!("{rows} rows of {columns} values")));
        }
        // In whole 16 bytes, for copies.
        self.values.reserve(device, 4 * (rows * columns).next_multiple_of(4))?;
        (self.rows, self.columns, self.is_rounded, self.deferred) = (rows, columns, false, None);
        Ok(self.view())
    }

    /// The same, for a kernel that writes the rounded copy too.
    pub(crate) fn reshape_rounded(
        &mut self,
        device: &Arc<Device>,
        rows: usize,
        columns: usize,
    ) -> Result<Rows> {
        self.reshape(device, rows, columns)?;
        if columns.is_multiple_of(32) {
            let steps = columns.div_ceil(ROUNDED_STEP as usize);
            self.rounded.reserve(device, steps * groups(rows) * ROUNDED_BYTES as usize)?;
            self.is_rounded = true;
        }
        Ok(self.view())
    }

    /// The same, for a kernel that only starts `norm`. The columns must be a multiple of 32.
    pub(crate) fn start_norm(
        &mut self,
        device: &Arc<Device>,
        (rows, columns): (usize, usize),
        norm: &Norm<Cuda>,
    ) -> Result<NormStart> {
        let out = self.reshape_rounded(device, rows, columns)?;
        let squares = groups(rows) * GROUP_ROWS as usize * (columns / 32);
        let squares = self.squares.reserve(device, 4 * squares)?;
        self.deferred = Some(norm.epsilon);
        Ok(NormStart { out, gain: norm.gain.address(columns), squares })
    }

    /// What a reader of [`view`](Self::view) must do to finish its norm, if anything.
    pub(crate) fn norm_end(&self) -> NormEnd {
        NormEnd {
            squares: self.deferred.map_or(0, |_| self.squares.address()),
            columns: self.columns as i32,
            epsilon: self.deferred.unwrap_or(0.0),
        }
    }

    pub(crate) fn assert_finished(&self) {
        assert!(self.deferred.is_none(), "only a projection can read the result of `add_and_norm`");
    }

    /// For a kernel that changes the floats in place.
    pub(crate) fn modify(&mut self) -> Rows {
        self.assert_finished();
        self.is_rounded = false;
        self.view()
    }

    pub(crate) fn view(&self) -> Rows {
        Rows {
            values: self.values.address(),
            rounded: if self.is_rounded { self.rounded.address() } else { 0 },
            columns: self.columns as i32,
            groups: groups(self.rows) as i32,
        }
    }

    pub(crate) fn address(&self) -> u64 {
        self.assert_finished();
        self.values.address()
    }

    pub(crate) fn shape(&self) -> (usize, usize) {
        (self.rows, self.columns)
    }
}

/// A few weights in single precision.
pub struct Vector {
    pub(crate) values: Memory,
    pub(crate) len: usize,
}

impl Resident for Vector {
    fn is_on(&self, device: &Arc<Device>) -> bool {
        self.values.is_on(device)
    }
}

impl Vector {
    /// The address of exactly `len` values.
    pub(crate) fn address(&self, len: usize) -> u64 {
        assert_eq!(self.len, len, "a vector's length");
        self.values.address()
    }
}
