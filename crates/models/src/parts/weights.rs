//! Moves a checkpoint's tensors to a backend: checks shapes, quantizes, and keeps no second copy.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use blockdraft_backend::{Backend, Norm};
use blockdraft_formats::{Checkpoint, Tensor};
use blockdraft_quant::{Format, MatrixSource};

use crate::error::Result;
use crate::{ModelError, Quantization};

/// A large tensor's mapped pages are let go in runs of this many bytes, as they are copied.
const RELEASE_BYTES: usize = 8 << 20;

/// Where a file keeps each row of a matrix.
type Place<'a> = &'a (dyn Fn(usize) -> usize + Sync);

pub struct Weights<'a, B> {
    pub backend: &'a mut B,
    checkpoint: &'a Checkpoint,
    quantize_to: Option<Format>,
    /// Added to the gains of norms.
    norm_offset: f32,
    used: HashSet<&'a str>,
    bytes: BTreeMap<&'static str, usize>,
}

impl<'a, B: Backend> Weights<'a, B> {
    pub fn new(backend: &'a mut B, checkpoint: &'a Checkpoint, quantization: Quantization) -> Self {
        let quantize_to = match quantization {
            Quantization::Auto => (!checkpoint.is_gguf()).then_some(Format::Q8_0),
            Quantization::None => None,
            Quantization::To(format) => Some(format),
        };
        Weights {
            backend,
            checkpoint,
            quantize_to,
            norm_offset: 0.0,
            used: HashSet::new(),
            bytes: BTreeMap::new(),
        }
    }

    /// For an architecture whose safetensors hold gains less 1. A GGUF has the 1 added.
    pub fn with_offset_norms(self, offset: bool) -> Self {
        Weights { norm_offset: f32::from(offset && !self.is_gguf()), ..self }
    }

    pub fn is_gguf(&self) -> bool {
        self.checkpoint.is_gguf()
    }

    pub fn has(&self, name: &str) -> bool {
        self.checkpoint.has_tensor(name)
    }

    pub fn matrix(&mut self, name: &str, shape: [usize; 2]) -> Result<B::Matrix> {
        self.rows(name, shape, shape[0], &|row| row)
    }

    /// A matrix of `outputs` rows from a tensor of `shape`.
    pub fn rows(
        &mut self,
        name: &str,
        shape: [usize; 2],
        outputs: usize,
        place: Place<'_>,
    ) -> Result<B::Matrix> {
        self.load(name, shape, self.quantize_to, outputs, place)
    }

    /// A matrix with a row for each token. These suffer most from rounding.
    pub fn table(&mut self, name: &str, shape: [usize; 2]) -> Result<B::Matrix> {
        let finer = |format: Format| {
            if format.is_float() || format == Format::Q8_0 { format } else { Format::Q6_K }
        };
        self.load(name, shape, self.quantize_to.map(finer), shape[0], &|row| row)
    }

