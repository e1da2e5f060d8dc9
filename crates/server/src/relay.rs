//! Carries one reply from the engine's thread to its connection.
//!
//! The channel has no bound, so a reader that stalls holds up nobody. The context bounds the reply.

use std::ops::ControlFlow;
use std::sync::Arc;

use blockdraft_runtime::{Error, Finish, Listener, Logprobs, Reply, Source};
use blockdraft_text::Scanner;
use blockdraft_text::chat::{Piece, ReplyParser};
use blockdraft_verify::SamplingError;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use crate::error::{ApiError, Result};
use crate::lines::LineLimits;
use crate::record::Recorder;
use crate::state::State;

/// What one pass has added to a reply, or with logprobs or sources one token.
#[derive(Default)]
pub(crate) struct Update {
    pub(crate) choice: usize,
    pub(crate) tokens: Vec<u32>,
    pub(crate) pieces: Vec<Piece>,
    pub(crate) logprobs: Option<(u32, Logprobs)>,
    pub(crate) progress: Option<Progress>,
    /// Who gave its one token, if that was asked for.
    pub(crate) source: Option<&'static str>,
    /// The prompt's tokens that have been read, and all of them, while there are more to read.
    pub(crate) prompt: Option<[usize; 2]>,
    pub(crate) end: Option<End>,
}

#[derive(Clone, Copy, serde::Serialize)]
pub(crate) struct Progress {
    /// The tokens of the last pass.
    run: usize,
    tokens: usize,
    tau: f64,
    tokens_per_second: f64,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Cause {
    EndToken,
    Stop(String),
    Calls,
    Length,
}

pub(crate) struct End {
    pub(crate) cause: Cause,
    pub(crate) reply: Reply,
    pub(crate) reasoning_tokens: usize,
}

/// How to read a reply's text.
#[derive(Clone, Default)]
pub(crate) struct Reading {
    /// None takes it all as the answer.
    pub(crate) parser: Option<ReplyParser>,
    /// They apply to the answer alone, so that none can cut reasoning or a call short.
    pub(crate) stops: Vec<String>,
    /// Besides the model's own.
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) lines: LineLimits,
    pub(crate) one_call: bool,
    pub(crate) is_streamed: bool,
    /// Whether to tell how much of the prompt has been read.
    pub(crate) tells_prompt: bool,
    /// Whether to tell each token's source.
    pub(crate) tells_sources: bool,
    /// Whether the reply is written only so that its prompt is read.
    pub(crate) is_discarded: bool,
}

type Held = (Option<OwnedSemaphorePermit>, Arc<OwnedSemaphorePermit>);

pub(crate) struct Relay {
    state: Arc<State>,
    sender: UnboundedSender<Result<Update>>,
    /// Its place in the queue, and the room for its request's images.
    held: Option<Held>,
    reading: Reading,
    recorder: Recorder,
    scanner: Scanner,
    choice: usize,
    unsent: Vec<Update>,
    /// The token whose text comes next.
    token: Option<u32>,
    /// Who guessed the token that comes next.
    guess: Option<Source>,
    tokens: usize,
    /// Those before this pass.
    reported: usize,
    reasoning_tokens: usize,
    has_called: bool,
    /// Set if the text itself has ended the reply.
    cause: Option<Cause>,
}

impl Relay {
    pub(crate) fn new(
        state: Arc<State>,
        (sender, choice): (UnboundedSender<Result<Update>>, usize),
        held: Held,
        reading: Reading,
        recorder: Recorder,
    ) -> Self {
        Relay {
            state,
            sender,
            held: Some(held),
            reading,
            recorder,
            scanner: Scanner::default(),
            choice,
            unsent: Vec::new(),
            token: None,
            guess: None,
            tokens: 0,
            reported: 0,
            reasoning_tokens: 0,
            has_called: false,
            cause: None,
        }
    }

    fn update(&mut self) -> &mut Update {
        if self.unsent.is_empty() {
            self.unsent.push(Update::default());
        }
        let last = self.unsent.len() - 1;
        &mut self.unsent[last]
    }

    fn add(&mut self, piece: Piece) {
        match (self.update().pieces.last_mut(), &piece) {
            (_, Piece::Answer(text)) if text.is_empty() => {}
            (Some(Piece::Answer(last)), Piece::Answer(text))
            | (Some(Piece::Reasoning(last)), Piece::Reasoning(text))
            | (Some(Piece::Arguments(last)), Piece::Arguments(text)) => *last += text,
            _ => self.update().pieces.push(piece),
        }
    }

    fn release_held(&mut self) {
        let held = self.scanner.take_rest();
        self.add(Piece::Answer(held));
    }

    fn end_by(&mut self, cause: Cause) {
        if self.cause.is_none() {
            self.release_held();
            self.cause = Some(cause);
        }
    }

