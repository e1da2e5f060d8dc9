//! Granite MoE: Llama with experts, and a factor on the embedding, the scores, each branch and the logits.

use super::{Architecture, Settings, Usual};
use crate::error::Result;
use crate::parts::{UsualRope, positive};
use crate::spec::{Attention, ExpertNames, Experts, FeedForward, LayerSpec, ModelSpec};

pub(super) const ARCHITECTURE: Architecture =
    Architecture { in_json: &["granitemoe"], in_gguf: "granitemoe", drafters: &[], describe };

const PUBLISHED: ExpertNames = ExpertNames {
    router: "block_sparse_moe.router.layer.weight",
    gate_up: "block_sparse_moe.input_linear.weight",
    down: "block_sparse_moe.output_linear.weight",
};
/// What transformers calls them once it has loaded them, and may save them as.
const RENAMED: ExpertNames = ExpertNames {
    router: "block_sparse_moe.router.weight",
    gate_up: "block_sparse_moe.experts.gate_up_proj",
    down: "block_sparse_moe.experts.down_proj",
};

fn describe(file: &Settings<'_>) -> Result<ModelSpec> {
    let Settings { keys, names, .. } = file;
    file.refuse_windows()?;
    // To llama.cpp, false here means no RoPE.
    keys.expect("rope.scaling.finetuned", true)?;
    let common = file.common(Usual { epsilon: 1e-6, context: 2048, rope: UsualRope::default() })?;
    let factor = |long, short, usual: f32| -> Result<f32> {
        let key = names.pick(long, short);
        // To llama.cpp, 0 stands for the usual value.
        let is_usual = names.is_gguf() && keys.get(key)? == Some(0.0_f32);
        Ok(if is_usual { usual } else { positive(keys, key, Some(usual))? as f32 })
    };
    let root_of_dim = (common.shape.head_dim as f32).sqrt();
    let usual_scale = if names.is_gguf() { root_of_dim.recip() } else { 1.0 };
    let output_scale = factor("residual_multiplier", "residual_scale", 1.0)?;
    let attention = Attention {
        query_scale: root_of_dim * factor("attention_multiplier", "attention.scale", usual_scale)?,
        output_scale,
        has_paired_rows: names.is_gguf(),
        ..Attention::plain(common.rope)
    };
    let is_renamed = file.checkpoint.has_tensor(&format!("model.layers.0.{}", RENAMED.router));
    let feed_forward = FeedForward::Experts(Experts {
        output_scale,
        names: if is_renamed { RENAMED } else { PUBLISHED },
        ..file.experts(&common.shape)?
    });
    Ok(ModelSpec {
        embedding_scale: factor("embedding_multiplier", "embedding_scale", 1.0)?,
        logit_scaling: Some((factor("logits_scaling", "logit_scale", 1.0)?.recip(), None)),
        ..common.model(|_| LayerSpec { feed_forward, ..common.layer(attention) })
    })
}
