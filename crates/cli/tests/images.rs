//! `generate --image`, on the fixtures of Muse Glimmer and Qwen3.5.

mod common;

use std::fs;

use blockdraft_runtime::Checkpoint;
use blockdraft_testkit::{Tensors, copy_of, edit_json, fixture};
use common::{Expect, blockdraft};
use serde_json::json;
use tempfile::TempDir;

const IMAGE: &str = "--image glimmer/image.png";

#[test]
fn both_layouts_continue_an_image_as_transformers_does() {
    let golden = Tensors::golden("glimmer");
    let ids = Vec::from_iter(golden.ids("image.input_ids").iter().map(u32::to_string)).join(",");
    for model in [
        "glimmer",
        "glimmer/model.gguf",
        "glimmer/model.gguf --mmproj glimmer/mmproj.gguf --draft drafters/dflash2-glimmer",
    ] {
        let exact = "--quant none --kv f32 --temperature 0 --max-tokens 16 --ignore-eos";
        let line = format!("generate --model {model} {IMAGE} {exact} --prompt-ids {ids}");
        let found = blockdraft(&line).json();
        assert_eq!(found["token_ids"], json!(golden.ids("image.greedy_ids")), "{model}");
    }
}

#[test]
fn images_go_before_the_text_of_the_users_turn() {
    let line = format!("generate --model glimmer {IMAGE} {IMAGE} --temperature 0 --max-tokens 8");
    let turn = "<|start|>user<|message|><|patch|><|patch|>Hi<|eot|><|start|>assistant";
    let chat = blockdraft(&line).with("--prompt", "Hi").json();
    let bare = blockdraft("tokenize --model glimmer").with("--prompt", turn).json();
    let ids = bare["token_ids"].as_array().unwrap().iter().map(|id| id.to_string());
    let ids = Vec::from_iter(["501".to_owned()].into_iter().chain(ids));
    let spelled = blockdraft(&line).with("--prompt-ids", ids.join(",")).json();
    assert_eq!(chat["token_ids"], spelled["token_ids"]);
    // Each image is 15 patch tokens between a start and an end.
    assert_eq!(chat["prompt_tokens"], ids.len() + 2 * 16);
}

#[test]
fn bad_input_names_its_file_and_cause() {
    let image = |model: &str| format!("--model {model} {IMAGE}");
    for (flags, parts) in [
        ("--model glimmer --image glimmer/config.json".to_owned(), ["config.json", "not a PNG"]),
        ("--model glimmer --image absent.png".to_owned(), ["absent.png", "cannot read"]),
        (image("llama"), ["llama", "cannot take images"]),
        (image("llama/model.gguf --mmproj glimmer/mmproj.gguf"), ["llama", "cannot take images"]),
        (image("glimmer --mmproj qwen3/model.gguf"), ["qwen3/model.gguf", "no vision tower"]),
        (image("glimmer --raw"), ["image.png", "marks 0 place"]),
    ] {
        blockdraft(&format!("generate --prompt Hi {flags}")).fails(1, &parts);
    }
}

#[test]
fn the_tower_that_fits_is_found_among_several() {
    let folder = copy_of("glimmer");
    let names = ["model", "mmproj", "mmproj-F16", "mmproj-BF16", "mmproj-model-F16"];
    let [model, tower, f16, bf16, misfit] =
        names.map(|name| folder.path().join(format!("{name}.gguf")));
    let generate = |flags| blockdraft(&format!("generate --prompt Hi --max-tokens 1 {flags}"));
    fs::copy(&tower, &bf16).unwrap();
    fs::rename(&tower, &f16).unwrap();
    fs::copy(fixture("qwen3/model.gguf"), &misfit).unwrap();
    let (_, stderr) = generate(IMAGE).with("--model", &model).succeeds();
    assert!(stderr.contains("/mmproj-F16.gguf"), "{stderr}");
    let stderr = blockdraft("serve").with("--model", &model).listens();
    assert!(stderr.contains("/mmproj-F16.gguf"), "{stderr}");

    for file in [f16, bf16] {
        fs::remove_file(file).unwrap();
    }
    generate(IMAGE).with("--model", &model).fails(1, &["mmproj-model-F16", "no vision tower"]);
    let stderr = blockdraft("serve").with("--model", &model).listens();
    assert!(stderr.contains("serving without images"), "{stderr}");
    fs::remove_file(misfit).unwrap();
    generate(IMAGE).with("--model", &model).fails(1, &["model.gguf", "name its mmproj file"]);
}

