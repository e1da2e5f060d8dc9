//! Qwen4: Qwen3.5 with a residual of several streams, and with sparse attention.

use blockdraft_backend::Sparsity;

use super::{Architecture, Settings};
use crate::error::Result;
use crate::spec::{Indexer, Mixer, ModelSpec, Name, Norm, Streams};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    in_json: &["qwen4", "qwen4_text"],
    in_gguf: "",
    drafters: &[],
    describe: |file| describe(file, 16),
};

const NORMS: [Name; 2] = [
    Name("attn_hyper_connection.hc_norm", "hc_attn_norm"),
    Name("mlp_hyper_connection.hc_norm", "hc_ffn_norm"),
];
const FINAL_NORM: Name = Name("hyper_connection_mixer.hc_norm", "output_hc_norm");
const INDEXER_NORMS: [Name; 2] = [
    Name("self_attn.indexer.q_layernorm", "indexer.q_norm"),
    Name("self_attn.indexer.k_layernorm", "indexer.k_norm"),
];
const MOST_STREAMS: usize = 64;
const MOST_BUDGET: usize = 1 << 20;

/// `usual_heads` are those of its indexer, if the file does not say.
pub(super) fn describe(file: &Settings<'_>, usual_heads: usize) -> Result<ModelSpec> {
    let Settings { keys, names, .. } = file;
    let mut state = file.state_shape()?;
    // A GGUF has no key for it, and llama.cpp always takes the sigmoid.
    state.has_sigmoid_gate = match keys.get("output_gate_type")? {
        None => names.is_gguf(),
        Some("sigmoid") => true,
        Some("silu") => false,
        Some(_) => return Err(keys.refuse("output_gate_type", "\"sigmoid\" or \"silu\"").into()),
    };
    let attending =
        file.attending_layers(&["full_attention", "indexed_attention", "qwen_sparse_attention"])?;
    let mut spec = file.hybrid(state, &attending, 1.0)?;

    let count_key = names.pick("hc_count", "hyper_connection.count");
    let count = keys.size(count_key, Some(4))?;
    if !(2..=MOST_STREAMS).contains(&count) {
        return Err(keys.refuse(count_key, format!("from 2 to {MOST_STREAMS}")).into());
    }
    let rank = file.small_size(["hc_lowrank", "hyper_connection.low_rank"], Some(320))?;
    let norm = |name| Norm::less_one(name, spec.shape.epsilon);
    let dim_keys = ["indexer_head_dim", "attention.indexer.key_length"];
    keys.expect("indexer_kv_heads", 1_usize)?;
    let indexer = Indexer {
        heads: file
            .small_size(["indexer_n_heads", "attention.indexer.head_count"], Some(usual_heads))?,
        head_dim: file.small_size(dim_keys, Some(256))?,
        sparsity: sparsity(file)?,
        norms: INDEXER_NORMS.map(norm),
    };
    spec.final_norm = norm(FINAL_NORM);
    for layer in spec.layers.iter_mut().chain(&mut spec.mtp) {
        layer.streams = Some(Streams { count, rank });
        layer.norms.before = NORMS.map(norm);
        let Mixer::Attention(attention) = &mut layer.mixer else { continue };
        attention.indexer = Some(indexer);
        let turned = attention.rope.map_or(0, |rope| rope.channels);
        if turned > indexer.head_dim {
            let needed = format!("at least the {turned} channels that RoPE turns");
            return Err(keys.refuse(names.pick(dim_keys[0], dim_keys[1]), needed).into());
        }
    }
    Ok(spec)
}

fn sparsity(Settings { keys, names, .. }: &Settings<'_>) -> Result<Sparsity> {
    let len_key = names.pick("indexer_compress_ratio", "attention.compress_ratios");
    // A GGUF has one for each layer. The converter writes 0 for a layer that transformers has saved as
    // `indexed_attention`, so a file may not say. Every published model has 4.
    let mut lens: Vec<usize> = keys.get(len_key)?.unwrap_or_default();
    lens.retain(|&len| len > 0 || !names.is_gguf());
    lens.dedup();
    let len = match lens[..] {
        [] => 4,
        [len @ (1..)] => len,
        _ => return Err(keys.refuse(len_key, "one size of at least 1, for all layers").into()),
    };
    let budget_key = names.pick("indexer_budget", "attention.indexer.top_k");
    let budget = keys.size(budget_key, Some(2048))?;
    if !budget.is_multiple_of(len) || budget > MOST_BUDGET {
        let needed = format!("a multiple of the {len} positions in a group, up to {MOST_BUDGET}");
        return Err(keys.refuse(budget_key, needed).into());
    }
    Ok(Sparsity::new(len, budget / len))
}
