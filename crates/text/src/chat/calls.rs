//! Turning a call in a model's own syntax into a name and JSON arguments, as it is written.

use serde_json::Value;

use super::dialect::{Dialect, Tags};
use super::schema::Types;
use super::{Piece, Tool};
use crate::Scanner;
use crate::markers::BREAK;

/// Reads what lies between a call's opening and closing markers.
#[derive(Clone, Default)]
pub(super) struct CallParser {
    state: State,
    /// The part of the state's text that has been read.
    word: String,
    /// The index of the tool that is being called, if it was offered.
    tool: Option<usize>,
    has_called: bool,
    keys: usize,
}

#[derive(Clone, Default)]
enum State {
    #[default]
    Outside,
    Name,
    BetweenKeys,
    Key,
    /// Before the padding of a value.
    Padding(Types),
    Value(Types),
    /// In JSON arguments, with the brackets that are still to be closed.
    Json {
        open: Vec<char>,
        in_string: bool,
        is_escaped: bool,
    },
}

fn arguments(text: impl Into<String>, pieces: &mut Vec<Piece>) {
    pieces.extend(Some(text.into()).filter(|text| !text.is_empty()).map(Piece::Arguments));
}

/// The name in `{"name": "…", "arguments": {`, and the text from that last brace on.
fn json_head(text: &str) -> Option<(String, &str)> {
    fn skip<'a>(text: &'a str, words: &[&str]) -> Option<&'a str> {
        words
            .iter()
            .try_fold(text.trim_start(), |rest, word| Some(rest.strip_prefix(word)?.trim_start()))
    }
    let rest = skip(text, &["{", "\"name\"", ":"])?;
    let mut strings = serde_json::Deserializer::from_str(rest).into_iter::<String>();
    let name = strings.next()?.ok()?;
    let rest = skip(&rest[strings.byte_offset()..], &[",", "\"arguments\"", ":"])?;
    rest.starts_with('{').then_some((name, rest))
}

impl CallParser {
    /// Reads what it can. At the closing marker it returns the text inside, if that was no call.
    pub(super) fn advance(
        &mut self,
        scanner: &mut Scanner,
        dialect: &Dialect,
        tools: &[Tool],
        pieces: &mut Vec<Piece>,
    ) -> Option<String> {
        let close = dialect.close.scanned.as_str();
        loop {
            match (&self.state, dialect.tags) {
                (State::Json { .. }, _) => self.read_json(scanner, pieces)?,
                (State::Outside, None)
                    if !self.has_called
                        && let Some((name, rest)) =
                            json_head(&(self.word.clone() + &scanner.held)) =>
                {
                    scanner.held = rest.to_owned();
                    self.start(name, tools, pieces);
                    self.state =
                        State::Json { open: Vec::new(), in_string: false, is_escaped: false };
                }
                (State::Outside, tags) => {
                    match self.read(scanner, &[close, tags.map_or("", |tags| tags.name)])? {
                        0 => return Some(std::mem::take(self).finish("", tags, pieces)),
                        _ => (self.state, self.word) = (State::Name, String::new()),
                    }
                }
                (_, tags) => self.read_tag(scanner, (tags?, close), tools, pieces)?,
            }
        }
    }

    /// Adds to `word` as far as the first of `ends`, and returns which that was.
    fn read(&mut self, scanner: &mut Scanner, ends: &[&str]) -> Option<usize> {
        let (text, found) = scanner.take_until(ends);
        self.word += &text.replace(BREAK, "");
        found
    }

    fn start(&mut self, name: String, tools: &[Tool], pieces: &mut Vec<Piece>) {
        self.tool = tools.iter().position(|tool| tool.name == name);
        (self.has_called, self.keys) = (true, 0);
        pieces.push(Piece::Call(name));
    }

