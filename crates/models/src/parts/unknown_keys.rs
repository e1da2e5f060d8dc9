//! Settings that a newer model of a known architecture may bring.
//!
//! Files are full of notes from the tools that wrote them, so an unknown key is no fault in itself.
//! One that is switched on, and is named for a part of the arithmetic, is refused.

use blockdraft_formats::{Fields, FormatError};
use serde_json::Value;

#[rustfmt::skip]
const ARITHMETIC: &[&str] = &[
    "act", "activation", "alibi", "attention", "attn", "causal", "clamp", "conv", "gate", "indexing",
    "interpolation", "logit", "logits", "multiplier", "nope", "norm", "order", "pos", "position",
    "positional", "qk", "residual", "rope", "rotary", "scale", "scaling", "sink", "sinks", "softcap",
    "softcapping", "ssm", "swa", "swiglu", "window",
];

/// These mark a key as being about training, or about how another program runs the same arithmetic.
const INCIDENTAL: &[&str] =
    &["backend", "dropout", "dtype", "flash", "fp32", "implementation", "loss", "pdrop"];

/// Keys that the reference implementations ignore too, or that repeat another. A dot at the end
/// stands for a whole section.
const HARMLESS: &[&str] = &[
    "attention.head_dim",
    "attention.layer_norm_epsilon",
    "attention.sliding_window",
    "attn_factor",
    "full_attention_interval",
    "max_position_embeddings",
    "max_window_layers",
    "norm_top_k_prob",
    "norm_topk_prob",
    "original_max_position_embeddings",
    "output_attentions",
    "partial_rotary_factor",
    "rope.mrope_section",
    "rope.scaling.",
    "rope_theta",
    "rope_type",
    "sliding_window",
    "use_attn_output_gate",
    "use_qk_norm",
    "vision.",
];

/// Call it after all the known keys have been read.
pub(crate) fn refuse_unknown(keys: &Fields<'_>) -> Result<(), FormatError> {
    match keys.unread().into_iter().find(|(key, value)| may_change_results(key, value)) {
        Some((key, _)) => Err(keys.refuse(
            key,
            "absent: this setting is not known, and ignoring it could compute another model",
        )),
        None => Ok(()),
    }
}

fn may_change_results(key: &str, value: &Value) -> bool {
    let mentions = |words: &[&str]| key.split(['_', '.']).any(|word| words.contains(&word));
    let is_off = match value {
        Value::Null => true,
        Value::Bool(is_on) => !is_on,
        Value::Number(number) if mentions(&["multiplier", "scale"]) => {
            matches!(number.as_f64(), Some(0.0 | 1.0))
        }
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(list) => list.is_empty(),
        Value::Object(object) => object.is_empty(),
    };
    !is_off
        && mentions(ARITHMETIC)
        && !mentions(INCIDENTAL)
        && !HARMLESS
            .iter()
            .any(|&known| key == known || (known.ends_with('.') && key.starts_with(known)))
}
