//! Speed and accuracy beside llama.cpp.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{json_from, number, output_of, root, target_dir};

/// Rows in a pass, and where `bench cost` reports its time.
const PASSES: [(usize, &str); 3] =
    [(1, "/verify_ms/1"), (8, "/verify_ms/8"), (128, "/prefill_ms/128")];

#[derive(clap::Args)]
struct Peer {
    /// A folder made by third_party/build-llama-cpp.sh [default: target/llama-cpp, built on first use]
    #[arg(long, value_name = "FOLDER", env = "BLOCKDRAFT_LLAMA_CPP")]
    llama_cpp: Option<PathBuf>,
    /// GGUF files to use in place of that folder's SmolLM2-360M.
    #[arg(long, value_name = "FILE")]
    model: Vec<PathBuf>,
    #[arg(long, default_value = "2")]
    threads: String,
    /// Our instruction set. Give a --llama-cpp that was built for the same [default: the fastest]
    #[arg(long)]
    isa: Option<String>,
}

#[derive(clap::Args)]
pub(crate) struct SpeedArgs {
    #[command(flatten)]
    peer: Peer,
    /// Interleaved pairs of runs.
    #[arg(long, default_value = "15")]
    pairs: NonZeroUsize,
    /// Time passes over this text, as a mixture of experts needs [default: unrelated tokens]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(crate) struct AccuracyArgs {
    #[command(flatten)]
    peer: Peer,
    /// The text to score, of 1,024 tokens or more [default: LICENSE-APACHE]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
}

impl Peer {
    fn isa_flag(&self) -> Option<String> {
        self.isa.as_ref().map(|isa| format!("--isa={isa}"))
    }

    /// The folder of llama.cpp's programs, and the models.
    fn prepare(&self, sh: &Shell, formats: &[&str]) -> Result<(PathBuf, Vec<PathBuf>)> {
        let folder = self
            .llama_cpp
            .clone()
            .map_or_else(|| target_dir(sh).map(|target| target.join("llama-cpp")), Ok)?;
        let usual: Vec<_> = formats
            .iter()
            .map(|format| folder.join(format!("SmolLM2-360M-{format}.gguf")))
            .collect();
        if self.llama_cpp.is_none() && !usual.iter().all(|model| model.exists()) {
            let script = root().join("third_party/build-llama-cpp.sh");
            cmd!(sh, "{script} {folder}").run()?;
        }
        Ok((folder.join("bin"), if self.model.is_empty() { usual } else { self.model.clone() }))
    }
}

