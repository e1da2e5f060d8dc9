//! Qwen4-MoE and Qwen3.8-Flash-Next: Qwen4 with experts and a shared one, and with n-grams.

use super::{Architecture, Settings, qwen4};
use crate::error::Result;
use crate::spec::{FeedForward, Mixer, ModelSpec, NGrams, Name, Norm};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    in_json: &["qwen4_moe", "qwen4_moe_text", "qwen4_exp", "qwen4_exp_text"],
    in_gguf: "qwen4exp",
    drafters: &[],
    describe,
};

const NORMS: [Name; 3] = [
    Name("ple.norm_key", "ple_norm_key"),
    Name("ple.norm_query", "ple_norm_query"),
    Name("ple.norm_conv", "ple_norm_conv"),
];
/// Far above any real model's. A position's trail reaches back over their product.
const MOST_TOKENS_OR_TAPS: usize = 16;

fn describe(file: &Settings<'_>) -> Result<ModelSpec> {
    let Settings { keys, names, .. } = file;
    let mut spec = qwen4::describe(file, 4)?;
    let mut experts = file.experts_with_shared(&spec.shape)?;
    experts.routing.renormalises = keys.get("norm_topk_prob")?.unwrap_or(true);
    for layer in spec.layers.iter_mut().chain(&mut spec.mtp) {
        layer.feed_forward = FeedForward::Experts(experts);
    }

    // The first only sizes a cache in transformers, and the second may come with no n-grams.
    let _ = ["number_of_conv_states", "ple_conv_kernel_size"].map(|key| keys.has(key));
    let (key, first) = if names.is_gguf() { ("ple.layers", 0) } else { ("ple_layer_ids", 1) };
    let numbers: Vec<usize> = keys.get(key)?.unwrap_or_default();
    if names.is_gguf() && numbers.len() > 1 {
        return Err(keys.refuse(key, "one layer, since a GGUF has one table").into());
    }
    for number in numbers {
        let ngrams = ngrams(file, &spec)?;
        match number.checked_sub(first).and_then(|index| spec.layers.get_mut(index)) {
            Some(layer) if matches!(layer.mixer, Mixer::DeltaNet(_)) => layer.ngrams = Some(ngrams),
            _ => {
                let needed = format!("a list of recurrent layers, counted from {first}");
                return Err(keys.refuse(key, needed).into());
            }
        }
    }
    Ok(spec)
}

fn ngrams(file: &Settings<'_>, spec: &ModelSpec) -> Result<NGrams> {
    let Settings { keys, names, .. } = file;
    let few = |key: &str, usual: usize, least: usize| match keys.size(key, Some(usual))? {
        size if (least..=MOST_TOKENS_OR_TAPS).contains(&size) => Ok(size),
        _ => Err(keys.refuse(key, format!("from {least} to {MOST_TOKENS_OR_TAPS}"))),
    };
    let longest = few(names.pick("ngram_size", "ple.ngram_size"), 3, 2)?;
    let heads_per_length = file.small_size(["heads_per_ngram", "ple.heads_per_ngram"], Some(8))?;
    let heads = (longest - 1) * heads_per_length;
    let width = match names.is_gguf() {
        true => heads * keys.size("embedding_length_per_layer_input", None)?,
        false => keys.size("ple_embed_dim", Some(spec.shape.hidden))?,
    };
    if !width.is_multiple_of(heads) {
        return Err(keys
            .refuse("ple_embed_dim", format!("a multiple of the {heads} heads"))
            .into());
    }
    let end_key = names.pick("eos_token_id", "ple.eos_token_id");
    let ends: Vec<u32> = keys.require(end_key)?;
    Ok(NGrams {
        longest,
        heads_per_length,
        width,
        taps: few(names.pick("ple_conv_kernel_size", "ple.conv_kernel"), 4, 1)?,
        end_token: *ends.first().ok_or_else(|| keys.refuse(end_key, "at least one token"))?,
        norms: NORMS.map(|name| Norm::less_one(name, spec.shape.epsilon)),
        shards: file.small_size(["split_ngram_parts"; 2], Some(512))?,
    })
}
