//! A reply, and the rules that end one.

use std::ops::ControlFlow;
use std::time::Duration;

use blockdraft_text::TextStream;
use blockdraft_verify::{Source, Tree};

/// Why a reply ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// An end token or a stop string.
    Stop,
    /// The token limit, or a full context.
    #[default]
    Length,
    /// The caller asked.
    Cancelled,
}

/// One verify pass.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepRecord {
    /// The anchor and the drafted tokens.
    pub tree: Tree,
    /// How many drafted tokens the step moved past. It added one token more than this to the reply.
    pub accepted: usize,
    /// Which drafter guessed each of those.
    pub sources: Vec<Source>,
    /// The step's time, which the requests of a batch share.
    pub time: Duration,
    /// The part of it spent in the drafters and the planner.
    pub draft_time: Duration,
    /// The part of it spent in the target and the sampler.
    pub verify_time: Duration,
}

/// What was generated, and what it cost. Prefill yields the first token; steps yield the rest.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Reply {
    /// The text, without any end token or stop string.
    pub text: String,
    /// The tokens, through the end token or the token that completed a stop string.
    pub tokens: Vec<u32>,
    /// Why it ended.
    pub finish: Finish,
    /// The prompt tokens that were run: those not still cached from the request before.
    pub prefilled: usize,
    /// The time to the first token.
    pub prefill_time: Duration,
    /// The time from the first token to the last, by the wall clock.
    pub decode_time: Duration,
    /// The part of it spent in the drafter and in building trees.
    pub draft_time: Duration,
    /// The part of it spent in the target and the sampler.
    pub verify_time: Duration,
    /// Verify passes.
    pub steps: usize,
    /// Their rows in all, anchors included.
    pub rows: usize,
    /// The kernels that ran on a card, for the prompt too.
    pub kernel_launches: u64,
    /// Each step, if the request asked for them.
    pub trace: Vec<StepRecord>,
}

/// 0 when there is nothing to divide by.
fn ratio(amount: f64, per: f64) -> f64 {
    if per > 0.0 { amount / per } else { 0.0 }
}

impl Reply {
    /// τ: the mean number of tokens per verify pass.
    pub fn tau(&self) -> f64 {
        self.per_step(self.tokens.len().saturating_sub(1) as f64)
    }

    /// The mean number of rows per verify pass.
    pub fn mean_width(&self) -> f64 {
        self.per_step(self.rows as f64)
    }

    /// Mean milliseconds of drafting per step.
    pub fn draft_ms(&self) -> f64 {
        self.per_step(1e3 * self.draft_time.as_secs_f64())
    }

    /// Mean milliseconds of verifying per step.
    pub fn verify_ms(&self) -> f64 {
        self.per_step(1e3 * self.verify_time.as_secs_f64())
    }

    /// Prompt tokens run per second.
    pub fn prefill_rate(&self) -> f64 {
        ratio(self.prefilled as f64, self.prefill_time.as_secs_f64())
    }

    /// Tokens per second after the first.
    pub fn decode_rate(&self) -> f64 {
        ratio(self.tokens.len().saturating_sub(1) as f64, self.decode_time.as_secs_f64())
    }

    fn per_step(&self, total: f64) -> f64 {
        ratio(total, self.steps as f64)
    }
}

pub(crate) type OnText<'a> = Box<dyn FnMut(&str) -> ControlFlow<()> + 'a>;

/// Takes tokens one at a time, however many a step yields, so that a reply ends at the same token
/// with or without a drafter.
pub(crate) struct Writer<'a> {
    pub(crate) reply: Reply,
    stream: TextStream,
    end_tokens: Vec<u32>,
    limit: usize,
    on_text: OnText<'a>,
    finished: bool,
}

impl<'a> Writer<'a> {
    pub(crate) fn new(
        stream: TextStream,
        end_tokens: Vec<u32>,
        limit: usize,
        on_text: OnText<'a>,
    ) -> Self {
        Writer { reply: Reply::default(), stream, end_tokens, limit, on_text, finished: false }
    }

    pub(crate) fn finished(&self) -> bool {
        self.finished
    }

    /// Appends tokens until the reply ends, and returns how many it took.
    pub(crate) fn extend(&mut self, tokens: impl IntoIterator<Item = u32>) -> usize {
        let before = self.reply.tokens.len();
        for token in tokens {
            if let Some(finish) = self.push(token) {
                (self.reply.finish, self.finished) = (finish, true);
                break;
            }
        }
        self.reply.tokens.len() - before
    }

    fn push(&mut self, token: u32) -> Option<Finish> {
        self.reply.tokens.push(token);
        if self.end_tokens.contains(&token) {
            return Some(Finish::Stop);
        }
        let text = self.stream.push(token);
        self.reply.text += &text;
        if (self.on_text)(&text).is_break() {
            Some(Finish::Cancelled)
        } else if self.stream.stopped() {
            Some(Finish::Stop)
        } else {
            (self.reply.tokens.len() == self.limit).then_some(Finish::Length)
        }
    }

    pub(crate) fn into_reply(mut self) -> Reply {
        let rest = self.stream.finish();
        if !rest.is_empty() && self.reply.finish != Finish::Cancelled {
            let _ = (self.on_text)(&rest);
        }
        self.reply.text += &rest;
        self.reply
    }
}
