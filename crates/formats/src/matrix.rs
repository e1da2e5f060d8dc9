//! A weight matrix, with the scales that a file keeps in tensors beside it.

use std::ops::Range;

use blockdraft_quant::Format;

use crate::error::Result;
use crate::finite::is_finite;
use crate::scaled::{self, NVFP4_GROUP, Tiles};
use crate::tensor::OwnedTensor;
use crate::{Checkpoint, FormatError, Tensor, Zeros};

/// The most rows that one read fetches, which bounds the memory that converting them takes.
const ROWS_PER_READ: usize = 32;

/// One matrix, which gives its rows in a format that has kernels. It may outlive its checkpoint.
pub struct Matrix {
    weights: OwnedTensor,
    scale_tensors: Vec<OwnedTensor>,
    shape: [usize; 2],
    encoding: Encoding,
    /// One for each matrix of a stack.
    scales: Vec<f32>,
}

enum Encoding {
    Plain(Format),
    Fp8(&'static [f32; 256], Tiles),
    /// Pairs of codes, with these scales.
    Nvfp4(OwnedTensor),
}

impl Checkpoint {
    /// The matrix whose weights are the tensor called `name`.
    pub fn matrix(&self, name: &str) -> Result<Matrix> {
        let weights = self.tensor(name)?;
        match *weights.shape() {
            [rows, columns] if rows.min(columns) > 0 => self.with_scales(name, 1, [rows, columns]),
            ref other => Err(weights.invalid(format!("has shape {other:?}, but must be a matrix"))),
        }
    }

    /// The matrices that a tensor of three dimensions holds, as one with the rows of each in turn.
    pub fn stack(&self, name: &str) -> Result<Matrix> {
        let weights = self.tensor(name)?;
        match *weights.shape() {
            [count, rows, columns] if count.min(rows).min(columns) > 0 => {
                self.with_scales(name, count, [count * rows, columns])
            }
            ref other => {
                Err(weights
                    .invalid(format!("has shape {other:?}, but must be a stack of matrices")))
            }
        }
    }

    fn with_scales(&self, name: &str, count: usize, mut shape: [usize; 2]) -> Result<Matrix> {
        let weights = self.tensor(name)?;
        let beside =
            |ending: &str| self.tensor(&format!("{}.{ending}", name.trim_end_matches(".weight")));
        let (mut scales, mut scale_tensors) = (vec![1.0; count], Vec::new());
        // compressed-tensors divides by its factor, where ModelOpt and GGUF multiply.
        for (ending, divides) in
            [("scale", false), ("weight_scale_2", false), ("weight_global_scale", true)]
        {
            if let Ok(tensor) = beside(ending) {
                for (scale, &factor) in
                    scales.iter_mut().zip(factors(tensor, count)?.iter().cycle())
                {
                    *scale = if divides { *scale / factor } else { *scale * factor };
                }
                scale_tensors.push(tensor.owned());
            }
        }
        let encoding = if let Some(values) = scaled::fp8_values(weights.type_name()) {
            // Despite its name, `weight_scale_inv` multiplies too.
            let tiles = match beside("weight_scale_inv").or_else(|_| beside("weight_scale")) {
                Ok(tensor) => {
                    scale_tensors.push(tensor.owned());
                    Tiles::read(tensor, shape, &self.scale_blocks())?
                }
                Err(_) if self.is_gguf() => Tiles::unscaled(shape),
                Err(missing) => return Err(missing),
            };
            Encoding::Fp8(values, tiles)
        } else if weights.type_name() == "U8" && !scale_tensors.is_empty() {
            shape[1] *= 2;
            let (tensor, needed) = (beside("weight_scale")?, [shape[0], shape[1] / NVFP4_GROUP]);
            let found = (tensor.type_name(), tensor.shape());
            if found != ("F8_E4M3", &needed) || !shape[1].is_multiple_of(NVFP4_GROUP) {
                return Err(tensor.invalid(format!(
                    "is {} of shape {:?}, but a {shape:?} NVFP4 matrix needs an F8_E4M3 scale for \
                     each {NVFP4_GROUP} weights",
                    found.0, found.1
                )));
            }
            scale_tensors.push(tensor.owned());
            Encoding::Nvfp4(tensor.owned())
        } else {
            Encoding::Plain(weights.format()?)
        };
        Ok(Matrix { weights: weights.owned(), scale_tensors, shape, encoding, scales })
    }
}

/// One for all of `count` matrices, or one for each.
pub(crate) fn factors(tensor: Tensor<'_>, count: usize) -> Result<Vec<f32>> {
    if ![1, count].contains(&tensor.shape().iter().product()) {
        let each = if count > 1 { ", or one for each matrix" } else { "" };
        let shape = tensor.shape();
        return Err(tensor.invalid(format!("has shape {shape:?}, but must be one scale{each}")));
    }
    let factors = tensor.to_floats()?;
    match factors.iter().find(|scale| !scale.is_normal() || **scale < 0.0) {
        Some(found) => Err(tensor.invalid(format!("is {found}, but must be a scale above 0"))),
        None => Ok(factors),
    }
}

impl Matrix {
    /// The number of rows (outputs) and of columns (inputs).
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The tensor of its weights, and then those of its scales.
    pub fn tensors(&self) -> impl Iterator<Item = Tensor<'_>> {
        [&self.weights].into_iter().chain(&self.scale_tensors).map(OwnedTensor::view)
    }

