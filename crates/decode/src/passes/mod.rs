//! What the scheduler needs of a model, its drafters and their backend.
//!
//! These traits hide the backend's type, so that the scheduler is compiled once and a decoder has one
//! type on every device. [`OnBackend`] implements each in a file of its name. Sequences are numbered
//! from 0.

mod drafting;
mod on_backend;
mod running;
mod seeing;
mod sequences;
mod stored;
#[cfg(test)]
mod tests;

use blockdraft_backend::{Profile, Usage};
use blockdraft_kv::Sequences;
use blockdraft_models::{Input, ModelConfig, Placement};
use blockdraft_verify::{Sampler, Step, Tree};

use self::drafting::Drafting;
pub(crate) use self::on_backend::OnBackend;
pub(crate) use self::running::Chunk;
use self::seeing::Seeing;
use self::sequences::Cached;
pub(crate) use self::stored::Place;
use self::stored::Stored;
use crate::Error;
use crate::error::Result;
use crate::memory_plan::WeightBytes;

/// The sequence of a request that runs alone.
pub(crate) const ALONE: usize = 0;

/// The target's passes.
pub(crate) trait Passes:
    Sequences<Error = Error> + Cached + Drafting + Seeing + Stored + Accounts + Send
{
    fn config(&self) -> &ModelConfig;
    /// The most rows in a pass over prompts.
    fn prefill_rows(&self) -> usize;
    /// One pass.
    fn forward(&mut self, inputs: &[Input<'_>]) -> Result<()>;
    /// Walks the last pass's logits, which are those of each tree's nodes in turn.
    fn walk(&mut self, trees: &mut [(&Tree, &mut Sampler)]) -> Result<Vec<Vec<Step>>>;
    /// One row of them.
    fn logits_of(&mut self, row: usize) -> Result<Vec<f32>>;
    /// The `count` largest in each row of them, best first.
    fn likeliest(&mut self, count: usize) -> Result<Vec<Vec<(u32, f32)>>>;
    /// The layers whose hidden states passes keep while no drafter chooses its own.
    fn tap(&mut self, layers: &[usize]);
    /// Those states side by side, for each row of the last pass.
    fn features(&mut self) -> Result<Vec<f32>>;
    /// Keeps a path of each tree of the last pass, in its order, and passes them on to the drafter.
    fn commit(&mut self, paths: &[(usize, &Tree, &[usize])]) -> Result<()>;
    /// Waits for what a backend has queued.
    fn finish(&mut self) -> Result<()>;
    /// Sends a number to the device and back.
    fn check_device(&mut self) -> Result<()>;
}

/// Memory and time.
pub(crate) trait Accounts {
    fn weight_bytes(&self) -> &[(&'static str, usize)];
    fn cache_bytes(&self) -> usize;
    /// Zeros on a backend that keeps no count.
    fn weights(&self) -> WeightBytes;
    /// None on such a backend.
    fn usage(&self) -> Option<Usage>;
    /// The devices besides the one that those two speak of.
    fn placement(&self) -> &Placement;
    fn claim(&mut self, bytes: usize) -> Result<()>;
    fn kernel_launches(&self) -> u64;
    fn start_profile(&mut self);
    fn finish_profile(&mut self) -> Result<Profile>;
}
