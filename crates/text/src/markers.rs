//! Keeping text that spells a special token from becoming that token.
//!
//! A template joins its own markers and a request's strings into one text. So each string is first
//! *escaped*: a noncharacter goes inside anything that spells a marker, and comes out again once the
//! text has been cut at the real ones.

use std::collections::HashMap;
use std::ops::Range;

use crate::Tokenizer;

pub(crate) const BREAK: char = '\u{fdd0}';
/// What stands for `BREAK` itself.
const LITERAL_BREAK: &str = "\u{fdd0}\u{fdd1}";

/// The added tokens that are in brackets. Others, such as runs of spaces, are ordinary text.
pub(crate) struct Markers {
    ids: HashMap<String, u32>,
    longest: usize,
}

impl Markers {
    pub(crate) fn new<'a>(added: impl IntoIterator<Item = (&'a String, &'a u32)>) -> Self {
        let is_marker = |text: &str| text.starts_with(['<', '[']) && text.ends_with(['>', ']']);
        let markers = added.into_iter().filter(|(text, _)| is_marker(text));
        let ids = HashMap::from_iter(markers.map(|(text, &id)| (text.clone(), id)));
        Markers { longest: ids.keys().map(String::len).max().unwrap_or(0), ids }
    }

    pub(crate) fn id(&self, text: &str) -> Option<u32> {
        self.ids.get(text).copied()
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = (&str, u32)> {
        self.ids.iter().map(|(text, &id)| (text.as_str(), id))
    }

    fn find(&self, text: &str) -> Option<(Range<usize>, u32)> {
        text.match_indices(['<', '[']).find_map(|(start, _)| {
            let bytes = text.as_bytes()[start..].iter().take(self.longest).enumerate();
            let mut ends =
                bytes.filter(|(_, byte)| b">]".contains(byte)).map(|(at, _)| start + at + 1);
            ends.find_map(|end| Some((start..end, self.id(&text[start..end])?)))
        })
    }

    pub(crate) fn escape(&self, text: &str) -> String {
        let (text, mut escaped) = (text.replace(BREAK, LITERAL_BREAK), String::new());
        let mut rest = text.as_str();
        while let Some((marker, _)) = self.find(rest) {
            escaped += &rest[..=marker.start];
            escaped.push(BREAK);
            rest = &rest[marker.start + 1..];
        }
        escaped + rest
    }
}

impl Tokenizer {
    /// Like `encode`, but what was escaped stays text.
    pub(crate) fn encode_escaped(&self, mut text: &str) -> Vec<u32> {
        let mut ids = Vec::new();
        while text.contains(BREAK) {
            let marker = self.markers.find(text);
            let span = marker.as_ref().map_or(text.len()..text.len(), |(span, _)| span.clone());
            let pieces =
                text[..span.start].split(LITERAL_BREAK).map(|piece| piece.replace(BREAK, ""));
            ids.extend(self.encode_ordinary(&Vec::from_iter(pieces).join(&BREAK.to_string())));
            ids.extend(marker.map(|(_, id)| id));
            text = &text[span.end..];
        }
        ids.extend(self.encode(text));
        ids
    }
}
