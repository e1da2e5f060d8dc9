//! The default model, which these tests download. `cargo xtask ci --full` runs them.

mod common;

use common::{Expect, blockdraft};
use serde_json::{Value, json};

/// Prompts with the greedy replies of transformers in float32.
fn cases() -> Vec<Value> {
    let file: Value = serde_json::from_str(include_str!("transformers_replies.json")).unwrap();
    file["cases"].as_array().unwrap().clone()
}

fn generate(case: &Value, flags: &str) -> Value {
    blockdraft(&format!("generate --max-tokens 96 {flags}"))
        .with("--prompt", case["prompt"].as_str().unwrap())
        .json()
}

#[test]
#[ignore = "downloads a model"]
fn unquantized_output_is_transformers() {
    for case in cases() {
        let reply = generate(&case, "--quant none --kv f32");
        for key in ["prompt_tokens", "token_ids", "text"] {
            assert_eq!(reply[key], case[key], "{}", case["prompt"]);
        }
    }
}

#[test]
#[ignore = "downloads a model"]
fn the_bundled_drafter_is_chosen_and_changes_no_token() {
    let settings = [
        "",
        "--quant q4_0 --kv q8_0",
        "--temperature 0.8 --top-p 0.9 --seed 7 --repetition-penalty 1.1",
    ];
    for (case, settings) in cases().iter().zip(settings.iter().cycle()) {
        let plain = generate(case, &format!("{settings} --draft none"));
        for speculation in
            ["", "--shape chain --width 8 --threads 1", "--shape tree --width 24 --threads 3"]
        {
            let reply = generate(case, &format!("{settings} {speculation}"));
            assert_eq!(
                reply["token_ids"], plain["token_ids"],
                "{} {settings} {speculation}",
                case["prompt"]
            );
            assert_eq!(reply["speculation"]["drafters"], json!(["bundled", "lookup"]));
            assert!(reply["speculation"]["tau"].as_f64() > Some(1.0));
        }
    }
}
