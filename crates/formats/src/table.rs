//! A table that is too large to load, whose rows are read as they are needed.

use std::sync::Arc;

use blockdraft_quant::Format;

use crate::error::Result;
use crate::matrix::factors;
use crate::tensor::OwnedTensor;
use crate::{Checkpoint, Tensor, scaled};

/// The rows of some tensors, one after the other. It keeps their files open, so it may outlive its
/// checkpoint. Only the system's file cache holds any of it in memory.
pub struct Table {
    /// Each with its first row.
    shards: Vec<(usize, OwnedTensor)>,
    shape: [usize; 2],
    row_bytes: usize,
    encoding: Encoding,
    scale: f32,
}

enum Encoding {
    Plain(Format),
    Fp8(&'static [f32; 256]),
}

impl Checkpoint {
    /// The table whose rows lie in the tensors `names`, of which there is at least one. If there is a
    /// tensor called `scale`, its one value multiplies them all.
    pub fn table(&self, names: &[String], scale: &str) -> Result<Table> {
        let first = self.tensor(&names[0])?;
        let &[first_rows @ (1..), columns @ (1..)] = first.shape() else {
            return Err(
                first.invalid(format!("has shape {:?}, but must be a matrix", first.shape()))
            );
        };
        let (mut shards, mut rows) = (Vec::new(), 0);
        for name in names {
            let tensor = self.tensor(name)?;
            let (kind, shape) = (tensor.type_name(), tensor.shape());
            if kind != first.type_name() || shape.len() != 2 || shape[1] != columns {
                return Err(tensor.invalid(format!(
                    "is {kind} of shape {shape:?}, but the rest of its table is {} with {columns} columns",
                    first.type_name()
                )));
            }
            shards.push((rows, tensor.owned()));
            rows += shape[0];
        }
        let encoding = match scaled::fp8_values(first.type_name()) {
            Some(values) => Encoding::Fp8(values),
            None => Encoding::Plain(first.format()?),
        };
        let scale = match self.tensor(scale) {
            Ok(tensor) => factors(tensor, 1)?[0],
            Err(_) => 1.0,
        };
        let row_bytes = first.byte_len() / first_rows;
        Ok(Table { shards, shape: [rows, columns], row_bytes, encoding, scale })
    }
}

impl Table {
    /// The number of rows and of columns.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The values of these rows, in their order. Panics unless the table has them.
    pub fn read(&self, rows: &[usize]) -> Result<Vec<f32>> {
        let columns = self.shape[1];
        let mut order = Vec::from_iter(0..rows.len());
        order.sort_unstable_by_key(|&index| rows[index]);
        let distinct = || order.chunk_by(|&a, &b| rows[a] == rows[b]);
        // The disk then fetches them all at once, rather than each in its turn.
        for uses in distinct() {
            let (tensor, row) = self.locate(rows[uses[0]]);
            tensor.file.prefetch(tensor.place().start + row * self.row_bytes, self.row_bytes);
        }

        let mut values = vec![0.0; rows.len() * columns];
        let (mut stored, mut decoded) = (vec![0; self.row_bytes], vec![0.0; columns]);
        for uses in distinct() {
            let (tensor, row) = self.locate(rows[uses[0]]);
            tensor.read_at(row * self.row_bytes, &mut stored)?;
            match self.encoding {
                Encoding::Plain(format) => format.decode(&stored, &mut decoded),
                Encoding::Fp8(table) => {
                    let codes = decoded.iter_mut().zip(&stored);
                    codes.for_each(|(value, &code)| *value = table[usize::from(code)]);
                }
            }
            decoded.iter_mut().for_each(|value| *value *= self.scale);
            if !decoded.iter().all(|value| value.is_finite()) {
                return Err(tensor.damaged(format!("holds a NaN or an infinity in row {row}")));
            }
            uses.iter()
                .for_each(|index| values[index * columns..][..columns].copy_from_slice(&decoded));
        }
        let mut files = Vec::from_iter(self.shards.iter().map(|(_, shard)| shard.view().file));
        files.dedup_by(|one, next| Arc::ptr_eq(one, next));
        files.into_iter().try_for_each(|file| file.check_unchanged())?;
        Ok(values)
    }

    /// The tensor that has a row, and its number there.
    fn locate(&self, row: usize) -> (Tensor<'_>, usize) {
        let (first, tensor) = &self.shards[self.shards.partition_point(|own| own.0 <= row) - 1];
        (tensor.view(), row - first)
    }
}