    fn take(&mut self, pieces: Vec<Piece>) {
        for piece in pieces {
            match &piece {
                _ if self.cause.is_some() => return,
                Piece::Answer(text) => {
                    let end = self.reading.lines.end_in(text);
                    self.scanner.push(&text[..end.unwrap_or(text.len())]);
                    let (text, stop) = self.scanner.take_until(&self.reading.stops);
                    self.cause = stop.map(|index| Cause::Stop(self.reading.stops[index].clone()));
                    self.add(Piece::Answer(text));
                    if end.is_some() {
                        self.end_by(Cause::Length);
                    }
                    continue;
                }
                Piece::Reasoning(_) => self.reasoning_tokens = self.tokens,
                Piece::CallEnd if self.reading.one_call => self.cause = Some(Cause::Calls),
                Piece::CallEnd => self.has_called = true,
                Piece::Call(_) | Piece::Arguments(_) => {}
            }
            self.release_held();
            self.add(piece);
        }
    }

    fn note_progress(&mut self, reply: &Reply) {
        let (run, tokens) =
            (self.tokens - std::mem::replace(&mut self.reported, self.tokens), self.tokens);
        self.update().progress = Some(Progress {
            run,
            tokens,
            tau: reply.tau(),
            tokens_per_second: reply.decode_rate(),
        });
    }

    fn send(&mut self) {
        for update in self.unsent.drain(..) {
            let _ = self.sender.send(Ok(Update { choice: self.choice, ..update }));
        }
    }
}

fn name_of(source: Option<Source>) -> &'static str {
    match source {
        None => "target",
        Some(Source::Lookup) => "lookup",
        Some(Source::Both) => "both",
        Some(Source::Grammar) => "grammar",
        Some(_) => "drafter",
    }
}

impl Listener for Relay {
    fn on_prompt(&mut self, read: usize, total: usize) {
        if self.reading.tells_prompt {
            self.update().prompt = Some([read, total]);
            self.send();
        }
    }

    fn on_guess(&mut self, source: Source) {
        self.guess = Some(source);
    }

    fn on_token(&mut self, token: u32, logprobs: Option<&Logprobs>) {
        if self.reading.is_discarded {
            return;
        }
        (self.token, self.tokens) = (Some(token), self.tokens + 1);
        let source = Some(name_of(self.guess.take())).filter(|_| self.reading.tells_sources);
        if logprobs.is_some() || source.is_some() {
            let logprobs = logprobs.map(|own| (token, own.clone()));
            self.unsent.push(Update { logprobs, source, ..Update::default() });
        }
        self.update().tokens.push(token);
        if self.reading.end_tokens.contains(&token) {
            self.end_by(Cause::EndToken);
        }
    }

    fn on_text(&mut self, text: &str) -> ControlFlow<Finish> {
        let mut pieces = Vec::new();
        match &mut self.reading.parser {
            _ if self.reading.is_discarded => {}
            Some(parser) => parser.push(self.token.take(), text, &mut pieces),
            None => pieces.push(Piece::Answer(text.to_owned())),
        }
        self.take(pieces);
        if self.cause.is_some() {
            ControlFlow::Break(Finish::Stop)
        } else {
            ControlFlow::Continue(())
        }
    }

    fn on_pass(&mut self, so_far: &Reply) {
        if self.reading.is_streamed {
            self.note_progress(so_far);
            self.send();
        }
    }

    fn is_gone(&self) -> bool {
        self.sender.is_closed()
    }

    fn on_end(&mut self, reply: std::result::Result<Reply, Error>) {
        // A client may send its next request the moment that it hears of the end.
        self.held = None;
        let reply = match reply {
            Ok(mut reply) if self.reading.is_discarded => {
                (reply.tokens, reply.finish) = (Vec::new(), Finish::Length);
                reply
            }
            Ok(reply) => reply,
            // The request's own grammar has proved too hard.
            Err(Error::Text(error)) => return drop(self.sender.send(Err(error.into()))),
            Err(Error::Sampling(SamplingError::AllBanned { .. })) => {
                let cause = "`logit_bias` bans every token that could come next";
                return drop(self.sender.send(Err(ApiError::invalid(cause))));
            }
            Err(error) => {
                // A failed pass is reported once, and not for each of its requests.
                if !matches!(error, Error::Aborted { .. }) {
                    (self.state.settings.on_error)(&error);
                }
                return drop(self.sender.send(Err(ApiError::internal(error))));
            }
        };
        self.state.metrics.record_reply(&reply);
        let (is_cut, mut pieces) = (reply.finish != Finish::Stop, Vec::new());
        self.reading
            .parser
            .take()
            .into_iter()
            .for_each(|parser| parser.finish(is_cut, &mut pieces));
        self.take(pieces);
        if self.cause.is_none() {
            self.release_held();
        }
        let cause = self.cause.take().unwrap_or(match (is_cut, self.has_called) {
            (true, _) => Cause::Length,
            (false, true) => Cause::Calls,
            (false, false) => Cause::EndToken,
        });
        self.note_progress(&reply);
        let end = End { cause, reply, reasoning_tokens: self.reasoning_tokens };
        self.recorder.replied(self.choice, &end);
        self.update().end = Some(end);
        self.send();
    }
}
