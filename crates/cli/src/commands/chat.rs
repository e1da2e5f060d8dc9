//! `blockdraft chat`

use std::io::{self, BufRead, IsTerminal, Write};

use anyhow::{Context, Result};
use blockdraft_runtime::{Error, Message};

use crate::input::chat_prompt;
use crate::model_args::ModelArgs;
use crate::output::{answer, note};
use crate::request_args::RequestArgs;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A system message to start the conversation with.
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Print one JSON object for each reply, in place of its text.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    request: RequestArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let (mut loaded, mut request) = args.request.prepare(|| args.model.load())?;
    let opening = Vec::from_iter(args.system.map(|system| Message::new("system", system)));
    let (mut messages, interactive) = (opening.clone(), io::stdin().is_terminal());
    if interactive {
        note("Type a message. /clear starts again, and /exit or Ctrl-D ends.");
    }
    let mut lines = io::stdin().lock().lines();
    loop {
        if interactive {
            let _ = write!(io::stderr(), "> ");
        }
        let Some(line) = lines.next().transpose().context("cannot read standard input")? else {
            return Ok(());
        };
        match line.trim() {
            "" => {}
            "/exit" | "/quit" => return Ok(()),
            "/clear" => messages.clone_from(&opening),
            _ => {
                messages.push(Message::new("user", line));
                request.prompt = chat_prompt(&loaded.engine, &messages)?;
                match answer(&mut loaded.engine, &request, &loaded.drafters, args.json) {
                    Ok(reply) => messages.push(Message::new("assistant", reply.text)),
                    Err(error)
                        if interactive
                            && matches!(error.downcast_ref(), Some(Error::ContextFull { .. })) =>
                    {
                        note(format_args!("error: {error}; /clear starts again"));
                        messages.pop();
                    }
                    Err(error) => return Err(error),
                }
            }
        }
    }
}
