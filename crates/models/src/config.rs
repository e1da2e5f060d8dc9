//! What a checkpoint is, and how to load it.

use blockdraft_backend::KvFormat;
use blockdraft_formats::Checkpoint;
use blockdraft_quant::Format;
use half::f16;

use crate::ModelError;
use crate::architectures::{Architecture, Pattern, glimmer, qwen35};
use crate::error::Result;
use crate::parts::{LayerShape, Names, Rope};

/// What to do with a checkpoint's float matrices. Quantized ones always stay as they are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantization {
    /// Q8_0 for safetensors; a GGUF stays as it is.
    #[default]
    Auto,
    /// Keep them, and compute in single precision.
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

/// A target's dimensions.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelConfig {
    /// The checkpoint's name, for messages.
    pub name: String,
    /// The number of layers.
    pub layers: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The number of logits.
    pub vocab: usize,
    /// The context length that it was trained for.
    pub context: usize,
    #[doc(hidden)]
    pub layer: LayerShape,
    #[doc(hidden)]
    pub rope: Rope,
    pub(crate) architecture: Architecture,
    pub(crate) pattern: Pattern,
    /// What the names of its tensors start with, in safetensors.
    pub(crate) root: &'static str,
    /// Whether the embedding is also the output head.
    pub(crate) tied: bool,
}

impl ModelConfig {
    /// Whether its architecture's vision tower is supported.
    pub fn takes_images(&self) -> bool {
        matches!(self.architecture, Architecture::Glimmer(_))
    }

    /// How many of the latest positions its caches keep in full, unless that is all: the size of its
    /// sliding window, or 0 if it has recurrent layers.
    pub fn reach(&self) -> Option<usize> {
        match self.architecture {
            Architecture::Glimmer(settings) => Some(settings.window),
            Architecture::Qwen35(_) => Some(0),
            Architecture::Llama | Architecture::Qwen3 => None,
        }
    }

    /// Reads the settings of a checkpoint, and refuses any that no architecture here implements.
    pub fn read(checkpoint: &Checkpoint) -> Result<ModelConfig> {
        let (names, top) = (Names::of(checkpoint), checkpoint.config()?);
        let file = top.file().to_owned();
        if Self::is_block_drafter(checkpoint) {
            return Err(ModelError::IsDrafter { file });
        }
        if let Some((key, _)) = top.entries().find(|(key, value)| {
            !value.is_null()
                && (key.starts_with("prism.hadamard.") || *key == "quantization_config")
        }) {
            return Err(top
                .refuse(key, "absent: weights stored this way are not supported")
                .into());
        }
        let kind: &str = top.require(names.pick("model_type", "general.architecture"))?;
        let keys = match top.has("text_config") {
            _ if names.is_gguf() => top.section(kind),
            true => top.object("text_config"),
            false => top.clone(),
        };
        let read_layers = || {
            let (key, heads) = (
                names.pick("num_hidden_layers", "block_count"),
                keys.get("nextn_predict_layers")?.unwrap_or(0),
            );
            keys.size(key, None)?
                .checked_sub(heads)
                .filter(|&layers| layers > 0)
                .ok_or_else(|| keys.refuse(key, "above the number of MTP layers"))
        };
        let (architecture, pattern) = match kind {
            "llama" => (Architecture::Llama, Pattern::all_full()),
            "qwen3" => (Architecture::Qwen3, Pattern::all_full()),
            "qwen35" | "qwen3_5" | "qwen3_5_text" => qwen35::read(&keys, names, read_layers()?)?,
            "muse-glimmer" | "muse_glimmer" | "muse_glimmer_text" => {
                glimmer::read(&keys, names, read_layers()?)?
            }
            other => {
                let supported = names.pick(
                    "llama, qwen3, qwen3_5, muse_glimmer",
                    "llama, qwen3, qwen35, muse-glimmer",
                );
                return Err(ModelError::Architecture { file, found: other.to_owned(), supported });
            }
        };
        keys.expect("expert_count", 0_usize)?;
        keys.expect("use_sliding_window", false)?;

        let is_nested = checkpoint.has_tensor("model.language_model.embed_tokens.weight");
        let has_head = checkpoint.has_tensor(names.head());
        let (vocab, tied) = match names.is_gguf() {
            true => (
                checkpoint.tensor(&names.embedding(""))?.shape().first().copied().unwrap_or(1),
                !has_head,
            ),
            false => {
                let tied = keys.get("tie_word_embeddings")?.max(top.get("tie_word_embeddings")?);
                (keys.size("vocab_size", None)?, tied.unwrap_or(!has_head))
            }
        };
        let (layer, share) = (
            LayerShape::read(&keys, names)?,
            matches!(architecture, Architecture::Qwen35(_)).then_some(0.25),
        );
        Ok(ModelConfig {
            name: checkpoint.name().to_owned(),
            layers: read_layers()?,
            hidden: layer.hidden,
            vocab,
            context: keys
                .size(names.pick("max_position_embeddings", "context_length"), Some(2048))?,
            layer,
            rope: Rope::read(&keys, names, layer.head_dim, share)?,
            architecture,
            pattern,
            root: if is_nested { "model.language_model." } else { "model." },
            tied,
        })
    }

    /// Whether a checkpoint is a drafter of the DFlash family, some of which pose as Qwen3.
    #[doc(hidden)]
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

    /// Whether safetensors hold its layers' gains less 1.
    #[doc(hidden)]
    pub fn has_offset_norms(&self) -> bool {
        matches!(self.architecture, Architecture::Qwen35(_) | Architecture::Glimmer(_))
    }

    /// The scale and the soft cap of its logits, if it has either.
    #[doc(hidden)]
    pub fn logit_scaling(&self) -> Option<(f32, Option<f32>)> {
        match self.architecture {
            Architecture::Glimmer(settings) => Some((settings.logit_scale, settings.logit_cap)),
            _ => None,
        }
    }
}

/// Identifies a model under any name, format or quantization: a hash of its norm weights, which
/// quantizing keeps and training changes.
pub fn fingerprint(checkpoint: &Checkpoint) -> Result<u64> {
    let names = Names::of(checkpoint);
    let config = ModelConfig::read(checkpoint)?;
    let is_dense = matches!(config.architecture, Architecture::Llama | Architecture::Qwen3);
    // The other architectures name their second norm in various ways, so only the first counts.
    let layers = (0..config.layers).flat_map(|index| {
        names.layer(config.root, index).norms().into_iter().take(1 + usize::from(is_dense))
    });
    let offset = f32::from(config.has_offset_norms() && !names.is_gguf());
    // FNV-1a, over half-precision values because some converters store norms that way.
    let mut hash = 0xcbf2_9ce4_8422_2325_u64;
    for name in layers.chain(is_dense.then(|| names.final_norm(config.root))) {
        for byte in checkpoint
            .tensor(&name)?
            .to_floats()?
            .iter()
            .flat_map(|&gain| f16::from_f32(gain + offset).to_le_bytes())
        {
            hash = (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        }
    }
    Ok(hash)
}
