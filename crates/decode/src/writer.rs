//! A reply as it grows, and the rules that end it.

use std::ops::ControlFlow;

use blockdraft_text::TextStream;
use blockdraft_verify::Source;

use crate::error::Result;
use crate::{Error, Finish, Logprobs, Reply};

/// Follows one request in a [`Scheduler`](crate::Scheduler). Every other request waits while it runs.
pub trait Listener {
    /// So many of the prompt's tokens have been read or were cached, and there are more.
    fn on_prompt(&mut self, _read: usize, _total: usize) {}
    /// The next token had been guessed, by this source. Any other is the target's own.
    fn on_guess(&mut self, _source: Source) {}
    /// A token has been chosen. Its text comes next, unless it is an end token.
    fn on_token(&mut self, _token: u32, _logprobs: Option<&Logprobs>) {}
    /// Text that is now certain, which may be empty. Breaking ends the reply at the last token.
    fn on_text(&mut self, _text: &str) -> ControlFlow<Finish> {
        ControlFlow::Continue(())
    }
    /// A pass has given all its tokens, and the reply goes on.
    fn on_pass(&mut self, _so_far: &Reply) {}
    /// Whether the reply is no longer wanted. It is asked before every pass.
    fn is_gone(&self) -> bool {
        false
    }
    /// The last call.
    fn on_end(&mut self, reply: Result<Reply>);
}

/// Takes tokens one at a time, however many a step yields, so that a reply ends at the same token
/// with or without a drafter.
pub(crate) struct Writer<'a> {
    pub(crate) reply: Reply,
    pub(crate) listener: Box<dyn Listener + 'a>,
    stream: TextStream,
    end_tokens: Vec<u32>,
    limit: usize,
    end: Option<Result<Finish>>,
}

impl<'a> Writer<'a> {
    pub(crate) fn new(
        stream: TextStream,
        end_tokens: Vec<u32>,
        limit: usize,
        listener: Box<dyn Listener + 'a>,
    ) -> Self {
        let end = (limit == 0).then_some(Ok(Finish::Length));
        Writer { reply: Reply::default(), listener, stream, end_tokens, limit, end }
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.end.is_some()
    }

    /// The tokens that it may still take.
    pub(crate) fn room(&self) -> usize {
        self.limit - self.reply.tokens.len()
    }

    pub(crate) fn fail(&mut self, error: Error) {
        self.end = Some(Err(error));
    }

    pub(crate) fn push(&mut self, token: u32, logprobs: Option<Logprobs>) {
        self.listener.on_token(token, logprobs.as_ref());
        self.reply.tokens.push(token);
        self.reply.logprobs.extend(logprobs);
        self.end = self.write(token).map(Ok);
    }

    fn write(&mut self, token: u32) -> Option<Finish> {
        if self.end_tokens.contains(&token) {
            return Some(Finish::Stop);
        }
        let text = self.stream.push(token);
        self.reply.text += &text;
        match self.listener.on_text(&text) {
            ControlFlow::Break(finish) => Some(finish),
            _ if self.stream.stopped() => Some(Finish::Stop),
            _ => (self.room() == 0).then_some(Finish::Length),
        }
    }

    pub(crate) fn end_pass(&mut self) {
        if !self.has_ended() {
            self.listener.on_pass(&self.reply);
        }
    }

    /// Hands the reply to its listener. One that has not ended counts as cancelled.
    pub(crate) fn close(mut self) {
        let reply = self.end.unwrap_or(Ok(Finish::Cancelled)).map(|finish| {
            let rest = self.stream.finish();
            if !rest.is_empty() && finish != Finish::Cancelled {
                let _ = self.listener.on_text(&rest);
            }
            Reply { text: self.reply.text + &rest, finish, ..self.reply }
        });
        self.listener.on_end(reply);
    }
}
