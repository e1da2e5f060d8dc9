//! The program built for ARM and for Windows, on emulators. `cargo xtask systems` builds those and runs this.

mod common;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use blockdraft_testkit::hub::{Fault, StandInHub};
use blockdraft_testkit::{DRAFTERS, Tensors, fixture};
use common::{Expect, blockdraft};
use serde_json::{Value, json};

const ARM: [&str; 2] = ["neon", "neon-i8mm"];
const WINDOWS: &str = "windows";
const TOWER: &str = "qwen35vision";

/// As [`blockdraft`], on one of those.
fn on(system: &str, line: &str) -> Command {
    let programs = std::env::var("BLOCKDRAFT_PROGRAMS").expect("run `cargo xtask systems`");
    let words = serde_json::from_str::<Value>(&programs).unwrap()[system].take();
    let words: Vec<String> = serde_json::from_value(words).unwrap();
    common::started_by(&words, line)
}

/// The usual tests hold this machine to each fixture's golden values.
#[test]
fn every_fixture_gives_the_tokens_of_this_machine() {
    let prompt_of = |name: &str| {
        let ids = Tensors::golden(name).ids("input_ids");
        format!("--prompt-ids {}", Vec::from_iter(ids.iter().map(u32::to_string)).join(","))
    };
    let names =
        fixture("").read_dir().unwrap().map(|own| own.unwrap().file_name().into_string().unwrap());
    let is_model = |name: &String| name != TOWER && fixture(name).join("config.json").exists();
    let mut runs = Vec::from_iter(
        names.filter(is_model).map(|model| format!("-m {model} {}", prompt_of(&model))),
    );
    assert!(runs.len() >= 15, "{runs:?}");
    runs.push("Describe -m glimmer --image glimmer/image.png".to_owned());
    let images =
        format!("--mmproj {TOWER}/mmproj.gguf --image {TOWER}/wide.png --image {TOWER}/tall.png");
    runs.push(format!("-m qwen35/model.gguf {images} {}", prompt_of(TOWER)));
    for run in runs {
        let line = format!(
            "generate {run} --quant none --kv f32 --temperature 0 --ignore-eos --max-tokens 16"
        );
        let expected = blockdraft(&line).json()["token_ids"].take();
        for system in ARM.into_iter().chain([WINDOWS]) {
            assert_eq!(on(system, &line).json()["token_ids"], expected, "{run} on {system}");
        }
    }
}

#[test]
fn arms_paths_give_the_scalar_tokens_with_every_drafter() {
    for (drafter, model) in DRAFTERS {
        let line = format!(
            "generate -m {model} --prompt-ids 5,6,7 --quant q4_0 --max-tokens 8 --temperature 1 --seed 1"
        );
        let plain = blockdraft(&format!("{line} --draft none --isa scalar")).json();
        for isa in ARM {
            let reply =
                on(isa, &format!("{line} --draft {drafter} --shape tree --width 7 --isa {isa}"))
                    .json();
            assert_eq!(reply["token_ids"], plain["token_ids"], "{drafter} on {isa}");
        }
    }
    on("neon", "generate Hi -m llama --isa neon-i8mm").fails(2, &["it can run scalar, neon"]);
}

#[test]
fn the_readmes_command_gives_smollm2s_tokens_on_arm() {
    let replies: Value = serde_json::from_str(include_str!("transformers_replies.json")).unwrap();
    let (case, length) = (&replies["cases"][0], 24);
    let tokens = |mut command: Command| {
        command.arg(case["prompt"].as_str().unwrap()).with("--max-tokens", length.to_string());
        command.json()["token_ids"].take()
    };
    let expected = json!(case["token_ids"].as_array().unwrap()[..length]);
    assert_eq!(tokens(on(ARM[0], "generate --draft none --quant none --kv f32")), expected);
    let quantized = tokens(blockdraft("generate --draft none --isa scalar"));
    assert_eq!(tokens(on(ARM[0], "generate --draft none")), quantized);
    for isa in ARM {
        assert_eq!(tokens(on(isa, "generate")), quantized, "{isa}");
    }
}

#[test]
fn windows_downloads_generates_and_removes() {
    let (hub, home) = (StandInHub::start(), tempfile::TempDir::with_prefix("Größe 日本 ").unwrap());
    hub.publish(
        "tiny/gguf",
        &[("a-Q8_0.gguf", "llama/model.gguf"), ("a-F16.gguf", "qwen3/model.gguf")],
    );
    let run = |line: &str| {
        let mut command = on(WINDOWS, line);
        command
            .env("HF_ENDPOINT", hub.endpoint())
            .env("HF_HUB_CACHE", home.path())
            .env("LANG", "C.UTF-8");
        command
    };
    let generate = "generate café☕ --max-tokens 8 --temperature 0";
    run("fit -m tiny/gguf:Q8_0").succeeds();
    hub.fail(&[Fault::Cut(1000)]);
    let (text, _) = run(&format!("{generate} -m tiny/gguf:Q8_0")).succeeds();
    assert_eq!(text, blockdraft(&format!("{generate} -m llama/model.gguf")).succeeds().0);

    run("models pull tiny/gguf:F16").succeeds();
    assert_eq!(run("models list").json()["models"].as_array().unwrap().len(), 2);
    let blobs = || home.path().join("models--tiny--gguf/blobs").read_dir().unwrap().count();
    let before = blobs();
    run("models rm tiny/gguf:F16").succeeds();
    assert_eq!(blobs(), before - 1);
}

#[test]
fn windows_serves() {
    let mut server = on(WINDOWS, "serve -m llama --port 0").stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(server.stderr.take().unwrap()).lines().map(Result::unwrap);
    let address = log.find_map(|line| Some(line.split_once("listening on http://")?.1.to_owned()));
    let body = json!({"prompt": "café", "max_tokens": 8, "temperature": 0}).to_string();
    let mut reply = String::new();
    let asked = TcpStream::connect(address.unwrap()).and_then(|mut client| {
        let headers = format!("Content-Type: application/json\r\nContent-Length: {}", body.len());
        write!(
            client,
            "POST /v1/completions HTTP/1.0\r\nHost: localhost\r\n{headers}\r\n\r\n{body}"
        )?;
        client.read_to_string(&mut reply)
    });
    // Wine makes Ctrl-C of it.
    Command::new("kill").args(["-INT", &server.id().to_string()]).succeeds();
    assert!(server.wait().unwrap().success() && asked.is_ok());
    let reply: Value = serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap();
    let expected = blockdraft("generate café -m llama --raw --max-tokens 8 --temperature 0").json();
    assert_eq!(reply["choices"][0]["text"], expected["text"]);
}
