//! Llama, which SmolLM2 is, and Qwen3.

use blockdraft_backend::{Backend, Mask};

use super::Architecture;
use crate::ModelConfig;
use crate::error::Result;
use crate::parts::{Attention, HeadRows, Layer, LayerNames, Mixer, Mlp, Weights};

pub(crate) fn load_layer<B: Backend>(
    weights: &mut Weights<'_, B>,
    config: &ModelConfig,
    names: &LayerNames,
    index: usize,
) -> Result<Layer<B>> {
    let (shape, is_llama) = (&config.layer, matches!(config.architecture, Architecture::Llama));
    let norms = weights.norms(names.norms(), shape.hidden, shape.epsilon)?;
    let order = if is_llama && weights.is_gguf() { HeadRows::Paired } else { HeadRows::Plain };
    let mut attention = Attention::load(weights, names, index, shape, order)?;
    if !is_llama {
        attention = attention.with_head_norms(weights, names, shape.epsilon)?;
    }
    Ok(Layer {
        norms,
        mixer: Mixer::Attention(attention, Mask::TREE),
        mlp: Mlp::load(weights, names, shape)?,
        post_norms: None,
    })
}
