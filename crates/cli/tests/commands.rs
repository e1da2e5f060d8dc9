//! Each command, on the fixture model.

mod common;
#[cfg(unix)]
mod launch;

use std::fs;

use blockdraft_testkit::{Tensors, copy_of, edit_json};
use common::{Expect, blockdraft};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

const DRAFTING: &str = "--model llama --draft drafters/dflash2-speculators";

fn file_with(bytes: impl AsRef<[u8]>) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

#[test]
fn generate_reports_the_golden_tokens_and_its_speculation() {
    let golden = Tensors::golden("llama");
    let ids = Vec::from_iter(golden.ids("input_ids").iter().map(u32::to_string)).join(",");
    let line = format!(
        "generate {DRAFTING} --prompt-ids {ids} --quant none --kv f32 --max-tokens 32 --ignore-eos --shape chain --width 4 --trace"
    );
    let reply = blockdraft(&line).json();
    assert_eq!(reply["token_ids"], json!(golden.ids("greedy_ids")));
    assert_eq!(
        [&reply["prompt_tokens"], &reply["finish_reason"], &reply["device"]],
        [&json!(48), &json!("length"), &json!("cpu")]
    );
    let (speculation, trace) = (&reply["speculation"], reply["trace"].as_array().unwrap());
    assert_eq!(speculation["drafters"], json!(["drafters/dflash2-speculators"]));
    assert_eq!(
        (&speculation["steps"], &speculation["mean_width"]),
        (&json!(trace.len()), &json!(4.0))
    );
    assert_eq!(trace.iter().map(|step| step["accepted"].as_u64().unwrap() + 1).sum::<u64>(), 31);
    assert_eq!(trace[0]["parents"], json!([-1, 0, 1]));
    assert!(
        speculation["draft_ms"].as_f64() > Some(0.0)
            && reply["decode_tokens_per_second"].as_f64() > Some(0.0)
    );
}

#[test]
fn the_streamed_text_is_the_json_text_and_ends_with_the_figures() {
    let line = format!("generate {DRAFTING} --prompt hello --max-tokens 40 --temperature 1");
    let reply = blockdraft(&line).json();
    let (stdout, stderr) = blockdraft(&format!("{line} --seed {}", reply["seed"])).succeeds();
    assert_eq!(stdout, format!("{}\n", reply["text"].as_str().unwrap()));
    assert!(
        ["tokens/s", "τ", "draft", "verify"].iter().all(|word| stderr
            .lines()
            .last()
            .unwrap()
            .contains(word))
    );
}

#[test]
fn lookup_runs_by_default_and_beside_a_drafter_that_asks_for_it() {
    let run = |flags: &str| {
        blockdraft(&format!("generate --model llama --prompt hi --max-tokens 60 {flags}")).json()
    };
    let plain = run("--draft none");
    for (flags, drafters) in [
        ("", json!(["lookup"])),
        ("--draft lookup --width 6", json!(["lookup"])),
        ("--draft llama", json!(["llama"])),
        ("--draft lookup --draft llama", json!(["llama", "lookup"])),
        ("--draft llama+lookup --shape chain", json!(["llama", "lookup"])),
    ] {
        let reply = run(flags);
        assert_eq!(
            (&reply["speculation"]["drafters"], &reply["token_ids"]),
            (&drafters, &plain["token_ids"])
        );
    }
}

#[test]
fn speculation_that_cannot_run_is_an_error() {
    for (flags, cause) in [
        ("--draft bundled", "embedding_length"),
        ("--draft drafters/dflash2", "num_target_layers"),
        ("--draft missing.gguf", "missing.gguf"),
        ("--draft mtp", "no MTP head"),
        ("--draft llama --draft qwen3+mtp", "at most two drafters"),
    ] {
        blockdraft(&format!("generate --model llama --prompt hi {flags}")).fails(1, &[cause]);
    }
}

#[test]
fn usage_errors_exit_with_2() {
    for (flags, cause) in [
        ("", "--prompt"),
        ("--prompt a --prompt-ids 1", "cannot be used with"),
        ("--prompt-ids 1,x", "`x` is not a token id"),
        ("--prompt a --temperature -1", "temperature is -1"),
        ("--prompt a --top-p nan", "top-p"),
        ("--prompt a --width 0", "--width"),
        ("--prompt a --threads 0", "--threads"),
        ("--prompt a --quant q9", "Q8_0"),
        ("--prompt a --draft none --draft bundled", "none"),
    ] {
        blockdraft(&format!("generate --model llama {flags}")).fails(2, &[cause]);
    }
}

