//! What has been loaded of a checkpoint, on all backends together.

use std::collections::{BTreeMap, HashSet};

use blockdraft_formats::{Checkpoint, Zeros};

use crate::ModelError;
use crate::error::Result;

/// The endings of tensors that change no weight. All but the first say how other engines round
/// inputs and caches, which we do our own way.
const UNNEEDED: [&str; 11] = [
    "rotary_emb.inv_freq",
    ".input_scale",
    ".input_global_scale",
    ".activation_scale",
    ".output_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".k_proj.k_bias",
    ".v_proj.v_bias",
];

#[derive(Default)]
pub(crate) struct Ledger {
    pub(super) used: HashSet<String>,
    /// Those of the matrices, by the name of their format.
    pub(super) bytes: BTreeMap<&'static str, usize>,
    /// Those that the host reads in place of a card, in a pass of one row.
    pub(super) lent_row_bytes: usize,
    /// Whether a backend reads weights. One that only plans may be given a file that has none yet.
    pub(super) is_reading: bool,
    /// The tensors to be checked for zeros once that is known.
    pub(super) vectors: Vec<(String, Zeros)>,
}

impl Ledger {
    pub(super) fn absorb(&mut self, other: Ledger) {
        self.used.extend(other.used);
        for (format, bytes) in other.bytes {
            *self.bytes.entry(format).or_default() += bytes;
        }
        self.lent_row_bytes += other.lent_row_bytes;
        self.is_reading |= other.is_reading;
        self.vectors.extend(other.vectors);
    }

    /// See [`Weights::finish`](super::Weights::finish).
    pub(super) fn close(
        self,
        checkpoint: &Checkpoint,
        harmless: impl Fn(&str) -> bool,
    ) -> Result<Vec<(&'static str, usize)>> {
        for (name, allowed) in self.vectors.iter().filter(|_| self.is_reading) {
            checkpoint.tensor(name)?.check_filled(*allowed)?;
        }
        let is_unneeded = |name: &str| UNNEEDED.iter().any(|ending| name.ends_with(ending));
        let mut unused = checkpoint.tensors().filter(|tensor| !self.used.contains(tensor.name()));
        if let Some(tensor) =
            unused.find(|tensor| !harmless(tensor.name()) && !is_unneeded(tensor.name()))
        {
            return Err(ModelError::UnusedTensor {
                file: tensor.file().to_owned(),
                tensor: tensor.name().to_owned(),
            });
        }
        let mut bytes = Vec::from_iter(self.bytes);
        bytes.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
        Ok(bytes)
    }
}
