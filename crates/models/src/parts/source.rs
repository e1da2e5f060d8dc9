//! A checkpoint's matrices, as a backend reads them.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use blockdraft_formats::{FormatError, Matrix};
use blockdraft_quant::{Format, MatrixSource};

/// Where a file keeps each row of a matrix.
pub(super) type Place<'a> = &'a (dyn Fn(usize) -> usize + Sync);

/// A matrix to make from stored rows.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    pub(super) outputs: usize,
    pub(super) place: Place<'a>,
    /// Multiplies every weight.
    pub(super) scale: f32,
}

impl Rows<'_> {
    /// All of them, in their order.
    pub(super) fn all(outputs: usize) -> Self {
        Rows { outputs, place: &|row| row, scale: 1.0 }
    }
}

pub(super) struct Source<'a> {
    /// They have one shape, and places count on from one to the next.
    matrices: &'a [Matrix<'a>],
    format: Format,
    rows: Rows<'a>,
    was_read: AtomicBool,
    fault: OnceLock<FormatError>,
}

impl<'a> Source<'a> {
    pub(super) fn new(matrices: &'a [Matrix<'a>], format: Format, rows: Rows<'a>) -> Self {
        Source { matrices, format, rows, was_read: false.into(), fault: OnceLock::new() }
    }

    /// Whether the backend read any row, as one that only plans does not, or what was wrong with one.
    pub(super) fn was_read(self) -> Result<bool, FormatError> {
        self.fault.into_inner().map_or(Ok(self.was_read.into_inner()), Err)
    }
}

impl MatrixSource for Source<'_> {
    fn format(&self) -> Format {
        self.format
    }

    fn scale(&self) -> f32 {
        self.rows.scale
    }

    fn shape(&self) -> (usize, usize) {
        (self.rows.outputs, self.matrices[0].shape()[1])
    }

    fn read(&self, rows: Range<usize>, mut bytes: &mut [u8]) {
        self.was_read.store(true, Ordering::Relaxed);
        let [len, columns] = self.matrices[0].shape();
        let places = Vec::from_iter(rows.map(self.rows.place));
        for run in places.chunk_by(|place, next| place / len == next / len) {
            let out = bytes.split_off_mut(..run.len() * self.format.bytes_for(columns));
            let out = out.expect("room for each row");
            let own = Vec::from_iter(run.iter().map(|place| place % len));
            if let Err(fault) = self.matrices[run[0] / len].read_rows(&own, self.format, out) {
                self.fault.get_or_init(|| fault);
            }
        }
    }
}
