//! The flags that say how much a server holds at once.

use blockdraft_runtime::{Checkpoint, EngineBuilder};

use crate::input::positions;
use crate::model_args::within;

/// Below this many weights, a request's state and scratch are small enough to have many.
const SMALL_MODEL: usize = 1_000_000_000;

#[derive(clap::Args, Clone, Copy, Default)]
#[command(next_help_heading = "Capacity")]
pub(crate) struct CapacityArgs {
    /// Requests that run at once [default: for serve 4, or 32 with a model of under 1B weights; for fit 1]
    #[arg(long, value_name = "N", value_parser = within(1, 256))]
    parallel: Option<usize>,
    /// Texts that the prefix cache keeps, besides the last of each of those [default: twice as many;
    /// for fit without --parallel, none]
    #[arg(long, value_name = "N", value_parser = within(0, 1024))]
    checkpoints: Option<usize>,
    /// Tokens in the KV cache, for all requests and checkpoints together [default: for serve up to 8
    /// contexts, as memory allows; for fit one]
    #[arg(long, value_name = "N", value_parser = positions)]
    pub(crate) cache_tokens: Option<usize>,
}

impl CapacityArgs {
    /// What lets each turn of a conversation start from the one before, on any model.
    pub(crate) const ONE_SESSION: Self =
        CapacityArgs { parallel: None, checkpoints: Some(2), cache_tokens: None };

    pub(crate) fn for_serving(self, target: &Checkpoint) -> Self {
        let weights: usize =
            target.tensors().map(|tensor| tensor.shape().iter().product::<usize>()).sum();
        CapacityArgs {
            parallel: self.parallel.or(Some(if weights < SMALL_MODEL { 32 } else { 4 })),
            ..self
        }
    }

    pub(crate) fn apply(self, builder: EngineBuilder<'_>) -> EngineBuilder<'_> {
        let checkpoints = self.checkpoints.unwrap_or(2 * self.parallel.unwrap_or(0));
        let builder = builder.parallel(self.parallel.unwrap_or(1)).checkpoints(checkpoints);
        self.cache_tokens.into_iter().fold(builder, EngineBuilder::cache_tokens)
    }
}
