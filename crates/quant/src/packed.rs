//! A matrix in the kernels' layout.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use blockdraft_parallel::{Isa, LANES, ThreadPool, vectorize};

use crate::arena::{Arena, Region};
use crate::kernel::{Kernel, with_kernel};
use crate::paged::Pager;
use crate::{Format, MatrixSource, Slots};

/// A matrix cut into *panels* of 16 rows, interleaved so that each SIMD lane is one output. It
/// holds its source's values in [`Format::packed_bytes_for`] bytes, plus padding to a whole panel.
pub struct Packed {
    format: Format,
    rows: usize,
    cols: usize,
    pub(crate) scale: f32,
    panel_bytes: usize,
    /// Empty if it has a pager.
    bytes: Region,
    pub(crate) pager: Option<Box<Mutex<Pager>>>,
}

impl Packed {
    /// Repacks `source` into memory from `arena`. Fails if the system has none to give.
    pub fn new(
        source: &dyn MatrixSource,
        arena: &mut Arena,
        pool: &ThreadPool,
    ) -> io::Result<Self> {
        let rows = source.shape().0;
        assert!(rows > 0, "a matrix cannot be empty");
        let mut packed = Self::blank(source, rows, arena)?;
        packed.fill(pool, 0..rows.div_ceil(LANES), (source, 0));
        Ok(packed)
    }

    /// A [stack](crate::Stacked) of `count` matrices. If fewer are `kept`, but at least one, it is *paged*: it
    /// reads the others from `source` as they are needed, and serves only as a stack, with the same bits.
    pub fn stack(
        source: Arc<dyn MatrixSource + Send>,
        [kept, count]: [usize; 2],
        arena: &mut Arena,
        pool: &ThreadPool,
    ) -> io::Result<Self> {
        if kept >= count {
            return Self::new(&*source, arena, pool);
        }
        assert!(kept > 0, "a stack needs room for one matrix");
        let rows = source.shape().0;
        let resident = Self::blank(&*source, rows / count * kept, arena)?;
        let shell = Self::blank(&*source, 0, arena)?;
        let pager = Pager { source, slots: Slots::new(kept, count), resident };
        Ok(Packed { rows, pager: Some(Box::new(Mutex::new(pager))), ..shell })
    }

    fn blank(source: &dyn MatrixSource, rows: usize, arena: &mut Arena) -> io::Result<Self> {
        let (format, (_, cols)) = (source.format(), source.shape());
        assert!(cols > 0, "a matrix cannot be empty");
        // No format takes more than a float for a weight, so no size below can wrap round.
        let padded_rows = rows.checked_next_multiple_of(LANES);
        if padded_rows.and_then(|rows| rows.checked_mul(cols)?.checked_mul(4)).is_none() {
            let cause = format!("a {rows} x {cols} matrix is too large to address");
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, cause));
        }
        let panel_bytes = LANES * format.packed_bytes_for(cols);
        let bytes = arena.allocate(rows.div_ceil(LANES) * panel_bytes)?;
        Ok(Packed { format, rows, cols, scale: source.scale(), panel_bytes, bytes, pager: None })
    }

    /// Sets some panels to the rows of a source from `first_row` on.
    pub(crate) fn fill(
        &mut self,
        pool: &ThreadPool,
        panels: Range<usize>,
        (source, first_row): (&dyn MatrixSource, usize),
    ) {
        let (format, panel_bytes, end) = (self.format, self.panel_bytes, source.shape().0);
        let row_bytes = format.bytes_for(self.cols);
        let bytes = &mut self.bytes[panels.start * panel_bytes..panels.end * panel_bytes];
        pool.for_each_chunk(bytes, panel_bytes, |index, panel| {
            let first = first_row + index * LANES;
            let rows = first..end.min(first + LANES);
            let mut encoded = vec![0; rows.len() * row_bytes];
            source.read(rows, &mut encoded);
            panel.fill(0);
            for (lane, row) in encoded.chunks(row_bytes).enumerate() {
                with_kernel!(format, |K| K::pack(format, row, lane, panel));
            }
        });
    }

    /// Whether it is a [stack](Self::stack) that holds only some of its matrices.
    pub fn is_paged(&self) -> bool {
        self.pager.is_some()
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

    /// The bytes of some panels. In a quantized format each is a run of blocks, whose layout is not promised.
    pub fn panels(&self, panels: Range<usize>) -> &[u8] {
        &self.bytes[panels.start * self.panel_bytes..panels.end * self.panel_bytes]
    }

    pub(crate) fn panel(&self, index: usize) -> &[u8] {
        &self.bytes[index * self.panel_bytes..][..self.panel_bytes]
    }
}
