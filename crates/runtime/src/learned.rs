//! Which file carries what an engine has learned to its next start.

use std::path::Path;

use blockdraft_decode::{DrafterSource, Setup};
use blockdraft_verify::LearnedFile;

use crate::{Checkpoint, Result};

/// The bytes of each tensor that tell one training from another. A mix-up would cost only a little
/// speed, so nothing like the disk cache's digest of every weight is needed.
const SAMPLE_BYTES: usize = 64;

/// `device` names the card, or the instruction set and the threads.
pub(crate) fn file(folder: &Path, setup: &Setup<'_>, device: &str) -> Result<LearnedFile> {
    let (drafters, formats): (Vec<_>, Vec<_>) = setup.drafters().map(DrafterSource::parts).unzip();
    let roles = Vec::from_iter(drafters.iter().map(Option::is_some).zip(formats));
    let settings = (device, roles, setup.lookup, setup.options, setup.parallel);
    let mut key = format!("{settings:?}").into_bytes();
    for checkpoint in [setup.target].into_iter().chain(drafters.into_iter().flatten()) {
        describe(checkpoint, &mut key)?;
    }
    Ok(LearnedFile::new(folder, &key))
}

/// By its contents, so that a file may be moved, and another that takes its name starts cold.
fn describe(checkpoint: &Checkpoint, key: &mut Vec<u8>) -> Result<()> {
    for tensor in checkpoint.tensors() {
        key.extend(format!("{:?}", (tensor.name(), tensor.type_name(), tensor.shape())).bytes());
        key.extend(tensor.read(0..tensor.byte_len().min(SAMPLE_BYTES))?);
    }
    Ok(())
}
