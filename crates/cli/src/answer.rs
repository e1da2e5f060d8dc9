//! Generating one reply, and printing it.

use std::io::{self, Write};
use std::ops::ControlFlow;

use anyhow::{Context, Result};
use blockdraft_runtime::{Engine, Error, Finish, Listener, Logprobs, Reply, Request, Scheduler};
use blockdraft_text::chat::Transcript;
use serde_json::{Value, json};

use crate::devices::placement_json;
use crate::model_args::Loaded;
use crate::output::{note, print};

/// Follows the tokens as well as the text, since those that end a channel's header have no text.
struct Printer {
    transcript: Transcript,
    is_streaming: bool,
    /// The token whose text comes next.
    token: Option<u32>,
    text: String,
    written: io::Result<()>,
    reply: Option<Result<Reply, Error>>,
}

impl Printer {
    fn write(&mut self, text: &str) {
        self.text += text;
        if self.is_streaming && self.written.is_ok() {
            let mut stdout = io::stdout();
            self.written = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush());
        }
    }
}

impl Listener for &mut Printer {
    fn on_token(&mut self, token: u32, _: Option<&Logprobs>) {
        self.token = Some(token);
    }

    fn on_text(&mut self, text: &str) -> ControlFlow<Finish> {
        let text = self.transcript.push(self.token.take(), text);
        self.write(&text);
        match self.written {
            Ok(()) => ControlFlow::Continue(()),
            Err(_) => ControlFlow::Break(Finish::Cancelled),
        }
    }

    fn on_end(&mut self, mut reply: Result<Reply, Error>) {
        if let Ok(reply) = &mut reply {
            let rest = std::mem::take(&mut self.transcript).finish(reply.finish == Finish::Length);
            self.write(&rest);
            reply.text = std::mem::take(&mut self.text);
        }
        self.reply = Some(reply);
    }
}

/// The reply, with the text that `transcript` makes of it.
fn generate(
    engine: &mut Engine,
    request: &Request,
    transcript: Transcript,
    is_streaming: bool,
) -> Result<Reply> {
    let mut printer = Printer {
        transcript,
        is_streaming,
        token: None,
        text: String::new(),
        written: Ok(()),
        reply: None,
    };
    let prepared = engine.intake().prepare(request.clone())?;
    let mut scheduler = Scheduler::new(engine);
    scheduler.submit(prepared, &mut printer)?;
    while !scheduler.is_idle() {
        scheduler.turn()?;
    }
    drop(scheduler);
    printer.written.context("cannot write to stdout")?;
    Ok(printer.reply.expect("an idle scheduler has ended every request")?)
}

/// Generates a reply and prints it: as text while it grows, or as one JSON object at the end.
pub(crate) fn answer(
    loaded: &mut Loaded,
    request: &Request,
    transcript: Transcript,
    as_json: bool,
) -> Result<Reply> {
    let reply = generate(&mut loaded.engine, request, transcript, !as_json)?;
    if as_json {
        print(reply_json(&loaded.engine, request, &reply, &loaded.drafters))?;
    } else {
        print("")?;
        for step in &reply.trace {
            let draft = &step.tree.tokens()[1..];
            note(format_args!("drafted {draft:?}, accepted {}", step.accepted));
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
        "placement": placement_json(engine.placement()),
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
