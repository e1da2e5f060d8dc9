//! What a decoder loads, and how much it may hold.

use blockdraft_backend::Backend;
use blockdraft_draft::Drafter;
use blockdraft_formats::Checkpoint;
use blockdraft_models::{LoadOptions, ModelConfig, Quantization};
use blockdraft_quant::Format;

use crate::error::Result;

/// By default the cache holds at most this many whole contexts.
const MOST_CONTEXTS: usize = 8;

/// The settings of a [`Decoder`](crate::Decoder) that are fixed when it loads.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Setup<'a> {
    /// The model whose tokens are wanted.
    pub target: &'a Checkpoint,
    /// The weights that guess them.
    pub drafter: Option<DrafterSource<'a>>,
    /// A second such, which drafts in its place at the lengths of context where that is faster.
    pub rival: Option<DrafterSource<'a>>,
    /// Whether to guess from the prompt and the reply so far, too.
    pub lookup: bool,
    /// The checkpoint with the vision tower, which may be the target.
    pub tower: Option<&'a Checkpoint>,
    /// The formats of weights and caches.
    pub options: LoadOptions,
    /// The most tokens in a prompt and its reply together. None is the trained length.
    pub context: Option<usize>,
    /// The requests that run at once. 0 counts as 1.
    pub parallel: usize,
    /// The texts that the prefix cache keeps, besides the last in each place that a request runs in.
    pub checkpoints: usize,
    /// The tokens in the KV cache, of all those together, which also limits the context. None is
    /// [`usual_cache_tokens`](Self::usual_cache_tokens).
    pub cache_tokens: Option<usize>,
}

/// Where a drafter comes from.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum DrafterSource<'a> {
    /// A checkpoint of its own.
    Checkpoint(&'a Checkpoint),
    /// The same, with its float weights in another format than the target's.
    Quantized(&'a Checkpoint, Format),
    /// The target's own MTP head.
    Mtp,
}

impl<'a> Setup<'a> {
    /// Plain decoding of one request at a time.
    pub fn new(target: &'a Checkpoint) -> Self {
        Setup {
            target,
            drafter: None,
            rival: None,
            lookup: false,
            tower: None,
            options: LoadOptions::default(),
            context: None,
            parallel: 1,
            checkpoints: 0,
            cache_tokens: None,
        }
    }

    /// The context that was set, or else the trained length, as far as the cache holds it.
    pub fn wanted_context(&self) -> Result<usize> {
        let context = match self.context {
            Some(context) => context,
            None => ModelConfig::read(self.target)?.context,
        };
        Ok(context.min(self.cache_tokens.unwrap_or(usize::MAX)))
    }

    /// Room for `context` tokens in each place and each checkpoint, up to 8 of them.
    pub fn usual_cache_tokens(&self, context: usize) -> usize {
        context.saturating_mul((self.places() + self.checkpoints).min(MOST_CONTEXTS))
    }

    /// The drafter and its rival, as far as there are any.
    pub fn drafters(&self) -> impl Iterator<Item = DrafterSource<'a>> + use<'a> {
        self.drafter.into_iter().chain(self.rival)
    }

    pub(crate) fn places(&self) -> usize {
        self.parallel.max(1)
    }
}

impl<'a> DrafterSource<'a> {
    /// Its own checkpoint, unless it lies in the target's, and any format that was chosen for it.
    pub fn parts(self) -> (Option<&'a Checkpoint>, Option<Format>) {
        match self {
            DrafterSource::Checkpoint(drafter) => (Some(drafter), None),
            DrafterSource::Quantized(drafter, format) => (Some(drafter), Some(format)),
            DrafterSource::Mtp => (None, None),
        }
    }

    pub(crate) fn load<B: Backend>(
        self,
        backend: &mut B,
        target: &Checkpoint,
        mut options: LoadOptions,
    ) -> Result<Box<dyn Drafter<B>>> {
        Ok(match self {
            DrafterSource::Checkpoint(drafter) => {
                blockdraft_draft::load(backend, drafter, target, options)
            }
            DrafterSource::Quantized(drafter, format) => {
                options.quantization = Quantization::To(format);
                blockdraft_draft::load(backend, drafter, target, options)
            }
            DrafterSource::Mtp => blockdraft_draft::load_mtp(backend, target, options),
        }?)
    }
}
