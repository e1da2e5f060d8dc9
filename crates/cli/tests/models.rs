//! `blockdraft models`, with a stand-in hub, and with folders as Ollama and LM Studio lay them out.

mod common;

use std::fs;
use std::path::Path;
use std::process::Command;

use blockdraft_testkit::fixture;
use blockdraft_testkit::hub::StandInHub;
use common::{Expect, blockdraft};
use serde_json::{Value, json};
use tempfile::TempDir;

const GENERATE: &str = "generate hi --max-tokens 4 --temperature 0";

struct Machine {
    hub: StandInHub,
    home: TempDir,
}

fn put(path: &Path, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
}

fn size_of(name: &str) -> u64 {
    fixture(name).metadata().unwrap().len()
}

impl Machine {
    fn new() -> Machine {
        let hub = StandInHub::start();
        hub.publish("tiny/folder", &[("", "llama")]);
        hub.publish(
            "tiny/gguf",
            &[
                ("m-Q4_K_M.gguf", "glimmer/model.gguf"),
                ("copy-Q5_K_M.gguf", "glimmer/model.gguf"),
                ("m-Q8_0.gguf", "llama/model.gguf"),
                ("dflash-m.gguf", "drafters/dflash2-glimmer/model.gguf"),
                ("mmproj-m.gguf", "glimmer/mmproj.gguf"),
            ],
        );
        Machine { hub, home: TempDir::new().unwrap() }
    }

    fn run(&self, line: &str) -> Command {
        let mut command = blockdraft(line);
        command.env_clear().env("CUDA_VISIBLE_DEVICES", "").env("BLOCKDRAFT_PLANNER_DIR", "off");
        command.env("HF_ENDPOINT", self.hub.endpoint()).env("HOME", self.home.path());
        command.env("OLLAMA_MODELS", self.home.path().join("ollama"));
        command
    }

    fn listed(&self, key: &str) -> Vec<Value> {
        self.run("models list").json()["models"]
            .as_array()
            .unwrap()
            .iter()
            .map(|own| own[key].clone())
            .collect()
    }

    /// `layers` are each one's kind and fixture.
    fn give_ollama(&self, place: &str, layers: &[(&str, &str)]) {
        let layer = |(kind, name): &(&str, &str)| {
            let (digest, bytes) =
                (format!("{:064x}", size_of(name)), fs::read(fixture(name)).unwrap());
            put(&self.home.path().join(format!("ollama/blobs/sha256-{digest}")), bytes);
            json!({ "mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": format!("sha256:{digest}") })
        };
        let manifest =
            json!({ "schemaVersion": 2, "layers": Vec::from_iter(layers.iter().map(layer)) });
        put(&self.home.path().join("ollama/manifests").join(place), manifest.to_string());
    }
}

#[test]
fn what_is_pulled_is_listed_runs_offline_and_can_be_removed_alone() {
    let machine = Machine::new();
    assert!(machine.listed("name").is_empty());
    for id in ["tiny/folder", "tiny/gguf:Q4_K_M", "tiny/gguf:Q5_K_M", "tiny/gguf:Q8_0"] {
        machine.run(&format!("models pull {id}")).succeeds();
    }
    let names = ["tiny/folder", "tiny/gguf:copy-Q5_K_M", "tiny/gguf:m-Q4_K_M", "tiny/gguf:m-Q8_0"];
    assert_eq!(machine.listed("name"), names);
    let files =
        ["llama/model.safetensors", "glimmer/model.gguf", "glimmer/model.gguf", "llama/model.gguf"];
    assert_eq!(machine.listed("bytes"), files.map(size_of));
    assert_eq!(
        machine.listed("drafter")[1..],
        [json!("tiny/gguf:dflash-m"), json!("tiny/gguf:dflash-m"), Value::Null]
    );
    let runs_offline = |name: &str, flags: &str| {
        machine.run(&format!("{GENERATE} -m {name} {flags}")).env("HF_HUB_OFFLINE", "1").succeeds();
    };
    names.iter().for_each(|name| runs_offline(name, ""));

    machine.run("models rm tiny/gguf").fails(1, &["no one model", names[2]]);
    machine.run("models rm tiny/gguf:Q6_K").fails(1, &["no one model"]);
    machine
        .run("models rm tiny/foldr")
        .fails(1, &["not in the cache", "did you mean tiny/folder?"]);
    // It shares its bytes with one that stays.
    assert!(machine.run("models rm tiny/gguf:Q5_K_M").succeeds().0.contains("frees 0 B"));
    assert!(
        !machine.run("models rm tiny/gguf:m-Q8_0 tiny/folder").succeeds().0.contains("frees 0 B")
    );
    assert_eq!(machine.listed("name"), [names[2]]);
    runs_offline(names[2], "--image glimmer/image.png");
    machine.run("models rm hf.co/tiny/gguf").succeeds();
    assert!(!machine.home.path().join(".cache/huggingface/hub/models--tiny--gguf").exists());
}

#[test]
fn ollamas_and_lm_studios_models_are_listed_and_run_and_never_removed() {
    let (machine, model) = (Machine::new(), ("model", "llama/model.gguf"));
    machine.give_ollama(
        "registry.ollama.ai/library/llama/latest",
        &[("license", "llama/config.json"), model],
    );
    machine.give_ollama(
        "registry.ollama.ai/ann/seer/1b",
        &[("model", "glimmer/model.gguf"), ("projector", "glimmer/mmproj.gguf")],
    );
    machine.give_ollama("hf.co/some/repo/Q8_0", &[model]);
    machine.give_ollama("registry.ollama.ai/library/odd/latest", &[("model", "quant/blocks.gguf")]);
    put(&machine.home.path().join("ollama/manifests/registry.ollama.ai/library/cut/latest"), "{");
    let (home, elsewhere) = (machine.home.path(), machine.home.path().join("big disk"));
    put(&home.join(".lmstudio/settings.json"), json!({ "downloadsFolder": elsewhere }).to_string());
    for (name, source) in [("m.gguf", "llama/model.gguf"), ("mmproj-m.gguf", "glimmer/mmproj.gguf")]
    {
        put(&elsewhere.join("owner/repo").join(name), fs::read(fixture(source)).unwrap());
    }

    let names =
        ["hf.co/some/repo:Q8_0", "ann/seer:1b", "llama:latest", "odd:latest", "owner/repo/m.gguf"];
    assert_eq!(machine.listed("name"), names);
    assert!(
        machine.listed("problem")[3].is_string() && machine.listed("bytes")[4] == size_of(model.1)
    );
    let expected = machine.run(GENERATE).with("-m", model.1).json();
    for name in [names[0], "Llama", names[2], names[4]] {
        assert_eq!(
            machine.run(GENERATE).with("-m", name).json()["token_ids"],
            expected["token_ids"],
            "{name}"
        );
        machine.run("models rm").arg(name).fails(1, &["belongs to"]);
    }
    machine.run(GENERATE).with("-m", names[1]).with("--image", "glimmer/image.png").succeeds();
    machine.run(GENERATE).with("-m", "lama:latest").fails(1, &["did you mean llama:latest?"]);
    assert_eq!(
        (machine.listed("name"), machine.hub.requests()),
        (names.map(Value::from).into(), 0)
    );
}
