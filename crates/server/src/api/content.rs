//! The text and the images of messages, in any API's words.

use base64::Engine;
use base64::engine::DecodePaddingMode;
use base64::engine::general_purpose::{GeneralPurpose, GeneralPurposeConfig};
use blockdraft_runtime::Image;
use blockdraft_text::chat::{Conversation, Part, Role, Turn};
use serde_json::Value;

use crate::body::Field;
use crate::error::Result;
use crate::generation::Ask;
use crate::limits;
use crate::state::State;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// A conversation as it is read, with its images in order.
pub(super) struct Reader<'a> {
    pub(super) conversation: Conversation,
    pub(super) images: Vec<Image>,
    state: &'a State,
    pixels_left: u64,
}

pub(super) fn role(field: &Field<'_>) -> Result<Role> {
    match field.require()? {
        "system" | "developer" => Ok(Role::System),
        "user" => Ok(Role::User),
        "assistant" => Ok(Role::Assistant),
        "tool" | "function" => Ok(Role::Tool),
        other => Err(field.refuse(format_args!(
            "is {other}, but must be system, developer, user, assistant or tool"
        ))),
    }
}

impl<'a> Reader<'a> {
    pub(super) fn new(state: &'a State, body: &Field<'_>) -> Result<Self> {
        let arguments = body.at("chat_template_kwargs").or_default()?;
        let conversation = Conversation { arguments, ..Conversation::default() };
        Ok(Reader { conversation, images: Vec::new(), state, pixels_left: limits::PIXELS })
    }

    pub(super) fn into_ask(self, ask: Ask) -> Result<Ask> {
        ask.converse(self.state, &self.conversation, self.images)
    }

    /// Adds a turn whose content is a string, a list of parts or absent.
    pub(super) fn push(&mut self, role: Role, content: &Field<'_>) -> Result<&mut Turn> {
        let mut parts = Vec::new();
        match content.value {
            Value::String(text) => parts.push(Part::Text(text.clone())),
            Value::Null | Value::Array(_) => {
                for part in content.items()? {
                    // A system prompt's parts are documents of their own.
                    parts.extend(
                        (role == Role::System && !parts.is_empty())
                            .then(|| Part::Text("\n\n".to_owned())),
                    );
                    parts.extend(self.part(&part)?);
                }
            }
            _ => return Err(content.refuse("must be a string or a list of parts")),
        }
        Ok(self.conversation.turns.push_mut(Turn::new(role, parts)))
    }

    /// None for the traces of hosted tools, which are skipped as those are.
    pub(super) fn part(&mut self, part: &Field<'_>) -> Result<Option<Part>> {
        let (kind, source) = (part.at("type"), part.at("source"));
        let text = |field: Field<'_>| field.require().map(|text| Some(Part::Text(text)));
        match kind.require()? {
            "text" | "input_text" | "output_text" => text(part.at("text")),
            "refusal" => text(part.at("refusal")),
            "document" if source.value["type"] == "text" => text(source.at("data")),
            "image" if source.value["type"] == "base64" => {
                self.image(&source.at("data"), source.at("data").require()?)
            }
            "image" => Err(source
                .refuse("must be of type base64: the server fetches no URL and opens no file")),
            "image_url" | "input_image" => {
                let url = part.at("image_url");
                let url = if url.value.is_object() { url.at("url") } else { url };
                let data = url
                    .require::<&str>()?
                    .strip_prefix("data:")
                    .and_then(|rest| rest.split_once(";base64,"));
                let refusal = || {
                    url.refuse(
                        "must be a base64 data URL: the server fetches no URL and opens no file",
                    )
                };
                self.image(&url, data.ok_or_else(refusal)?.1)
            }
            "redacted_thinking" | "server_tool_use" | "mcp_tool_use" | "tool_reference" => Ok(None),
            hosted if hosted.ends_with("_tool_result") => Ok(None),
            other => Err(kind
                .refuse(format_args!("is {other}, but only text and images are supported here"))),
        }
    }

    fn image(&mut self, field: &Field<'_>, base64: &str) -> Result<Option<Part>> {
        if !self.state.intake.takes_images() {
            return Err(
                field.refuse("is an image, but the model is running without a vision tower")
            );
        }
        if self.images.len() == limits::IMAGES {
            return Err(
                field.refuse(format_args!("is past the limit of {} images", limits::IMAGES))
            );
        }
        let digits = Vec::from_iter(base64.bytes().filter(|byte| !byte.is_ascii_whitespace()));
        let bytes = BASE64
            .decode(digits)
            .map_err(|error| field.refuse(format_args!("is not base64: {error}")))?;
        self.images.push(Image::decode_within(&field.path, &bytes, &mut self.pixels_left)?);
        Ok(Some(Part::Image))
    }
}
