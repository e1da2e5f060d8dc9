//! The drafter that is built into the program.

use anyhow::Result;
use blockdraft_runtime::{Checkpoint, fingerprint};

pub(crate) const NAME: &str = "bundled";
pub(crate) const TARGET: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub(crate) const MODEL_CARD: &str = include_str!("../assets/MODEL_CARD.md");

/// What `blockdraft inspect` prints as the fingerprint of `TARGET`.
const TARGET_FINGERPRINT: u64 = 0x2d51_6b3e_9843_38c3;

static WEIGHTS: &[u8] = include_bytes!("../assets/smollm2-135m-dflash2-q8_0.gguf");

pub(crate) fn open() -> Result<Checkpoint> {
    Ok(Checkpoint::from_static(NAME, WEIGHTS)?)
}

pub(crate) fn was_trained_for(target: &Checkpoint) -> Result<bool> {
    Ok(fingerprint(target)? == TARGET_FINGERPRINT)
}