    pub fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let tensor = self.tensor(name, shape)?;
        let values = tensor.to_floats()?;
        tensor.release(0..tensor.bytes().len());
        Ok(values)
    }

    pub fn vector(&mut self, name: &str, shape: &[usize]) -> Result<B::Vector> {
        let values = self.floats(name, shape)?;
        Ok(self.backend.vector(&values)?)
    }

    pub fn norm(&mut self, name: &str, len: usize, epsilon: f32) -> Result<Norm<B>> {
        let gains =
            Vec::from_iter(self.floats(name, &[len])?.iter().map(|gain| gain + self.norm_offset));
        Ok(Norm::new(self.backend.vector(&gains)?, epsilon))
    }

    pub fn norms(
        &mut self,
        [first, second]: [String; 2],
        len: usize,
        epsilon: f32,
    ) -> Result<[Norm<B>; 2]> {
        Ok([self.norm(&first, len, epsilon)?, self.norm(&second, len, epsilon)?])
    }

    /// A norm whose gains are as stored, in any architecture.
    pub fn plain_norm(&mut self, name: &str, len: usize, epsilon: f32) -> Result<Norm<B>> {
        Ok(Norm::new(self.vector(name, &[len])?, epsilon))
    }

    /// A norm that has no tensor.
    pub fn uniform_norm(&mut self, gain: f32, len: usize, epsilon: f32) -> Result<Norm<B>> {
        Ok(Norm::new(self.backend.vector(&vec![gain; len])?, epsilon))
    }

    /// Refuses a checkpoint with a tensor that nothing asked for, since ignoring one would silently
    /// compute another model. Returns the matrices' bytes in each format, most first.
    pub fn finish(self, harmless: impl Fn(&str) -> bool) -> Result<Vec<(&'static str, usize)>> {
        let mut unused =
            self.checkpoint.tensors().filter(|tensor| !self.used.contains(tensor.name()));
        if let Some(tensor) = unused.find(|tensor| !harmless(tensor.name())) {
            return Err(ModelError::UnusedTensor {
                file: tensor.file().to_owned(),
                tensor: tensor.name().to_owned(),
            });
        }
        let mut bytes = Vec::from_iter(self.bytes);
        bytes.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
        Ok(bytes)
    }

    fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Tensor<'a>> {
        let tensor = self.checkpoint.tensor(name)?;
        if tensor.shape() != shape {
            let (file, found) = (tensor.file().to_owned(), tensor.shape().to_vec());
            return Err(ModelError::Shape {
                file,
                tensor: name.to_owned(),
                found,
                needed: shape.to_vec(),
            });
        }
        self.used.insert(tensor.name());
        Ok(tensor)
    }

    /// The factor that an NVFP4 file keeps beside a matrix.
    fn scale_of(&mut self, matrix: &str) -> Result<f32> {
        let stem = matrix.trim_end_matches(".weight");
        // This one is for 4-bit inputs, and ours have 8 bits.
        if let Ok(unneeded) = self.checkpoint.tensor(&format!("{stem}.input_scale")) {
            self.used.insert(unneeded.name());
        }
        let Ok(tensor) = self.checkpoint.tensor(&format!("{stem}.scale")) else { return Ok(1.0) };
        match self.floats(tensor.name(), &[1])?[0] {
            scale if scale.is_normal() && scale > 0.0 => Ok(scale),
            found => Err(ModelError::Scale {
                file: tensor.file().to_owned(),
                tensor: tensor.name().to_owned(),
                found,
            }),
        }
    }

    fn load(
        &mut self,
        name: &str,
        shape: [usize; 2],
        wanted: Option<Format>,
        outputs: usize,
        place: Place<'_>,
    ) -> Result<B::Matrix> {
        let tensor = self.tensor(name, &shape)?;
        let stored = tensor.format()?;
        let format = wanted
            .filter(|_| stored.is_float())
            .and_then(|format| fitting(format, shape[1]))
            .unwrap_or(stored);
        let scale = self.scale_of(name)?;
        let matrix =
            self.backend.matrix(&Source { tensor, stored, format, scale, outputs, place })?;
        tensor.release(0..tensor.bytes().len());
        *self.bytes.entry(format.name()).or_default() +=
            format.packed_bytes_for(outputs * shape[1]);
        Ok(matrix)
    }
}

/// `format`, or the next finer one with small blocks, if rows of `len` values are whole blocks of it.
fn fitting(format: Format, len: usize) -> Option<Format> {
    let fallback = match format {
        Format::Q2_K | Format::Q3_K | Format::IQ3_S | Format::IQ4_XS | Format::NVFP4 => {
            Format::IQ4_NL
        }
        Format::Q4_K => Format::Q5_0,
        Format::Q5_K => Format::Q5_1,
        _ => Format::Q8_0,
    };
    [format, fallback].into_iter().find(|format| len.is_multiple_of(format.block_len()))
}

struct Source<'a> {
    tensor: Tensor<'a>,
    stored: Format,
    format: Format,
    scale: f32,
    outputs: usize,
    place: Place<'a>,
}

impl MatrixSource for Source<'_> {
    fn format(&self) -> Format {
        self.format
    }

    fn scale(&self) -> f32 {
        self.scale
    }

    fn shape(&self) -> (usize, usize) {
        (self.outputs, self.tensor.shape()[1])
    }

    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) {
        let columns = self.shape().1;
        let (row_bytes, mut floats) = (self.stored.bytes_for(columns), vec![0.0; columns]);
        for (row, out) in rows.zip(bytes.chunks_mut(self.format.bytes_for(columns))) {
            let at = (self.place)(row);
            let stored = &self.tensor.bytes()[at * row_bytes..][..row_bytes];
            if self.format == self.stored {
                out.copy_from_slice(stored);
            } else {
                self.stored.decode(stored, &mut floats);
                self.format.encode(&floats, out);
            }
            let end = (at + 1) * row_bytes;
            if end % RELEASE_BYTES < row_bytes {
                self.tensor.release(end.saturating_sub(RELEASE_BYTES + row_bytes)..end);
            }
        }
    }
}
