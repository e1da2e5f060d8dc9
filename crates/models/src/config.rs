//! What a checkpoint is, and how to load it.

use blockdraft_backend::KvFormat;
use blockdraft_formats::Checkpoint;
use blockdraft_quant::Format;
use half::f16;

use crate::error::Result;
use crate::parts::{LayerShape, Names, Rope};
use crate::{ModelError, llama};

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
    pub(crate) layer: LayerShape,
    pub(crate) rope: Rope,
    /// Whether the embedding is also the output head.
    pub(crate) tied: bool,
}

impl ModelConfig {
    /// Reads the settings of a checkpoint, and refuses any that no architecture here implements.
    pub fn read(checkpoint: &Checkpoint) -> Result<ModelConfig> {
        let config = checkpoint.config()?;
        let file = config.file().to_owned();
        let drafter_keys = ["speculators_model_type", "dflash_config", "dflash.block_count"];
        if drafter_keys.iter().any(|key| config.has(key)) {
            return Err(ModelError::IsDrafter { file });
        }
        match config.require(Names::of(checkpoint).pick("model_type", "general.architecture"))? {
            "llama" => llama::read_config(checkpoint),
            other => {
                Err(ModelError::Architecture { file, found: other.to_owned(), supported: "llama" })
            }
        }
    }
}

/// Identifies a model under any name, format or quantization: a hash of its norm weights, which
/// quantizing keeps and training changes.
pub fn fingerprint(checkpoint: &Checkpoint) -> Result<u64> {
    let names = Names::of(checkpoint);
    let layers = (0..ModelConfig::read(checkpoint)?.layers)
        .flat_map(|index| names.layer("model.", index).norms());
    // FNV-1a, over half-precision values because some converters store norms that way.
    let mut hash = 0xcbf2_9ce4_8422_2325_u64;
    for name in layers.chain([names.final_norm("model.")]) {
        for byte in checkpoint
            .tensor(&name)?
            .to_floats()?
            .iter()
            .flat_map(|&gain| f16::from_f32(gain).to_le_bytes())
        {
            hash = (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        }
    }
    Ok(hash)
}
