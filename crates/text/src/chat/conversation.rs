//! A conversation in no API's form.

use serde_json::{Map, Value};

#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub turns: Vec<Turn>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    /// Whether a reply ends after one call.
    pub one_call: bool,
    /// What an answer must match.
    pub schema: Option<Value>,
    /// None leaves it to the template.
    pub thinking: Option<bool>,
    /// A level of reasoning such as `low`.
    pub effort: Option<String>,
    /// Further variables for the template.
    pub arguments: Map<String, Value>,
    /// Text that the answer starts with. It is not part of the reply.
    pub prefill: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    System,
    #[default]
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Debug, Default)]
pub struct Turn {
    pub role: Role,
    pub parts: Vec<Part>,
    pub reasoning: String,
    pub calls: Vec<Call>,
    /// The call that a tool's turn answers.
    pub call_id: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    Text(String),
    /// The place of the request's next image.
    Image,
}

#[derive(Clone, Debug)]
pub struct Call {
    pub id: String,
    pub name: String,
    pub arguments: Map<String, Value>,
}

#[derive(Clone, Debug, Default)]
pub struct Tool {
    pub name: String,
    pub description: String,
    /// A JSON schema for an object.
    pub parameters: Value,
    /// Whether even a call that the model chooses to make must match it.
    pub is_strict: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

impl Turn {
    pub fn new(role: Role, parts: Vec<Part>) -> Self {
        Turn { role, parts, ..Turn::default() }
    }
}

impl Conversation {
    /// The tools that the model is told of.
    pub(super) fn offered(&self) -> &[Tool] {
        if self.tool_choice == ToolChoice::None { &[] } else { &self.tools }
    }

    pub(super) fn must_call(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    pub fn thinks(&self) -> Option<bool> {
        let by_argument = self.arguments.get("enable_thinking").and_then(Value::as_bool);
        let by_effort = self.effort.as_ref().map(|effort| effort != "none");
        if self.prefill.is_empty() {
            by_argument.or(self.thinking).or(by_effort)
        } else {
            Some(false)
        }
    }
}
