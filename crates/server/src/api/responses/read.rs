//! Reading a request for a response.

use std::collections::HashMap;

use blockdraft_text::chat::{Call, Conversation, Role, Turn};
use serde_json::{Map, json};

use crate::api::content::{self, Reader};
use crate::api::tools;
use crate::body::Field;
use crate::error::Result;
use crate::state::State;

/// The one parameter of the function that stands for a free-text tool.
pub(super) const FREE_TEXT: &str = "input";

/// How a client knows a tool.
#[derive(Clone, Default)]
pub(super) struct Known {
    pub(super) name: String,
    pub(super) namespace: Option<String>,
    pub(super) is_free_text: bool,
}

/// By the names that the model knows.
pub(super) type KnownTools = HashMap<String, Known>;

fn qualified(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.to_owned(), |namespace| format!("{namespace}.{name}"))
}

pub(super) fn conversation<'a>(
    state: &'a State,
    body: &Field<'_>,
) -> Result<(Reader<'a>, KnownTools)> {
    let (mut reader, input) = (Reader::new(state, body)?, body.at("input"));
    reader.push(Role::System, &body.at("instructions"))?;
    if input.value.is_string() {
        reader.push(Role::User, &input)?;
    } else {
        input.some_items()?.iter().try_for_each(|item| read_item(&mut reader, item))?;
    }
    let (conversation, mut known) = (&mut reader.conversation, KnownTools::new());
    read_tools(&body.at("tools"), None, conversation, &mut known)?;
    tools::read_choice(body, conversation)?;
    conversation.schema = tools::output_schema(body.at("text").object()?.at("format"))?;
    conversation.effort = body.at("reasoning").object()?.at("effort").get()?;
    Ok((reader, known))
}

/// The items of one reply, in their order, make one turn.
fn assistant_turn(turns: &mut Vec<Turn>, may_go_on: impl Fn(&Turn) -> bool) -> &mut Turn {
    let last = turns.pop_if(|last| last.role == Role::Assistant && may_go_on(last));
    turns.push_mut(last.unwrap_or_else(|| Turn::new(Role::Assistant, Vec::new())))
}

fn read_item(reader: &mut Reader<'_>, item: &Field<'_>) -> Result<()> {
    let is_silent = |turn: &Turn| turn.parts.is_empty() && turn.calls.is_empty();
    match item.at("type").get()?.unwrap_or("message") {
        "message" => {
            reader.push(content::role(&item.at("role"))?, &item.at("content"))?;
            let turns = &mut reader.conversation.turns;
            if let Some(said) = turns.pop_if(|last| last.role == Role::Assistant) {
                assistant_turn(turns, is_silent).parts = said.parts;
            }
        }
        "reasoning" => {
            let (content, summary) = (item.at("content").items()?, item.at("summary").items()?);
            let turn = assistant_turn(&mut reader.conversation.turns, is_silent);
            for part in if content.is_empty() { summary } else { content } {
                turn.reasoning += part.at("text").require()?;
            }
        }
        kind @ ("function_call" | "custom_tool_call") => {
            let mut call: Call = tools::call(&item.at("call_id"), item)?;
            call.name = qualified(item.at("namespace").get()?, &call.name);
            if kind == "custom_tool_call" {
                call.arguments = Map::from_iter([(
                    FREE_TEXT.to_owned(),
                    item.at("input").require::<&str>()?.into(),
                )]);
            }
            assistant_turn(&mut reader.conversation.turns, |_| true).calls.push(call);
        }
        "function_call_output" | "custom_tool_call_output" => {
            reader.push(Role::Tool, &item.at("output"))?.call_id = item.at("call_id").require()?;
        }
        "item_reference" => {
            return Err(item.refuse("refers to a stored item, but this server stores none"));
        }
        // The traces of hosted tools.
        _ => {}
    }
    Ok(())
}

fn read_tools(
    list: &Field<'_>,
    namespace: Option<&str>,
    conversation: &mut Conversation,
    known: &mut KnownTools,
) -> Result<()> {
    for field in list.items()? {
        let is_free_text = match field.at("type").require()? {
            "function" => false,
            "custom" => true,
            "namespace" => {
                let group = tools::tool(&field, "parameters")?.name;
                read_tools(&field.at("tools"), Some(&group), conversation, known)?;
                continue;
            }
            _ => continue,
        };
        let mut tool = tools::tool(&field, "parameters")?;
        if is_free_text {
            tool.parameters = json!({ "type": "object", "properties": { FREE_TEXT: { "type": "string" } }, "required": [FREE_TEXT] });
            if let Some(grammar) = field.at("format").at("definition").get::<&str>()? {
                tool.description += &format!("\n\nThe input must match this grammar:\n{grammar}");
            }
        }
        let own = Known {
            name: tool.name.clone(),
            namespace: namespace.map(str::to_owned),
            is_free_text,
        };
        tool.name = qualified(namespace, &tool.name);
        known.insert(tool.name.clone(), own);
        conversation.tools.push(tool);
    }
    Ok(())
}
