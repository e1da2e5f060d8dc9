//! Where a matrix's bytes come from.

use std::ops::Range;

use crate::Format;

/// A row-major matrix that is read a few rows at a time, from several threads, so that a backend
/// can build its own layout without a second copy of the weights.
pub trait MatrixSource: Sync {
    /// The format that [`read`](Self::read) writes.
    fn format(&self) -> Format;
    /// The number of rows (outputs) and of columns (inputs).
    fn shape(&self) -> (usize, usize);
    /// A factor of every weight that its blocks leave out, as NVFP4 files have. It is above 0.
    fn scale(&self) -> f32 {
        1.0
    }
    /// Fills `bytes`, which is exactly their size, with the given rows.
    fn read(&self, rows: Range<usize>, bytes: &mut [u8]);
    /// Fails if any rows that were read since the last call are not the matrix's.
    fn check(&self) -> Result<(), SourceError> {
        Ok(())
    }
}

/// Why a [`MatrixSource`] could not give its rows.
pub type SourceError = Box<dyn std::error::Error + Send + Sync>;

/// A matrix in memory, with its bytes as they would lie in a file.
#[derive(Clone, Debug)]
pub struct Encoded {
    format: Format,
    cols: usize,
    scale: f32,
    bytes: Vec<u8>,
}

impl Encoded {
    /// Panics unless `bytes` holds whole rows of `cols` values.
    pub fn new(format: Format, bytes: Vec<u8>, cols: usize) -> Self {
        assert!(
            cols > 0 && bytes.len().is_multiple_of(format.bytes_for(cols)),
            "whole rows of {cols}"
        );
        Encoded { format, cols, scale: 1.0, bytes }
    }

    /// The same bytes, with a [`scale`](MatrixSource::scale).
    pub fn with_scale(self, scale: f32) -> Self {
        Encoded { scale, ..self }
    }

    /// Quantizes rows of `cols` values. Panics unless a row is whole blocks.
    pub fn from_floats(format: Format, values: &[f32], cols: usize) -> Self {
        let mut bytes = vec![0; format.bytes_for(values.len())];
        format.encode(values, &mut bytes);
        Self::new(format, bytes, cols)
    }

    /// Copies all of `source`.
    pub fn from_source(source: &dyn MatrixSource) -> Self {
        let (rows, cols) = source.shape();
        let mut bytes = vec![0; rows * source.format().bytes_for(cols)];
        source.read(0..rows, &mut bytes);
        Self::new(source.format(), bytes, cols).with_scale(source.scale())
    }

    /// Decodes one row into `values`.
    pub fn decode_row(&self, row: usize, values: &mut [f32]) {
        self.format.decode(self.bytes_of(row..row + 1), values);
        values.iter_mut().for_each(|value| *value *= self.scale);
    }

    fn bytes_of(&self, rows: Range<usize>) -> &[u8] {
        let row_bytes = self.format.bytes_for(self.cols);
        &self.bytes[rows.start * row_bytes..rows.end * row_bytes]
    }
}

impl MatrixSource for Encoded {
    fn format(&self) -> Format {
        self.format
    }

    fn scale(&self) -> f32 {
        self.scale
    }

    fn shape(&self) -> (usize, usize) {
        (self.bytes.len() / self.format.bytes_for(self.cols), self.cols)
    }

    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) {
        bytes.copy_from_slice(self.bytes_of(rows));
    }
}
