//! Qwen3-MoE: Qwen3 with experts, in every layer or in some.

use super::{Architecture, Settings, qwen3};
use crate::error::Result;
use crate::spec::{FeedForward, ModelSpec};

pub(super) const ARCHITECTURE: Architecture =
    Architecture { in_json: &["qwen3_moe"], in_gguf: "qwen3moe", drafters: &[], describe };

fn describe(file: &Settings<'_>) -> Result<ModelSpec> {
    let mut spec = (qwen3::ARCHITECTURE.describe)(file)?;
    let mut experts = file.experts(&spec.shape)?;
    // A GGUF has no key for it, and llama.cpp always does.
    experts.routing.renormalises = file.keys.get("norm_topk_prob")?.unwrap_or(file.names.is_gguf());
    let period = file.keys.size("decoder_sparse_step", Some(1))?;
    let dense: Vec<usize> = file.keys.get("mlp_only_layers")?.unwrap_or_default();
    for (index, layer) in spec.layers.iter_mut().enumerate() {
        if (index + 1).is_multiple_of(period) && !dense.contains(&index) {
            layer.feed_forward = FeedForward::Experts(experts);
        }
    }
    Ok(spec)
}
