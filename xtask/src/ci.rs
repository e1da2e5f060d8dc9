//! `cargo xtask ci`

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::report::Report;
use crate::{
    agents, beside, build, clients, gpu_check, layers, metadata, package, ptx, root, systems, train,
};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Add the slow checks, which download the default model, NVIDIA's compiler and four coding agents,
    /// and need the tools of `cargo xtask systems`.
    #[arg(long)]
    full: bool,
    /// With --full: a folder of prompt files, on all of which speculation must change no token.
    #[arg(long, value_name = "FOLDER", env = "BLOCKDRAFT_PROMPTS")]
    prompts: Option<PathBuf>,
}

pub(crate) fn run(sh: &Shell, args: Args) -> Result<()> {
    let prompts = args.prompts.map(|folder| sh.current_dir().join(folder));
    sh.change_dir(root());
    layers::check(sh, &metadata(sh)?)?;
    ptx::check_fresh(sh)?;
    cmd!(sh, "cargo fmt --all --check").run()?;

    // Python's part is mostly waiting, for downloads and for servers, so it runs beside Rust's.
    beside(
        || {
            cmd!(sh, "cargo clippy --workspace --all-features --all-targets -- -D warnings")
                .run()?;
            Ok(cmd!(sh, "cargo test --workspace --all-features --no-run").run()?)
        },
        |sh| clients::environment(sh).and_then(|_| train::environment(sh, "check")).map(drop),
    )?;
    let mut report = Report::default();
    beside(
        // Each crate's example is also its doctest.
        || Ok(cmd!(sh, "cargo test --workspace --all-features").run()?),
        |sh| clients::check(sh, &mut report).and_then(|()| train::check(sh, &mut report)),
    )?;
    drop(report);
    if args.full { run_slow_checks(sh, prompts) } else { Ok(()) }
}

fn run_slow_checks(sh: &Shell, prompts: Option<PathBuf>) -> Result<()> {
    cmd!(sh, "cargo doc --workspace --all-features --no-deps")
        .env("RUSTDOCFLAGS", "-D warnings")
        .run()?;
    cmd!(sh, "cargo clippy --package blockdraft-runtime --no-default-features -- -D warnings")
        .run()?;
    clients::check_outside(sh)?;
    train::check_peers(sh)?;
    agents::check(sh)?;
    systems::run(sh)?;
    // After all that runs the tests' program, which `cargo install` takes out of the target folder.
    package::run(sh)?;
    ptx::run(sh, &ptx::Args::for_checking())?;
    gpu_check::build(sh)?;
    cmd!(sh, "cargo test --workspace --all-features --tests -- --ignored --test-threads 1")
        .run()?;
    match prompts {
        Some(folder) => {
            let program = build(sh)?;
            let sampled = "--max-tokens 64 --temperature 0.7 --top-p 0.95 --seed 1".split(' ');
            cmd!(sh, "{program} bench --prompts {folder} --draft auto {sampled...}").run()?;
        }
        None => eprintln!("skipped the prompt files: no --prompts folder was given"),
    }
    Ok(())
}