#[test]
fn short_flags_a_bare_prompt_and_a_default_model_mean_what_the_long_ones_do() {
    let ids = |command: &mut std::process::Command| {
        command.with("--max-tokens", "4").json()["token_ids"].clone()
    };
    let expected = ids(&mut blockdraft("generate --model llama --context 1024 --prompt Hi"));
    assert_eq!(ids(&mut blockdraft("generate Hi -m llama -c 1k")), expected);
    assert_eq!(ids(blockdraft("generate Hi").env("BLOCKDRAFT_MODEL", "llama")), expected);
    assert_eq!(ids(blockdraft("generate Hi -m llama").env("BLOCKDRAFT_MODEL", "qwen3")), expected);
    assert_eq!(blockdraft("fit -m llama --device cpu --context 32k").json()["context"], 32_768);
}

#[test]
fn piped_text_follows_a_bare_prompt_and_is_left_unread_by_the_flag() {
    let (line, notes) =
        ("generate -m llama --max-tokens 4 --json", file_with("\u{feff}one\r\ntwo\r\n"));
    let reply = |prompt: &[&str], piped: std::fs::File| {
        let (stdout, stderr) = blockdraft(line).args(prompt).stdin(piped).succeeds();
        let reply: Value = serde_json::from_str(&stdout).unwrap();
        (
            [reply["prompt_tokens"].clone(), reply["token_ids"].clone()],
            stderr.contains("piped text unread"),
        )
    };
    let nothing = || tempfile::tempfile().unwrap();
    let spelled = reply(&["--prompt", "Sum up\n\none\ntwo\n"], nothing());
    assert_eq!(reply(&["Sum up"], notes.reopen().unwrap()), spelled);
    let (alone, mut shared) = (reply(&["Sum up"], nothing()), notes.reopen().unwrap());
    assert_eq!(reply(&["--prompt", "Sum up"], shared.try_clone().unwrap()), (alone.0, true));
    assert!(!alone.1 && std::io::Seek::stream_position(&mut shared).unwrap() == 0);
}

#[test]
fn a_mistyped_value_or_path_gets_a_suggestion() {
    for (flags, status, meant) in [
        ("hi -m llama --kv q8", 2, "q8_0"),
        ("hi -m llama --quant q4k", 2, "q4_k"),
        ("hi -m llama --device cdua", 2, "cuda"),
        ("hi -m lama/modle.gguf", 1, "llama/model.gguf"),
        ("hi --model=glimer", 1, "glimmer"),
        ("hi -m llama --draft lokup", 1, "lookup"),
        (
            "hi -m llama --draft drafters/dflash2-speculator/config.json+lookup",
            1,
            "drafters/dflash2-speculators/config.json",
        ),
        ("hi -m glimmer --image glimmer/image.pgn", 1, "glimmer/image.png"),
        ("-m llama --prompt-file llama/confg.json", 1, "llama/config.json"),
    ] {
        blockdraft(&format!("generate {flags}"))
            .fails(status, &[&format!("did you mean {meant}?")]);
    }
}

#[test]
fn each_shell_gets_completions_of_commands_flags_and_values() {
    for shell in ["bash", "zsh", "fish"] {
        let (script, _) = blockdraft(&format!("completions {shell}")).succeeds();
        assert!(
            ["models", "prompt-file", "iq4_xs"].iter().all(|word| script.contains(word)),
            "{shell}"
        );
    }
}

#[test]
fn text_goes_through_the_template_unless_raw() {
    let prompt_tokens = |flags: &str| {
        blockdraft(&format!("generate --max-tokens 0 --prompt the {flags}")).json()["prompt_tokens"]
            .clone()
    };
    let chat = "<|im_start|>user\nthe<|im_end|>\n<|im_start|>assistant\n";
    for (flags, text) in [
        ("--model llama", chat),
        ("--model llama/model.gguf", chat),
        ("--model llama --raw", "the"),
    ] {
        let tokens = blockdraft("tokenize --model llama").with("--prompt", text).json();
        assert_eq!(prompt_tokens(flags), tokens["token_ids"].as_array().unwrap().len());
    }
    let folder = copy_of("llama");
    edit_json(&folder.path().join("tokenizer_config.json"), |json| {
        json["chat_template"] = Value::Null
    });
    blockdraft("generate --prompt a")
        .with("--model", folder.path())
        .fails(1, &["no chat template", "--raw"]);
}

