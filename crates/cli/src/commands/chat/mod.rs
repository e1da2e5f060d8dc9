//! `blockdraft chat`

mod command;
mod lines;
mod saved;
mod talk;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use blockdraft_runtime::{Finish, Request};
use blockdraft_text::chat::{Part, Role};

use self::command::{Command, HELP};
use self::lines::Lines;
use self::talk::{Message, Picture, Talk};
use crate::answer::{Showing, answer};
use crate::input::chat_of;
use crate::model_args::{Loaded, ModelArgs};
use crate::output::{is_closed_pipe, note};
use crate::request_args::RequestArgs;
use crate::screen::inert;
use crate::suggest::closest_path;
use crate::vision::Vision;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A system message to start the conversation with.
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Print one JSON object for each reply, in place of its text.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    request: RequestArgs,
}

struct Session {
    model: ModelArgs,
    /// None only if it could not be loaded again.
    loaded: Option<Loaded>,
    request: Request,
    as_json: bool,
    lines: Lines,
    talk: Talk,
    /// For the next message.
    attached: Vec<Picture>,
    /// The file that the conversation was last saved to or loaded from.
    file: Option<PathBuf>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let (mut loaded, request) = args.request.prepare(|| args.model.load())?;
    loaded.engine.claim_memory()?;
    chat_of(&loaded.engine)?;
    let mut session = Session {
        model: args.model,
        loaded: Some(loaded),
        request,
        as_json: args.json,
        lines: Lines::open()?,
        talk: Talk::new(args.system, Vec::new()),
        attached: Vec::new(),
        file: None,
    };
    while let Some(line) = session.lines.next()? {
        let done = match Command::parse(&line, session.lines.is_typed()) {
            Ok(Command::Exit) => break,
            command => command.and_then(|command| session.obey(command)),
        };
        match done {
            // A person can try something else, but a script would go on as if it had worked.
            Err(error)
                if session.lines.is_typed()
                    && session.loaded.is_some()
                    && !is_closed_pipe(&error) =>
            {
                note(format_args!("error: {error:#}"));
            }
            done => done?,
        }
    }
    Ok(())
}

impl Session {
    fn obey(&mut self, command: Command<'_>) -> Result<()> {
        match command {
            Command::Nothing | Command::Exit => {}
            Command::Help => note(HELP),
            Command::Say(text) => self.say(text)?,
            Command::Clear => {
                self.talk = Talk::new(self.talk.system.take(), Vec::new());
                (self.attached, self.file) = Default::default();
            }
            Command::System("") => {
                note(inert(self.talk.system.as_deref().unwrap_or("There is no system message.")))
            }
            Command::System(text) => {
                self.talk.system = Some(text.to_owned()).filter(|_| text != "-")
            }
            Command::Image(path) => {
                let picture = suggesting(&path, Picture::open)?;
                self.load_tower()?;
                self.attached.push(picture);
                note("The image goes with the next message.");
            }
            Command::NoImages => self.attached.clear(),
            Command::Save(path, replaces) => {
                let is_own = self.file.is_some() && path.canonicalize().ok() == self.file;
                let is_taken = path.metadata().is_ok_and(|own| own.len() > 0);
                ensure!(
                    replaces || is_own || !is_taken,
                    "{} exists; /save! replaces it",
                    path.display()
                );
                saved::write(&path, &self.talk)?;
                self.file = path.canonicalize().ok();
                note(format_args!(
                    "Saved {} messages to {}.",
                    self.talk.messages.len(),
                    path.display()
                ));
            }
            Command::Load(path) => {
                let talk = suggesting(&path, saved::read)?;
                if talk.messages.iter().any(|message| !message.pictures.is_empty()) {
                    self.load_tower()?;
                }
                note(format_args!(
                    "Loaded {} messages from {}.",
                    talk.messages.len(),
                    path.display()
                ));
                talk.messages.last().inspect(|last| note(inert(&last.text)));
                (self.talk, self.attached, self.file) =
                    (talk, Vec::new(), path.canonicalize().ok());
            }
        }
        Ok(())
    }

    fn say(&mut self, text: &str) -> Result<()> {
        let pictures = std::mem::take(&mut self.attached);
        self.talk.messages.push(Message { pictures, ..Message::new(Role::User, text.to_owned()) });
        match self.reply() {
            Ok(Some(reply)) => self.talk.messages.push(reply),
            // It is as if it had not been sent, and the arrow keys bring it back.
            unanswered => {
                self.attached = self.talk.messages.pop().expect("it was just added").pictures;
                if !self.attached.is_empty() {
                    note("Its images go with the next message; /image - takes them back.");
                }
                unanswered?;
            }
        }
        Ok(())
    }

    /// None if it was stopped before its first token.
    fn reply(&mut self) -> Result<Option<Message>> {
        let loaded = self.loaded.as_mut().expect("the session ends without one");
        let chat = chat_of(&loaded.engine)?;
        let (conversation, prompt) = self.talk.ask(&chat, &loaded.engine, &mut self.request)?;
        let showing = Showing {
            transcript: chat.transcript(),
            parser: Some(chat.parser(&conversation, &prompt)),
            as_json: self.as_json,
            interrupted: self.lines.interruption(),
        };
        let reply = answer(loaded, &self.request, showing)?;
        if reply.finish == Finish::Length && self.lines.is_typed() {
            note("The reply was cut at its limit.");
        }
        let turn = chat.turn_of(&prompt, &reply.tokens, &self.request.stops)?;
        let texts = turn
            .parts
            .into_iter()
            .filter_map(|part| if let Part::Text(text) = part { Some(text) } else { None });
        let message =
            Message { reasoning: turn.reasoning, ..Message::new(Role::Assistant, texts.collect()) };
        Ok(Some(message).filter(|_| reply.finish != Finish::Cancelled || !reply.tokens.is_empty()))
    }

    /// A tower takes a download and memory, so the model is loaded again with it for the first image.
    fn load_tower(&mut self) -> Result<()> {
        let engine = &self.loaded.as_ref().expect("the session ends without one").engine;
        if engine.intake().takes_images() {
            return Ok(());
        }
        ensure!(engine.config().takes_images(), "{} takes no images", engine.config().name);
        let sighted = self.model.clone().with_vision(Vision::Needed);
        let files = sighted.open()?;
        sighted.builder(&files).plan(0)?;
        // The two may not fit in memory together.
        self.loaded = None;
        let (loaded, outcome) = match sighted.load_files(&files) {
            Ok(loaded) => (loaded, Ok(())),
            Err(error) => (self.model.load()?, Err(error)),
        };
        self.loaded.insert(loaded).engine.claim_memory()?;
        outcome
    }
}

/// Adds the nearest path that exists to the failure to read one that does not.
fn suggesting<T>(path: &Path, read: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    match (read(path), closest_path(path).filter(|meant| meant != path)) {
        (Err(error), Some(meant)) => bail!("{error:#}; did you mean {}?", meant.display()),
        (read, _) => read,
    }
}
