//! The ways in which files keep a mixture's experts, and its settings.

use blockdraft_models::{ModelConfig, Quantization};
use blockdraft_testkit::{assert_close, assert_refused};
use serde_json::json;

use crate::rewrite::Rewrite;
use crate::{exact_logits, load, logits};

const LAYERS: usize = 4;
const EXPERTS: usize = 8;

fn take(files: &mut Rewrite, name: &str) -> Vec<u8> {
    let bytes = files.tensor(name).bytes.clone();
    files.tensors.retain(|tensor| tensor.name != name);
    bytes
}

/// Moves a fixture's experts into a stack for each entry of `stacks`, which joins some kinds of matrix.
fn stacked(fixture: &str, stacks: &[&[&str]]) -> Rewrite {
    let mut files = Rewrite::of(fixture);
    for (layer, &kinds) in (0..LAYERS).flat_map(|layer| stacks.iter().map(move |own| (layer, own)))
    {
        let (prefix, mut bytes) = (format!("model.layers.{layer}.mlp.experts"), Vec::new());
        for expert in 0..EXPERTS {
            for kind in kinds {
                bytes.extend(take(&mut files, &format!("{prefix}.{expert}.{kind}_proj.weight")));
            }
        }
        let shape =
            if kinds == ["down"] { [EXPERTS, 64, 32] } else { [EXPERTS, 32 * kinds.len(), 64] };
        files.put(&format!("{prefix}.{}_proj", kinds.join("_")), "BF16", &shape, bytes);
    }
    files
}

#[test]
fn stacked_experts_are_those_that_are_kept_one_by_one() {
    for fixture in ["qwen3moe", "qwen35moe"] {
        let expected = logits(&Rewrite::of(fixture).open(), Quantization::Auto);
        for stacks in [&[&["gate", "up"][..], &["down"]][..], &[&["gate"], &["up"], &["down"]]] {
            let found = logits(&stacked(fixture, stacks).open(), Quantization::Auto);
            assert!(found == expected, "{fixture}, {stacks:?}");
        }
    }
}

#[test]
fn granite_loads_under_the_names_that_transformers_gives_it() {
    let mut files = Rewrite::of("granitemoe");
    let expected = exact_logits(&files.open());
    for tensor in &mut files.tensors {
        tensor.name = (tensor.name.replace("router.layer.", "router."))
            .replace("input_linear.weight", "experts.gate_up_proj")
            .replace("output_linear.weight", "experts.down_proj");
    }
    assert!(files.tensors.iter().any(|own| own.name.ends_with("experts.down_proj")));
    assert!(exact_logits(&files.open()) == expected);
}

#[test]
fn a_gguf_may_fuse_gate_and_up_and_scale_each_expert() {
    let mut files = Rewrite::of("qwen35moe/model.gguf");
    let expected = exact_logits(&files.open());
    let [gates, ups] =
        ["gate", "up"].map(|kind| take(&mut files, &format!("blk.1.ffn_{kind}_exps.weight")));
    let len = gates.len() / EXPERTS;
    let fused = gates.chunks(len).zip(ups.chunks(len)).flat_map(|(gate, up)| [gate, up].concat());
    files.put("blk.1.ffn_gate_up_exps.weight", "BF16", &[EXPERTS, 64, 64], fused.collect());
    files.tensor("blk.1.ffn_gate_inp_shexp.weight").shape = vec![64];

    let factors = Vec::from_iter((1..=EXPERTS).map(|expert| expert as f32));
    let stored = take(&mut files, "blk.2.ffn_down_exps.weight");
    let weights = stored.chunks(2).map(|own| f32::from_le_bytes([0, 0, own[0], own[1]]));
    let divided = weights.enumerate().map(|(at, weight)| weight / factors[at / (64 * 32)]);
    files.put_floats("blk.2.ffn_down_exps.weight", &[EXPERTS, 64, 32], &Vec::from_iter(divided));
    files.put_floats("blk.2.ffn_down_exps.scale", &[EXPERTS], &factors);
    assert_close(&exact_logits(&files.open()), &expected, 2e-4, "the logits");

    files.put_floats("blk.2.ffn_down_exps.scale", &[3], &[1.0; 3]);
    assert_refused(
        load(&files.open(), Quantization::None),
        &["ffn_down_exps.scale", "one for each"],
    );
}

