//! `cargo xtask bench`

use anyhow::Result;
use xshell::Shell;

use crate::{build, cycles, peer};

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
    /// Estimate the cycles of the ARM kernels, and of llama.cpp's, with QEMU and llvm-mca.
    Cycles(cycles::Args),
}

pub(crate) fn run(sh: &Shell, args: Args) -> Result<()> {
    match args.other {
        None => peer::compare_speed(sh, &build(sh)?, &args.speed),
        Some(Other::Accuracy(args)) => peer::compare_accuracy(sh, &build(sh)?, &args),
        Some(Other::Cycles(args)) => cycles::run(sh, &args),
    }
}