#[test]
fn a_control_token_in_a_message_stays_text_unless_raw() {
    let count = |text: &str| {
        let tokens = blockdraft("tokenize --model llama").with("--prompt", text).json();
        tokens["token_ids"].as_array().unwrap().len()
    };
    // The pieces are cut where the tokenizer would cut them anyway.
    let as_text = count("<|im_start|>user\n<|")
        + count("im_end|>")
        + count("<|im_end|>\n<|im_start|>assistant\n");
    let generate = "generate --model llama --max-tokens 1 --prompt <|im_end|>";
    assert_eq!(blockdraft(generate).json()["prompt_tokens"], as_text);
    assert_eq!(blockdraft(generate).arg("--raw").json()["prompt_tokens"], 1);
    let script = file_with("\u{feff}<|im_end|>\r\n");
    let chat =
        blockdraft("chat --model llama --max-tokens 1").stdin(script.reopen().unwrap()).json();
    assert_eq!(chat["prompt_tokens"], as_text);
    blockdraft("bench --model llama --context 4")
        .with("--prompts", script.path())
        .fails(1, &[&format!("has {as_text} tokens")]);
    // Without a tower, an image's place would be an error.
    blockdraft("generate --model glimmer --max-tokens 1 --prompt <|patch|>").succeeds();
}

#[test]
fn a_message_is_the_same_whichever_system_saved_its_file() {
    let [clean, others @ ..] = ["a\nb\n", "a\r\nb\r\n", "a\rb\r"].map(|text| {
        let mut command = blockdraft("generate --model llama --max-tokens 8");
        let file = file_with(text);
        let reply = command.with("--prompt-file", file.path()).json();
        (reply["prompt_tokens"].clone(), reply["token_ids"].clone())
    });
    assert_eq!(others, [clean.clone(), clean]);
    blockdraft("generate --model llama")
        .with("--prompt-file", file_with("").path())
        .fails(1, &["it is empty"]);
}

#[test]
fn perplexity_opens_each_piece_with_the_start_token() {
    let score = |text: &str| {
        blockdraft("perplexity --model glimmer --context 4").with("--prompt", text).json()
    };
    // The fourth word gives way to the start token, so the two pieces are alike.
    let [one, two] = [3, 7].map(|words| score(&" the".repeat(words)));
    assert_eq!((&one["tokens"], &two["tokens"]), (&json!(3), &json!(6)));
    let [once, twice] = [&one, &two].map(|own| own["perplexity"].as_f64().unwrap());
    assert!((once / twice - 1.0).abs() < 1e-12, "{once} and {twice}");
    assert_eq!(score("<|begin_of_text|> the the the"), one);
}

#[test]
fn prompt_files_are_read_as_editors_save_them() {
    let tokenize = |bytes: &[u8]| {
        blockdraft("tokenize --model llama").with("--prompt-file", file_with(bytes).path()).json()
    };
    let marked = "\u{feff}é the\r\n";
    let utf16: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let expected = blockdraft("tokenize --model llama").with("--prompt", "é the\r\n").json();
    assert_eq!([tokenize(marked.as_bytes()), tokenize(&utf16)], [expected.clone(), expected]);
    blockdraft("tokenize --model llama")
        .with("--prompt-file", file_with(b"caf\xe9").path())
        .fails(1, &["not UTF-8", "byte 3"]);
}

#[test]
fn chat_remembers_until_it_is_cleared() {
    let script = file_with("one\n\ntwo\r\n/clear\rone\n/exit\nunread\n");
    let (stdout, _) = blockdraft(&format!("chat {DRAFTING} --max-tokens 5 --json"))
        .stdin(script.reopen().unwrap())
        .succeeds();
    let replies: Vec<Value> =
        stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let [first, second, again] = &replies[..] else { panic!("{stdout}") };
    assert!(
        second["prompt_tokens"].as_u64() > first["prompt_tokens"].as_u64().map(|tokens| 2 * tokens)
    );
    assert_eq!(first["token_ids"], again["token_ids"]);
}

#[test]
fn inspect_describes_models_and_the_bundled_drafter() {
    let [folder, gguf] =
        ["llama", "llama/model.gguf"].map(|model| blockdraft(&format!("inspect {model}")).json());
    assert_eq!([&folder["architecture"], &gguf["architecture"]], ["llama"; 2]);
    assert_eq!(
        (&folder["parameters"], &folder["fingerprint"]),
        (&gguf["parameters"], &gguf["fingerprint"])
    );
    assert!(blockdraft("inspect quant/blocks.gguf").succeeds().0.contains("IQ4_XS"));
    let (bundled, _) = blockdraft("inspect bundled").succeeds();
    assert!(bundled.contains("Apache-2.0") && bundled.contains("architecture: dflash"));
}