#[test]
fn the_router_is_never_rounded() {
    let model = load(&Rewrite::of("qwen35moe").open(), Quantization::Auto).unwrap();
    assert!(model.weight_bytes().contains(&("F32", LAYERS * (EXPERTS + 1) * 64 * 4)));
}

#[test]
fn weights_may_be_a_softmax_over_all_the_experts() {
    let found = exact_logits(&Rewrite::of("qwen3moe").with("norm_topk_prob", json!(false)).open());
    // The start of the last row, from transformers 5.27.1 in float32.
    assert_close(&found[47 * 512..][..4], &[-0.5605, -2.2180, -0.0609, 7.4040], 1e-3, "the logits");
}

#[test]
fn some_layers_may_be_dense() {
    let files = Rewrite::of("qwen3moe")
        .with_all(&json!({ "decoder_sparse_step": 2, "mlp_only_layers": [3] }));
    let layers = ModelConfig::read(&files.open()).unwrap().spec.layers;
    assert_eq!(Vec::from_iter(layers.iter().map(|own| own.feed_forward.active_width())), [96; 4]);
    let has_experts = layers.iter().map(|own| own.feed_forward.experts().is_some());
    assert_eq!(Vec::from_iter(has_experts), [false, true, false, false]);
}

#[test]
fn settings_that_no_mixture_here_has_are_refused_by_name() {
    for (fixture, key, value) in [
        ("qwen3moe", "num_experts_per_tok", json!(9)),
        ("qwen3moe", "num_experts_per_tok", json!(0)),
        ("qwen3moe", "num_local_experts", json!(4_000_000_000_u32)),
        ("qwen3moe", "moe_intermediate_size", json!(40)),
        ("qwen3moe", "decoder_sparse_step", json!(0)),
        ("qwen35moe", "shared_expert_intermediate_size", json!(null)),
        ("granitemoe", "logits_scaling", json!(0)),
        ("granitemoe", "attention_bias", json!(true)),
        ("granitemoe/model.gguf", "granitemoe.rope.scaling.finetuned", json!(false)),
        ("qwen3moe/model.gguf", "qwen3moe.expert_gating_func", json!(2)),
        ("qwen3moe/model.gguf", "qwen3moe.expert_weights_scale", json!(2.5)),
        ("qwen3moe/model.gguf", "qwen3moe.expert_group_count", json!(2)),
    ] {
        assert_refused(ModelConfig::read(&Rewrite::of(fixture).with(key, value).open()), &[key]);
    }
}

#[test]
fn a_missing_or_damaged_expert_is_named() {
    const LAST: &str = "model.layers.3.mlp.experts.7.up_proj.weight";
    let mut files = Rewrite::of("qwen3moe");
    files.tensor(LAST).bytes[..2].copy_from_slice(&[0xc0, 0x7f]);
    assert_refused(load(&files.open(), Quantization::Auto), &[LAST, "NaN"]);
    take(&mut files, LAST);
    assert_refused(load(&files.open(), Quantization::Auto), &[LAST]);

    let mut files = Rewrite::of("qwen3moe/model.gguf");
    files.tensor("blk.0.ffn_up_exps.weight").bytes[20_000..24_000].fill(0);
    assert_refused(load(&files.open(), Quantization::Auto), &["ffn_up_exps", "unfinished"]);
    files.tensor("blk.0.ffn_gate_exps.weight").shape = vec![4, 64, 64];
    assert_refused(load(&files.open(), Quantization::Auto), &["ffn_gate_exps", "[8, 32, 64]"]);
}
