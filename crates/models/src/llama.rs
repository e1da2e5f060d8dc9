//! Llama, which SmolLM2 is.

use blockdraft_backend::{Backend, Mask, Norm};
use blockdraft_formats::Checkpoint;

use crate::ModelConfig;
use crate::error::Result;
use crate::parts::{Attention, LayerShape, Mlp, Names, Pass, Rope, Scratch, Weights};

pub(crate) fn read_config(checkpoint: &Checkpoint) -> Result<ModelConfig> {
    let (names, mut keys) = (Names::of(checkpoint), checkpoint.config()?);
    if let Some((key, _)) = keys.entries().find(|(key, value)| {
        !value.is_null() && (key.starts_with("prism.hadamard.") || *key == "quantization_config")
    }) {
        return Err(keys.refuse(key, "absent: weights stored this way are not supported").into());
    }
    let (vocab, tied);
    if checkpoint.is_gguf() {
        keys = keys.section("llama");
        keys.expect("expert_count", 0_usize)?;
        vocab = checkpoint.tensor(&names.embedding(""))?.shape().first().copied().unwrap_or(1);
        tied = !checkpoint.has_tensor(names.head());
    } else {
        vocab = keys.size("vocab_size", None)?;
        tied = keys.get("tie_word_embeddings")?.unwrap_or(!checkpoint.has_tensor(names.head()));
    }
    let layer = LayerShape::read(&keys, names)?;
    Ok(ModelConfig {
        name: checkpoint.name().to_owned(),
        layers: keys.size(names.pick("num_hidden_layers", "block_count"), None)?,
        hidden: layer.hidden,
        vocab,
        context: keys.size(names.pick("max_position_embeddings", "context_length"), Some(2048))?,
        layer,
        rope: Rope::read(&keys, names, layer.head_dim)?,
        tied,
    })
}

pub(crate) struct Layer<B: Backend> {
    attention_norm: Norm<B>,
    attention: Attention<B>,
    mlp_norm: Norm<B>,
    mlp: Mlp<B>,
}

impl<B: Backend> Layer<B> {
    pub(crate) fn load(
        weights: &mut Weights<'_, B>,
        checkpoint: &Checkpoint,
        index: usize,
        shape: &LayerShape,
    ) -> Result<Self> {
        let names = Names::of(checkpoint).layer("model.", index);
        let [attention_norm, mlp_norm] =
            names.norms().map(|name| weights.norm(&name, shape.hidden, shape.epsilon));
        Ok(Layer {
            attention_norm: attention_norm?,
            attention: Attention::load(weights, &names, index, shape, checkpoint.is_gguf())?,
            mlp_norm: mlp_norm?,
            mlp: Mlp::load(weights, &names, shape)?,
        })
    }

    /// Adds this layer's output to the residual `x`.
    pub(crate) fn forward(
        &self,
        b: &mut B,
        x: &mut B::Buffer,
        normed: &mut B::Buffer,
        pass: &mut Pass<B>,
        s: &mut Scratch<B::Buffer>,
    ) -> Result<()> {
        b.rms_norm(normed, x, &self.attention_norm)?;
        let attended = self.attention.attend(b, normed, Mask::TREE, pass, s)?;
        b.project_add(x, attended, &self.attention.output)?;
        b.rms_norm(normed, x, &self.mlp_norm)?;
        let expanded = self.mlp.expand(b, normed, s)?;
        Ok(b.project_add(x, expanded, &self.mlp.down)?)
    }
}
