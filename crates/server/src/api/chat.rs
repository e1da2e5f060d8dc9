//! `/v1/chat/completions`

use blockdraft_text::chat::{Part, Piece, Role};
use serde_json::{Value, json};

use super::content::{self, Reader, note};
use super::input::Input;
use super::openai::{self, Envelope};
use super::{append, logprobs, new_id, options, push, token_limit, tools};
use crate::body::Field;
use crate::error::Result;
use crate::generation::{Ask, Totals};
use crate::limits;
use crate::relay::Update;
use crate::respond::{Api, Events};
use crate::state::State;

pub(crate) struct ChatCompletion {
    envelope: Envelope,
    choices: Vec<Value>,
}

fn read_message<'a>(
    reader: &mut Reader<'a>,
    message: &Field<'a>,
    names_replies: bool,
) -> Result<()> {
    let (role, content) = (content::role(&message.at("role"))?, message.at("content"));
    let name = message.at("name").or_default::<String>()?;
    if role == Role::Tool {
        reader.push_result(&message.at("tool_call_id"), &content)?.name = name;
        return Ok(());
    }
    if role != Role::Assistant && !content.is_given() {
        return Err(content.refuse("is required"));
    }
    let turn = reader.push(role, &content)?;
    if !name.is_empty() && (role != Role::Assistant || names_replies) {
        turn.parts.insert(0, note(format_args!("From {name}:")));
    }
    turn.parts.extend(message.at("refusal").get()?.map(Part::Text));
    turn.parts.extend(message.at("audio").is_given().then(|| note("Audio was left out.")));
    turn.reasoning = message.at("reasoning_content").or(message.at("reasoning")).or_default()?;
    for call in message.at("tool_calls").items()? {
        turn.calls.push(tools::call(&call.at("id"), &call.at("function").or(call.at("custom")))?);
    }
    if let Some(call) = Some(message.at("function_call")).filter(Field::is_given) {
        turn.calls.push(tools::call(&call.at("id"), &call)?);
    }
    Ok(())
}

pub(super) fn conversation(state: &State, body: &Field<'_>) -> Result<Input> {
    let (mut reader, messages) = (Reader::new(state, body)?, body.at("messages").some_items()?);
    // A model copies the heading of its own turns, so they get one only to tell speakers apart.
    let replies = messages.iter().filter(|message| message.value["role"] == "assistant");
    let mut names = replies.filter_map(|message| message.value["name"].as_str());
    let names_replies = names.next().is_some_and(|first| names.any(|name| name != first));
    messages.iter().try_for_each(|message| read_message(&mut reader, message, names_replies))?;
    for tool in body.at("tools").items()? {
        match tool.at("type").get()?.unwrap_or("function") {
            "function" => reader.tools.declare(tools::tool(&tool.at("function"), "parameters")?),
            "custom" => {
                return Err(tool.refuse("is a free-text tool, which only /v1/responses takes"));
            }
            _ => {}
        }
    }
    let mut input = reader.finish()?;
    tools::read_choice(body, &mut input.conversation)?;
    tools::read_format(body.at("response_format"), &mut input.conversation)?;
    input.conversation.effort = body.at("reasoning_effort").get()?;
    let continues = body.at("continue_final_message");
    if continues.or_default()? && !input.continue_last_turn() {
        return Err(continues.refuse("needs a last message of the assistant's, with no call"));
    }
    Ok(input)
}

fn delta(index: usize, delta: Value) -> Value {
    json!({ "index": index, "delta": delta, "logprobs": null, "finish_reason": null })
}

/// Adds a piece to a whole message, and returns it as a delta.
fn add(message: &mut Value, piece: Piece) -> Option<Value> {
    let (key, text) = match piece {
        Piece::Reasoning(text) => ("reasoning_content", text),
        Piece::Answer(text) => ("content", text),
        Piece::Call(name) => {
            let mut call = json!({ "id": new_id("call_"), "type": "function", "function": { "name": name, "arguments": "" } });
            call["index"] = push(&mut message["tool_calls"], call.clone()).into();
            return Some(json!({ "tool_calls": [call] }));
        }
        Piece::Arguments(text) => {
            let index = message["tool_calls"].as_array()?.len() - 1;
            append(&mut message["tool_calls"][index]["function"]["arguments"], &text);
            return Some(
                json!({ "tool_calls": [{ "index": index, "function": { "arguments": text } }] }),
            );
        }
        Piece::CallEnd => return None,
    };
    append(&mut message[key], &text);
    Some(json!({ key: text }))
}