#[test]
fn a_tower_that_cannot_load_stops_the_server_with_the_way_round() {
    let folder = copy_of("glimmer");
    let [model, tower] = ["model.gguf", "mmproj.gguf"].map(|name| folder.path().join(name));
    let sound = fs::read(&tower).unwrap();
    let mut lacking_a_tensor = sound.clone();
    let name = sound.windows(8).position(|name| name == b"v.blk.0.").unwrap();
    lacking_a_tensor[name] = b'x';
    for damaged in [&sound[..sound.len() / 2], &lacking_a_tensor] {
        fs::write(&tower, damaged).unwrap();
        blockdraft("serve --port 0")
            .with("--model", &model)
            .fails(1, &["mmproj.gguf", "--no-vision"]);
    }
    let stderr = blockdraft("serve --no-vision").with("--model", &model).listens();
    assert!(!stderr.contains("mmproj"), "{stderr}");
}

const QWEN_IMAGES: &str = "--image qwen35vision/wide.png --image qwen35vision/tall.png";

fn edit_tensors(folder: &TempDir, edit: impl FnOnce(&mut Tensors)) {
    let path = folder.path().join("model.safetensors");
    let mut tensors = Tensors::open(&path);
    edit(&mut tensors);
    tensors.save(&path);
}

/// Qwen3.5 as it is published: with its tower among its own tensors, and beside its GGUF.
fn qwen_with_tower() -> TempDir {
    let folder = copy_of("qwen35");
    for file in ["config.json", "preprocessor_config.json", "chat_template.jinja", "mmproj.gguf"] {
        fs::copy(fixture("qwen35vision").join(file), folder.path().join(file)).unwrap();
    }
    let tower = Checkpoint::open(fixture("qwen35vision")).unwrap();
    edit_tensors(&folder, |tensors| {
        for tensor in tower.tensors() {
            tensors.set(tensor.name(), tensor.shape(), &tensor.to_finite_floats().unwrap());
        }
    });
    folder
}

#[test]
fn both_layouts_of_qwen_continue_two_images_as_transformers_does() {
    let (golden, folder) = (Tensors::golden("qwen35vision"), qwen_with_tower());
    let ids = Vec::from_iter(golden.ids("input_ids").iter().map(u32::to_string)).join(",");
    let exact = "--quant none --kv f32 --temperature 0 --max-tokens 16 --ignore-eos";
    let line = format!("generate {QWEN_IMAGES} {exact} --prompt-ids {ids}");
    for model in [folder.path(), &folder.path().join("model.gguf")] {
        let found = blockdraft(&line).with("--model", model).json();
        assert_eq!(found["token_ids"], json!(golden.ids("qwen35.greedy_ids")), "{model:?}");
    }
}

#[test]
fn qwens_template_frames_each_image_and_text_cannot_pose_as_one() {
    let folder = qwen_with_tower();
    let length = |images: &str| {
        let mut command = blockdraft(&format!("generate {images} --max-tokens 1"));
        let found = command.with("--model", folder.path()).with("--prompt", "<|image_pad|>").json();
        found["prompt_tokens"].as_u64().unwrap()
    };
    assert_eq!(length(QWEN_IMAGES), length("") + (15 + 2) + (8 + 2));
}

#[test]
fn a_qwen_that_was_cut_down_for_text_still_serves_it() {
    let [towerless, partial, wordless] = [(); 3].map(|()| qwen_with_tower());
    edit_tensors(&towerless, |tensors| tensors.retain(|name| !name.contains("visual")));
    edit_tensors(&partial, |tensors| tensors.retain(|name| !name.contains("blocks.1.")));
    edit_json(&wordless.path().join("tokenizer.json"), |tokenizer| {
        tokenizer["added_tokens"][9]["content"] = "<|other|>".into();
    });
    for (folder, cause) in
        [(towerless, "no vision tower"), (partial, "blocks.1."), (wordless, "<|image_pad|>")]
    {
        let run = |line: &str| {
            let mut command = blockdraft(line);
            command.with("--model", folder.path());
            command
        };
        run("serve").listens();
        run("generate --prompt Hi --max-tokens 1").succeeds();
        run(&format!("generate --prompt Hi {QWEN_IMAGES}")).fails(1, &[cause]);
    }
}
