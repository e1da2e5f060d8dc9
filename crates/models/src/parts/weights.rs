//! Moves a checkpoint's tensors to a backend: checks shapes, quantizes, and keeps no second copy.

use std::sync::Arc;

use blockdraft_backend::{Backend, Norm, Residence};
use blockdraft_formats::{Checkpoint, Matrix, Table, Tensor, Zeros};
use blockdraft_quant::{Encoded, Format, MatrixSource};

use super::source::{Rows, Source};
use super::{LayerNames, Ledger};
use crate::error::Result;
use crate::placement::{Holder, Site, Source as Origin};
use crate::spec::{self, Gains};
use crate::{ModelError, Quantization};

/// Loads a checkpoint's tensors by name, and keeps track of those that nothing has asked for.
pub struct Weights<'a, B> {
    /// Where they go.
    pub backend: &'a mut B,
    checkpoint: &'a Checkpoint,
    quantization: Quantization,
    ledger: Ledger,
    /// Those of the matrices on this backend that a pass of one row reads.
    row_bytes: usize,
    /// The room for the experts of the next layers.
    pub(crate) residence: Residence,
}

impl<'a, B: Backend> Weights<'a, B> {
    /// Starts loading. End with [`finish`](Self::finish).
    pub fn new(backend: &'a mut B, checkpoint: &'a Checkpoint, quantization: Quantization) -> Self {
        Weights {
            backend,
            checkpoint,
            quantization,
            ledger: Ledger::default(),
            row_bytes: 0,
            residence: Residence::default(),
        }
    }

