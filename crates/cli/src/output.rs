//! Results go to stdout, and everything else to stderr. Neither panics if its reader has gone.

use std::fmt::Display;
use std::io::{self, Write};
use std::ops::ControlFlow;

use anyhow::{Context, Result};
use blockdraft_runtime::{Engine, Finish, Reply, Request};
use serde_json::{Value, json};

pub(crate) fn print(line: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{line}").context("cannot write to stdout")
}

pub(crate) fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// A reader such as `head` that has seen enough is no failure.
pub(crate) fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

pub(crate) fn size(bytes: usize) -> impl Display {
    indicatif::BinaryBytes(bytes as u64)
}

/// Shows how much of a prompt has been read, on a terminal and once that has taken a while.
pub(crate) fn prefill_bar() -> impl FnMut(usize, usize) + Send {
    let style = indicatif::ProgressStyle::with_template(
        "reading the prompt {wide_bar} {pos}/{len} tokens, {eta} left",
    );
    let (style, mut bar) = (style.expect("the template is valid"), None::<indicatif::ProgressBar>);
    move |done, total| {
        if done == total {
            bar.take().inspect(|bar| bar.finish_and_clear());
        } else if let Some(bar) = &bar {
            if bar.elapsed().as_millis() > 300 {
                bar.set_position(done as u64);
            }
        } else {
            bar = Some(indicatif::ProgressBar::new(total as u64).with_style(style.clone()));
        }
    }
}

/// Generates a reply and prints it: as text while it grows, or as one JSON object at the end.
pub(crate) fn answer(
    engine: &mut Engine,
    request: &Request,
    drafters: &[String],
    as_json: bool,
) -> Result<Reply> {
    let reply;
    if as_json {
        reply = engine.generate(request)?;
        print(reply_json(engine, request, &reply, drafters))?;
    } else {
        let (mut stdout, mut written) = (io::stdout(), Ok(()));
        reply = engine.stream(request, |text| {
            written = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush());
            if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        written.context("cannot write to stdout")?;
        print("")?;
        for step in &reply.trace {
            note(format_args!(
                "drafted {:?}, accepted {}",
                &step.tree.tokens()[1..],
                step.accepted
            ));
        }
    }
    note(format_args!(
        "{} tokens, {:.1} tokens/s, τ {:.2}, draft {:.2} ms, verify {:.2} ms",
        reply.tokens.len(),
        reply.decode_rate(),
        reply.tau(),
        reply.draft_ms(),
        reply.verify_ms()
    ));
    Ok(reply)
}

fn reply_json(engine: &Engine, request: &Request, reply: &Reply, drafters: &[String]) -> Value {
    let mut object = json!({
        "text": reply.text,
        "token_ids": reply.tokens,
        "prompt_tokens": request.prompt.len(),
        "finish_reason": if reply.finish == Finish::Length { "length" } else { "stop" },
        "seed": request.sampling.seed,
        "device": engine.device().name(),
        "kernel_launches": reply.kernel_launches,
        "prefill_tokens_per_second": reply.prefill_rate(),
        "decode_tokens_per_second": reply.decode_rate(),
        "speculation": reply.speculation_json(drafters),
    });
    if request.trace {
        let steps = reply.trace.iter().map(|step| {
            // Indices into `draft`, which leaves out the anchor.
            let parents = (1..step.tree.width()).filter_map(|node| step.tree.parent(node)).map(|parent| parent as i64 - 1);
            json!({ "draft": step.tree.tokens()[1..], "parents": Vec::from_iter(parents), "accepted": step.accepted })
        });
        object["trace"] = steps.collect();
    }
    object
}
