//! Qwen3.5 and Qwen3.8: Gated DeltaNet, with gated attention in every fourth layer.

use blockdraft_backend::StateShape;

use super::{Architecture, Settings, Usual};
use crate::error::Result;
use crate::parts::UsualRope;
use crate::spec::{
    Attention, Fingerprinted, Gate, LayerSpec, Mixer, ModelSpec, Name, Norm, Norms, Tower,
    TowerKind,
};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    in_json: &["qwen3_5", "qwen3_5_text"],
    in_gguf: "qwen35",
    drafters: &[],
    describe,
};

pub(super) const TOWER: Tower = Tower {
    markers: ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"],
    projector: "qwen3vl_merger",
    kind: TowerKind::Global,
};
const NORMS: [Name; 2] = [Name::NORMS[0], Name("post_attention_layernorm", "post_attention_norm")];
/// Far above any real size, and low enough that their products cannot overflow.
const MOST: usize = 4096;

fn describe(file: &Settings<'_>) -> Result<ModelSpec> {
    file.keys.expect("attn_output_gate", true)?;
    if file.keys.get("output_gate_type")? != Some("silu") {
        file.keys.expect("output_gate_type", "swish")?;
    }
    let state = state_shape(file)?;
    let is_full = full_layers(file)?;
    let rope = UsualRope { share: Some(0.25), ..UsualRope::default() };
    let common = file.common(Usual { epsilon: 1e-6, context: 32_768, rope })?;
    let norm = |name| Norm::less_one(name, common.shape.epsilon);
    let attention = Attention {
        head_norms: Some(Name::HEAD_NORMS.map(norm)),
        gate: Some(Gate::AfterQueries),
        ..Attention::plain(common.rope)
    };
    let norms = Norms { before: NORMS.map(norm), after: None };
    let full = LayerSpec { norms, ..common.layer(attention) };
    let recurrent = LayerSpec { mixer: Mixer::DeltaNet(state), ..full };
    Ok(ModelSpec {
        final_norm: norm(Name::FINAL_NORM),
        mtp: Some(full),
        tower: Some(TOWER),
        // Ollama keeps the tower in the model's GGUF, under the last two.
        apart: &["mtp.", "model.visual.", "v.", "mm."],
        fingerprinted: Fingerprinted::MixerNorms,
        ..common.model(|index| if is_full[index] { full } else { recurrent })
    })
}

fn state_shape(file: &Settings<'_>) -> Result<StateShape> {
    let Settings { keys, names, .. } = file;
    let size = |long, short| {
        let key = names.pick(long, short);
        keys.size(key, None).and_then(|size| {
            if size <= MOST { Ok(size) } else { Err(keys.refuse(key, format!("at most {MOST}"))) }
        })
    };
    let key_heads = size("linear_num_key_heads", "ssm.group_count")?;
    let value_heads = size("linear_num_value_heads", "ssm.time_step_rank")?;
    if !value_heads.is_multiple_of(key_heads) {
        let key = names.pick("linear_num_value_heads", "ssm.time_step_rank");
        return Err(keys.refuse(key, format!("a multiple of the {key_heads} key heads")).into());
    }
    let value_dim = match names.is_gguf() {
        true => keys.size("ssm.inner_size", None)?.div_ceil(value_heads).min(MOST),
        false => size("linear_value_head_dim", "")?,
    };
    let key_dim = size("linear_key_head_dim", "ssm.state_size")?;
    let taps = size("linear_conv_kernel_dim", "ssm.conv_kernel")?;
    let mut shape = StateShape::new([key_heads, key_dim], [value_heads, value_dim], taps);
    // The converter reorders the value heads, and undoing that would cut through quantized blocks.
    shape.takes_turns = keys.get("ssm.v_head_reordered")?.unwrap_or(names.is_gguf());
    Ok(shape)
}

fn full_layers(file: &Settings<'_>) -> Result<Vec<bool>> {
    const KV_HEADS: &str = "attention.head_count_kv";
    let listed = file.full_by_list("linear_attention", "attention.recurrent_layers")?;
    // Ollama marks the recurrent layers by giving them no KV heads.
    let has_heads = file.keys.flags(KV_HEADS)?.filter(|flags| flags.contains(&false));
    Ok(match (listed, has_heads) {
        (Some(full), _) => full,
        (None, Some(full)) => file.for_each_layer(KV_HEADS, full)?,
        (None, None) => file.periodic("full_attention_interval", |period| period - 1)?,
    })
}
