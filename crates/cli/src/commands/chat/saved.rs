//! A conversation as a JSON file, which holds its images too.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use blockdraft_text::chat::Role;
use serde::{Deserialize, Serialize};

use super::talk::{Message, Picture, Talk};
use crate::input::{MAX_FILE_BYTES, read_text};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct File {
    version: u32,
    system: Option<String>,
    messages: Vec<SavedMessage>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Speaker {
    User,
    Assistant,
}

#[derive(Serialize, Deserialize)]
struct SavedMessage {
    role: Speaker,
    content: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    reasoning: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    images: Vec<SavedImage>,
}

#[derive(Serialize, Deserialize)]
struct SavedImage {
    name: String,
    base64: String,
}

/// A file that is there stays whole until the new one is.
pub(super) fn write(path: &Path, talk: &Talk) -> Result<()> {
    let image =
        |own: &Picture| SavedImage { name: own.name.clone(), base64: STANDARD.encode(&own.bytes) };
    let message = |own: &Message| SavedMessage {
        role: if own.role == Role::User { Speaker::User } else { Speaker::Assistant },
        content: own.text.clone(),
        reasoning: own.reasoning.clone(),
        images: own.pictures.iter().map(image).collect(),
    };
    let file = File {
        version: VERSION,
        system: talk.system.clone(),
        messages: talk.messages.iter().map(message).collect(),
    };
    let write = || {
        let text = serde_json::to_string_pretty(&file)? + "\n";
        ensure!(
            text.len() as u64 <= MAX_FILE_BYTES,
            "it would be too large to load, at over {} MiB",
            MAX_FILE_BYTES >> 20
        );
        // A link stays one.
        let place = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        ensure!(place.metadata().map_or(true, |own| own.is_file()), "it is not a regular file");
        let mut draft = tempfile::NamedTempFile::new_in(place.parent().context("it is a folder")?)
            .map_err(|error| anyhow::anyhow!(error.kind()))?;
        draft.write_all(text.as_bytes())?;
        draft.as_file().sync_all()?;
        Ok(draft.persist(place).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

pub(super) fn read(path: &Path) -> Result<Talk> {
    let read = || {
        let json: serde_json::Value =
            serde_json::from_str(&read_text(path)?).context("it is not JSON")?;
        let version = json["version"]
            .as_u64()
            .context("its `version` is no whole number, so it is not a conversation from /save")?;
        ensure!(
            version == u64::from(VERSION),
            "it has version {version}, and this program reads {VERSION}"
        );
        let File { system, messages, .. } =
            serde_json::from_value(json).context("it is not a conversation from /save")?;
        let message = |SavedMessage { role, content, reasoning, images }| {
            let role = if matches!(role, Speaker::User) { Role::User } else { Role::Assistant };
            let pictures =
                images.into_iter().map(|own| Picture::new(own.name, STANDARD.decode(own.base64)?));
            Ok(Message {
                role,
                text: content,
                reasoning,
                pictures: pictures.collect::<Result<_>>()?,
            })
        };
        Ok::<_, anyhow::Error>(Talk::new(
            system,
            messages.into_iter().map(message).collect::<Result<_>>()?,
        ))
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}