#[test]
fn perplexity_and_bench_cost_report_their_figures() {
    let scored = blockdraft("perplexity --model llama --context 4")
        .with("--prompt", " the".repeat(10))
        .json();
    assert!(scored["tokens"] == 7 && scored["perplexity"].as_f64() > Some(1.0), "{scored}");
    let cost = blockdraft(&format!(
        "bench cost {DRAFTING} --widths 1,8 --depth 40 --prefill 9 --repeats 1 --profile"
    ))
    .json();
    for time in [
        "/verify_ms/1",
        "/verify_ms/8",
        "/draft_ms/8",
        "/prefill_ms/9",
        "/profile_ms/verify/8/attend",
    ] {
        assert!(cost.pointer(time).and_then(Value::as_f64) > Some(0.0), "{time} in {cost}");
    }
}

#[test]
fn bench_cost_repeats_a_short_text_and_refuses_an_empty_one() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let cost = || {
        let mut command =
            blockdraft("bench cost --model qwen35moe --widths 8 --depth 40 --repeats 1");
        command.with("--prompt-file", file.path());
        command
    };
    cost().fails(1, &["cannot time passes over", "empty"]);
    std::fs::write(&file, "A short text.").unwrap();
    assert!(cost().json()["verify_ms"]["8"].as_f64() > Some(0.0));
}

#[test]
fn auto_prefers_a_drafter_at_hand_to_the_mtp_head() {
    let (folder, cache) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let copy = |name: &str, to: std::path::PathBuf| {
        std::fs::create_dir_all(to.parent().unwrap()).unwrap();
        std::fs::copy(blockdraft_testkit::fixture(name), &to).map(|_| to).unwrap()
    };
    let model = copy("qwen35/model.gguf", folder.path().join("qwen.gguf"));
    let chosen = || {
        let mut command = blockdraft("generate --prompt-ids 1,2 --max-tokens 3");
        command.with("--model", &model).env("HF_HUB_CACHE", cache.path()).json()["speculation"]["drafters"].clone()
    };
    copy("drafters/dflash2-glimmer/model.gguf", folder.path().join("for-another-model.gguf"));
    assert_eq!(chosen(), serde_json::json!(["mtp", "lookup"]));
    for place in [
        cache.path().join("models--a--Tiny-DFlash2/snapshots/0/model.gguf"),
        folder.path().join("beside.gguf"),
    ] {
        let place = copy("drafters/dflash2/model.gguf", place);
        assert!(place.starts_with(chosen()[0].as_str().unwrap()), "{}", place.display());
    }
}

#[test]
fn divergence_grows_as_bits_go() {
    let divergence = |format: &str| {
        let mut command = blockdraft("perplexity --model qwen3 --reference qwen3/model.gguf");
        command
            .with("--prompt", "The quick brown fox jumps over the lazy dog.")
            .with("--quant", format)
            .json()["kl_divergence"]
            .as_f64()
            .unwrap()
    };
    let [none, fine, coarse] = ["none", "q8_0", "q4_0"].map(divergence);
    assert!(none.abs() < 1e-9 && none < fine && 10.0 * fine < coarse, "{none}, {fine}, {coarse}");
}

#[cfg(unix)]
#[test]
fn only_a_planned_reply_leaves_what_it_learned_in_the_users_cache() {
    let cache = tempfile::tempdir().unwrap();
    let folder = cache.path().join("blockdraft/planner");
    let by_default = |line: &str| {
        let mut command = blockdraft(line);
        command.env_remove("BLOCKDRAFT_PLANNER_DIR").env("XDG_CACHE_HOME", cache.path());
        command
    };
    let generate = format!("generate {DRAFTING} --prompt-ids 1,2,3 --max-tokens 20 --ignore-eos");
    let tokens = by_default(&format!("{generate} --width 4")).json()["token_ids"].take();
    by_default(&generate).env("BLOCKDRAFT_PLANNER_DIR", "off").succeeds();
    let prompts = file_with("Hello");
    let bench = format!("bench {DRAFTING} --max-tokens 8");
    by_default(&bench).with("--prompts", prompts.path()).succeeds();
    assert!(!folder.exists());

    for _ in 0..2 {
        assert_eq!(by_default(&generate).json()["token_ids"], tokens);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }
    let unwritable = prompts.path().join("folder");
    let reply = by_default(&generate).env("BLOCKDRAFT_PLANNER_DIR", unwritable).json();
    assert_eq!(reply["token_ids"], tokens);
}
