//! One tensor of a checkpoint.

use std::ops::Range;
use std::sync::Arc;

use blockdraft_quant::Format;

use crate::FormatError;
use crate::error::{Result, invalid};
use crate::file::File;

/// A large tensor is scanned this many bytes at a time.
const RUN: usize = 64 << 10;

/// A tensor's place in a checkpoint, already checked against its file.
#[derive(Clone)]
pub(crate) struct Entry {
    pub(crate) name: String,
    pub(crate) type_name: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) bytes: Range<usize>,
}

/// A view of one tensor.
#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    pub(crate) entry: &'a Entry,
    pub(crate) file: &'a Arc<File>,
}

/// One that keeps its file open, and so may outlive its checkpoint.
pub(crate) struct OwnedTensor {
    entry: Entry,
    file: Arc<File>,
}

impl OwnedTensor {
    pub(crate) fn view(&self) -> Tensor<'_> {
        Tensor { entry: &self.entry, file: &self.file }
    }
}

impl<'a> Tensor<'a> {
    pub(crate) fn owned(&self) -> OwnedTensor {
        OwnedTensor { entry: self.entry.clone(), file: self.file.clone() }
    }

    /// Its name in the file.
    pub fn name(&self) -> &'a str {
        &self.entry.name
    }

    /// The file that holds it.
    pub fn file(&self) -> &'a str {
        &self.file.name
    }

    /// Its dimensions in row-major order, whatever the file's convention: a matrix is `[out, in]`.
    pub fn shape(&self) -> &'a [usize] {
        &self.entry.shape
    }

    /// The name of its type, such as `BF16` or `IQ4_XS`, supported or not.
    pub fn type_name(&self) -> &'a str {
        &self.entry.type_name
    }

    /// Its type, if there are kernels for it.
    pub fn format(&self) -> Result<Format> {
        self.type_name().parse().map_err(|_| FormatError::UnsupportedType {
            file: self.file().to_owned(),
            tensor: self.name().to_owned(),
            found: self.type_name().to_owned(),
            supported: Format::ALL
                .iter()
                .map(|format| format.name())
                .collect::<Vec<_>>()
                .join(", "),
        })
    }

    /// Refuses a type that no matrix can be loaded from. Besides those with kernels, FP8 can.
    pub fn check_type(&self) -> Result<()> {
        crate::scaled::fp8_values(self.type_name())
            .map_or_else(|| self.format().map(drop), |_| Ok(()))
    }

    /// The number of bytes that it takes in the file.
    pub fn byte_len(&self) -> usize {
        self.entry.bytes.len()
    }

    /// Where those bytes are in the file.
    pub fn place(&self) -> Range<usize> {
        self.entry.bytes.clone()
    }

    /// Fills `out` with its bytes from `start` on. Panics if it has too few.
    pub fn read_at(&self, start: usize, out: &mut [u8]) -> Result<()> {
        assert!(
            start <= self.byte_len() && out.len() <= self.byte_len() - start,
            "`{}` has {} bytes, so it lacks {} from {start} on",
            self.name(),
            self.byte_len(),
            out.len()
        );
        self.file.read_at(self.entry.bytes.start + start, out)
    }

    /// A copy of a range of its bytes. Panics if it has too few.
    pub fn read(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        self.read_at(range.start, &mut bytes)?;
        Ok(bytes)
    }

    /// A copy of its bytes as they lie in the file.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.read(0..self.byte_len())
    }

    /// Its values, decoded.
    pub fn to_floats(&self) -> Result<Vec<f32>> {
        let format = self.format()?;
        let mut values = vec![0.0; self.shape().iter().product()];
        format.decode(&self.to_bytes()?, &mut values);
        Ok(values)
    }

    /// Its values, unless one is a NaN or an infinity.
    pub fn to_finite_floats(&self) -> Result<Vec<f32>> {
        let values = self.to_floats()?;
        if values.iter().all(|value| value.is_finite()) {
            Ok(values)
        } else {
            Err(self.damaged("holds a NaN or an infinity"))
        }
    }

    /// Its values, if it is of type `I64`.
    pub fn to_integers(&self) -> Result<Vec<i64>> {
        if self.type_name() != "I64" {
            return Err(self.invalid(format!("is {}, but must be I64", self.type_name())));
        }
        Ok(self.to_bytes()?.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect())
    }

    /// Whether another tensor has the same type, shape and bytes. One that cannot be read equals none.
    pub fn equals(&self, other: &Tensor<'_>) -> bool {
        let mut runs = self.runs().zip(other.runs());
        (self.type_name(), self.shape()) == (other.type_name(), other.shape())
            && runs.all(|pair| matches!(pair, (Ok(own), Ok(theirs)) if own == theirs))
    }

    /// Its bytes a few at a time, so that a scan needs little memory and can stop early.
    pub(crate) fn runs(&self) -> impl Iterator<Item = Result<Vec<u8>>> {
        let len = self.byte_len();
        (0..len).step_by(RUN).map(move |start| self.read(start..len.min(start + RUN)))
    }

    /// An error whose `cause` follows the tensor's name.
    pub(crate) fn invalid(&self, cause: impl std::fmt::Display) -> FormatError {
        invalid(self.file(), format!("tensor `{}` {cause}", self.name()))
    }

    pub(crate) fn damaged(&self, cause: impl Into<String>) -> FormatError {
        let (file, tensor) = (self.file().to_owned(), self.name().to_owned());
        FormatError::Damaged { file, tensor, cause: cause.into() }
    }
}
