//! Every kind of drafter, from every layout, against its reference implementation's outputs.

use blockdraft_backend::{Backend, KvFormat};
use blockdraft_draft::{Accepted, Anchor, BlockDrafter, Drafter};
use blockdraft_models::{Model, Quantization, Target};
use blockdraft_verify::{Lattice, Sampler, Sampling};

use crate::buffer;
use crate::fixtures::{Tensors, is_at_hand, runs_on};
use crate::models::{open, options};
use crate::values::assert_close;

/// Each fixture drafter, with its target.
const DRAFTERS: &[(&str, &str)] = &[
    ("drafters/dflash1", "qwen3"),
    ("drafters/dflash1/model.gguf", "qwen3"),
    ("drafters/dflash1-swa", "qwen3"),
    ("drafters/dflash2", "qwen35"),
    ("drafters/dflash2/model.gguf", "qwen35"),
    ("drafters/dflash2-glimmer", "glimmer"),
    ("drafters/dflash2-glimmer/model.gguf", "glimmer"),
    ("drafters/dflash2-speculators", "llama"),
    ("drafters/dspark", "qwen3"),
    ("drafters/dspark/model.gguf", "qwen3"),
    ("drafters/dspark-speculators", "qwen3"),
    ("drafters/dspark-speculators/model.gguf", "qwen3"),
    ("drafters/glimmer-assistant", "glimmer"),
    ("drafters/glimmer-assistant/model.gguf", "glimmer"),
    ("drafters/mtp", "qwen35"),
    ("drafters/mtp/model.gguf", "qwen35"),
];

/// Gives a drafter the golden features of a cycle, and drafts.
fn draft<B: Backend>(
    b: &mut B,
    drafter: &mut dyn Drafter<B>,
    model: &Model<B>,
    golden: &Tensors,
    cycle: usize,
) -> Lattice {
    let (key, new_rows) = (|name: &str| format!("cycle{cycle}.{name}"), [40, 4][cycle]);
    let (context, anchor) = (golden.ids(&key("context_ids")), golden.ids(&key("anchor"))[0]);
    let features = golden.floats(&key("features"));
    let features = buffer(b, &features, features.len() / new_rows);
    let target = Target::new(model.as_target().embedding, model.as_target().head, &features);
    let rows = Vec::from_iter(0..new_rows);
    drafter
        .extend(b, &target, &[Accepted::new(0, &context[context.len() - new_rows..], &rows)])
        .unwrap();
    drafter.draft(b, &target, &[Anchor::new(0, anchor)], 99).unwrap().remove(0)
}

fn check_draft(lattice: &Lattice, golden: &Tensors, cycle: usize, case: &str) {
    let (key, greedy) = (
        |name: &str| format!("cycle{cycle}.{name}"),
        Sampler::new(Sampling::default(), &[]).unwrap(),
    );
    assert_eq!(lattice.chain(0, 99, &greedy).tokens()[1..], golden.ids(&key("draft")), "{case}");
    let (candidates, scores, mut previous) =
        (golden.ids(&key("candidates")), golden.floats(&key("edge_scores")), 0);
    for at in 0..lattice.depth() {
        assert_eq!(lattice.candidates(at), &candidates[16 * at..][..16], "{case}");
        // The assistant's scores are brought to its target's scale.
        if !case.contains("assistant") {
            assert_close(lattice.scores(at, previous), &scores[16 * at..][..16], 1e-3, case);
        }
        previous = lattice.favourite(at, previous, &greedy);
    }
}

fn check_mtp<B: Backend>(
    b: &mut B,
    head: &mut dyn Drafter<B>,
    model: &Model<B>,
    golden: &Tensors,
    case: &str,
) {
    (0..2)
        .for_each(|cycle| check_draft(&draft(b, head, model, golden, cycle), golden, cycle, case));
}

pub(crate) fn match_goldens<B: Backend>(b: &mut B) {
    let exact = options(Quantization::None, KvFormat::F32);
    if runs_on(b, "qwen4moe") {
        // Its head has several streams, and comes in its own file too.
        let (target, golden) = (open("qwen4moe"), Tensors::golden("qwen4moe"));
        let model = Model::load(b, &target, exact).unwrap();
        let mut heads = vec![blockdraft_draft::load_mtp(b, &target, exact)];
        let file = Some("qwen4moe/mtp.gguf").filter(|name| is_at_hand(name));
        heads.extend(file.map(|name| blockdraft_draft::load(b, &open(name), &target, exact)));
        heads
            .into_iter()
            .for_each(|head| check_mtp(b, &mut *head.unwrap(), &model, &golden, "qwen4moe"));
    }
    for &(name, target) in DRAFTERS {
        if !is_at_hand(name) || !runs_on(b, target) {
            continue;
        }
        let (checkpoint, model) = (open(name), Model::load(b, &open(target), exact).unwrap());
        let golden = Tensors::golden(name.trim_end_matches("/model.gguf"));
        if name.contains("mtp") {
            let built_in =
                open(&format!("{target}/{}", if checkpoint.is_gguf() { "model.gguf" } else { "" }));
            for drafter in [
                blockdraft_draft::load(b, &checkpoint, &built_in, exact),
                blockdraft_draft::load_mtp(b, &built_in, exact),
            ] {
                check_mtp(b, &mut *drafter.unwrap(), &model, &golden, name);
            }
            continue;
        }
        let mut drafter = BlockDrafter::load(b, &checkpoint, model.config(), exact).unwrap();
        for cycle in 0..2 {
            let (floats, case) = (
                |name: &str| golden.floats(&format!("cycle{cycle}.{name}")),
                format!("{name}, cycle {cycle}"),
            );
            let lattice = draft(b, &mut drafter, &model, &golden, cycle);
            if name == "drafters/glimmer-assistant/model.gguf" {
                // A GGUF cannot say that the window is one key longer, so it has a golden of its own.
                assert_close(
                    &b.read(drafter.last_outputs()[0]).unwrap(),
                    &floats("hidden_strict_window"),
                    1e-3,
                    &case,
                );
                continue;
            }
            check_draft(&lattice, &golden, cycle, &case);
            for (output, found) in ["hidden", "logits"].into_iter().zip(drafter.last_outputs()) {
                assert_close(
                    &b.read(found).unwrap(),
                    &floats(output),
                    1e-3,
                    format_args!("{case}, {output}"),
                );
            }
            if name.contains("dflash2") {
                let edges =
                    (1..lattice.depth()).flat_map(|at| (0..16).map(move |previous| (at, previous)));
                let scores = edges.flat_map(|(at, previous)| lattice.scores(at, previous).to_vec());
                assert_close(&Vec::from_iter(scores), &floats("lattice"), 1e-3, &case);
            }
        }
    }
}

#[test]
fn every_fixture_drafter_is_checked() {
    assert_eq!(DRAFTERS, blockdraft_testkit::DRAFTERS);
}
