//! The vision towers, and their rows in the text model.

use blockdraft_backend::{Activation, Backend, ImageSpan, KvFormat, Norm, Reference};
use blockdraft_models::{Input, Logits, Model, ModelConfig, Patches, Quantization, VisionTower};
use blockdraft_verify::Tree;

use crate::buffer;
use crate::fixtures::{Tensors, is_at_hand, runs_on};
use crate::models::{open, options};
use crate::values::{assert_close, random_floats};

const PATCH_TOKEN: u32 = 510;

pub(crate) fn operations_agree<B: Backend>(b: &mut B) {
    fn run<B: Backend>(b: &mut B, columns: usize) -> [(&'static str, Vec<f32>); 4] {
        let [gain, bias] = [10, 19].map(|seed| b.vector(&random_floats(seed, columns)).unwrap());
        // Off centre, and wide enough to reach both of GELU's tails.
        let values = Vec::from_iter(random_floats(20, 7 * columns).iter().map(|x| 12.0 * x + 3.0));
        let (mut x, mut normed) = (buffer(b, &values, columns), Default::default());
        b.layer_norm(&mut normed, &x, &Norm::new(gain, 0.01), &bias).unwrap();
        let [biased, activated] = [Activation::Identity, Activation::Gelu].map(|activation| {
            b.add_bias(&mut x, &bias, activation).unwrap();
            b.read(&x).unwrap()
        });
        let mut x = buffer(b, &values, columns);
        b.add_bias(&mut x, &bias, Activation::GeluTanh).unwrap();
        [
            ("layer_norm", b.read(&normed).unwrap()),
            ("add_bias", biased),
            ("GELU", activated),
            ("GELU by tanh", b.read(&x).unwrap()),
        ]
    }
    for columns in [7, 72, 1536] {
        for ((name, found), (_, expected)) in
            run(b, columns).iter().zip(run(&mut Reference, columns))
        {
            assert_close(found, &expected, 1e-5, format_args!("{name}, {columns} columns"));
        }
    }
}

pub(crate) fn matches_goldens<B: Backend>(b: &mut B) {
    glimmer_matches(b);
    if is_at_hand("qwen35vision") && runs_on(b, "qwen35") {
        qwen_matches(b);
    }
}

/// Two images in one prompt, so that the first shifts the positions of the second.
fn qwen_matches<B: Backend>(b: &mut B) {
    const IMAGES: [ImageSpan; 2] =
        [ImageSpan { start: 3, rows: 3, columns: 5 }, ImageSpan { start: 22, rows: 4, columns: 2 }];
    let golden = Tensors::golden("qwen35vision");
    let patches = [("wide.patches", IMAGES[0]), ("tall.patches", IMAGES[1])]
        .map(|(key, span)| Patches::new([2 * span.rows, 2 * span.columns], golden.floats(key)));
    let prompt = Tree::chain(&golden.ids("input_ids"));
    let exact = options(Quantization::None, KvFormat::F32);
    for (fixture, file, tower) in [
        ("qwen35", "", "qwen35vision"),
        ("qwen35", "/model.gguf", "qwen35vision/mmproj.gguf"),
        ("qwen35moe", "", "qwen35vision"),
        ("qwen35moe", "/model.gguf", "qwen35vision/mmproj.gguf"),
        // Some of its indexer's groups start inside an image.
        ("qwen4exp", "", "qwen35vision"),
        ("qwen4exp", "/model.gguf", "qwen35vision/mmproj.gguf"),
    ] {
        let target = format!("{fixture}{file}");
        if !is_at_hand(&target) || !is_at_hand(tower) || !runs_on(b, fixture) {
            continue;
        }
        let mut model = Model::load(b, &open(&target), exact).unwrap();
        let tower = VisionTower::load(b, &open(tower), model.config(), exact).unwrap();
        let embeddings = patches.each_ref().map(|patches| tower.embed(b, patches).unwrap());
        assert_close(&embeddings.concat(), &golden.floats("embeds"), 1e-3, &target);
        let rows = [0, 1].map(|image| (IMAGES[image].start, &embeddings[image][..]));
        let input = Input::new(0, &prompt, Logits::All).with_embeddings(&rows).with_images(&IMAGES);
        let logits = model.forward(b, &[input], &[]).unwrap();
        let expected = golden.floats(&format!("{fixture}.logits"));
        assert_close(&b.read(logits).unwrap(), &expected, 1e-3, &target);
    }
}

fn glimmer_matches<B: Backend>(b: &mut B) {
    let golden = Tensors::golden("glimmer");
    // The goldens hold each patch twice, as two frames.
    let frames = golden.floats("image.pixel_values");
    let once = frames.chunks(1176).flat_map(|both| &both[..588]).copied();
    let (patches, expected) =
        (Patches::new([6, 10], once.collect()), golden.floats("image.embeds"));
    let prompt = Tree::chain(&golden.ids("image.input_ids"));
    let first = prompt.tokens().iter().position(|&token| token == PATCH_TOKEN).unwrap();

    let exact = options(Quantization::None, KvFormat::F32);
    for (target, name) in [("glimmer", "glimmer"), ("glimmer/model.gguf", "glimmer/mmproj.gguf")] {
        if !is_at_hand(name) {
            continue;
        }
        let mut model = Model::load(b, &open(target), exact).unwrap();
        let tower = VisionTower::load(b, &open(name), model.config(), exact).unwrap();
        let embeddings = tower.embed(b, &patches).unwrap();
        assert_close(&embeddings, &expected, 1e-3, name);
        let rows = [(first, &embeddings[..])];
        let input = Input::new(0, &prompt, Logits::All).with_embeddings(&rows);
        let logits = model.forward(b, &[input], &[]).unwrap();
        assert_close(&b.read(logits).unwrap(), &golden.floats("image.logits"), 1e-3, name);
    }

    // As for the targets, rounding the inputs too about doubles the reference's variance.
    let [error, yardstick] = [
        rounding_error(b, &patches, &expected),
        rounding_error(&mut Reference, &patches, &expected),
    ];
    assert!(
        error < 2.5 * yardstick,
        "Q8_0 embeddings are off by {error}, and the reference's by {yardstick}"
    );
}

/// The distance of the embeddings from the golden ones, with weights in Q8_0.
fn rounding_error<B: Backend>(b: &mut B, patches: &Patches, expected: &[f32]) -> f32 {
    let (checkpoint, rounded) = (open("glimmer"), options(Quantization::Auto, KvFormat::F16));
    let target = ModelConfig::read(&checkpoint).unwrap();
    let tower = VisionTower::load(b, &checkpoint, &target, rounded).unwrap();
    let found = tower.embed(b, patches).unwrap();
    found
        .iter()
        .zip(expected)
        .map(|(found, expected)| (found - expected).powi(2))
        .sum::<f32>()
        .sqrt()
}

#[test]
fn the_reference_matches_the_goldens() {
    matches_goldens(&mut Reference);
}