    /// Returns None when it needs more text.
    fn read_tag(
        &mut self,
        scanner: &mut Scanner,
        (tags, close): (&Tags, &str),
        tools: &[Tool],
        pieces: &mut Vec<Piece>,
    ) -> Option<()> {
        self.state = match self.state.clone() {
            State::Name => {
                self.read(scanner, &[tags.quote])?;
                self.start(self.word.trim().to_owned(), tools, pieces);
                State::BetweenKeys
            }
            State::BetweenKeys => match self.read(scanner, &[tags.key, tags.call_end, close])? {
                0 => State::Key,
                end => {
                    scanner.held.insert_str(0, if end == 2 { close } else { "" });
                    self.end_call(pieces);
                    State::Outside
                }
            },
            State::Key => {
                self.read(scanner, &[tags.quote])?;
                let key = self.word.trim();
                let types = self
                    .tool
                    .map(|tool| Types::of(&tools[tool].parameters, key))
                    .unwrap_or_default();
                let (before, quote) = (
                    if self.keys == 0 { "{" } else { ", " },
                    if types.is_string() { "\"" } else { "" },
                );
                arguments(format!("{before}{}: {quote}", Value::from(key)), pieces);
                self.keys += 1;
                State::Padding(types)
            }
            State::Padding(_) if scanner.held.is_empty() => return None,
            State::Padding(types) => {
                scanner.held =
                    scanner.held.strip_prefix(tags.padding).unwrap_or(&scanner.held).to_owned();
                State::Value(types)
            }
            State::Value(types) => {
                let found =
                    self.read(scanner, &[&[tags.padding, tags.value_end].concat(), tags.value_end]);
                self.write_value(&types, found.is_some(), pieces);
                found.map(|_| State::BetweenKeys)?
            }
            state => state,
        };
        self.word.clear();
        Some(())
    }

    /// A string is passed on as it comes. Any other value must be whole first.
    fn write_value(&mut self, types: &Types, is_whole: bool, pieces: &mut Vec<Piece>) {
        if types.is_string() {
            let quoted = Value::from(std::mem::take(&mut self.word)).to_string();
            arguments(&quoted[1..quoted.len() - usize::from(!is_whole)], pieces);
        } else if is_whole {
            arguments(types.json(&self.word), pieces);
        }
    }

    fn end_call(&self, pieces: &mut Vec<Piece>) {
        arguments(if self.keys == 0 { "{}" } else { "}" }, pieces);
        pieces.push(Piece::CallEnd);
    }

    fn read_json(&mut self, scanner: &mut Scanner, pieces: &mut Vec<Piece>) -> Option<()> {
        let State::Json { open, in_string, is_escaped } = &mut self.state else { return Some(()) };
        let end = scanner.held.char_indices().find_map(|(at, c)| {
            match c {
                _ if *is_escaped => *is_escaped = false,
                '\\' if *in_string => *is_escaped = true,
                '"' => *in_string = !*in_string,
                _ if *in_string => {}
                '{' => open.push('}'),
                '[' => open.push(']'),
                '}' | ']' => drop(open.pop()),
                // A marker has come before the last bracket.
                '<' | BREAK => return Some(at),
                _ => {}
            }
            open.is_empty().then_some(at + c.len_utf8())
        });
        let text: String = scanner.held.drain(..end.unwrap_or(scanner.held.len())).collect();
        arguments(text.replace(BREAK, ""), pieces);
        end.map(|_| self.close_json(pieces))
    }

    fn close_json(&mut self, pieces: &mut Vec<Piece>) {
        if let State::Json { open, in_string, .. } = std::mem::take(&mut self.state) {
            arguments(
                String::from_iter(
                    in_string.then_some('"').into_iter().chain(open.into_iter().rev()),
                ),
                pieces,
            );
            pieces.push(Piece::CallEnd);
        }
    }

    /// Closes whatever the model has left open. Returns the text, if it held no call.
    pub(super) fn finish(
        mut self,
        held: &str,
        tags: Option<&Tags>,
        pieces: &mut Vec<Piece>,
    ) -> String {
        self.word += if held.trim_start().len() <= 1 { held.trim_start() } else { "" };
        match self.state.clone() {
            State::Json { .. } => self.close_json(pieces),
            State::Padding(types) | State::Value(types) => {
                self.write_value(&types, true, pieces);
                self.end_call(pieces);
            }
            State::BetweenKeys | State::Key => self.end_call(pieces),
            _ if self.has_called => {}
            // A JSON call with its keys in another order, or without arguments.
            State::Outside
                if tags.is_none()
                    && let Ok(call) = serde_json::from_str::<Value>(&self.word)
                    && let Some(name) = call["name"].as_str() =>
            {
                pieces.push(Piece::Call(name.to_owned()));
                match call.get("arguments").or(call.get("parameters")) {
                    Some(Value::String(encoded)) => arguments(encoded, pieces),
                    object => arguments(object.map_or("{}".to_owned(), Value::to_string), pieces),
                }
                pieces.push(Piece::CallEnd);
            }
            State::Outside | State::Name => return self.word,
        }
        String::new()
    }
}
