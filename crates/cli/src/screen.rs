//! A reply's text on its way to stdout.

use std::io::{self, IsTerminal, Write};

use blockdraft_text::chat::{Piece, ReplyParser};

const DIM: &str = "\x1b[2m";
const NORMAL: &str = "\x1b[0m";

pub(crate) struct Screen {
    is_terminal: bool,
    /// With one, reasoning is dimmed and has no tags around it.
    parser: Option<ReplyParser>,
    is_reasoning: bool,
}

impl Screen {
    /// The parser serves only on a terminal that shows styles.
    pub(crate) fn new(parser: Option<ReplyParser>) -> Screen {
        let is_terminal = io::stdout().is_terminal();
        let wants_styles = std::env::var_os("NO_COLOR").is_none_or(|set| set.is_empty());
        let has_styles = is_terminal && wants_styles && blockdraft_system::enable_styles();
        Screen { is_terminal, parser: parser.filter(|_| has_styles), is_reasoning: false }
    }

    /// Takes a token with its own text, and what a transcript has made of that.
    pub(crate) fn show(
        &mut self,
        (token, text): (Option<u32>, &str),
        transcribed: &str,
    ) -> io::Result<()> {
        let mut pieces = Vec::new();
        match &mut self.parser {
            Some(parser) => parser.push(token, text, &mut pieces),
            None => pieces.push(Piece::Answer(transcribed.to_owned())),
        }
        self.write(pieces)
    }

    /// Takes the transcript's last text.
    pub(crate) fn finish(&mut self, is_cut: bool, transcribed: &str) -> io::Result<()> {
        let mut pieces = Vec::new();
        match self.parser.take() {
            Some(parser) => parser.finish(is_cut, &mut pieces),
            None => pieces.push(Piece::Answer(transcribed.to_owned())),
        }
        self.write(pieces)
    }

    fn write(&mut self, pieces: Vec<Piece>) -> io::Result<()> {
        let mut stdout = io::stdout().lock();
        for piece in pieces {
            let is_reasoning = matches!(piece, Piece::Reasoning(_));
            let (Piece::Reasoning(text) | Piece::Answer(text)) = piece else { continue };
            let text = if self.is_terminal { inert(&text) } else { text };
            match (std::mem::replace(&mut self.is_reasoning, is_reasoning), is_reasoning) {
                (_, true) => write!(stdout, "{DIM}{text}{NORMAL}"),
                (true, false) => write!(stdout, "\n\n{text}"),
                (false, false) => write!(stdout, "{text}"),
            }?;
        }
        stdout.flush()
    }
}

/// A terminal would obey control characters, and a model may copy them from what it reads.
pub(crate) fn inert(text: &str) -> String {
    let shown = |own: char| {
        if own.is_control() && !"\n\t".contains(own) { char::REPLACEMENT_CHARACTER } else { own }
    };
    text.chars().filter(|&own| own != '\r').map(shown).collect()
}
