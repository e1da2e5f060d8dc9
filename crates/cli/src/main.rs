//! The `blockdraft` command.

mod answer;
mod cache_args;
mod capacity_args;
mod commands;
mod devices;
mod drafters;
mod gain;
mod hub;
mod input;
mod log;
mod model_args;
mod output;
mod piped;
mod request_args;
mod screen;
mod suggest;
mod vision;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use commands::{bench, chat, fit, generate, inspect, models, perplexity, serve, tokenize};

/// Lossless speculative decoding: the same tokens as plain decoding, sooner.
#[derive(Parser)]
#[command(name = "blockdraft", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Answer one prompt.
    Generate(generate::Args),
    /// Hold a conversation. /help lists its commands.
    Chat(chat::Args),
    /// Serve OpenAI's and Anthropic's APIs, and a chat page. The reply flags set the defaults.
    Serve(serve::Args),
    /// Start the server, and a coding agent that uses it. It takes the flags of serve.
    #[cfg(unix)]
    Launch(commands::launch::Args),
    /// List the models on this machine, download one, or remove one.
    Models(models::Args),
    /// Print the token ids of raw text.
    Tokenize(tokenize::Args),
    /// Describe a checkpoint: its architecture, tensors, types and sizes.
    Inspect(inspect::Args),
    /// Measure how well a model predicts a text.
    Perplexity(perplexity::Args),
    /// Itemise the memory that a model would take, without loading it.
    Fit(fit::Args),
    /// Compare drafters with plain decoding on this machine. Each --draft is a contender, and replies
    /// have up to 128 tokens by default.
    Bench(Box<bench::Args>),
    /// Print a script that has a shell complete commands and flags.
    Completions {
        /// The shell.
        shell: clap_complete::Shell,
    },
    /// The engine's part in `cargo xtask train`.
    #[command(hide = true)]
    Teach(commands::teach::Args),
}

/// A mistake in the command line that the parser cannot see. It exits with status 2, as those do.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "blockdraft", &mut script);
    output::print(String::from_utf8(script)?)
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Generate(args) => generate::run(args),
        Command::Chat(args) => chat::run(args),
        Command::Serve(args) => serve::run(args),
        #[cfg(unix)]
        Command::Launch(args) => match commands::launch::run(args) {
            Ok(status) => return status,
            Err(error) => Err(error),
        },
        Command::Models(args) => models::run(args),
        Command::Completions { shell } => print_completions(shell),
        Command::Tokenize(args) => tokenize::run(args),
        Command::Inspect(args) => inspect::run(args),
        Command::Perplexity(args) => perplexity::run(args),
        Command::Fit(args) => fit::run(args),
        Command::Bench(args) => bench::run(*args),
        Command::Teach(args) => commands::teach::run(args),
    };
    match result {
        Err(error) if !output::is_closed_pipe(&error) => {
            let message = format!("{error:#}");
            let meant = suggest::after(&message).map(|meant| format!("; did you mean {meant}?"));
            output::note(format_args!("error: {message}{}", meant.unwrap_or_default()));
            ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
        }
        _ => ExitCode::SUCCESS,
    }
}
