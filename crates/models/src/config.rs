//! What a checkpoint is, and how to load it.

use blockdraft_backend::KvFormat;
use blockdraft_formats::Checkpoint;
use blockdraft_quant::Format;

use crate::error::Result;
use crate::parts::{LayerShape, Names};
use crate::spec::{Mixer, ModelSpec};
use crate::{ModelError, architectures};

const TIED: &str = "tie_word_embeddings";

/// What to do with a checkpoint's float matrices, FP8 among them. Quantized ones always stay as they are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantization {
    /// Q8_0 for safetensors; a GGUF stays as it is, apart from FP8.
    #[default]
    Auto,
    /// Keep them, and compute in single precision. FP8 is widened to F32.
    None,
    /// Round them to a format. Rows that are not whole blocks of it get the nearest finer format
    /// that fits, and the embedding and output head get at least 6 bits.
    To(Format),
}

/// How to load a model or drafter.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct LoadOptions {
    /// The format of the weights.
    pub quantization: Quantization,
    /// The format of the cache.
    pub kv: KvFormat,
}

/// A target's dimensions, and its description.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelConfig {
    /// The checkpoint's name, for messages.
    pub name: String,
    /// The number of layers.
    pub layers: usize,
    /// The width of the residual, or of each of its streams.
    pub hidden: usize,
    /// The number of logits.
    pub vocab: usize,
    /// The context length that it was trained for.
    pub context: usize,
    /// The sizes that its layers share.
    pub layer: LayerShape,
    /// What it computes.
    pub spec: ModelSpec,
    /// Whether its settings make the embedding the output head too.
    pub(crate) tied: bool,
}

impl ModelConfig {
    /// Reads the settings of a checkpoint, and refuses any that no architecture here implements.
    pub fn read(checkpoint: &Checkpoint) -> Result<ModelConfig> {
        if Self::is_block_drafter(checkpoint) {
            return Err(ModelError::IsDrafter { file: checkpoint.config()?.file().to_owned() });
        }
        checkpoint.check_quantization()?;
        let (spec, settings) = architectures::describe(checkpoint)?;
        let vocab = match checkpoint.is_gguf() {
            true => {
                let embedding = checkpoint.tensor(&Names::of(checkpoint).embedding(spec.root))?;
                embedding.shape().first().copied().unwrap_or(1)
            }
            false => settings.keys.size("vocab_size", None)?,
        };
        let tied = settings.keys.get(TIED)?.max(settings.top.get(TIED)?);
        let tied = tied.filter(|_| !checkpoint.is_gguf());
        Ok(ModelConfig {
            name: checkpoint.name().to_owned(),
            layers: spec.layers.len(),
            hidden: spec.shape.hidden,
            vocab,
            context: spec.context,
            layer: spec.shape,
            tied: tied.unwrap_or(!checkpoint.has_tensor(spec.head)),
            spec,
        })
    }

    /// Whether a checkpoint is a drafter of the DFlash family, some of which pose as a target.
    pub fn is_block_drafter(checkpoint: &Checkpoint) -> bool {
        let keys = [
            "speculators_model_type",
            "dflash_config",
            "dflash.block_count",
            "target_layer_ids",
            "num_target_layers",
        ];
        checkpoint.config().is_ok_and(|config| keys.iter().any(|key| config.has(key)))
    }

    /// Whether its architecture's vision tower is supported.
    pub fn takes_images(&self) -> bool {
        self.spec.tower.is_some()
    }

    /// How many of the latest positions its caches keep in full, unless that is all: the size of its
    /// smallest sliding window, or 0 if it has recurrent layers.
    pub fn reach(&self) -> Option<usize> {
        let reaches = self.spec.layers.iter().filter_map(|layer| match &layer.mixer {
            Mixer::Attention(attention) => attention.window,
            Mixer::DeltaNet(_) => Some(0),
        });
        reaches.min()
    }

    /// The weights of all its routed experts, and of those that one row goes through.
    pub fn expert_weights(&self) -> [usize; 2] {
        let mixtures = self.spec.layers.iter().filter_map(|layer| layer.feed_forward.experts());
        mixtures.fold([0, 0], |[all, active], own| {
            let one = own.width.saturating_mul(3 * self.hidden);
            [(all, own.routing.experts), (active, own.routing.chosen)]
                .map(|(sum, count)| sum.saturating_add(count.saturating_mul(one)))
        })
    }

    /// The most routed experts that a layer has: 0 in a dense model.
    pub fn experts(&self) -> usize {
        let mixtures = self.spec.layers.iter().filter_map(|layer| layer.feed_forward.experts());
        mixtures.map(|own| own.routing.experts).max().unwrap_or(0)
    }

    /// Whether a tensor stays on disk, from where a pass reads only a few of its rows.
    pub fn stays_on_disk(tensor: &str) -> bool {
        crate::ngrams::is_in_table(tensor)
    }

    /// The scale and the soft cap of its logits, if it has either.
    pub fn logit_scaling(&self) -> Option<(f32, Option<f32>)> {
        self.spec.logit_scaling
    }

    /// Checks that every token is in the vocabulary.
    pub fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        let unknown = tokens.iter().find(|&&token| token as usize >= self.vocab);
        unknown.map_or(Ok(()), |&token| Err(ModelError::UnknownToken { token, vocab: self.vocab }))
    }

    /// Whether a tensor belongs to a vision tower or an MTP head, which are loaded apart, if at all.
    pub(crate) fn is_loaded_apart(&self, checkpoint: &Checkpoint, tensor: &str) -> bool {
        let block =
            tensor.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse().ok());
        let is_mtp = |block: usize| {
            block >= self.layers
                && checkpoint.has_tensor(&format!("blk.{block}.nextn.eh_proj.weight"))
        };
        self.spec.apart.iter().any(|start| tensor.starts_with(start))
            || (self.spec.mtp.is_some() && block.is_some_and(is_mtp))
    }

    /// As in transformers, a file's own head wins over the setting that ties it, unless it is a copy.
    pub(crate) fn has_own_head(&self, checkpoint: &Checkpoint) -> bool {
        let embedding = Names::of(checkpoint).embedding(self.spec.root);
        let tables = [self.spec.head, &embedding].map(|name| checkpoint.tensor(name));
        !self.tied || matches!(tables, [Ok(head), Ok(embedding)] if !head.equals(&embedding))
    }
}
