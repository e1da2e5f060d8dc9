//! Jinja chat templates, rendered as transformers renders them.

use std::collections::BTreeMap;

use blockdraft_formats::Checkpoint;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde::ser::SerializeStruct;
use serde_json::{Map, Value, json};

use crate::TextError;
use crate::tojson::tojson;
use crate::tokenizer::special_token;

/// Instructions that one rendering may run, so that a broken template cannot hang.
const FUEL: u64 = 20_000_000;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: String,
    /// What was said.
    pub content: String,
    /// How many images come before the text.
    pub images: usize,
}

impl Message {
    /// A turn of text.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Message { role: role.into(), content: content.into(), images: 0 }
    }

    /// The same turn, opening with `images` images.
    pub fn with_images(self, images: usize) -> Self {
        Message { images, ..self }
    }
}

/// As templates expect a turn: its content is a string, or a list of parts if it has images.
impl serde::Serialize for Message {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut turn = serializer.serialize_struct("Message", 2)?;
        turn.serialize_field("role", &self.role)?;
        if self.images == 0 {
            turn.serialize_field("content", &self.content)?;
        } else {
            let mut parts = vec![json!({"type": "image"}); self.images];
            parts.push(json!({"type": "text", "text": self.content}));
            turn.serialize_field("content", &parts)?;
        }
        turn.end()
    }
}

/// A model's chat template.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    file: String,
    source: String,
    bos_token: String,
    eos_token: String,
}

impl ChatTemplate {
    /// Reads the template, if the checkpoint has one. Mistakes in it show when it is rendered.
    pub fn load(checkpoint: &Checkpoint) -> Result<Option<ChatTemplate>, TextError> {
        let Some((file, source)) = find_source(checkpoint)? else { return Ok(None) };
        let token =
            |role| special_token(checkpoint, role).map(|text| text.unwrap_or_default().to_owned());
        Ok(Some(ChatTemplate { file, source, bos_token: token("bos")?, eos_token: token("eos")? }))
    }

    /// The prompt that asks for the assistant's next turn.
    pub fn render(&self, messages: &[Message]) -> Result<String, TextError> {
        self.render_with(&Map::from_iter([("messages".to_owned(), json!(messages))]), true)
    }

    pub(crate) fn source(&self) -> &str {
        &self.source
    }

    pub(crate) fn render_with(
        &self,
        variables: &Map<String, Value>,
        opens_reply: bool,
    ) -> Result<String, TextError> {
        let own = [
            ("add_generation_prompt", json!(opens_reply)),
            ("bos_token", json!(self.bos_token)),
            ("eos_token", json!(self.eos_token)),
        ];
        let given = variables.iter().map(|(key, value)| (key.as_str(), value));
        let variables =
            BTreeMap::from_iter(given.chain(own.iter().map(|(key, value)| (*key, value))));
        let rendered = environment()
            .and_then(|environment| environment.render_str(&self.source, Serde(variables)));
        rendered.map_err(|error| TextError::Template {
            file: self.file.clone(),
            cause: error.to_string(),
        })
    }
}

fn find_source(checkpoint: &Checkpoint) -> Result<Option<(String, String)>, TextError> {
    if let Some(found) = checkpoint.text_file("chat_template.jinja")? {
        return Ok(Some(found));
    }
    let (settings, key) = match checkpoint.settings("tokenizer_config.json") {
        Some(settings) => (settings, "chat_template"),
        None => (checkpoint.config()?, "tokenizer.chat_template"),
    };
    let source = match settings.get::<&Value>(key)?.and_then(Value::as_array) {
        Some(named) => named
            .iter()
            .find(|entry| entry["name"] == "default")
            .and_then(|entry| entry["template"].as_str()),
        None => settings.get(key)?,
    };
    Ok(source.map(|source| (settings.file().to_owned(), source.to_owned())))
}

fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson);
    environment.add_function("raise_exception", |message: String| -> Result<String, Error> {
        Err(Error::new(ErrorKind::InvalidOperation, message))
    });
    environment.add_function("strftime_now", |format: &str| {
        let now = jiff::fmt::strtime::format(format, &jiff::Zoned::now());
        now.map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
    });
    Ok(environment)
}
