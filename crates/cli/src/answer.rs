//! Generating one reply, and printing it.

use std::io;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result};
use blockdraft_runtime::{Engine, Error, Finish, Listener, Logprobs, Reply, Request, Scheduler};
use blockdraft_text::chat::{ReplyParser, Transcript};
use serde_json::{Value, json};

use crate::devices::placement_json;
use crate::gain;
use crate::model_args::Loaded;
use crate::output::{note, prefill_bar, print};
use crate::screen::Screen;

/// How a reply is shown.
#[derive(Default)]
pub(crate) struct Showing<'a> {
    /// Makes its text.
    pub(crate) transcript: Transcript,
    /// Tells its reasoning apart, to dim that on a terminal.
    pub(crate) parser: Option<ReplyParser>,
    /// Whether to print one JSON object at the end, in place of the text as it grows.
    pub(crate) as_json: bool,
    /// The reply stops once this is set.
    pub(crate) interrupted: Option<&'a AtomicBool>,
}

/// Follows the tokens as well as the text, since those that end a channel's header have no text.
struct Printer<'a> {
    transcript: Transcript,
    screen: Option<Screen>,
    interrupted: Option<&'a AtomicBool>,
    /// The token whose text comes next.
    token: Option<u32>,
    text: String,
    written: io::Result<()>,
    reply: Option<Result<Reply, Error>>,
}

impl Printer<'_> {
    fn write(&mut self, transcribed: &str, show: impl FnOnce(&mut Screen) -> io::Result<()>) {
        self.text += transcribed;
        if let (Some(screen), Ok(())) = (&mut self.screen, &self.written) {
            self.written = show(screen);
        }
    }
}

impl Listener for &mut Printer<'_> {
    fn on_token(&mut self, token: u32, _: Option<&Logprobs>) {
        self.token = Some(token);
    }

    fn on_text(&mut self, text: &str) -> ControlFlow<Finish> {
        let token = self.token.take();
        let transcribed = self.transcript.push(token, text);
        self.write(&transcribed, |screen| screen.show((token, text), &transcribed));
        match self.written {
            Ok(()) => ControlFlow::Continue(()),
            Err(_) => ControlFlow::Break(Finish::Cancelled),
        }
    }

    fn is_gone(&self) -> bool {
        self.interrupted.is_some_and(|flag| flag.load(Relaxed))
    }

    fn on_end(&mut self, mut reply: Result<Reply, Error>) {
        if let Ok(reply) = &mut reply {
            let is_cut = reply.finish != Finish::Stop;
            let rest = std::mem::take(&mut self.transcript).finish(is_cut);
            self.write(&rest, |screen| screen.finish(is_cut, &rest));
            reply.text = std::mem::take(&mut self.text);
        }
        self.reply = Some(reply);
    }
}

/// The reply, with the text that the transcript makes of it.
fn generate(engine: &mut Engine, request: &Request, showing: Showing<'_>) -> Result<Reply> {
    let Showing { transcript, parser, as_json, interrupted } = showing;
    let mut printer = Printer {
        transcript,
        screen: (!as_json).then(|| Screen::new(parser)),
        interrupted,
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

/// Generates a reply, and prints it with its figures.
pub(crate) fn answer(
    loaded: &mut Loaded,
    request: &Request,
    showing: Showing<'_>,
) -> Result<Reply> {
    let as_json = showing.as_json;
    let reply = generate(&mut loaded.engine, request, showing)?;
    if reply.finish == Finish::Cancelled {
        // Replacing the bar clears it, if the prompt was left unfinished.
        loaded.engine.on_prefill(prefill_bar());
    }
    if as_json {
        print(reply_json(&loaded.engine, request, &reply, &loaded.drafters))?;
    } else {
        print("")?;
        for step in &reply.trace {
            let draft = &step.tree.tokens()[1..];
            note(format_args!("drafted {draft:?}, accepted {}", step.accepted));
        }
    }
    let gain = gain::of(loaded, &reply);
    if let Some(advice) = gain::advice(loaded, request, gain).filter(|_| !loaded.has_advised) {
        note(format_args!("hint: {advice}"));
        loaded.has_advised = true;
    }
    note(format_args!(
        "{} tokens, {:.1} tokens/s, τ {:.2}, draft {:.2} ms, verify {:.2} ms{}",
        reply.tokens.len(),
        reply.decode_rate(),
        reply.tau(),
        reply.draft_ms(),
        reply.verify_ms(),
        gain::verdict(gain)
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
