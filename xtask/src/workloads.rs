//! Speculative against plain decoding on files of prompts: the same tokens, τ and speed.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::{json_from, number};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A folder of .jsonl files, with one {"prompt": ...} on each line.
    #[arg(long, value_name = "FOLDER", env = "BLOCKDRAFT_PROMPTS")]
    prompts: PathBuf,
    /// Use every Nth prompt.
    #[arg(long, value_name = "N", default_value = "1")]
    every: NonZeroUsize,
    /// Flags of `blockdraft generate` for every run, the plain ones too.
    #[arg(
        long,
        value_name = "FLAGS",
        allow_hyphen_values = true,
        default_value = "--max-tokens 128"
    )]
    common: String,
    /// Flags for one way of speculating. Repeatable.
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true, default_values = ["", "--shape chain --width 8"])]
    setting: Vec<String>,
}

impl Args {
    /// Sampled, and with another shape and thread count than the plain runs have.
    pub(crate) fn for_checking(prompts: PathBuf) -> Args {
        let common = "--max-tokens 64 --temperature 0.7 --top-p 0.95 --seed 1".to_owned();
        Args {
            prompts,
            every: NonZeroUsize::MIN,
            common,
            setting: vec!["--shape tree --width 7 --threads 3".to_owned()],
        }
    }
}

/// Sums over a workload's replies.
#[derive(Clone, Default)]
struct Totals {
    tokens: f64,
    seconds: f64,
    steps: f64,
    draft_ms: f64,
    verify_ms: f64,
}

impl Totals {
    fn add(&mut self, reply: &Value) -> Result<()> {
        let steps = number(reply, "/speculation/steps")?;
        if steps > 0.0 {
            let tokens = steps * number(reply, "/speculation/tau")?;
            self.tokens += tokens;
            self.seconds += tokens / number(reply, "/decode_tokens_per_second")?;
            self.steps += steps;
            self.draft_ms += steps * number(reply, "/speculation/draft_ms")?;
            self.verify_ms += steps * number(reply, "/speculation/verify_ms")?;
        }
        Ok(())
    }
}

pub(crate) fn compare(sh: &Shell, program: &Path, args: &Args) -> Result<()> {
    let mut files = sh.read_dir(&args.prompts)?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "jsonl"));
    ensure!(!files.is_empty(), "{} holds no .jsonl files", args.prompts.display());
    let settings =
        Vec::from_iter(["--draft none"].into_iter().chain(args.setting.iter().map(String::as_str)));
    println!(
        "| workload | setting | tokens/s | against plain | τ | draft, ms | verify, ms |\n|---|---|---|---|---|---|---|"
    );
    for file in files {
        let (lines, mut totals) = (sh.read_file(&file)?, vec![Totals::default(); settings.len()]);
        for (index, line) in lines
            .lines()
            .enumerate()
            .filter(|(_, line)| !line.trim().is_empty())
            .step_by(args.every.get())
        {
            let place = format!("{}, line {}", file.display(), index + 1);
            let entry: Value = serde_json::from_str(line).with_context(|| place.clone())?;
            let (prompt, mut plain) =
                (entry["prompt"].as_str().with_context(|| format!("{place} has no prompt"))?, None);
            for (setting, totals) in settings.iter().zip(&mut totals) {
                let flags = args.common.split_whitespace().chain(setting.split_whitespace());
                let reply =
                    json_from(cmd!(sh, "{program} generate --json --prompt {prompt} {flags...}"))?;
                let expected = plain.get_or_insert_with(|| reply["token_ids"].clone());
                ensure!(reply["token_ids"] == *expected, "{place}: `{setting}` changed the tokens");
                totals.add(&reply)?;
            }
        }
        let (workload, plain_rate) =
            (file.file_stem().unwrap_or_default().display(), totals[0].tokens / totals[0].seconds);
        for (setting, Totals { tokens, seconds, steps, draft_ms, verify_ms }) in
            settings.iter().zip(totals)
        {
            let (setting, rate) =
                (if setting.is_empty() { "default" } else { setting }, tokens / seconds);
            let (tau, draft, verify) = (tokens / steps, draft_ms / steps, verify_ms / steps);
            println!(
                "| {workload} | {setting} | {rate:.0} | {:.2} | {tau:.2} | {draft:.1} | {verify:.1} |",
                rate / plain_rate
            );
        }
    }
    println!("Every reply had the tokens of plain decoding.");
    Ok(())
}
