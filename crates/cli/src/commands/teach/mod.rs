//! `blockdraft teach`: the engine's part in `cargo xtask train`. The trainer in `train/` is its only
//! caller, and the two change together.

mod export;
mod jobs;
mod shard;

use std::path::PathBuf;

use anyhow::Result;

use crate::model_args::{ModelArgs, within};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    task: Task,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(clap::Subcommand)]
enum Task {
    /// Print the target's sizes, once it is known to load with the drafter.
    Describe,
    /// Print the conversations in files of prompts.
    Prompts { files: Vec<PathBuf> },
    /// Write the target's embedding, output head and vocabulary.
    Target { out: PathBuf },
    /// Write a drafter's tensors as floats, with its settings.
    Drafter { name: String, out: PathBuf },
    /// Answer the jobs on standard input, a line of JSON each, and store the hidden states.
    Record {
        #[arg(long, value_parser = within(1, 1024))]
        batch: usize,
    },
    /// Count the tokens and verify passes of the jobs on standard input.
    Measure {
        #[arg(long, value_parser = within(1, 1024))]
        batch: usize,
    },
}

pub(crate) fn run(Args { task, model }: Args) -> Result<()> {
    match task {
        Task::Describe => export::describe(&model),
        Task::Prompts { files } => export::prompts(&files),
        Task::Target { out } => export::target(&model.open()?.target, &out),
        Task::Drafter { name, out } => export::drafter(&name, &out),
        Task::Record { batch } => jobs::record(&model, batch),
        Task::Measure { batch } => jobs::measure(&model, batch),
    }
}
