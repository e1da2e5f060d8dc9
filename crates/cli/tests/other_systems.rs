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

/// As [`blockdraft`], on one of those.
fn on(system: &str, line: &str) -> Command {
    let programs = std::env::var("BLOCKDRAFT_PROGRAMS").expect("run `cargo xtask systems`");
    let words = serde_json::from_str::<Value>(&programs).unwrap()[system].take();
    let words: Vec<String> = serde_json::from_value(words).unwrap();
    common::started_by(&words, line)
}

fn prompt_of(golden: &Tensors) -> String {
    Vec::from_iter(golden.ids("input_ids").iter().map(u32::to_string)).join(",")
}

#[test]
fn every_fixture_gives_its_golden_tokens() {
    let folders = fixture("")
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let models = Vec::from_iter(folders.filter(|name| fixture(name).join("config.json").exists()));
    assert!(models.len() > 10);
    for model in models {
        let golden = Tensors::golden(&model);
        let (prompt, tokens) = (prompt_of(&golden), golden.ids("greedy_ids"));
        let flags = format!(
            "--quant none --kv f32 --temperature 0 --ignore-eos --max-tokens {}",
            tokens.len()
        );
        for system in ARM.into_iter().chain([WINDOWS]) {
            let reply =
                on(system, &format!("generate -m {model} --prompt-ids {prompt} {flags}")).json();
            assert_eq!(reply["token_ids"], json!(tokens), "{model} on {system}");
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
