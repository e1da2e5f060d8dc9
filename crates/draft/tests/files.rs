//! Drafters as other publishers write them. The conformance suite checks the fixtures as they are.

#[path = "../../models/tests/files/rewrite.rs"]
mod rewrite;

use blockdraft_backend::{KvFormat, Reference};
use blockdraft_draft::{Accepted, Anchor, DraftError};
use blockdraft_models::{Input, LoadOptions, Logits, Model, Quantization};
use blockdraft_testkit::{assert_close, assert_refused, random_floats};
use blockdraft_verify::Tree;
use rewrite::Rewrite;
use serde_json::{Value, json};

const DFLASH: &str = "drafters/dflash1";
const DFLASH_GGUF: &str = "drafters/dflash1/model.gguf";
const DFLASH2: &str = "drafters/dflash2";
const DFLASH2_GGUF: &str = "drafters/dflash2/model.gguf";
const MTP_GGUF: &str = "drafters/mtp/model.gguf";

/// The candidates and then the scores of the first two positions that it drafts after 40 tokens.
fn draft(drafter: &Rewrite, target: &str) -> Result<Vec<f32>, DraftError> {
    let (b, target, mut options) =
        (&mut Reference, Rewrite::of(target).open(), LoadOptions::default());
    (options.quantization, options.kv) = (Quantization::None, KvFormat::F32);
    let mut drafter = blockdraft_draft::load(b, &drafter.open(), &target, options)?;
    let (mut model, prompt) = (Model::load(b, &target, options)?, Vec::from_iter(100..140));
    model.forward(b, &[Input::new(0, &Tree::chain(&prompt), Logits::None)], drafter.taps())?;
    drafter.extend(b, &model.as_target(), &[Accepted::new(0, &prompt, &Vec::from_iter(0..40))])?;
    let lattice = drafter.draft(b, &model.as_target(), &[Anchor::new(0, 7)], 2)?.remove(0);
    let tokens = (0..2).flat_map(|at| lattice.candidates(at)).map(|&token| token as f32);
    Ok(tokens.chain((0..2).flat_map(|at| lattice.scores(at, 0)).copied()).collect())
}

#[track_caller]
fn assert_drafts_alike(found: &Rewrite, expected: &Rewrite, target: &str) {
    assert_close(&draft(found, target).unwrap(), &draft(expected, target).unwrap(), 1e-3, "drafts");
}

#[track_caller]
fn assert_drafts_differ(found: &Rewrite, other: &Rewrite, target: &str) {
    assert_ne!(draft(found, target).unwrap()[..32], draft(other, target).unwrap()[..32]);
}

fn floats(files: &Rewrite, name: &str) -> Vec<f32> {
    files.open().tensor(name).unwrap().to_floats().unwrap()
}

/// Gives each channel of the queries and keys the gain at `gain`, after taking it from `source`.
fn with_channels(
    mut files: Rewrite,
    source: impl Fn(usize) -> usize,
    gain: impl Fn(usize) -> f32,
) -> Rewrite {
    for (layer, (part, rows)) in (0..2).flat_map(|layer| [(layer, ("q", 96)), (layer, ("k", 32))]) {
        let [matrix, norm] =
            ["proj", "norm"].map(|kind| format!("layers.{layer}.self_attn.{part}_{kind}.weight"));
        let (weights, gains) = (floats(&files, &matrix), floats(&files, &norm));
        let moved =
            (0..rows).flat_map(|row| &weights[(row - row % 16 + source(row % 16)) * 64..][..64]);
        files.put_floats(&matrix, &[rows, 64], &Vec::from_iter(moved.copied()));
        files.put_floats(
            &norm,
            &[16],
            &Vec::from_iter((0..16).map(|at| gains[source(at)] * gain(at))),
        );
    }
    files
}

