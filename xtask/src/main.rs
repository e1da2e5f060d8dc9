//! Development tasks: `cargo xtask --help`.

mod agents;
mod bench;
mod ci;
mod clients;
mod cross;
mod cycles;
mod dist;
mod gpu_check;
mod layers;
mod package;
mod peer;
mod peer_source;
mod ptx;
mod python;
mod refit;
mod report;
mod synth;
mod systems;
mod train;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Parser;
use serde_json::Value;
use sha2::{Digest, Sha256};
use xshell::{Cmd, Shell, cmd};

#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Build the optimised program.
    Build,
    /// Check formatting, lints, docs and the dependency rules, and run the tests.
    Ci(ci::Args),
    /// Package the crates, and use them from outside the checkout, as packages and through git.
    Package,
    /// Test the builds for ARM and Windows on emulators, and check the one for macOS.
    Systems,
    /// Pack the program, with a checksum, for each target that can be built here.
    Dist(dist::Args),
    /// Compile the CUDA kernels to the PTX that the program embeds, and check it with the assembler.
    Ptx(ptx::Args),
    /// Build one executable that checks and times the CUDA backend on a real card.
    GpuCheck(gpu_check::Args),
    /// Measure speed and accuracy. With no subcommand, compares speed with llama.cpp.
    Bench(bench::Args),
    /// Fit the planner's starting values to a model on this machine.
    Refit(refit::Args),
    /// Write a GGUF of a real model's shape, with random weights.
    Synth(synth::Args),
    /// Train a DFlash2 drafter for a model.
    #[command(disable_help_flag = true)]
    Train(train::Args),
    /// Show the time in each operation. Takes the flags of `blockdraft bench cost`.
    Profile {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        flags: Vec<String>,
    },
}

fn main() -> Result<()> {
    let (task, sh) = (Task::parse(), Shell::new()?);
    match task {
        Task::Build => build(&sh).map(|program| println!("{}", program.display())),
        Task::Ci(args) => ci::run(&sh, args),
        Task::Package => package::run(&sh),
        Task::Systems => systems::run(&sh),
        Task::Dist(args) => dist::run(&sh, &args),
        Task::Ptx(args) => ptx::run(&sh, &args),
        Task::GpuCheck(args) => gpu_check::run(&sh, args),
        Task::Bench(args) => bench::run(&sh, args),
        Task::Refit(args) => refit::run(&sh, args),
        Task::Synth(args) => synth::run(&args),
        Task::Train(args) => train::run(&sh, &args),
        Task::Profile { flags } => {
            let program = build(&sh)?;
            // The default model has a drafter, whose passes belong in a profile.
            let draft = if flags.iter().any(|flag| flag.starts_with("--draft")) {
                &[][..]
            } else {
                &["--draft", "auto"]
            };
            Ok(cmd!(sh, "{program} bench cost --profile {draft...} {flags...}").run()?)
        }
    }
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

fn metadata(sh: &Shell) -> Result<Value> {
    let _root = sh.push_dir(root());
    json_from(cmd!(sh, "cargo metadata --format-version 1 --no-deps"))
}

fn target_dir(sh: &Shell) -> Result<PathBuf> {
    Ok(metadata(sh)?["target_directory"].as_str().context("cargo gave no target directory")?.into())
}

/// Builds the program, and returns its path.
fn build(sh: &Shell) -> Result<PathBuf> {
    let _root = sh.push_dir(root());
    cmd!(sh, "cargo build --release").run()?;
    Ok(target_dir(sh)?.join("release").join(format!("blockdraft{}", std::env::consts::EXE_SUFFIX)))
}

/// What a command prints, showing its stderr only if it fails.
fn output_of(command: Cmd<'_>) -> Result<std::process::Output> {
    let (line, output) = (command.to_string(), command.ignore_status().output()?);
    anyhow::ensure!(
        output.status.success(),
        "`{line}` failed:\n{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(output)
}

fn json_from(command: Cmd<'_>) -> Result<Value> {
    Ok(serde_json::from_slice(&output_of(command)?.stdout)?)
}

fn number(json: &Value, pointer: &str) -> Result<f64> {
    json.pointer(pointer).and_then(Value::as_f64).with_context(|| format!("no {pointer} in {json}"))
}

fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Runs both to their ends. The second has a thread and a shell of its own.
fn beside(
    first: impl FnOnce() -> Result<()>,
    second: impl FnOnce(&Shell) -> Result<()> + Send,
) -> Result<()> {
    std::thread::scope(|scope| {
        let second = scope.spawn(|| second(&Shell::new()?));
        first().and(second.join().expect("a check has panicked"))
    })
}
