//! Qwen3.5 and Qwen3.8: Gated DeltaNet, with gated attention in every fourth layer.

use super::{Architecture, Settings};
use crate::error::Result;
use crate::spec::ModelSpec;

pub(super) const ARCHITECTURE: Architecture = Architecture {
    in_json: &["qwen3_5", "qwen3_5_text"],
    in_gguf: "qwen35",
    drafters: &[],
    describe,
};

fn describe(file: &Settings<'_>) -> Result<ModelSpec> {
    if file.keys.get("output_gate_type")? != Some("silu") {
        file.keys.expect("output_gate_type", "swish")?;
    }
    file.hybrid(file.state_shape()?, &file.attending_layers(&["full_attention"])?, 0.25)
}