#[test]
fn a_partial_rope_turns_only_the_first_channels() {
    let half = || Rewrite::of(DFLASH).with("rope_parameters/partial_rotary_factor", json!(0.5));
    assert_drafts_differ(&half(), &Rewrite::of(DFLASH), "qwen3");
    assert_drafts_alike(
        &Rewrite::of(DFLASH).with("partial_rotary_factor", json!(0.5)),
        &half(),
        "qwen3",
    );
    assert_drafts_alike(
        &Rewrite::of(DFLASH_GGUF).with("dflash.rope.dimension_count", json!(8)),
        &half(),
        "qwen3",
    );

    // With the other channels off, it equals a whole RoPE whose even pairs are those that turn.
    let turning = with_channels(half(), |at| at, |at| f32::from(at < 8));
    let spread =
        with_channels(Rewrite::of(DFLASH), |at| at / 2 + at % 2 * 8, |at| f32::from(at % 2 == 0));
    assert_drafts_alike(&turning, &spread, "qwen3");

    // With the first channels off, it equals no RoPE at all.
    let without = Rewrite::of(DFLASH).with("no_rope_layers", json!([0, 1]));
    let [still, without] =
        [half(), without].map(|files| with_channels(files, |at| at, |at| f32::from(at >= 8)));
    assert_drafts_alike(&still, &without, "qwen3");
}

#[test]
fn a_layer_may_go_without_rope() {
    let second = Rewrite::of(DFLASH).with("no_rope_layers", json!([1]));
    assert_drafts_differ(&second, &Rewrite::of(DFLASH), "qwen3");
    assert_drafts_differ(&second, &Rewrite::of(DFLASH).with("no_rope_layers", json!([0])), "qwen3");
    let gguf = Rewrite::of(DFLASH_GGUF).with("dflash.attention.rope_pattern", json!([1, 0]));
    assert_drafts_alike(&gguf, &second, "qwen3");
}

#[test]
fn windows_and_causality_are_read_under_each_name() {
    let own_keys = Rewrite::of(DFLASH2)
        .with("is_causal", Value::Null)
        .with("use_sliding_window", json!(false))
        .with("sliding_window", Value::Null)
        .with("layer_types", json!(["full_attention", "full_attention", "full_attention"]))
        .with("dflash_config/use_swa", json!(true))
        .with("dflash_config/swa_window_size", json!(20))
        .with("dflash_config/causal", json!(false));
    assert_drafts_alike(&own_keys, &Rewrite::of(DFLASH2), "qwen35");
    let integers =
        Rewrite::of(DFLASH2_GGUF).with("dflash.attention.sliding_window_pattern", json!([1, 1, 1]));
    assert_drafts_alike(&integers, &Rewrite::of(DFLASH2), "qwen35");
}

#[test]
fn settings_that_are_not_implemented_are_refused_by_name() {
    for (fixture, key, value) in [
        (DFLASH_GGUF, "dflash.hidden_activation", json!("gelu")),
        (DFLASH_GGUF, "dflash.attention.scale", json!(1.0)),
        (DFLASH_GGUF, "dflash.attention.value_scale", json!(0.5)),
        (DFLASH_GGUF, "dflash.attention.rope_pattern", json!([1])),
        (DFLASH_GGUF, "dflash.rope.dimension_count", json!(7)),
        (DFLASH, "no_rope_layers", json!([1, 1])),
        (DFLASH, "no_rope_layers", json!([2])),
        (DFLASH, "quantization_config/quant_method", json!("awq")),
    ] {
        assert_refused(
            draft(&Rewrite::of(fixture).with(key, value), "qwen3"),
            &[&key.replace('/', ".")],
        );
    }
}

#[test]
fn a_map_of_the_whole_vocabulary_is_applied() {
    let mut reversed = Rewrite::of(DFLASH_GGUF);
    reversed.put("d2t", "I64", &[512], (0..512_i64).rev().flat_map(i64::to_le_bytes).collect());
    let plain = draft(&Rewrite::of(DFLASH_GGUF), "qwen3").unwrap();
    let expected = Vec::from_iter(plain[..32].iter().map(|token| 511.0 - token));
    assert_eq!(draft(&reversed, "qwen3").unwrap()[..32], expected);
}

#[test]
fn ollamas_older_mtp_head_drafts_as_llama_cpps() {
    let mut files = Rewrite::of(MTP_GGUF)
        .with("qwen35.block_count", json!(8))
        .with("qwen35.nextn_predict_layers", Value::Null);
    for (short, long) in [
        ("enorm", "pre_fc_norm_embedding"),
        ("hnorm", "pre_fc_norm_hidden"),
        ("shared_head_norm", "norm"),
    ] {
        let name = format!("blk.8.nextn.{short}.weight");
        let less_one = Vec::from_iter(floats(&files, &name).iter().map(|gain| gain - 1.0));
        files.tensors.retain(|tensor| tensor.name != name);
        files.put_floats(&format!("mtp.{long}.weight"), &[64], &less_one);
    }
    files.tensor("blk.8.nextn.eh_proj.weight").name = "mtp.fc.weight".to_owned();
    for tensor in &mut files.tensors {
        tensor.name = tensor.name.replace("blk.8.", "mtp.layers.0.");
    }
    assert_drafts_alike(&files, &Rewrite::of(MTP_GGUF), "qwen35");
}

