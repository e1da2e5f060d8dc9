//! DFlash2 against the outputs of its reference implementations.

use blockdraft_backend::{KvFormat, Reference};
use blockdraft_models::Quantization;
use blockdraft_testkit::{Tensors, assert_close, assert_refused, copy_of, edit_json, fixture};
use blockdraft_verify::{Sampler, Sampling};
use serde_json::{Value, json};

use super::*;

const SPECULATORS: &str = "drafters/dflash2-speculators";

fn open(name: &str) -> Checkpoint {
    Checkpoint::open(fixture(name)).unwrap()
}

/// The fixture targets differ only in their layer count, as far as a drafter's sizes go.
fn target_with(layers: usize) -> ModelConfig {
    let mut config = ModelConfig::read(&open("llama")).unwrap();
    config.layers = layers;
    config
}

#[test]
fn every_layout_matches_its_golden() {
    let mut options = LoadOptions::default();
    (options.quantization, options.kv) = (Quantization::None, KvFormat::F32);
    for (folder, file, target, layers) in [
        ("dflash2", "", "qwen35", 8),
        ("dflash2", "model.gguf", "qwen35", 8),
        ("dflash2-glimmer", "", "glimmer", 8),
        ("dflash2-glimmer", "model.gguf", "glimmer", 8),
        ("dflash2-speculators", "", "llama", 6),
    ] {
        let (b, golden) = (&mut Reference, Tensors::golden(&format!("drafters/{folder}")));
        let checkpoint = open(&format!("drafters/{folder}/{file}"));
        let mut drafter = DFlash2::load(b, &checkpoint, &target_with(layers), options).unwrap();
        let target = open(target);
        let named = |end: &str| {
            target.tensors().map(|tensor| tensor.name()).find(|name| name.ends_with(end))
        };
        let embedding = named("embed_tokens.weight").unwrap();
        let [embedding, head] =
            [embedding, named("lm_head.weight").unwrap_or(embedding)].map(|name| {
                Weights::new(b, &target, Quantization::None).table(name, [512, 64]).unwrap()
            });

        for (cycle, new_rows) in [(0, 40), (1, 4)] {
            let key = |name: &str| format!("cycle{cycle}.{name}");
            let check = |found: &[f32], name| {
                assert_close(
                    found,
                    &golden.floats(&key(name)),
                    1e-3,
                    format!("{folder}/{file} {}", key(name)),
                )
            };
            let (context, anchor) =
                (golden.ids(&key("context_ids")), golden.ids(&key("anchor"))[0]);
            let mut features = Default::default();
            b.write(&mut features, &golden.floats(&key("features")), 64 * drafter.taps().len())
                .unwrap();
            let target = Target::new(&embedding, &head, &features);
            let rows = Vec::from_iter(0..new_rows);
            drafter
                .extend(
                    b,
                    &target,
                    &[Accepted::new(0, &context[context.len() - new_rows..], &rows)],
                )
                .unwrap();
            let lattice =
                drafter.draft(b, &target, &[Anchor::new(0, anchor)], 99).unwrap().remove(0);

            check(drafter.buffers.normed.values(), "hidden");
            check(drafter.buffers.logits.values(), "logits");
            let candidates: Vec<u32> =
                (0..lattice.depth()).flat_map(|at| lattice.candidates(at).to_vec()).collect();
            assert_eq!(candidates, golden.ids(&key("candidates")), "{folder}/{file}");
            let edges =
                (1..lattice.depth()).flat_map(|at| (0..16).map(move |previous| (at, previous)));
            check(
                &edges
                    .flat_map(|(at, previous)| lattice.scores(at, previous).to_vec())
                    .collect::<Vec<_>>(),
                "lattice",
            );
            let chain = lattice.chain(anchor, 99, &Sampler::new(Sampling::default(), &[]).unwrap());
            assert_eq!(chain.tokens()[1..], golden.ids(&key("draft")), "{folder}/{file}");
        }
    }
}

fn config_after(name: &str, layers: usize, edit: impl FnOnce(&mut Value)) -> Result<Config> {
    let folder = copy_of(name);
    edit_json(&folder.path().join("config.json"), edit);
    Config::read(&Checkpoint::open(folder.path())?, &target_with(layers))
}

#[test]
fn a_misfit_is_refused_with_the_field_that_differs() {
    for (pointer, value, parts) in [
        (
            "/transformer_layer_config/hidden_size",
            json!(128),
            ["hidden_size` is 128", "hidden size 64"],
        ),
        ("/transformer_layer_config/vocab_size", json!(600), ["vocab_size` is 600", "512"]),
        (
            "/aux_hidden_state_layer_ids",
            json!([1, 3, 7]),
            ["aux_hidden_state_layer_ids", "layers 1 to 6"],
        ),
        ("/mask_token_id", json!(512), ["mask_token_id", "512"]),
        ("/block_size", json!(1_000_000), ["block_size", "from 2 to 256"]),
        ("/conv_group_size", json!(5), ["conv_group_size", "divisor"]),
        ("/transformer_layer_config/hidden_act", json!("gelu"), ["hidden_act", "silu"]),
        ("/speculators_model_type", json!("dspark"), ["dspark", "only DFlash2"]),
    ] {
        assert_refused(
            config_after(SPECULATORS, 6, |config| *config.pointer_mut(pointer).unwrap() = value),
            &parts,
        );
    }
    assert_refused(
        config_after(SPECULATORS, 6, |config| config["kv_lora_rank"] = json!(8)),
        &["kv_lora_rank"],
    );
    let load =
        |name| crate::load(&mut Reference, &open(name), &open("llama"), LoadOptions::default());
    assert_refused(load("drafters/dflash2"), &["num_target_layers` is 8", "layer count 6"]);
    assert_refused(load("drafters/dflash2/model.gguf"), &["dflash.target_layers"]);
    assert_refused(load("drafters/dflash2-glimmer/model.gguf"), &["tokenizer.ggml.tokens"]);
    assert_refused(load("llama"), &["LlamaForCausalLM"]);
}

#[test]
fn absent_z_lab_keys_take_the_reference_defaults() {
    let config = config_after("drafters/dflash2", 8, |config| {
        config["is_causal"] = Value::Null;
        config["dflash_config"]["target_layer_ids"] = Value::Null;
        config["layer_types"][1] = json!("full_attention");
    });
    let Config { masks, taps, .. } = config.unwrap();
    let sliding = blockdraft_backend::Mask::TREE.with_window(Some(20));
    assert_eq!(masks, [sliding, blockdraft_backend::Mask::BLOCK, sliding]);
    assert_eq!(taps, [1, 3, 5]);
}
