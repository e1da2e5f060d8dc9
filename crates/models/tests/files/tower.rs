//! The settings of Muse Glimmer's vision tower.

mod qwen;

use blockdraft_backend::Reference;
use blockdraft_models::{
    ModelConfig, ModelError, Patches, Pixels, Quantization, VisionConfig, VisionTower,
};
use blockdraft_testkit::{Tensors, assert_close, assert_refused};
use serde_json::{Value, json};

use crate::options;
use crate::rewrite::Rewrite;

const MMPROJ: &str = "glimmer/mmproj.gguf";

fn target() -> ModelConfig {
    ModelConfig::read(&Rewrite::of("glimmer").open()).unwrap()
}

/// The first channel of each token of the golden image, which is not square.
fn first_channels(files: &Rewrite) -> Vec<f32> {
    let frames = Tensors::golden("glimmer").floats("image.pixel_values");
    let once = frames.chunks(1176).flat_map(|both| &both[..588]).copied();
    let exact = options(Quantization::None);
    let tower = VisionTower::load(&mut Reference, &files.open(), &target(), exact).unwrap();
    let embeddings = tower.embed(&mut Reference, &Patches::new([6, 10], once.collect())).unwrap();
    embeddings.into_iter().step_by(64).collect()
}

fn with_processor(file: &'static str, keys: Value) -> Result<VisionConfig, ModelError> {
    let mut files = Rewrite::of("glimmer");
    let is_nested = file == "processor_config.json";
    files.beside.push((file, if is_nested { json!({ "image_processor": keys }) } else { keys }));
    VisionConfig::read(&files.open(), &target())
}

#[test]
fn each_version_reads_the_position_table_in_its_own_order() {
    let first =
        Vec::from_iter(Tensors::golden("glimmer").floats("image.embeds").into_iter().step_by(64));
    // From mlx-vlm 0.8.6 in float32 with `use_ij_pos_encoding`. Without it, that gives the golden.
    let later = [
        -0.9962, -0.1011, -0.6595, -0.9419, -0.8783, 0.1572, 0.0067, -1.1063, -1.5789, -1.0135,
        0.9112, 0.3238, 0.3666, -0.4379, -0.5131,
    ];
    for (fixture, key, value, expected) in [
        ("glimmer", "vision_config/use_ij_pos_encoding", json!(true), &later[..]),
        ("glimmer", "vision_config/use_ij_pos_encoding", json!(false), &first),
        ("glimmer", "vision_config/rope_parameters/rope_type", json!("default"), &first),
        ("glimmer", "vision_config/video_compression_ratio", json!(4), &first),
        (MMPROJ, "clip.vision.use_ij_pos_encoding", json!(true), &later),
        (MMPROJ, "general.name", json!("Muse Glimmer 1.5 30B"), &later),
        (MMPROJ, "general.basename", json!("Muse-Glimmer-1.5"), &later),
        (MMPROJ, "general.name", json!("Muse Glimmer 30B Tuned v1.5"), &first),
    ] {
        let case = format!("{key} = {value}");
        assert_close(&first_channels(&Rewrite::of(fixture).with(key, value)), expected, 1e-3, case);
    }
}

#[test]
fn settings_that_are_not_implemented_are_refused_by_name() {
    for (fixture, key, value) in [
        ("glimmer", "vision_config/rope_parameters/rope_type", json!("yarn")),
        ("glimmer", "vision_config/rope_parameters/rope_theta", json!(0)),
        ("glimmer", "vision_config/head_dim", json!(8)),
        ("glimmer", "vision_config/num_channels", json!(4)),
        ("glimmer", "vision_config/pos_emb_order", json!("spiral")),
        (MMPROJ, "clip.use_silu", json!(true)),
        (MMPROJ, "clip.vision.attention.head_count_kv", json!(1)),
        (MMPROJ, "clip.vision.attention.head_dim", json!(8)),
        (MMPROJ, "clip.vision.feature_layer", json!([3])),
        (MMPROJ, "clip.vision.position_embd_transposed", json!(true)),
    ] {
        let checkpoint = Rewrite::of(fixture).with(key, value).open();
        assert_refused(VisionConfig::read(&checkpoint, &target()), &[&key.replace('/', ".")]);
    }
    for (key, value) in [
        ("do_resize", json!(false)),
        ("resample", json!(3)),
        ("patch_size", json!(16)),
        ("merge_size", json!(1)),
        ("temporal_patch_size", json!(1)),
    ] {
        assert_refused(with_processor("processor_config.json", json!({ key: value })), &[key]);
    }
}

#[test]
fn the_image_processor_sets_the_pixels_values() {
    let grey = Pixels::new(vec![51; 3 * 28 * 28], 28).unwrap();
    for file in ["processor_config.json", "preprocessor_config.json"] {
        for (keys, expected) in [
            (json!({}), -0.6),
            (json!({ "do_normalize": false }), 0.2),
            (json!({ "do_rescale": false }), 101.0),
            (json!({ "rescale_factor": 0.01 }), 0.02),
            (json!({ "image_mean": 0.1, "image_std": 0.25 }), 0.4),
        ] {
            let patches = with_processor(file, keys.clone()).unwrap().patches(&grey);
            assert_close(patches.values(), &[expected; 3 * 28 * 28], 1e-5, keys);
        }
    }
}
