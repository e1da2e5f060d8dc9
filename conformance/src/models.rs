//! Whole models and drafters, on the fixtures.

use blockdraft_backend::{Backend, KvFormat};
use blockdraft_draft::{Accepted, Anchor, DFlash2, Drafter};
use blockdraft_formats::Checkpoint;
use blockdraft_models::parts::Weights;
use blockdraft_models::{Input, LoadOptions, Logits, Model, ModelConfig, Quantization, Target};
use blockdraft_quant::Format;
use blockdraft_testkit::{Tensors, assert_close, bits, fixture};
use blockdraft_verify::{Sampler, Sampling, Tree};

use crate::buffer;

fn open(name: &str) -> Checkpoint {
    Checkpoint::open(fixture(name)).unwrap()
}

fn options(quantization: Quantization, kv: KvFormat) -> LoadOptions {
    let mut options = LoadOptions::default();
    (options.quantization, options.kv) = (quantization, kv);
    options
}

fn logits_of<B: Backend>(
    b: &mut B,
    model: &mut Model<B>,
    sequence: usize,
    tree: &Tree,
    taps: &[usize],
) -> Vec<f32> {
    let logits = model.forward(b, &[Input::new(sequence, tree, Logits::All)], taps).unwrap();
    b.read(logits).unwrap()
}

pub(crate) fn targets_match_goldens<B: Backend>(b: &mut B) {
    let golden = Tensors::golden("llama");
    let (prompt, states, taps) =
        (Tree::chain(&golden.ids("input_ids")), golden.floats("hidden_states"), [4, 0, 5]);
    let state = |layer: usize, row: usize| states[((layer + 1) * 48 + row) * 64..][..64].to_vec();
    let features: Vec<f32> =
        (0..48).flat_map(|row| taps.map(|layer| state(layer, row)).concat()).collect();
    for name in ["llama", "llama/model.gguf"] {
        let mut model =
            Model::load(b, &open(name), options(Quantization::None, KvFormat::F32)).unwrap();
        assert_close(
            &logits_of(b, &mut model, 0, &prompt, &taps),
            &golden.floats("logits"),
            1e-3,
            name,
        );
        assert_close(&b.read(model.as_target().features).unwrap(), &features, 1e-3, name);
    }

    // Rounding to 8 bits, of weights, inputs and cache, moves these logits by about 3% of their size.
    let mut model =
        Model::load(b, &open("llama"), options(Quantization::Auto, KvFormat::F16)).unwrap();
    let (found, expected) = (logits_of(b, &mut model, 0, &prompt, &[]), golden.floats("logits"));
    let error: f32 =
        found.iter().zip(&expected).map(|(found, expected)| (found - expected).powi(2)).sum();
    let relative = (error / expected.iter().map(|x| x * x).sum::<f32>()).sqrt();
    assert!(relative < 0.08, "Q8_0 logits are off by {relative} of their size");
}

pub(crate) fn drafters_match_goldens<B: Backend>(b: &mut B) {
    for (folder, file, target, layers) in [
        ("dflash2", "", "qwen35", 8),
        ("dflash2", "model.gguf", "qwen35", 8),
        ("dflash2-glimmer", "", "glimmer", 8),
        ("dflash2-glimmer", "model.gguf", "glimmer", 8),
        ("dflash2-speculators", "", "llama", 6),
    ] {
        // The fixture targets differ only in their layer count, as far as a drafter's sizes go.
        let mut config = ModelConfig::read(&open("llama")).unwrap();
        config.layers = layers;
        let (checkpoint, golden) = (
            open(&format!("drafters/{folder}/{file}")),
            Tensors::golden(&format!("drafters/{folder}")),
        );
        let mut drafter =
            DFlash2::load(b, &checkpoint, &config, options(Quantization::None, KvFormat::F32))
                .unwrap();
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
            let (key, case) = (
                |name: &str| format!("cycle{cycle}.{name}"),
                format!("{folder}/{file}, cycle {cycle}"),
            );
            let (context, anchor) =
                (golden.ids(&key("context_ids")), golden.ids(&key("anchor"))[0]);
            let features = buffer(b, &golden.floats(&key("features")), 64 * drafter.taps().len());
            let (target, rows) =
                (Target::new(&embedding, &head, &features), Vec::from_iter(0..new_rows));
            drafter
                .extend(
                    b,
                    &target,
                    &[Accepted::new(0, &context[context.len() - new_rows..], &rows)],
                )
                .unwrap();
            let lattice =
                drafter.draft(b, &target, &[Anchor::new(0, anchor)], 99).unwrap().remove(0);

            for (name, found) in ["hidden", "logits"].into_iter().zip(drafter.last_outputs()) {
                assert_close(
                    &b.read(found).unwrap(),
                    &golden.floats(&key(name)),
                    1e-3,
                    format_args!("{case}, {name}"),
                );
            }
            let candidates: Vec<u32> =
                (0..lattice.depth()).flat_map(|at| lattice.candidates(at).to_vec()).collect();
            assert_eq!(candidates, golden.ids(&key("candidates")), "{case}");
            let edges =
                (1..lattice.depth()).flat_map(|at| (0..16).map(move |previous| (at, previous)));
            let scores: Vec<f32> =
                edges.flat_map(|(at, previous)| lattice.scores(at, previous).to_vec()).collect();
            assert_close(&scores, &golden.floats(&key("lattice")), 1e-3, &case);
            let chain = lattice.chain(anchor, 99, &Sampler::new(Sampling::default(), &[]).unwrap());
            assert_eq!(chain.tokens()[1..], golden.ids(&key("draft")), "{case}");
        }
    }
}