fn name_of(model: &Path) -> String {
    model.file_stem().unwrap_or_default().display().to_string()
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Builds the program that does for a text what llama-bench does for random tokens.
fn build_passes(sh: &Shell, bin: &Path) -> Result<PathBuf> {
    let (source, program) = (root().join("benches/llama_passes.c"), bin.join("llama_passes"));
    let headers = bin.with_file_name("source");
    cmd!(
        sh,
        "cc -O2 -Wno-deprecated-declarations {source} -o {program} -I{headers}/include -I{headers}/ggml/include -L{bin} -lllama -Wl,-rpath,$ORIGIN"
    )
    .run()?;
    Ok(program)
}

pub(crate) fn compare_speed(sh: &Shell, program: &Path, args: &SpeedArgs) -> Result<()> {
    let ((bin, models), threads) = (args.peer.prepare(sh, &["Q8_0", "Q4_0"])?, &args.peer.threads);
    let on_text = args.text.as_ref().map(|text| build_passes(sh, &bin).map(|own| (own, text)));
    let on_text = on_text.transpose()?;
    println!(
        "| model | rows | llama.cpp, ms | blockdraft, ms | ratio | lowest | highest |\n|---|---|---|---|---|---|---|"
    );
    for model in &models {
        let mut pairs = [const { Vec::new() }; PASSES.len()];
        for _ in 0..args.pairs.get() {
            let theirs = json_from(match &on_text {
                Some((passes, text)) => cmd!(sh, "{passes} {model} {text} {threads}"),
                None => cmd!(
                    sh,
                    "{bin}/llama-bench -m {model} -t {threads} -p 1,8,128 -n 0 -d 256 -fa on,off -lm none -r 3 -o json"
                ),
            })?;
            let text = args.text.iter().map(|own| format!("--prompt-file={}", own.display()));
            let isa = args.peer.isa_flag();
            let ours = json_from(cmd!(
                sh,
                "{program} bench cost --model {model} --device cpu {isa...} {text...} --threads {threads} --widths 1,8 --prefill 128 --depth 256 --repeats 3 --json"
            ))?;
            for ((rows, pointer), pairs) in PASSES.into_iter().zip(&mut pairs) {
                // The peer gets the faster of its two attention settings.
                let settings =
                    theirs.as_array().into_iter().flatten().filter(|test| test["n_prompt"] == rows);
                let times = settings.filter_map(|test| {
                    Some(
                        median(test["samples_ns"].as_array()?.iter().filter_map(|ns| ns.as_f64()))
                            / 1e6,
                    )
                });
                pairs.push((
                    times.reduce(f64::min).context("llama-bench reported no time")?,
                    number(&ours, pointer)?,
                ));
            }
        }
        for ((rows, _), pairs) in PASSES.into_iter().zip(pairs) {
            let ratios = || pairs.iter().map(|(theirs, ours)| theirs / ours);
            let (theirs, ours) =
                (median(pairs.iter().map(|pair| pair.0)), median(pairs.iter().map(|pair| pair.1)));
            let (lowest, highest) =
                (ratios().fold(f64::MAX, f64::min), ratios().fold(0.0, f64::max));
            println!(
                "| {} | {rows} | {theirs:.1} | {ours:.1} | {:.2} | {lowest:.2} | {highest:.2} |",
                name_of(model),
                median(ratios())
            );
        }
    }
    Ok(())
}

pub(crate) fn compare_accuracy(sh: &Shell, program: &Path, args: &AccuracyArgs) -> Result<()> {
    let ((bin, models), threads) =
        (args.peer.prepare(sh, &["Q8_0", "Q4_0", "Q4_K_M"])?, &args.peer.threads);
    let (text, mut worst) =
        (args.text.clone().unwrap_or_else(|| root().join("LICENSE-APACHE")), 0.0_f64);
    println!(
        "| model | tokens scored | llama.cpp | blockdraft | difference |\n|---|---|---|---|---|"
    );
    for model in &models {
        let log = output_of(cmd!(
            sh,
            "{bin}/llama-perplexity -m {model} -t {threads} -f {text} -c 512 -b 512 --no-escape"
        ))?;
        let log = String::from_utf8_lossy(&[log.stdout, log.stderr].concat()).into_owned();
        let after = |label: &str| -> Result<f64> {
            let value = log
                .split_once(label)
                .and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
            value.with_context(|| format!("no `{label}` in:\n{log}"))
        };
        // llama.cpp takes whole pieces only, and scores what follows the middle token of each.
        let (theirs, tokens) = (
            after("Final estimate: PPL =")?,
            (512.0 * after("calculating perplexity over")?).to_string(),
        );
        let isa = args.peer.isa_flag();
        let ours = json_from(cmd!(
            sh,
            "{program} perplexity --model {model} {isa...} --threads {threads} --prompt-file {text} --context 512 --unscored 257 --max-tokens {tokens} --json"
        ))?;
        let (scored, ours) = (number(&ours, "/tokens")?, number(&ours, "/perplexity")?);
        let percent = 100.0 * (ours / theirs - 1.0);
        println!("| {} | {scored} | {theirs:.4} | {ours:.4} | {percent:+.2}% |", name_of(model));
        worst = worst.max(percent.abs());
    }
    ensure!(
        worst <= 1.0,
        "perplexity differs from llama.cpp's by {worst:.2}%, which is more than 1%"
    );
    Ok(())
}
