//! Muse Glimmer: gated attention, with a window and RoPE in three layers of four, a norm after each
//! sublayer, and a vision tower.

use blockdraft_formats::Fields;

use super::pattern::{LAYER_TYPES, SLIDING};
use super::{Architecture, Settings, Usual};
use crate::error::Result;
use crate::parts::{Rope, UsualRope, positive};
use crate::spec::{
    Attention, DrafterFamily, Fingerprinted, Gate, LayerSpec, ModelSpec, Name, Norm, Norms, Tower,
    TowerKind,
};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    in_json: &["muse_glimmer", "muse_glimmer_text"],
    in_gguf: "muse-glimmer",
    drafters: &[("MuseGlimmerAssistantModel", DrafterFamily::Assistant)],
    describe,
};

const NORMS_BEFORE: [Name; 2] = [Name::NORMS[0], Name("pre_feedforward_layernorm", "ffn_norm")];
const NORMS_AFTER: [Name; 2] = [
    Name("post_attention_layernorm", "post_attention_norm"),
    Name("post_feedforward_layernorm", "post_ffw_norm"),
];
const TOWER: Tower = Tower {
    markers: ["<|image_start|>", "<|patch|>", "<|image_end|>"],
    projector: "muse-glimmer",
    kind: TowerKind::Windowed { reads_by_rows: is_named_1_5 },
};

fn describe(file: &Settings<'_>) -> Result<ModelSpec> {
    let Settings { keys, names, .. } = file;
    let is_full = full_layers(file)?;
    let common =
        file.common(Usual { epsilon: 1e-5, context: 131_072, rope: UsualRope::default() })?;
    let epsilon = common.shape.epsilon;
    let post_epsilon = keys.get("post_norm_eps")?.unwrap_or(1e-8);
    let query_scale = keys.get("qk_scale_factor")?.unwrap_or(3.87);
    let rope = sliding_rope(file, common.rope, &is_full)?;
    let window = match names.is_gguf() {
        true => keys.size("attention.sliding_window", None)?,
        false => keys.size("sliding_window", Some(2048))?,
    };
    let sliding = Attention {
        window: Some(window),
        head_norms: Some(match names.is_gguf() {
            // A GGUF holds the queries' factor as gains.
            true => Name::HEAD_NORMS.map(|name| Norm::stored(name, epsilon)),
            false => [query_scale, 1.0].map(|gain| Norm::uniform(gain, epsilon)),
        }),
        gate: Some(Gate::Apart(Name("self_attn.gate_proj", "attn_gate"))),
        has_paired_rows: names.is_gguf(),
        ..Attention::plain(rope)
    };
    let full = Attention { rope: None, window: None, ..sliding };
    let norms = Norms {
        before: NORMS_BEFORE.map(|name| Norm::less_one(name, epsilon)),
        after: Some(NORMS_AFTER.map(|name| Norm::less_one(name, post_epsilon))),
    };
    let layer = |index: usize| LayerSpec {
        norms,
        ..common.layer(if is_full[index] { full } else { sliding })
    };
    Ok(ModelSpec {
        embedding_norm: Some(Norm::uniform(1.0, epsilon)),
        logit_scaling: Some(logit_scaling(file)?),
        tower: Some(TOWER),
        // Ollama keeps the tower in the model's GGUF, under the last two.
        apart: &["model.vision_", "v.", "mm."],
        fingerprinted: Fingerprinted::MixerNorms,
        ..common.model(layer)
    })
}

fn full_layers(file: &Settings<'_>) -> Result<Vec<bool>> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    // transformers counts back from the last layer.
    let first = |period| if file.names.is_gguf() { period - 1 } else { file.layers - 1 };
    Ok(file.full_by_list(SLIDING, PATTERN)?.map_or_else(|| file.periodic(PATTERN, first), Ok)?)
}

/// Only the layers with a window have RoPE, so the keys for those layers describe the one that there is.
fn sliding_rope(file: &Settings<'_>, mut rope: Rope, is_full: &[bool]) -> Result<Rope> {
    const THETAS: &str = "layer_rope_theta";
    let keys = &file.keys;
    keys.expect("rope.dimension_count_swa", rope.channels)?;
    rope.theta = positive(keys, "rope.freq_base_swa", Some(rope.theta as f32))?;
    let theta = rope.theta as f32;
    let needed = Vec::from_iter(is_full.iter().map(|&is_full| if is_full { 0.0 } else { theta }));
    let agrees = match keys.get::<Vec<f32>>(THETAS)? {
        Some(thetas) => thetas.starts_with(&needed),
        // Without the key, transformers has no RoPE in every fourth layer from the last.
        None if keys.has(LAYER_TYPES) && !file.names.is_gguf() => {
            is_full.iter().rev().enumerate().all(|(back, &is_full)| is_full == (back % 4 == 0))
        }
        None => true,
    };
    if !agrees {
        let needed = format!("0 for each full layer, and {theta} for each of the others");
        return Err(keys.refuse(THETAS, needed).into());
    }
    Ok(rope)
}

fn logit_scaling(file: &Settings<'_>) -> Result<(f32, Option<f32>)> {
    let keys = &file.keys;
    // A GGUF must state the scale. Without a cap, the references have different ones.
    let (scale, usual_cap) = match file.names.is_gguf() {
        true => (keys.require("logit_scale")?, 30.0),
        false => (keys.get("output_multiplier")?.unwrap_or(26f32.sqrt().recip()), 20.0),
    };
    let cap = keys.get("final_logit_softcapping")?.unwrap_or(usual_cap);
    Ok((scale, (cap > 0.0).then_some(cap)))
}

/// 1.5 reads its tower's position table row by row, and 1.0 as if the image's sides were exchanged.
/// llama.cpp's converter has no key for that, so only a name tells them apart.
fn is_named_1_5(top: &Fields<'_>) -> bool {
    ["general.name", "general.basename", "general.base_model.0.name"].into_iter().any(|key| {
        let name = top.get::<&str>(key).ok().flatten().unwrap_or_default().to_lowercase();
        let words = Vec::from_iter(name.split([' ', '-', '_', '/']));
        words.array_windows().any(|pair| matches!(pair, ["glimmer", "1.5" | "v1.5"]))
    })
}
