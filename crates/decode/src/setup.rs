//! What a decoder loads, and how much it may hold.

use blockdraft_backend::Backend;
use blockdraft_draft::Drafter;
use blockdraft_formats::Checkpoint;
use blockdraft_models::{LoadOptions, ModelConfig, Placement, Quantization};
use blockdraft_quant::Format;

use crate::error::Result;

/// By default the cache holds at most this many whole contexts.
const MOST_CONTEXTS: usize = 8;
/// A block drafter of this many weights spends its time reading them, so fewer bits repay the little τ
/// that they cost.
const LARGE_DRAFTER: usize = 200_000_000;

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
    /// The devices that hold part of the target, besides the backend that it is loaded on.
    pub placement: Option<&'a Placement>,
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
            placement: None,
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
                options.quantization = quantization_of(drafter, options.quantization);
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

/// By default a large block drafter gets Q4_0, which unlike Q4_K takes no search as it loads.
fn quantization_of(drafter: &Checkpoint, asked: Quantization) -> Quantization {
    let weights: usize = drafter.tensors().map(|own| own.shape().iter().product::<usize>()).sum();
    let is_large = weights >= LARGE_DRAFTER && ModelConfig::is_block_drafter(drafter);
    match asked {
        Quantization::Auto if is_large && !drafter.is_gguf() => Quantization::To(Format::Q4_0),
        asked => asked,
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use blockdraft_testkit::{copy_of, fixture};

    use super::*;

    #[test]
    fn only_a_large_block_drafter_gets_four_bits_and_only_by_default() {
        let enlarged = |name| {
            let folder = copy_of(name);
            let bytes = 2 * LARGE_DRAFTER;
            let header = format!(
                r#"{{"w":{{"dtype":"BF16","shape":[{LARGE_DRAFTER}],"data_offsets":[0,{bytes}]}}}}"#
            );
            let mut file = std::fs::File::create(folder.path().join("model.safetensors")).unwrap();
            file.write_all(&[&header.len().to_le_bytes(), header.as_bytes()].concat()).unwrap();
            file.set_len((8 + header.len() + bytes) as u64).unwrap();
            Checkpoint::open(folder.path()).unwrap()
        };
        let (large, small) =
            (enlarged("drafters/dflash2"), Checkpoint::open(fixture("drafters/dflash2")).unwrap());
        assert_eq!(quantization_of(&large, Quantization::Auto), Quantization::To(Format::Q4_0));
        assert_eq!(quantization_of(&large, Quantization::None), Quantization::None);
        for other in [small, enlarged("llama")] {
            assert_eq!(quantization_of(&other, Quantization::Auto), Quantization::Auto);
        }
    }
}
