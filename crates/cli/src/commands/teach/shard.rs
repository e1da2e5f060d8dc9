//! The files that the trainer reads: safetensors, whose metadata give their kind and version.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use blockdraft_runtime::{Format, Recording};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

const VERSION: &str = "1";

pub(super) struct Array {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl Array {
    /// An array with no rows yet, of bf16 unless `is_exact`. Hidden states can overflow f16.
    pub(super) fn of_floats(name: &str, shape: &[usize], is_exact: bool) -> Array {
        let dtype = if is_exact { Dtype::F32 } else { Dtype::BF16 };
        Array { name: name.to_owned(), dtype, shape: shape.to_vec(), bytes: Vec::new() }
    }

    fn of_integers(name: &str, shape: &[usize], values: impl Iterator<Item = u32>) -> Array {
        let bytes = values.flat_map(u32::to_le_bytes).collect();
        Array { name: name.to_owned(), dtype: Dtype::I32, shape: shape.to_vec(), bytes }
    }

    pub(super) fn extend(&mut self, values: &[f32]) {
        let format = if self.dtype == Dtype::F32 { Format::F32 } else { Format::BF16 };
        let start = self.bytes.len();
        self.bytes.resize(start + format.bytes_for(values.len()), 0);
        format.encode(values, &mut self.bytes[start..]);
    }
}

/// The file appears whole or not at all.
pub(super) fn save(path: &Path, kind: &str, notes: String, arrays: &[Array]) -> Result<()> {
    let write = || -> Result<()> {
        let views = arrays.iter().map(|Array { name, dtype, shape, bytes }| {
            Ok((name, TensorView::new(*dtype, shape.clone(), bytes)?))
        });
        let metadata =
            [("kind", kind.to_owned()), ("version", VERSION.to_owned()), ("notes", notes)];
        let metadata = metadata.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
        let partial = path.with_extension("partial");
        safetensors::serialize_to_file(
            views.collect::<Result<Vec<_>>>()?,
            Some(metadata),
            &partial,
        )?;
        File::options().write(true).open(&partial)?.sync_all()?;
        Ok(std::fs::rename(partial, path)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// The recordings, one after another. `lengths` has each one's prompt length and whole length.
pub(super) fn arrays(recordings: &[Recording], labels: usize, is_exact: bool) -> [Array; 5] {
    let tokens: usize = recordings.iter().map(|own| own.tokens.len()).sum();
    let values: usize = recordings.iter().map(|own| own.features.len()).sum();
    let rows = tokens - recordings.len();
    let mut features = Array::of_floats("features", &[rows, values / rows.max(1)], is_exact);
    recordings.iter().for_each(|own| features.extend(&own.features));

    let label_rows = recordings.iter().flat_map(|own| &own.labels);
    let shape = [label_rows.clone().count(), labels];
    let entries = label_rows.flat_map(|label| {
        label.iter().copied().chain(std::iter::repeat((0, f32::NEG_INFINITY))).take(labels)
    });
    let mut logits = Array::of_floats("label_logits", &shape, true);
    logits.extend(&Vec::from_iter(entries.clone().map(|(_, logit)| logit)));

    let lengths =
        recordings.iter().flat_map(|own| [own.prompt_len as u32, own.tokens.len() as u32]);
    [
        Array::of_integers("lengths", &[recordings.len(), 2], lengths),
        Array::of_integers(
            "tokens",
            &[tokens],
            recordings.iter().flat_map(|own| &own.tokens).copied(),
        ),
        features,
        Array::of_integers("label_ids", &shape, entries.map(|(id, _)| id)),
        logits,
    ]
}
