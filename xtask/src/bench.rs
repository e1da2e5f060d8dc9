//! `cargo xtask bench`

use anyhow::Result;
use xshell::Shell;

use crate::{build, peer};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(crate) struct Args {
    #[command(subcommand)]
    other: Option<Other>,
    #[command(flatten)]
    speed: peer::SpeedArgs,
}

#[derive(clap::Subcommand)]
enum Other {
    /// Compare perplexity with llama.cpp's on the same files.
    Accuracy(peer::AccuracyArgs),
}

pub(crate) fn run(sh: &Shell, args: Args) -> Result<()> {
    let program = build(sh)?;
    match args.other {
        None => peer::compare_speed(sh, &program, &args.speed),
        Some(Other::Accuracy(args)) => peer::compare_accuracy(sh, &program, &args),
    }
}
