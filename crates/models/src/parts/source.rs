//! A checkpoint's matrices, as a backend reads them.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use blockdraft_formats::{FormatError, Matrix};
use blockdraft_quant::{Format, MatrixSource, SourceError};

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

pub(super) struct Source<P> {
    /// They have one shape, and places count on from one to the next.
    pub(super) matrices: Vec<Matrix>,
    format: Format,
    outputs: usize,
    place: P,
    scale: f32,
    was_read: AtomicBool,
    fault: Mutex<Option<FormatError>>,
}

impl<P> Source<P> {
    /// The last argument has the fields of [`Rows`].
    pub(super) fn new(
        matrices: Vec<Matrix>,
        format: Format,
        (outputs, place, scale): (usize, P, f32),
    ) -> Self {
        let (was_read, fault) = Default::default();
        Source { matrices, format, outputs, place, scale, was_read, fault }
    }

    /// Whether the backend read any row, as one that only plans does not, or what was wrong with one.
    pub(super) fn was_read(&self) -> Result<bool, FormatError> {
        self.fault().take().map_or(Ok(self.was_read.load(Ordering::Relaxed)), Err)
    }

    fn fault(&self) -> MutexGuard<'_, Option<FormatError>> {
        self.fault.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<P: Fn(usize) -> usize + Sync> MatrixSource for Source<P> {
    fn format(&self) -> Format {
        self.format
    }

    fn scale(&self) -> f32 {
        self.scale
    }

    fn shape(&self) -> (usize, usize) {
        (self.outputs, self.matrices[0].shape()[1])
    }

    fn read(&self, rows: Range<usize>, mut bytes: &mut [u8]) {
        self.was_read.store(true, Ordering::Relaxed);
        let [len, columns] = self.matrices[0].shape();
        let places = Vec::from_iter(rows.map(&self.place));
        for run in places.chunk_by(|place, next| place / len == next / len) {
            let out = bytes.split_off_mut(..run.len() * self.format.bytes_for(columns));
            let out = out.expect("room for each row");
            let own = Vec::from_iter(run.iter().map(|place| place % len));
            if let Err(fault) = self.matrices[run[0] / len].read_rows(&own, self.format, out) {
                self.fault().get_or_insert(fault);
            }
        }
    }

    fn check(&self) -> Result<(), SourceError> {
        self.was_read()?;
        Ok(self.matrices.iter().try_for_each(Matrix::check_unchanged)?)
    }
}
