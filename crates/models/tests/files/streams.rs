//! The settings and tensors of models with several streams, sparse attention and n-grams.

use blockdraft_backend::Reference;
use blockdraft_formats::Checkpoint;
use blockdraft_models::{Input, Logits, ModelConfig, Quantization, fingerprint};
use blockdraft_testkit::{assert_close, assert_refused, copy_of, fixture};
use blockdraft_verify::Tree;
use serde_json::json;

use crate::rewrite::Rewrite;
use crate::{exact_logits, load};

const HASHES: &str = "model.layers.0.ple.ple_embedding";
const GGUF: &str = "qwen4exp/model.gguf";

fn shard(number: usize) -> String {
    format!("{HASHES}.ngram_embedding.shard_{number}.weight")
}

#[test]
fn a_published_config_has_older_names_and_more_keys() {
    let expected = exact_logits(&Rewrite::of("qwen4exp").open());
    for attention in ["full_attention", "qwen_sparse_attention"] {
        let mut files = Rewrite::of("qwen4exp").with_all(&json!({
            "layer_types": ["linear_attention", attention, "linear_attention", attention],
            "mamba_ssm_dtype": "float32",
            "ple_embedding_dtype": "float8_e4m3fn",
            "partial_rotary_factor": 0.25,
            "eos_token_id": [502, 7],
            "mtp": { "hybrid": true, "layer_types": ["full_attention"], "rope_theta": 10_000 },
        }));
        files.keys = json!({ "model_type": "qwen4_exp", "text_config": files.keys });
        for tensor in &mut files.tensors {
            tensor.name = tensor.name.replace("model.", "model.language_model.");
        }
        assert!(exact_logits(&files.open()) == expected, "{attention}");
    }
}

#[test]
fn both_formats_have_one_fingerprint() {
    let [first, second] = ["qwen4exp", GGUF].map(|name| Checkpoint::open(fixture(name)).unwrap());
    assert_eq!(fingerprint(&first).unwrap(), fingerprint(&second).unwrap());
}

#[test]
fn a_gguf_may_keep_its_connections_apart_and_state_its_groups() {
    let mut files = Rewrite::of(GGUF);
    let expected = exact_logits(&files.open());
    for stacked in files.tensors.clone().iter().filter(|own| own.name.contains("down_inject")) {
        let (down, inject) = stacked.bytes.split_at(2 * 32 * 256);
        for (part, rows, bytes) in [("down", 32, down), ("inject", 4, inject)] {
            files.put(
                &stacked.name.replace("down_inject", part),
                "BF16",
                &[rows, 256],
                bytes.to_vec(),
            );
        }
    }
    files.tensors.retain(|own| !own.name.contains("down_inject"));
    const KEY: &str = "qwen4exp.attention.compress_ratios";
    assert!(exact_logits(&files.clone().with(KEY, json!([0, 4, 0, 4])).open()) == expected);
    assert!(exact_logits(&files.with(KEY, json!([0, 2, 0, 2])).open()) != expected);
}

#[test]
fn a_table_may_be_whole_and_in_fp8() {
    // In E4M3 these codes are 0.5, -1, 1.5 and -2.
    let codes = Vec::from_iter((0..512 * 16).map(|at: usize| (at * at / 7 + at / 16) % 4));
    let [mut exact, mut rounded] = [(); 2].map(|()| Rewrite::of("qwen4exp"));
    exact.tensors.retain(|own| !own.name.contains(".shard_"));
    let values = Vec::from_iter(codes.iter().map(|&code| 0.25 * [0.5, -1.0, 1.5, -2.0][code]));
    exact.put_floats(&format!("{HASHES}.ngram_embedding.weight"), &[512, 16], &values);
    for (number, codes) in codes.chunks(256 * 16).enumerate() {
        let bytes = codes.iter().map(|&code| [0x30, 0xb8, 0x3c, 0xc0][code]);
        rounded.put(&shard(number), "F8_E4M3", &[256, 16], bytes.collect());
    }
    rounded.put_floats(&format!("{HASHES}.ngram_embedding.weight_scale"), &[1], &[0.25]);
    assert_close(&exact_logits(&rounded.open()), &exact_logits(&exact.open()), 0.0, "the logits");
}

