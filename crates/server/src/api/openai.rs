//! What chat completions and plain ones share: the object around their choices.

use std::sync::Arc;

use blockdraft_runtime::Tokenizer;
use serde_json::{Value, json};

use super::{model_name, new_id, now, options};
use crate::body::Field;
use crate::error::Result;
use crate::generation::{Ask, Totals};
use crate::limits;
use crate::relay::{Cause, End, Progress};
use crate::respond::Events;
use crate::state::State;

pub(super) struct Envelope {
    pub(super) tokenizer: Arc<Tokenizer>,
    /// A chunk that has no choices yet.
    head: Value,
    has_usage: bool,
    has_progress: bool,
    has_token_ids: bool,
}

pub(super) fn ask(state: &State, body: &Field<'_>, max_tokens: Option<usize>) -> Result<Ask> {
    let choices = body.at("n").count(1, limits::CHOICES)?.unwrap_or(1);
    options::refuse_if_on(&body.at("best_of"), choices as f64)?;
    Ok(Ask { choices, ..options::ask(state, body, max_tokens, &body.at("stop"))? })
}

fn usage(totals: &Totals) -> Value {
    json!({
        "prompt_tokens": totals.prompt_tokens,
        "completion_tokens": totals.completion_tokens,
        "total_tokens": totals.prompt_tokens + totals.completion_tokens,
        "prompt_tokens_details": { "cached_tokens": totals.cached_tokens() },
        "completion_tokens_details": { "reasoning_tokens": totals.reasoning_tokens },
    })
}

impl Envelope {
    pub(super) fn new(state: &State, body: &Field<'_>, prefix: &str, chunk: &str) -> Result<Self> {
        let stream = body.at("stream_options").object()?;
        Ok(Envelope {
            tokenizer: state.intake.tokenizer().clone(),
            head: json!({ "id": new_id(prefix), "object": chunk, "created": now(), "model": model_name(state, body) }),
            has_usage: stream.at("include_usage").or_default()?,
            has_progress: stream.at("include_progress").or_default()?,
            has_token_ids: body.at("return_token_ids").or_default()?,
        })
    }

    pub(super) fn around(&self, choices: impl IntoIterator<Item = Value>) -> Value {
        let mut object = self.head.clone();
        object["choices"] = choices.into_iter().collect();
        object
    }

    /// Sends one choice's chunk. The first after a pass carries its progress, if that was asked for.
    pub(super) fn send(&self, choice: Value, progress: &mut Option<Progress>, events: &mut Events) {
        let mut chunk = self.around([choice]);
        if let Some(progress) = progress.take().filter(|_| self.has_progress) {
            chunk["progress"] = json!(progress);
        }
        events.send(chunk);
    }

    /// Marks a choice as ended, both in its last chunk and in the whole reply, and sends the chunk.
    pub(super) fn end(
        &self,
        end: &End,
        mut last: Value,
        whole: &mut Value,
        totals: &Totals,
        events: &mut Events,
    ) {
        for choice in [&mut last, whole] {
            choice["finish_reason"] = match end.cause {
                Cause::EndToken | Cause::Stop(_) => "stop",
                Cause::Calls => "tool_calls",
                Cause::Length => "length",
            }
            .into();
            if self.has_token_ids {
                choice["token_ids"] = json!(end.reply.tokens);
            }
        }
        let chunk = self.around([last]);
        events.send(if totals.unfinished == 0 { totals.report(chunk) } else { chunk });
    }

    pub(super) fn finish(
        &self,
        object: &str,
        choices: Vec<Value>,
        totals: &Totals,
        events: &mut Events,
    ) -> Value {
        let mut whole = self.around([]);
        whole["usage"] = usage(totals);
        whole = totals.report(whole);
        if self.has_usage {
            events.send(whole.clone());
        }
        events.done();
        (whole["object"], whole["choices"]) = (object.into(), choices.into());
        whole
    }
}
