//! Whole models, on the fixtures.

use blockdraft_backend::{Backend, KvFormat, Reference};
use blockdraft_formats::Checkpoint;
use blockdraft_models::{Input, LoadOptions, Logits, Model, Quantization};
use blockdraft_quant::Format;
use blockdraft_verify::{Sampler, Sampling, Tree};

use crate::fixtures::{Tensors, fixture, is_at_hand, runs_on};
use crate::values::{assert_close, bits};

pub(crate) fn open(name: &str) -> Checkpoint {
    Checkpoint::open(fixture(name)).unwrap()
}

pub(crate) fn options(quantization: Quantization, kv: KvFormat) -> LoadOptions {
    let mut options = LoadOptions::default();
    (options.quantization, options.kv) = (quantization, kv);
    options
}

fn logits_of<B: Backend>(b: &mut B, model: &mut Model<B>, tree: &Tree, taps: &[usize]) -> Vec<f32> {
    let logits = model.forward(b, &[Input::new(0, tree, Logits::All)], taps).unwrap();
    b.read(logits).unwrap()
}

pub(crate) fn targets_match_goldens<B: Backend>(b: &mut B) {
    for (folder, files) in [
        ("llama", &["", "model.gguf"][..]),
        ("qwen3", &["", "model.gguf"]),
        ("qwen35", &["", "model.gguf", "model-split.gguf"]),
        ("glimmer", &["", "model.gguf"]),
        ("smollm3", &["", "model.gguf"]),
        ("qwen2", &["", "model.gguf"]),
        // The converter leaves out their windows.
        ("mistral", &[""]),
        ("ministral", &[""]),
        ("ministral3", &["", "model.gguf"]),
        ("granitemoe", &["", "model.gguf"]),
        ("qwen3moe", &["", "model.gguf"]),
        ("qwen35moe", &["", "model.gguf"]),
        ("qwen4exp", &["", "model.gguf"]),
        // There is no converter for these.
        ("qwen4moe", &[""]),
        ("qwen4", &[""]),
    ] {
        if !is_at_hand(folder) || !runs_on(b, folder) {
            continue;
        }
        let golden = Tensors::golden(folder);
        let prompt = Tree::chain(&golden.ids("input_ids"));
        let expected = golden.floats("logits");
        let (taps, features) = golden_features(&golden);
        for name in
            files.iter().filter(|file| is_at_hand(file)).map(|file| format!("{folder}/{file}"))
        {
            let mut model =
                Model::load(b, &open(&name), options(Quantization::None, KvFormat::F32)).unwrap();
            assert_close(&logits_of(b, &mut model, &prompt, &taps), &expected, 1e-3, &name);
            if !taps.is_empty() {
                assert_close(&b.read(model.as_target().features).unwrap(), &features, 1e-3, &name);
            }
        }

        // These random models magnify rounding, each by its own factor. The reference rounds only the
        // weights and the cache; rounding the inputs too, to as many bits, about doubles the variance.
        let [error, yardstick] =
            [rounding_error(b, folder, &golden), rounding_error(&mut Reference, folder, &golden)];
        assert!(
            error < 2.5 * yardstick,
            "{folder}: Q8_0 logits are off by {error}, and the reference's by {yardstick}"
        );
    }
}

/// Some layers, and their hidden states side by side, if a golden has any.
fn golden_features(golden: &Tensors) -> (Vec<usize>, Vec<f32>) {
    if !golden.has("hidden_states") {
        return Default::default();
    }
    let states = golden.floats("hidden_states");
    let last = states.len() / (48 * 64) - 2;
    let taps = [last.min(4), 0, last];
    let state = |layer: usize, row: usize| &states[((layer + 1) * 48 + row) * 64..][..64];
    (taps.to_vec(), (0..48).flat_map(|row| taps.map(|layer| state(layer, row)).concat()).collect())
}

/// The distance of the logits from the golden ones, with weights in Q8_0.
fn rounding_error<B: Backend>(b: &mut B, folder: &str, golden: &Tensors) -> f32 {
    let mut model =
        Model::load(b, &open(folder), options(Quantization::Auto, KvFormat::F16)).unwrap();
    let found = logits_of(b, &mut model, &Tree::chain(&golden.ids("input_ids")), &[]);
    found
        .iter()
        .zip(golden.floats("logits"))
        .map(|(found, expected)| (found - expected).powi(2))
        .sum::<f32>()
        .sqrt()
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
    for (name, format, kv, prompt_len) in [
        ("llama", Format::Q8_0, KvFormat::F16, 100),
        ("llama", Format::Q4_1, KvFormat::Q8_0, 10),
        ("qwen3", Format::BF16, KvFormat::F32, 3),
        ("qwen35", Format::Q8_0, KvFormat::F16, 2),
        // Long enough for the window to free pages, and for others to take them.
        ("glimmer", Format::Q5_0, KvFormat::F16, 90),
        ("qwen2", Format::Q8_0, KvFormat::F16, 5),
        // Every layer has the window.
        ("mistral", Format::Q8_0, KvFormat::F16, 70),
        // Some trees hold rows from before and after the position where queries start to grow.
        ("ministral3", Format::Q8_0, KvFormat::F16, 3),
        ("granitemoe", Format::Q4_0, KvFormat::F16, 40),
        ("qwen35moe", Format::Q8_0, KvFormat::F16, 2),
        // The indexer has no choice at first. The n-grams' trail frees a page.
        ("qwen4moe", Format::Q8_0, KvFormat::F16, 2),
        ("qwen4moe", Format::Q4_0, KvFormat::Q8_0, 55),
    ] {
        if !runs_on(b, name) {
            continue;
        }
        let mut model = Model::load(b, &open(name), options(Quantization::To(format), kv)).unwrap();
        let mut tokens = Vec::from_iter((0..=prompt_len).map(|_| rng.u32(..512)));
        let mut sampling = Sampling::default();
        (sampling.temperature, sampling.top_p, sampling.frequency_penalty) = (1.0, 0.95, 0.5);
        let [mut plain, mut speculative] =
            [(); 2].map(|()| Sampler::new(sampling.clone(), &tokens).unwrap());
        // Sequence 0 takes its prompt whole, and sequence 1 in pieces.
        for (sequence, piece) in [(0, prompt_len), (1, 7)] {
            for piece in tokens[..prompt_len].chunks(piece) {
                let chain = Tree::chain(piece);
                model
                    .forward(b, &[Input::new(sequence, &chain, Logits::None).kept()], &[])
                    .unwrap();
                model.commit(b, sequence, &Vec::from_iter(0..piece.len())).unwrap();
            }
        }
        let mut step = |b: &mut B, sequence, tree: &Tree, sampler: &mut Sampler| {
            let input = Input::new(sequence, tree, Logits::All);
            let logits = model
                .forward(b, &[if tree.width() == 1 { input.kept() } else { input }], &[])
                .unwrap();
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
                "{name}, {format}, {kv}, depth {depth}"
            );
            for (_, token, logits) in steps {
                assert!(
                    (token, logits) == expected[done],
                    "{name}, {format}, {kv}: token {done} or its logits differ"
                );
                done += 1;
            }
        }
    }
}

#[test]
fn the_reference_matches_the_goldens() {
    targets_match_goldens(&mut Reference);
    crate::drafters::match_goldens(&mut Reference);
}
