//! A conversation, and the part of it that fits in the context.

use std::path::Path;

use anyhow::Result;
use blockdraft_runtime::{Engine, Error, Image, Request};
use blockdraft_text::chat::{Chat, Conversation, Part, Prompt, Role, Turn};

use crate::output::note;

pub(super) struct Talk {
    pub(super) system: Option<String>,
    pub(super) messages: Vec<Message>,
    /// The model no longer sees those before this one. They are still saved.
    first_seen: usize,
}

pub(super) struct Message {
    pub(super) role: Role,
    pub(super) text: String,
    pub(super) reasoning: String,
    pub(super) pictures: Vec<Picture>,
}

/// An image, with its file's name and bytes.
pub(super) struct Picture {
    pub(super) name: String,
    pub(super) bytes: Vec<u8>,
    image: Image,
}

impl Picture {
    pub(super) fn new(name: String, bytes: Vec<u8>) -> Result<Picture> {
        Ok(Picture { image: Image::decode(&name, &bytes)?, name, bytes })
    }

    pub(super) fn open(path: &Path) -> Result<Picture> {
        Picture::new(
            path.file_name().unwrap_or_default().display().to_string(),
            Image::read_file(path)?,
        )
    }
}

impl Message {
    pub(super) fn new(role: Role, text: String) -> Message {
        Message { role, text, reasoning: String::new(), pictures: Vec::new() }
    }
}

impl Talk {
    pub(super) fn new(system: Option<String>, messages: Vec<Message>) -> Talk {
        Talk { system, messages, first_seen: 0 }
    }

    /// Gives `request` the prompt that follows the last message, without the oldest ones if it must.
    pub(super) fn ask(
        &mut self,
        chat: &Chat,
        engine: &Engine,
        request: &mut Request,
    ) -> Result<(Conversation, Prompt)> {
        let context = engine.context();
        let room = context - request.max_tokens.unwrap_or(context).min(context / 4);
        let asked = self.ask_from(self.first_seen, chat, engine, request)?;
        if request.prompt.len() <= room {
            return Ok(asked);
        }
        // The rest has to be read again, so enough goes that this is seldom.
        let mut starts = Vec::from_iter(self.first_seen..self.messages.len());
        starts.retain(|&own| self.messages[own].role == Role::User);
        let is_long = |&first: &usize| {
            self.ask_from(first, chat, engine, request).is_err()
                || request.prompt.len() > context / 2
        };
        let first = starts[starts.partition_point(is_long).min(starts.len() - 1)];
        let asked = self.ask_from(first, chat, engine, request)?;
        if request.prompt.len() >= context {
            return Err(Error::ContextFull { tokens: request.prompt.len(), context }.into());
        }
        if first > std::mem::replace(&mut self.first_seen, first) {
            note(format_args!(
                "note: the context of {context} tokens is full, so the oldest {first} messages are dropped from it"
            ));
        }
        Ok(asked)
    }

    fn ask_from(
        &self,
        first: usize,
        chat: &Chat,
        engine: &Engine,
        request: &mut Request,
    ) -> Result<(Conversation, Prompt)> {
        let said = |text: &str| Part::Text(text.to_owned());
        let mut turns =
            Vec::from_iter(self.system.iter().map(|own| Turn::new(Role::System, vec![said(own)])));
        request.images.clear();
        for Message { role, text, reasoning, pictures } in &self.messages[first..] {
            let images = (request.images.len()..).take(pictures.len()).map(Part::Image);
            let turn = Turn::new(*role, images.chain([said(text)]).collect());
            turns.push(Turn { reasoning: reasoning.clone(), ..turn });
            request.images.extend(pictures.iter().map(|own| own.image.clone()));
        }
        let conversation = Conversation { turns, ..Conversation::default() };
        let prompt = chat.prompt(&conversation)?;
        request.prompt = chat.encode(&prompt);
        request.prompt = engine.expand_images(request)?;
        Ok((conversation, prompt))
    }
}
