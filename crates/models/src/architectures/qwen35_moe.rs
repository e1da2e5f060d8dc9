//! Qwen3.5-MoE and Qwen3.6-MoE: Qwen3.5 with experts and a shared one, in its MTP head too.

use super::{Architecture, Settings, qwen35};
use crate::error::Result;
use crate::spec::{FeedForward, ModelSpec};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    in_json: &["qwen3_5_moe", "qwen3_5_moe_text"],
    in_gguf: "qwen35moe",
    drafters: &[],
    describe,
};

fn describe(file: &Settings<'_>) -> Result<ModelSpec> {
    let mut spec = (qwen35::ARCHITECTURE.describe)(file)?;
    let experts = file.experts_with_shared(&spec.shape)?;
    for layer in spec.layers.iter_mut().chain(&mut spec.mtp) {
        layer.feed_forward = FeedForward::Experts(experts);
    }
    Ok(spec)
}