    pub(crate) fn checkpoint(&self) -> &'a Checkpoint {
        self.checkpoint
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.row_bytes
    }

    /// Those that the host reads in place of a card, on all backends together.
    pub(crate) fn lent_row_bytes(&self) -> usize {
        self.ledger.lent_row_bytes
    }

    /// Notes bytes that a row reads on this backend, and on the host in its place.
    pub(super) fn count_reads(&mut self, [own, lent]: [usize; 2]) {
        self.row_bytes += own;
        self.ledger.lent_row_bytes += lent;
    }

    /// Loads a matrix of which a pass reads only a few rows.
    pub(crate) fn seldom_read<T>(
        &mut self,
        load: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let before = self.row_bytes;
        let loaded = load(self)?;
        self.row_bytes = before;
        Ok(loaded)
    }

    /// Has another device load from the same checkpoint, and notes what that used.
    pub(crate) fn on_site<T>(
        &mut self,
        site: &Site,
        load: impl FnOnce(Arc<dyn Holder>, Origin<'_>) -> Result<(T, Ledger)>,
    ) -> Result<T> {
        let (loaded, ledger) = load(site.0.clone(), (self.checkpoint, self.quantization))?;
        self.ledger.absorb(ledger);
        Ok(loaded)
    }

    /// Ends loading on a device besides the model's home.
    pub(crate) fn into_ledger(self) -> Ledger {
        self.ledger
    }

    /// Whether the checkpoint is a GGUF.
    pub fn is_gguf(&self) -> bool {
        self.checkpoint.is_gguf()
    }

    /// Whether the checkpoint has a tensor.
    pub fn has(&self, name: &str) -> bool {
        self.checkpoint.has_tensor(name)
    }

    /// A matrix of `[outputs, inputs]`.
    pub fn matrix(&mut self, name: &str, shape: [usize; 2]) -> Result<B::Matrix> {
        self.rows(name, shape, shape[0], &|row| row)
    }

    /// A matrix whose product is added to something, so that a sound model may have it all zeros.
    pub fn addend(&mut self, name: &str, shape: [usize; 2]) -> Result<B::Matrix> {
        self.load(name, shape, Zeros::All, Rows::all(shape[0]))
    }

    /// A matrix of `outputs` rows from a tensor of `shape`, in which `place` finds each row.
    pub fn rows(
        &mut self,
        name: &str,
        shape: [usize; 2],
        outputs: usize,
        place: &(dyn Fn(usize) -> usize + Sync),
    ) -> Result<B::Matrix> {
        self.load(name, shape, Zeros::Few, Rows { place, ..Rows::all(outputs) })
    }

    /// A matrix with a row for each token. These suffer most from rounding.
    pub fn table(&mut self, name: &str, shape: [usize; 2]) -> Result<B::Matrix> {
        self.load(name, shape, Zeros::Padding, Rows::all(shape[0]))
    }

    /// A tensor's values, on the host.
    pub fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.decode(name, shape, Zeros::All)
    }

    /// Whether the backend has read any weights, as one that only plans never does.
    pub(crate) fn is_reading(&self) -> bool {
        self.ledger.is_reading
    }

    /// A vector of whole numbers, on the host.
    pub(crate) fn integers(&mut self, name: &str, len: usize) -> Result<Vec<i64>> {
        let tensor = self.checkpoint.tensor(name)?;
        check_shape(tensor, tensor.shape(), &[len])?;
        self.mark_used(tensor);
        Ok(tensor.to_integers()?)
    }

    /// A [`Checkpoint::table`], which takes no memory, and the first of its tensors.
    pub(crate) fn left_on_disk(
        &mut self,
        shards: &[String],
        scale: &str,
    ) -> Result<(Table, Tensor<'a>)> {
        let table = self.checkpoint.table(shards, scale)?;
        for name in shards {
            let tensor = self.checkpoint.tensor(name)?;
            self.mark_used(tensor);
            self.ledger.vectors.push((tensor.name().to_owned(), Zeros::Padding));
        }
        self.ledger.used.insert(scale.to_owned());
        Ok((table, self.checkpoint.tensor(&shards[0])?))
    }

    /// Values that something is multiplied or divided by, so that they cannot all be 0.
    pub fn factors(&mut self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.decode(name, &[len], Zeros::Few)
    }

    /// A tensor's values, on the backend.
    pub fn vector(&mut self, name: &str, shape: &[usize]) -> Result<B::Vector> {
        let values = self.floats(name, shape)?;
        Ok(self.backend.vector(&values)?)
    }

    /// A norm whose gains are as stored.
    pub fn norm(&mut self, name: &str, len: usize, epsilon: f32) -> Result<Norm<B>> {
        self.offset_norm(name, len, epsilon, 0.0)
    }

    /// A norm whose gains are stored less `offset`.
    pub fn offset_norm(
        &mut self,
        name: &str,
        len: usize,
        epsilon: f32,
        offset: f32,
    ) -> Result<Norm<B>> {
        let stored =
            if offset == 0.0 { self.factors(name, len) } else { self.floats(name, &[len]) };
        let gains = Vec::from_iter(stored?.iter().map(|gain| gain + offset));
        Ok(Norm::new(self.backend.vector(&gains)?, epsilon))
    }

    /// The norm that `norm` describes, among a layer's tensors.
    pub fn described_norm(
        &mut self,
        names: &LayerNames,
        norm: spec::Norm,
        len: usize,
    ) -> Result<Norm<B>> {
        match norm.gains {
            Gains::Stored(name) | Gains::LessOne(name) => self.offset_norm(
                &names.weight_of(name),
                len,
                norm.epsilon,
                names.offset(norm.gains),
            ),
            Gains::Uniform(gain) => self.uniform_norm(gain, len, norm.epsilon),
        }
    }

    /// Two of those.
    pub fn norms(
        &mut self,
        names: &LayerNames,
        [first, second]: [spec::Norm; 2],
        len: usize,
    ) -> Result<[Norm<B>; 2]> {
        Ok([self.described_norm(names, first, len)?, self.described_norm(names, second, len)?])
    }

    /// A norm that has no tensor.
    pub fn uniform_norm(&mut self, gain: f32, len: usize, epsilon: f32) -> Result<Norm<B>> {
        Ok(Norm::new(self.backend.vector(&vec![gain; len])?, epsilon))
    }

    /// Refuses a checkpoint with a tensor that nothing asked for, since ignoring one would silently
    /// compute another model. Returns the matrices' bytes in each format, most first.
    pub fn finish(self, harmless: impl Fn(&str) -> bool) -> Result<Vec<(&'static str, usize)>> {
        self.ledger.close(self.checkpoint, harmless)
    }

    fn decode(&mut self, name: &str, shape: &[usize], zeros: Zeros) -> Result<Vec<f32>> {
        let tensor = self.checkpoint.tensor(name)?;
        check_shape(tensor, tensor.shape(), shape)?;
        let values = tensor.to_finite_floats()?;
        self.mark_used(tensor);
        self.ledger.vectors.push((tensor.name().to_owned(), zeros));
        Ok(values)
    }

    /// A matrix from some rows of a tensor of `shape`.
    pub(super) fn load(
        &mut self,
        name: &str,
        shape: [usize; 2],
        zeros: Zeros,
        rows: Rows<'_>,
    ) -> Result<B::Matrix> {
        let matrix = self.checked(name, shape)?;
        let rows = (rows.outputs, rows.place, rows.scale * matrix.scale());
        let source = self.source(vec![matrix], zeros, rows);
        let loaded = self.backend.matrix(&source)?;
        self.row_bytes += self.settle(&source, zeros)?;
        Ok(loaded)
    }

    /// One matrix in single precision, from tensors that each hold some of its rows of `len` values.
    pub(super) fn unrounded(&mut self, parts: &[(String, usize)], len: usize) -> Result<B::Matrix> {
        let mut values = Vec::new();
        for (name, rows) in parts {
            // A GGUF may keep a single row as a vector.
            let is_vector = *rows == 1 && self.checkpoint.tensor(name)?.shape().len() == 1;
            values.extend(self.decode(
                name,
                &[*rows, len][usize::from(is_vector)..],
                Zeros::Few,
            )?);
        }
        self.row_bytes += self.count(Format::F32, size_of_val(&values[..]));
        Ok(self.backend.matrix(&Encoded::from_floats(Format::F32, &values, len))?)
    }

    pub(super) fn checked(&self, name: &str, shape: [usize; 2]) -> Result<Matrix> {
        let matrix = self.checkpoint.matrix(name)?;
        check_shape(self.checkpoint.tensor(name)?, &matrix.shape(), &shape)?;
        Ok(matrix)
    }

    pub(super) fn source<P>(
        &self,
        matrices: Vec<Matrix>,
        zeros: Zeros,
        rows: (usize, P, f32),
    ) -> Source<P> {
        let (stored, len) = (matrices[0].format(), matrices[0].shape()[1]);
        let stored = stored.filter(|_| matrices.iter().all(|matrix| matrix.format() == stored));
        Source::new(matrices, self.format_for(stored, len, zeros == Zeros::Padding), rows)
    }

    /// Checks and notes a source that the backend has loaded, and returns its bytes there.
    pub(super) fn settle<P>(&mut self, source: &Source<P>, zeros: Zeros) -> Result<usize>
    where
        Source<P>: MatrixSource,
    {
        self.ledger.is_reading |= source.was_read()?;
        if self.ledger.is_reading {
            source.matrices.iter().try_for_each(|matrix| matrix.check_filled(zeros))?;
        }
        source.matrices.iter().flat_map(Matrix::tensors).for_each(|tensor| self.mark_used(tensor));
        let (format, (outputs, len)) = (source.format(), source.shape());
        Ok(self.count(format, format.packed_bytes_for(outputs * len)))
    }

    fn count(&mut self, format: Format, bytes: usize) -> usize {
        *self.ledger.bytes.entry(format.name()).or_default() += bytes;
        bytes
    }

    fn mark_used(&mut self, tensor: Tensor<'_>) {
        self.ledger.used.insert(tensor.name().to_owned());
    }

    /// The format for rows of `len` values. Those with no `stored` format, such as FP8, need another.
    fn format_for(&self, stored: Option<Format>, len: usize, is_table: bool) -> Format {
        let wanted = match self.quantization {
            _ if stored.is_some_and(|stored| !stored.is_float()) => None,
            Quantization::Auto => (stored.is_none() || !self.is_gguf()).then_some(Format::Q8_0),
            Quantization::None => None,
            Quantization::To(format) if is_table && format.bits() < 6 => Some(Format::Q6_K),
            Quantization::To(format) => Some(format),
        };
        wanted.and_then(|format| fitting(format, len)).or(stored).unwrap_or(Format::F32)
    }
}

pub(crate) fn check_shape(tensor: Tensor<'_>, found: &[usize], needed: &[usize]) -> Result<()> {
    if found == needed {
        return Ok(());
    }
    Err(ModelError::Shape {
        file: tensor.file().to_owned(),
        tensor: tensor.name().to_owned(),
        found: found.to_vec(),
        needed: needed.to_vec(),
    })
}

/// `format`, or the next finer one with small blocks, if rows of `len` values are whole blocks of it.
fn fitting(format: Format, len: usize) -> Option<Format> {
    let fallback = match format {
        Format::Q2_K | Format::Q3_K | Format::IQ3_S | Format::IQ4_XS | Format::NVFP4 => {
            Format::IQ4_NL
        }
        Format::Q4_K => Format::Q5_0,
        Format::Q5_K => Format::Q5_1,
        _ if format.codebook().is_some() => Format::IQ4_NL,
        _ => Format::Q8_0,
    };
    [format, fallback].into_iter().find(|format| len.is_multiple_of(format.block_len()))
}
