//! A matrix in the kernels' layout.

use blockdraft_parallel::{Isa, LANES, ThreadPool, vectorize};

use crate::arena::{Arena, Region};
use crate::kernel::{Kernel, with_kernel};
use crate::{Format, MatrixSource};

/// A matrix cut into *panels* of 16 rows, interleaved so that each SIMD lane is one output. It
/// holds its source's values in [`Format::packed_bytes_for`] bytes, plus padding to a whole panel.
pub struct Packed {
    format: Format,
    rows: usize,
    cols: usize,
    pub(crate) scale: f32,
    panel_bytes: usize,
    bytes: Region,
}

impl Packed {
    /// Repacks `source` into memory from `arena`. Fails if the system has none to give.
    pub fn new(
        source: &dyn MatrixSource,
        arena: &mut Arena,
        pool: &ThreadPool,
    ) -> std::io::Result<Self> {
        let (format, (rows, cols)) = (source.format(), source.shape());
        assert!(rows > 0 && cols > 0, "a matrix cannot be empty");
        // No format takes more than a float for a weight, so no size below can wrap round.
        let padded_rows = rows.checked_next_multiple_of(LANES);
        if padded_rows.and_then(|rows| rows.checked_mul(cols)?.checked_mul(4)).is_none() {
            let cause = format!("a {rows} x {cols} matrix is too large to address");
            return Err(std::io::Error::new(std::io::ErrorKind::OutOfMemory, cause));
        }
        let row_bytes = format.bytes_for(cols);
        let panel_bytes = LANES * format.packed_bytes_for(cols);
        let mut bytes = arena.allocate(rows.div_ceil(LANES) * panel_bytes)?;
        pool.for_each_chunk(&mut bytes, panel_bytes, |index, panel| {
            let panel_rows = index * LANES..rows.min((index + 1) * LANES);
            let mut encoded = vec![0; panel_rows.len() * row_bytes];
            source.read(panel_rows, &mut encoded);
            for (lane, row) in encoded.chunks(row_bytes).enumerate() {
                with_kernel!(format, |K| K::pack(format, row, lane, panel));
            }
        });
        Ok(Packed { format, rows, cols, scale: source.scale(), panel_bytes, bytes })
    }

    /// The format of the weights.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The number of rows (outputs) and of columns (inputs).
    pub fn shape(&self) -> (usize, usize) {
        (self.rows, self.cols)
    }

    /// Decodes one row into `values`, so that a tied embedding needs no second copy.
    pub fn decode_row(&self, isa: Isa, row: usize, values: &mut [f32]) {
        assert!(row < self.rows && values.len() == self.cols, "row {row} of {:?}", self.shape());
        let (panel, lane) = (self.panel(row / LANES), row % LANES);
        with_kernel!(self.format, |K| vectorize!(isa, |s| K::decode(s, panel, lane, values)));
        values.iter_mut().for_each(|value| *value *= self.scale);
    }

    pub(crate) fn panel(&self, index: usize) -> &[u8] {
        &self.bytes[index * self.panel_bytes..][..self.panel_bytes]
    }
}
