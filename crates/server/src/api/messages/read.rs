//! Reading Anthropic's requests.

use blockdraft_text::chat::{Call, Part, Role, ToolChoice, Turn};

use crate::api::content::{self, Reader};
use crate::api::tools;
use crate::body::Field;
use crate::error::Result;
use crate::state::State;

pub(super) fn conversation<'a>(state: &'a State, body: &Field<'_>) -> Result<Reader<'a>> {
    let mut reader = Reader::new(state, body)?;
    reader.push(Role::System, &body.at("system"))?;
    for message in body.at("messages").some_items()? {
        match (content::role(&message.at("role"))?, message.at("content")) {
            (Role::Tool, _) => {
                return Err(message.at("role").refuse("must be user, assistant or system"));
            }
            (_, content) if !content.is_given() => return Err(content.refuse("is required")),
            (role, content) if role == Role::System || !content.value.is_array() => {
                reader.push(role, &content)?;
            }
            (role, content) => read_blocks(&mut reader, role, &content)?,
        }
    }
    let conversation = &mut reader.conversation;
    // A last turn of the assistant's is the start of its answer.
    if let Some(last) =
        conversation.turns.pop_if(|last| last.role == Role::Assistant && last.calls.is_empty())
    {
        let text = |part| if let Part::Text(text) = part { Some(text) } else { None };
        conversation.prefill = last.parts.into_iter().filter_map(text).collect();
    }

    for tool in body.at("tools").items()? {
        if tool.at("type").get()?.unwrap_or("custom") == "custom" {
            conversation.tools.push(tools::tool(&tool, "input_schema")?);
        }
    }
    let choice = body.at("tool_choice").object()?;
    conversation.one_call = choice.at("disable_parallel_tool_use").or_default()?;
    conversation.tool_choice = match choice.at("type").get()?.unwrap_or("auto") {
        "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "any" => ToolChoice::Required,
        "tool" => ToolChoice::Named(choice.at("name").require()?),
        _ => return Err(choice.at("type").refuse("must be auto, none, any or tool")),
    };
    let output = body.at("output_config").object()?;
    conversation.schema = tools::output_schema(output.at("format").or(body.at("output_format")))?;
    conversation.effort = output.at("effort").get()?;
    conversation.thinking =
        Some(body.at("thinking").object()?.at("type").get()?.unwrap_or("disabled") != "disabled");
    Ok(reader)
}

/// Each result of a tool is a turn of its own.
fn read_blocks(reader: &mut Reader<'_>, role: Role, content: &Field<'_>) -> Result<()> {
    let (mut turn, mut has_results) = (Turn::new(role, Vec::new()), false);
    for block in content.items()? {
        match block.at("type").require()? {
            "thinking" => turn.reasoning += block.at("thinking").require()?,
            "tool_use" => turn.calls.push(Call {
                id: block.at("id").or_default()?,
                name: block.at("name").require()?,
                arguments: block.at("input").or_default()?,
            }),
            "tool_result" => {
                // What came before keeps its place, as its images do.
                if !turn.parts.is_empty() {
                    reader
                        .conversation
                        .turns
                        .push(Turn::new(role, std::mem::take(&mut turn.parts)));
                }
                reader.push(Role::Tool, &block.at("content"))?.call_id =
                    block.at("tool_use_id").require()?;
                has_results = true;
            }
            _ => turn.parts.extend(reader.part(&block)?),
        }
    }
    if !has_results || !turn.parts.is_empty() {
        reader.conversation.turns.push(turn);
    }
    Ok(())
}
