//! The settings of Qwen3.5's vision tower, and of the RoPE that goes with it.

use blockdraft_backend::Reference;
use blockdraft_models::{ModelConfig, ModelError, Pixels, Quantization, VisionConfig, VisionTower};
use blockdraft_testkit::{Tensors, assert_close, assert_refused};
use serde_json::{Value, json};

use crate::rewrite::Rewrite;
use crate::{exact_logits, options};

const TOWER: &str = "qwen35vision";
const MMPROJ: &str = "qwen35vision/mmproj.gguf";

fn target() -> ModelConfig {
    ModelConfig::read(&Rewrite::of("qwen35").open()).unwrap()
}

fn read(files: &Rewrite) -> Result<VisionConfig, ModelError> {
    VisionConfig::read(&files.open(), &target())
}

fn with_processor(keys: Value) -> Rewrite {
    let mut files = Rewrite::of(TOWER);
    files.beside.push(("preprocessor_config.json", keys));
    files
}

#[test]
fn several_heads_see_all_of_an_image_of_several_windows() {
    let levels = (0..136 * 152 * 3).map(|at: usize| (at * 7919 % 251) as u8);
    let image = Pixels::new(levels.collect(), 152).unwrap();
    let files = Rewrite::of(TOWER).with("vision_config/num_heads", json!(3)).open();
    let tower =
        VisionTower::load(&mut Reference, &files, &target(), options(Quantization::None)).unwrap();
    let embeddings = tower.embed(&mut Reference, &tower.config().patches(&image)).unwrap();
    let found = Vec::from_iter(embeddings.into_iter().step_by(64));
    assert_close(&found, &Tensors::golden(TOWER).floats("large.first_channels"), 1e-3, TOWER);
}

#[test]
fn settings_that_are_not_implemented_are_refused_by_name() {
    for (fixture, key, value) in [
        (TOWER, "vision_config/deepstack_visual_indexes", json!([1])),
        (TOWER, "vision_config/hidden_act", json!("silu")),
        (TOWER, "vision_config/in_channels", json!(4)),
        (TOWER, "vision_config/num_heads", json!(2)),
        (TOWER, "vision_config/num_position_embeddings", json!(24)),
        (TOWER, "vision_config/patch_size", json!([4, 4])),
        (TOWER, "vision_config/rope_parameters/rope_type", json!("yarn")),
        (TOWER, "vision_config/window_size", json!(112)),
        (MMPROJ, "clip.projector_type", json!("qwen2.5vl_merger")),
        (MMPROJ, "clip.use_gelu", json!(false)),
        (MMPROJ, "clip.vision.is_deepstack_layers", json!([false, true])),
        (MMPROJ, "clip.vision.image_max_pixels", json!(63)),
    ] {
        assert_refused(read(&Rewrite::of(fixture).with(key, value)), &[&key.replace('/', ".")]);
    }
    for (key, keys) in [
        ("resample", json!({ "resample": 1 })),
        ("patch_size", json!({ "patch_size": 14 })),
        ("size.longest_edge", json!({ "size": { "longest_edge": 1 << 30 } })),
        ("min_pixels", json!({ "min_pixels": 0 })),
        ("min_pixels", json!({ "min_pixels": 200, "max_pixels": 100 })),
    ] {
        assert_refused(read(&with_processor(keys)), &[key]);
    }
}

#[test]
fn other_sections_of_rope_are_refused_for_images_and_not_for_text() {
    for (model, key, value) in [
        ("qwen35", "text_config/rope_parameters/mrope_interleaved", json!(false)),
        ("qwen35", "text_config/rope_parameters/mrope_section", json!([2, 2])),
        ("qwen35", "text_config/rope_parameters/mrope_section", json!("thw")),
        ("qwen35/model.gguf", "qwen35.rope.mrope_interleaved", json!(false)),
        ("qwen35/model.gguf", "qwen35.rope.dimension_sections", json!([4])),
    ] {
        let altered = Rewrite::of(model).with(key, value).open();
        assert_eq!(exact_logits(&altered), exact_logits(&Rewrite::of(model).open()), "{key}");
        let target = ModelConfig::read(&altered).unwrap();
        let name = key.rsplit(['/', '.']).next().unwrap();
        assert_refused(VisionConfig::read(&Rewrite::of(TOWER).open(), &target), &[name]);
    }
}

#[test]
fn the_header_shows_any_tensor_that_is_missing_or_a_stand_in() {
    for whole in [TOWER, MMPROJ].map(Rewrite::of) {
        read(&whole).unwrap();
        for name in whole.tensors.iter().map(|tensor| &tensor.name) {
            let mut files = whole.clone();
            files.put_floats(name, &[1], &[1.0]);
            assert_refused(read(&files), &[name]);
            files.tensors.pop();
            assert_refused(read(&files), &[name]);
        }
    }
}

#[test]
fn each_format_gives_its_limits_on_an_images_size() {
    let [small, large] = [8, 800].map(|side| Pixels::new(vec![0; 3 * side * side], side).unwrap());
    let edges = json!({ "shortest_edge": 64 * 4, "longest_edge": 64 * 25 });
    let listed =
        json!({ "clip.vision.image_min_pixels": 64, "clip.vision.image_max_pixels": 1024 });
    for (files, expected) in [
        (Rewrite::of(MMPROJ), [9, 4096]),
        (Rewrite::of(MMPROJ).with_all(&listed), [1, 16]),
        (Rewrite::of(TOWER), [9, 4096]),
        (with_processor(json!({ "size": edges })), [4, 25]),
        (with_processor(json!({ "size": edges, "max_pixels": 64 * 100 })), [4, 100]),
    ] {
        let config = read(&files).unwrap();
        assert_eq!([config.tokens(&small), config.tokens(&large)], expected);
    }
}