#[test]
fn an_mtp_head_uses_its_own_tables_and_refuses_other_tensors() {
    let plain = Rewrite::of(MTP_GGUF);
    for (own, shared) in
        [("embed_tokens", "token_embd.weight"), ("shared_head_head", "output.weight")]
    {
        let (mut files, own) = (plain.clone(), format!("blk.8.nextn.{own}.weight"));
        files.put_floats(&own, &[512, 64], &floats(&plain, shared));
        assert_drafts_alike(&files, &plain, "qwen35");
        files.put_floats(&own, &[512, 64], &random_floats(1, 512 * 64));
        assert_drafts_differ(&files, &plain, "qwen35");
    }
    let mut files = plain.clone();
    files.put_floats("blk.8.attn_q.bias", &[64], &random_floats(1, 64));
    assert_refused(draft(&files, "qwen35"), &["blk.8.attn_q.bias"]);
}

#[test]
fn an_unfinished_download_is_refused() {
    for fixture in [DFLASH2, DFLASH2_GGUF, MTP_GGUF] {
        let checkpoint = Rewrite::of(fixture)
            .open_after(|bytes| bytes.rchunks_mut(bytes.len() / 4).next().unwrap().fill(0));
        let target = Rewrite::of("qwen35").open();
        let loaded =
            blockdraft_draft::load(&mut Reference, &checkpoint, &target, LoadOptions::default());
        assert_refused(loaded, &[checkpoint.name(), "unfinished download"]);
    }
}

#[test]
fn an_untrained_drafter_loads() {
    let mut files = Rewrite::of(DFLASH2);
    for tensor in
        files.tensors.iter_mut().filter(|tensor| tensor.name.contains("kernel_projection"))
    {
        tensor.bytes.fill(0);
    }
    assert_drafts_differ(&files, &Rewrite::of(DFLASH2), "qwen35");
}

/// Three experts that tie, each a third of the dense head's feed-forward, add up to that.
#[test]
fn an_mtp_head_may_have_experts() {
    let dense = Rewrite::of("drafters/mtp");
    let (mut mixture, stored) =
        (dense.clone().with("model_type", json!("qwen3_5_moe")), dense.open());
    let text = if dense.keys.get("text_config").is_some() { "text_config/" } else { "" };
    for (key, size) in [
        ("num_experts", 3),
        ("num_experts_per_tok", 3),
        ("moe_intermediate_size", 32),
        ("shared_expert_intermediate_size", 16),
    ] {
        mixture = mixture.with(&format!("{text}{key}"), json!(size));
    }
    let name = |rest: &str| format!("mtp.layers.0.mlp.{rest}");
    let [gate, up, down] = ["gate", "up", "down"].map(|kind| {
        stored.tensor(&name(&format!("{kind}_proj.weight"))).unwrap().to_floats().unwrap()
    });
    let thirds = (0..3).flat_map(|expert| down.chunks(32).skip(expert).step_by(3).flatten());
    mixture.tensors.retain(|tensor| !tensor.name.starts_with(&name("")));
    for (rest, shape, values) in [
        ("gate.weight", &[3, 64][..], vec![0.1; 192]),
        ("experts.gate_proj", &[3, 32, 64], gate),
        ("experts.up_proj", &[3, 32, 64], up),
        ("experts.down_proj", &[3, 64, 32], thirds.map(|weight| 3.0 * weight).collect()),
        ("shared_expert.down_proj.weight", &[64, 16], vec![0.0; 1024]),
        ("shared_expert.gate_proj.weight", &[16, 64], random_floats(1, 1024)),
        ("shared_expert.up_proj.weight", &[16, 64], random_floats(2, 1024)),
        ("shared_expert_gate.weight", &[1, 64], random_floats(3, 64)),
    ] {
        mixture.put_floats(&name(rest), shape, &values);
    }
    assert_drafts_alike(&mixture, &dense, "qwen35");
}
