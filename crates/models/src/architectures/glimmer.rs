//! Muse Glimmer's text model: gated attention, with a window and RoPE in three layers of four, and
//! a norm after each sublayer.

use blockdraft_backend::{Backend, Mask};
use blockdraft_formats::Fields;

use super::{Architecture, Pattern};
use crate::error::Result;
use crate::parts::{
    Attention, HeadRows, Layer, LayerNames, LayerShape, Mixer, Mlp, Names, Weights,
};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) window: usize,
    pub(crate) logit_scale: f32,
    pub(crate) logit_cap: Option<f32>,
    query_scale: f32,
    post_epsilon: f32,
}

pub(crate) fn read(
    keys: &Fields<'_>,
    names: Names,
    layers: usize,
) -> Result<(Architecture, Pattern)> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    keys.expect("hidden_activation", "silu")?;
    if keys.has("attn_logit_softcapping") {
        return Err(keys
            .refuse(
                "attn_logit_softcapping",
                "absent: a cap on attention's scores is not supported",
            )
            .into());
    }
    let pattern = match Pattern::listed(keys, PATTERN, "sliding_attention", layers)? {
        Some(pattern) => pattern,
        None => Pattern::periodic(keys, PATTERN, |period| {
            (if names.is_gguf() { period } else { layers } - 1) % period
        })?,
    };
    let thetas = keys.get::<Vec<f32>>("layer_rope_theta")?.unwrap_or_default();
    if thetas.iter().enumerate().any(|(layer, &theta)| (theta == 0.0) != pattern.is_full(layer)) {
        return Err(keys
            .refuse("layer_rope_theta", "0 for the full layers, and only for them")
            .into());
    }
    let settings = Settings {
        window: keys.size(names.pick("sliding_window", "attention.sliding_window"), None)?,
        logit_scale: keys.require(names.pick("output_multiplier", "logit_scale"))?,
        logit_cap: keys.get("final_logit_softcapping")?.filter(|&cap| cap > 0.0),
        // A GGUF holds this factor as the gains of a norm.
        query_scale: if names.is_gguf() { 1.0 } else { keys.require("qk_scale_factor")? },
        post_epsilon: keys.get("post_norm_eps")?.unwrap_or(1e-8),
    };
    Ok((Architecture::Glimmer(settings), pattern))
}

/// `index` counts the layers of its kind.
pub(crate) fn load_layer<B: Backend>(
    weights: &mut Weights<'_, B>,
    (shape, settings): (&LayerShape, &Settings),
    names: &LayerNames,
    index: usize,
    is_full: bool,
) -> Result<Layer<B>> {
    let before = [
        names.weight("input_layernorm", "attn_norm"),
        names.weight("pre_feedforward_layernorm", "ffn_norm"),
    ];
    let after = [
        names.weight("post_attention_layernorm", "post_attention_norm"),
        names.weight("post_feedforward_layernorm", "post_ffw_norm"),
    ];
    let norms = weights.norms(before, shape.hidden, shape.epsilon)?;
    let post_norms = Some(weights.norms(after, shape.hidden, settings.post_epsilon)?);

    let order = if weights.is_gguf() { HeadRows::Paired } else { HeadRows::Plain };
    let mut attention = Attention::load(weights, names, index, shape, order)?;
    let gate = names.weight("self_attn.gate_proj", "attn_gate");
    attention.gate = Some(weights.matrix(&gate, [shape.heads * shape.head_dim, shape.hidden])?);
    if weights.is_gguf() {
        attention = attention.with_head_norms(weights, names, shape.epsilon)?;
    } else {
        let mut uniform =
            |gain| weights.uniform_norm(gain, shape.head_dim, shape.epsilon).map(Some);
        attention.norms = [uniform(settings.query_scale)?, uniform(1.0)?];
    }
    let mask = Mask::TREE.with_window((!is_full).then_some(settings.window));
    Ok(Layer {
        norms,
        mixer: Mixer::Attention(attention, mask),
        mlp: Mlp::load(weights, names, shape)?,
        post_norms,
    })
}