    /// A factor of every weight that [`read_rows`](Self::read_rows) leaves out. It is above 0. Panics
    /// for a stack of several.
    pub fn scale(&self) -> f32 {
        let [scale] = self.scales[..] else { panic!("a stack has a scale for each matrix") };
        scale
    }

    /// That factor, for each matrix of a stack.
    pub fn scales(&self) -> &[f32] {
        &self.scales
    }

    /// The format that holds its rows at their stored size and with no rounding. There is none for
    /// FP8, nor for NVFP4 whose rows are not whole blocks.
    pub fn format(&self) -> Option<Format> {
        match self.encoding {
            Encoding::Plain(format) => Some(format),
            Encoding::Fp8(..) => None,
            Encoding::Nvfp4(_) => {
                Some(Format::NVFP4).filter(|own| self.shape[1].is_multiple_of(own.block_len()))
            }
        }
    }

    /// Writes the given rows to `out` in `format`, and refuses one that is damaged, leaving zeros.
    /// Panics unless the matrix has those rows and `out` is exactly their size.
    pub fn read_rows(&self, rows: &[usize], format: Format, out: &mut [u8]) -> Result<()> {
        let row_bytes = format.bytes_for(self.shape[1]);
        assert_eq!(out.len(), rows.len() * row_bytes, "{} rows of {format}", rows.len());
        let mut rest = &mut *out;
        let neighbours = rows.chunk_by(|row, next| row + 1 == *next);
        let read = neighbours.flat_map(|run| run.chunks(ROWS_PER_READ)).try_for_each(|run| {
            let own = rest.split_off_mut(..run.len() * row_bytes).expect("the size was checked");
            self.read_run(run[0]..run[0] + run.len(), format, own)
        });
        read.inspect_err(|_| out.fill(0))
    }

    /// [`Tensor::check_filled`], for each of its tensors.
    pub fn check_filled(&self, allowed: Zeros) -> Result<()> {
        self.tensors().try_for_each(|tensor| tensor.check_filled(allowed))
    }

    /// Fails if a file that holds it has been written to since it was opened.
    pub fn check_unchanged(&self) -> Result<()> {
        self.tensors().try_for_each(|tensor| tensor.file.check_unchanged())
    }

    fn read_run(&self, rows: Range<usize>, format: Format, out: &mut [u8]) -> Result<()> {
        let row_bytes = out.len() / rows.len();
        if matches!(self.encoding, Encoding::Plain(own) if own == format) {
            self.weights.view().read_at(rows.start * row_bytes, out)?;
            let mut stored = rows.zip(out.chunks(row_bytes));
            return stored.try_for_each(|(row, stored)| self.check_row(row, stored, &[]));
        }
        let weights = self.rows_of(self.weights.view(), &rows)?;
        let scales = match &self.encoding {
            Encoding::Nvfp4(tensor) => self.rows_of(tensor.view(), &rows)?,
            _ => Vec::new(),
        };
        let stored_bytes = weights.len() / rows.len();
        let scale_bytes = scales.len() / rows.len();
        let mut values = vec![0.0; self.shape[1]];
        for (index, (row, out)) in rows.zip(out.chunks_mut(row_bytes)).enumerate() {
            let stored = &weights[index * stored_bytes..][..stored_bytes];
            let scales = &scales[index * scale_bytes..][..scale_bytes];
            self.check_row(row, stored, scales)?;
            match &self.encoding {
                Encoding::Nvfp4(_) if self.format() == Some(format) => {
                    scaled::repack_nvfp4(stored, scales, out);
                    continue;
                }
                Encoding::Nvfp4(_) => scaled::decode_nvfp4(stored, scales, &mut values),
                Encoding::Plain(own) => own.decode(stored, &mut values),
                Encoding::Fp8(table, tiles) => {
                    tiles.decode(table, row, stored, &mut values);
                    if !values.iter().fold(true, |all, value| all & value.is_finite()) {
                        return Err(not_finite(self.weights.view(), row));
                    }
                }
            }
            format.encode(&values, out);
            if !is_finite(format, out) {
                let cause = format!("has a weight in row {row} that is too large for {format}");
                return Err(self.weights.view().invalid(cause));
            }
        }
        Ok(())
    }

    /// Refuses the damage that shows without decoding.
    fn check_row(&self, row: usize, stored: &[u8], scales: &[u8]) -> Result<()> {
        self.weights.view().check_row_filled(row, stored)?;
        match &self.encoding {
            &Encoding::Plain(own) if !is_finite(own, stored) => {
                Err(not_finite(self.weights.view(), row))
            }
            Encoding::Nvfp4(tensor) if !scaled::nvfp4_scales_are_finite(scales) => {
                Err(not_finite(tensor.view(), row))
            }
            _ => Ok(()),
        }
    }

    fn rows_of(&self, tensor: Tensor<'_>, rows: &Range<usize>) -> Result<Vec<u8>> {
        let row_bytes = tensor.byte_len() / self.shape[0];
        tensor.read(rows.start * row_bytes..rows.end * row_bytes)
    }
}

fn not_finite(tensor: Tensor<'_>, row: usize) -> FormatError {
    tensor.damaged(format!("holds a NaN or an infinity in row {row}"))
}
