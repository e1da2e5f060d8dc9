//! Looking for strings in a text that arrives in pieces.

/// Holds back whatever may yet turn out to start one of the strings.
#[derive(Clone, Debug, Default)]
pub struct Scanner {
    pub(crate) held: String,
}

impl Scanner {
    /// Adds to the text.
    pub fn push(&mut self, text: &str) {
        self.held += text;
    }

    /// Takes the text before the first of `strings`, and that string, whose index it returns. If there
    /// is none, it takes the text that cannot start one.
    pub fn take_until(&mut self, strings: &[impl AsRef<str>]) -> (String, Option<usize>) {
        let strings =
            || strings.iter().map(AsRef::as_ref).enumerate().filter(|(_, s)| !s.is_empty());
        let found =
            strings().filter_map(|(index, s)| Some((self.held.find(s)?, index, s.len()))).min();
        if let Some((start, index, len)) = found {
            let before = self.held[..start].to_owned();
            self.held.drain(..start + len);
            return (before, Some(index));
        }
        let may_start = |&at: &usize| strings().any(|(_, s)| s.starts_with(&self.held[at..]));
        let certain = self.held.char_indices().map(|(at, _)| at).find(may_start);
        (self.held.drain(..certain.unwrap_or(self.held.len())).collect(), None)
    }

    /// Takes what is held.
    pub fn take_rest(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
