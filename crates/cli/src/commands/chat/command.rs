//! What a line of input asks for.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

use crate::suggest::closest;

pub(super) const NAMES: [&str; 7] =
    ["/help", "/clear", "/system", "/image", "/save", "/load", "/exit"];
pub(super) const HELP: &str = "\
/clear         start again, with the same system message
/system TEXT   set the system message; alone it shows it, and /system - removes it
/image FILE    send an image with the next message; /image - takes it back
/save FILE     save the conversation; /save! replaces a file that is there
/load FILE     go on with a saved one
/exit          leave, as Ctrl-D does

Alt-Enter or Ctrl-J starts a new line, and a pasted block is one message. The arrow keys and Ctrl-R
find earlier ones. Ctrl-C stops a reply. A line that starts with a space is never a command, and is
not kept in the history.";

#[derive(Debug, PartialEq)]
pub(super) enum Command<'a> {
    Nothing,
    Say(&'a str),
    Help,
    Clear,
    System(&'a str),
    Image(PathBuf),
    NoImages,
    /// With whether it may replace any file.
    Save(PathBuf, bool),
    Load(PathBuf),
    Exit,
}

impl Command<'_> {
    /// Only a line that `is_typed` can be a mistyped command. A script's goes to the model.
    pub(super) fn parse(line: &str, is_typed: bool) -> Result<Command<'_>> {
        let start = if is_typed { line } else { line.trim_start() };
        let (word, rest) = start.split_once(char::is_whitespace).unwrap_or((start, ""));
        let path = || {
            ensure!(!rest.trim().is_empty(), "{word} needs a file");
            Ok(path_in(rest.trim()))
        };
        Ok(match (word, rest.trim()) {
            _ if line.trim().is_empty() => Command::Nothing,
            ("/help" | "/?", "") => Command::Help,
            ("/clear", "") => Command::Clear,
            ("/exit" | "/quit" | "/bye", "") => Command::Exit,
            ("/system", text) => Command::System(text),
            ("/image", "-") => Command::NoImages,
            ("/image", _) => Command::Image(path()?),
            ("/save" | "/save!", _) => Command::Save(path()?, word == "/save!"),
            ("/load", _) => Command::Load(path()?),
            _ => match closest(word, NAMES)
                .filter(|&meant| is_typed && word.starts_with('/') && meant != word)
            {
                Some(meant) => bail!(
                    "there is no command {word}; did you mean {meant}? To send it, start with a space"
                ),
                None => Command::Say(line),
            },
        })
    }
}

/// A path as it is typed, or as a terminal quotes a file that is dropped on it.
fn path_in(text: &str) -> PathBuf {
    let is_quoted = text.starts_with(['"', '\'']) || text.contains("\\ ");
    let words = shlex::split(text).filter(|words| is_quoted && words.len() == 1);
    let text = words.map_or_else(|| text.to_owned(), |words| words.concat());
    match text.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => text.into(),
    }
}

#[cfg(test)]
#[test]
fn only_a_known_first_word_makes_a_command() {
    let parse = |line| Command::parse(line, true).unwrap();
    for line in [
        "/etc/hosts is what?",
        "/* a comment */",
        " /clear",
        "/clear the table",
        "a\n/exit",
        "/no_think hi",
    ] {
        assert_eq!(parse(line), Command::Say(line));
    }
    for line in [
        "/image my cat.png",
        "/image 'my cat.png' ",
        r"/image my\ cat.png",
        "/image \"my cat.png\"",
    ] {
        assert_eq!(parse(line), Command::Image("my cat.png".into()));
    }
    assert_eq!(parse("/system Be brief.\nVery."), Command::System("Be brief.\nVery."));
    blockdraft_testkit::assert_refused(Command::parse("/sav a", true), &["did you mean /save?"]);
    blockdraft_testkit::assert_refused(Command::parse("/load", true), &["needs a file"]);
    assert_eq!(Command::parse("/sav a", false).unwrap(), Command::Say("/sav a"));
}