impl Api for ChatCompletion {
    fn read(state: &State, body: &Field<'_>) -> Result<(Self, Ask)> {
        let max_tokens =
            token_limit(state, &body.at("max_completion_tokens").or(body.at("max_tokens")))?;
        let (mut ask, top) = (openai::ask(state, body, max_tokens)?, body.at("top_logprobs"));
        ask.request.logprobs =
            match (body.at("logprobs").or_default()?, top.count(0, limits::TOP_LOGPROBS)?) {
                (false, Some(1..)) => return Err(top.refuse("needs `logprobs` to be true")),
                (is_wanted, top) => bool::then_some(is_wanted, top.unwrap_or(0)),
            };
        ["functions", "audio"]
            .iter()
            .try_for_each(|key| options::refuse_if_on(&body.at(key), 0.0))?;

        let stream = body.at("stream_options").object()?;
        let is_asked =
            |key| stream.at(key).or_default().map(|is_on: bool| is_on && ask.reading.is_streamed);
        (ask.reading.tells_prompt, ask.reading.tells_sources) =
            (is_asked("include_prompt_progress")?, is_asked("include_sources")?);

        let input = conversation(state, body)?;
        let choice = |index| {
            let message = json!({ "role": "assistant", "content": null, "refusal": null });
            json!({ "index": index, "message": message, "logprobs": null, "finish_reason": null })
        };
        let envelope = Envelope::new(state, body, "chatcmpl-", "chat.completion.chunk")?;
        Ok((
            ChatCompletion { envelope, choices: (0..ask.choices).map(choice).collect() },
            input.into_ask(state, ask)?,
        ))
    }

    fn start(&mut self, _: &Totals, events: &mut Events) {
        for index in 0..self.choices.len() {
            events.send(
                self.envelope.around([delta(index, json!({ "role": "assistant", "content": "" }))]),
            );
        }
    }

    fn update(&mut self, mut update: Update, totals: &Totals, events: &mut Events) {
        let (index, whole) = (update.choice, &mut self.choices[update.choice]);
        let deltas =
            update.pieces.into_iter().filter_map(|piece| add(&mut whole["message"], piece));
        let mut chunks = Vec::from_iter(deltas.map(|own| delta(index, own)));
        if let Some(token) = &update.logprobs {
            let entry = logprobs::entry(&self.envelope.tokenizer, token);
            chunks.resize(chunks.len().max(1), delta(index, json!({})));
            chunks[0]["logprobs"] = json!({ "content": [entry] });
            push(&mut whole["logprobs"]["content"], entry);
        }
        if let Some(source) = update.source {
            chunks.iter_mut().for_each(|chunk| chunk["source"] = source.into());
        }
        if let Some([read, total]) = update.prompt {
            chunks.push(delta(index, json!({})));
            chunks[0]["prompt_progress"] = json!({ "read": read, "total": total });
        }
        chunks
            .into_iter()
            .for_each(|chunk| self.envelope.send(chunk, &mut update.progress, events));
        if let Some(end) = &update.end {
            if whole["message"].get("tool_calls").is_none() {
                append(&mut whole["message"]["content"], "");
            }
            self.envelope.end(end, delta(index, json!({})), whole, totals, events);
        }
    }

    fn keep_alive(&mut self, events: &mut Events) {
        let open = self.choices.iter().position(|choice| choice["finish_reason"].is_null());
        events.send(self.envelope.around(open.map(|index| delta(index, json!({})))));
    }

    fn finish(&mut self, totals: &Totals, events: &mut Events) -> Value {
        self.envelope.finish("chat.completion", std::mem::take(&mut self.choices), totals, events)
    }
}
