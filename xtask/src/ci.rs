//! `cargo xtask ci`

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{build, layers, metadata, root, workloads};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Add the slow checks, which download the default model.
    #[arg(long)]
    full: bool,
    /// With --full: a folder of .jsonl prompt files, on all of which speculation must change no token.
    #[arg(long, value_name = "FOLDER", env = "BLOCKDRAFT_PROMPTS")]
    prompts: Option<PathBuf>,
}

pub(crate) fn run(sh: &Shell, args: Args) -> Result<()> {
    let prompts = args.prompts.map(|folder| sh.current_dir().join(folder));
    sh.change_dir(root());
    layers::check(sh, &metadata(sh)?)?;
    cmd!(sh, "cargo fmt --all --check").run()?;
    cmd!(sh, "cargo clippy --workspace --all-targets -- -D warnings").run()?;
    cmd!(sh, "cargo doc --workspace --no-deps").env("RUSTDOCFLAGS", "-D warnings").run()?;
    // Each crate's example is also its doctest, so this runs them.
    cmd!(sh, "cargo test --workspace").run()?;
    if args.full {
        cmd!(sh, "cargo test --workspace --tests -- --ignored --test-threads 1").run()?;
        match prompts {
            Some(folder) => {
                workloads::compare(sh, &build(sh)?, &workloads::Args::for_checking(folder))?
            }
            None => eprintln!("skipped the prompt files: no --prompts folder was given"),
        }
    }
    Ok(())
}