#[test]
fn the_table_stays_on_disk() {
    let folder = copy_of("qwen4exp");
    let mut model = load(&Checkpoint::open(folder.path()).unwrap(), Quantization::Auto).unwrap();
    let file = std::fs::File::options().write(true).open(folder.path().join("model.safetensors"));
    file.unwrap().set_len(100).unwrap();
    let tree = Tree::chain(&[1, 2, 3]);
    let logits = model.forward(&mut Reference, &[Input::new(0, &tree, Logits::Last)], &[]);
    assert_refused(logits, &["model.safetensors"]);
    assert!(ModelConfig::stays_on_disk(&shard(1)) && !ModelConfig::stays_on_disk("lm_head.weight"));
}

#[test]
fn a_damaged_table_is_named() {
    let refuse = |edit: &dyn Fn(&mut Rewrite), parts: &[&str]| {
        let mut files = Rewrite::of("qwen4exp");
        edit(&mut files);
        let tree = Tree::chain(&[1, 2, 3]);
        let logits = load(&files.open(), Quantization::None).and_then(|mut model| {
            model.forward(&mut Reference, &[Input::new(0, &tree, Logits::Last)], &[]).map(drop)
        });
        assert_refused(logits, parts);
    };
    refuse(&|files| files.tensors.retain(|own| own.name != shard(1)), &["shard_1"]);
    refuse(&|files| files.tensor(&shard(1)).shape = vec![128, 32], &["shard_1", "16 columns"]);
    refuse(&|files| files.tensor(&shard(1)).bytes.fill(0), &["shard_1", "unfinished"]);
    refuse(&|files| files.tensor(&shard(0)).bytes.fill(0xff), &["shard_0", "NaN"]);
    for (tensor, byte) in [("vocab_sizes", 0), ("vocab_sizes", 0x7f), ("offsets", 0xff)] {
        let name = format!("{HASHES}.ngram_heads_{tensor}");
        refuse(&|files| files.tensor(&name).bytes[8..16].fill(byte), &["head 1 of its n-grams"]);
    }
    let multipliers = format!("{HASHES}.layer_multipliers");
    refuse(&|files| files.put_floats(&multipliers, &[3], &[1.0; 3]), &["multipliers", "I64"]);
}

#[test]
fn impossible_settings_are_refused_by_name() {
    for (fixture, key, value) in [
        ("qwen4", "hc_count", json!(1)),
        ("qwen4", "hc_count", json!(4_000_000_000_u32)),
        ("qwen4", "hc_lowrank", json!(0)),
        ("qwen4", "output_gate_type", json!("relu")),
        ("qwen4", "layer_types", json!(["linear_attention", "sliding_attention"])),
        ("qwen4", "indexer_kv_heads", json!(2)),
        ("qwen4", "indexer_head_dim", json!(4)),
        ("qwen4", "indexer_compress_ratio", json!(0)),
        ("qwen4", "indexer_budget", json!(7)),
        ("qwen4", "indexer_budget", json!(4_000_000_000_u32)),
        ("qwen4moe", "ple_layer_ids", json!([0])),
        ("qwen4moe", "ple_layer_ids", json!([3])),
        ("qwen4moe", "ple_embed_dim", json!(50)),
        ("qwen4moe", "ngram_size", json!(1)),
        ("qwen4moe", "ple_conv_kernel_size", json!(1000)),
        ("qwen4moe", "eos_token_id", json!([])),
        ("qwen4moe", "eos_token_id", json!(null)),
        (GGUF, "qwen4exp.attention.compress_ratios", json!([0, 4, 0, 2])),
        (GGUF, "qwen4exp.ple.layers", json!([0, 2])),
        (GGUF, "qwen4exp.ple.head_offsets", json!([0])),
    ] {
        assert_refused(
            load(&Rewrite::of(fixture).with(key, value).open(), Quantization::None),
            &[key],
        );
    }
}
