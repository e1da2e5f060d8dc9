//! Where messages come from: a person at a terminal, or a script with one on each line.

use std::io::{self, BufRead, IsTerminal};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result};
use rustyline::completion::{Completer, FilenameCompleter, Pair};
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::{Behavior, Cmd, CompletionType, Config, Editor, KeyCode, KeyEvent, Modifiers};

use super::command::NAMES;
use crate::output::note;

const REMEMBERED_LINES: usize = 1000;

pub(super) enum Lines {
    Typed(Box<Terminal>),
    Script(Box<dyn Iterator<Item = io::Result<String>>>),
}

pub(super) struct Terminal {
    editor: Editor<Completions, FileHistory>,
    history: Option<PathBuf>,
    interrupted: Arc<AtomicBool>,
}

impl Lines {
    pub(super) fn open() -> Result<Lines> {
        if io::stdin().is_terminal() {
            return Terminal::open()
                .map(Box::new)
                .map(Lines::Typed)
                .context("cannot use the terminal");
        }
        Ok(Lines::Script(Box::new(io::stdin().lock().lines().flat_map(|line| {
            match line {
                // Windows tools put the one before a script, and the other after it.
                Ok(line) => line
                    .split('\r')
                    .map(|part| {
                        Ok(part
                            .trim_start_matches('\u{feff}')
                            .trim_end_matches('\u{1a}')
                            .to_owned())
                    })
                    .collect(),
                Err(error) => vec![Err(error)],
            }
        }))))
    }

    pub(super) fn is_typed(&self) -> bool {
        matches!(self, Lines::Typed(_))
    }

    /// None at the end of the input.
    pub(super) fn next(&mut self) -> Result<Option<String>> {
        match self {
            Lines::Typed(terminal) => terminal.next(),
            Lines::Script(lines) => Ok(lines.next().transpose()?),
        }
        .context("cannot read standard input")
    }

    /// What Ctrl-C sets, from one line to the next. In a script it ends the program.
    pub(super) fn interruption(&self) -> Option<&AtomicBool> {
        if let Lines::Typed(terminal) = self { Some(&terminal.interrupted) } else { None }
    }
}

impl Terminal {
    fn open() -> Result<Terminal> {
        let config =
            Config::builder().behavior(Behavior::PreferTerm).completion_type(CompletionType::List);
        let config = config
            .max_history_size(REMEMBERED_LINES)?
            .history_ignore_space(true)
            .auto_add_history(true);
        let mut editor = Editor::with_config(config.build())?;
        editor.set_helper(Some(Completions(FilenameCompleter::new())));
        for key in [KeyEvent(KeyCode::Enter, Modifiers::ALT), KeyEvent::ctrl('J')] {
            editor.bind_sequence(key, Cmd::Newline);
        }
        let history = history_file();
        // There is none the first time.
        let _ = history.as_ref().map(|file| editor.load_history(file));
        let interrupted = Arc::<AtomicBool>::default();
        signal_hook::flag::register(signal_hook::consts::SIGINT, interrupted.clone())?;
        note("Type a message. /help lists the commands, and Ctrl-D ends.");
        Ok(Terminal { editor, history, interrupted })
    }

    fn next(&mut self) -> Result<Option<String>> {
        let line = match self.editor.readline("> ") {
            Err(ReadlineError::Eof) => return Ok(None),
            Err(ReadlineError::Interrupted) => String::new(),
            line => line?,
        };
        if let Some(file) = &self.history {
            let made = file.parent().map_or(Ok(()), std::fs::create_dir_all);
            if let Err(cause) =
                made.map_err(ReadlineError::from).and_then(|()| self.editor.append_history(file))
            {
                note(format_args!(
                    "warning: cannot keep the history in {}: {cause}",
                    file.display()
                ));
                self.history = None;
            }
        }
        self.interrupted.store(false, Relaxed);
        Ok(Some(line))
    }
}

/// The editor starts it with the version of its format.
fn history_file() -> Option<PathBuf> {
    match std::env::var_os("BLOCKDRAFT_HISTORY") {
        Some(file) if file.is_empty() || file == "off" => None,
        Some(file) => Some(file.into()),
        None => {
            Some(dirs::state_dir().or_else(dirs::data_local_dir)?.join("blockdraft/chat-history"))
        }
    }
}

/// Completes commands, and the files that they take.
struct Completions(FilenameCompleter);

impl Completer for Completions {
    type Candidate = Pair;

    fn complete(
        &self,
        line: &str,
        at: usize,
        _: &rustyline::Context<'_>,
    ) -> rustyline::Result<(usize, Vec<Pair>)> {
        if ["/image ", "/save", "/load "].iter().any(|own| line.starts_with(own))
            && line[..at].contains(' ')
        {
            return self.0.complete_path(line, at);
        }
        let names = NAMES.into_iter().filter(|name| at > 0 && name.starts_with(&line[..at]));
        Ok((
            0,
            names
                .map(|name| Pair { display: name.into(), replacement: format!("{name} ") })
                .collect(),
        ))
    }
}

impl rustyline::hint::Hinter for Completions {
    type Hint = String;
}
impl rustyline::highlight::Highlighter for Completions {}
impl rustyline::validate::Validator for Completions {}
impl rustyline::Helper for Completions {}