/// `truth` from its first token on for `depth` more, among wrong tokens. Returns the true path too.
fn tree_around(
    rng: &mut fastrand::Rng,
    truth: &[u32],
    depth: usize,
    is_chain: bool,
) -> (Tree, Vec<usize>) {
    let (mut tree, mut path) = (Tree::new(truth[0]), vec![0]);
    for at in 1..=depth + 1 {
        for _ in 0..if is_chain { 0 } else { rng.usize(..3) } {
            let parent = rng.usize(..tree.width());
            let wrong = (truth[tree.depth(parent) + 1] + rng.u32(1..512)) % 512;
            tree.push(parent, wrong);
        }
        path.push(tree.push(path[at - 1], (truth[at] + u32::from(at > depth)) % 512));
    }
    path.pop();
    (tree, path)
}

/// A sequence decoded a token at a time, and again in trees of which a known part is right. It
/// crosses the edges of pages and splits while a backend may be replaying its earliest steps.
pub(crate) fn speculation_changes_no_bit<B: Backend>(b: &mut B) {
    let mut rng = fastrand::Rng::with_seed(7);
    for (format, kv, prompt_len) in [
        (Format::Q8_0, KvFormat::F16, 100),
        (Format::Q4_1, KvFormat::Q8_0, 10),
        (Format::BF16, KvFormat::F32, 3),
    ] {
        let mut model =
            Model::load(b, &open("llama"), options(Quantization::To(format), kv)).unwrap();
        let mut tokens = Vec::from_iter((0..=prompt_len).map(|_| rng.u32(..512)));
        let mut sampling = Sampling::default();
        (sampling.temperature, sampling.top_p, sampling.frequency_penalty) = (1.0, 0.95, 0.5);
        let [mut plain, mut speculative] =
            [(); 2].map(|()| Sampler::new(sampling.clone(), &tokens).unwrap());
        // Sequence 0 takes its prompt whole, and sequence 1 in pieces.
        for (sequence, piece) in [(0, prompt_len), (1, 7)] {
            for piece in tokens[..prompt_len].chunks(piece) {
                model
                    .forward(b, &[Input::new(sequence, &Tree::chain(piece), Logits::None)], &[])
                    .unwrap();
                model.commit(b, sequence, &Vec::from_iter(0..piece.len())).unwrap();
            }
        }
        let mut step = |b: &mut B, sequence, tree: &Tree, sampler: &mut Sampler| {
            let logits = model.forward(b, &[Input::new(sequence, tree, Logits::All)], &[]).unwrap();
            let steps = b.walk(logits, &mut [(tree, sampler)]).unwrap().remove(0);
            let logits = bits(&b.read(logits).unwrap());
            model.commit(b, sequence, &Vec::from_iter(steps.iter().map(|step| step.node))).unwrap();
            Vec::from_iter(
                steps
                    .iter()
                    .map(|step| (step.node, step.token, logits[step.node * 512..][..512].to_vec())),
            )
        };

        let mut expected = Vec::new();
        for _ in 0..48 {
            let (_, token, logits) =
                step(b, 0, &Tree::new(tokens[tokens.len() - 1]), &mut plain).remove(0);
            tokens.push(token);
            expected.push((token, logits));
        }
        let mut done = 0;
        for (round, depth) in [0, 1, 2, 3, 4, 5, 6, 7, 9].into_iter().enumerate() {
            let (tree, path) =
                tree_around(&mut rng, &tokens[prompt_len + done..], depth, round % 3 == 2);
            let steps = step(b, 1, &tree, &mut speculative);
            assert_eq!(
                Vec::from_iter(steps.iter().map(|step| step.0)),
                path,
                "{format}, {kv}, depth {depth}"
            );
            for (_, token, logits) in steps {
                assert!(
                    (token, logits) == expected[done],
                    "{format}, {kv}: token {done} or its logits differ"
                );
                done += 1;
            }
        }
    }
}

#[test]
fn the_reference_matches_the_goldens() {
    targets_match_goldens(&mut blockdraft_backend::Reference);
    drafters_match_goldens(&mut blockdraft_backend::Reference);
}
