//! Tokens to text, one at a time.

use splintr::StreamingDecoder;

/// Decodes a reply as it grows. Each piece is whole UTF-8, the pieces join to the whole text, and
/// none holds any part of the stop string that ends it. Control tokens have no text.
pub struct TextStream {
    decoder: StreamingDecoder,
    silent_tokens: Vec<u32>,
    stops: Vec<String>,
    /// Text that may yet turn out to start a stop string.
    held: String,
    stopped: bool,
}

impl TextStream {
    pub(crate) fn new(
        decoder: StreamingDecoder,
        silent_tokens: Vec<u32>,
        stops: &[String],
    ) -> Self {
        let stops = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        TextStream { decoder, silent_tokens, stops, held: String::new(), stopped: false }
    }

    /// Takes a token, and returns the text that is now certain, which may be none.
    pub fn push(&mut self, token: u32) -> String {
        if self.stopped || self.silent_tokens.binary_search(&token).is_ok() {
            return String::new();
        }
        self.held.extend(self.decoder.add_token_lossy(token));
        if let Some(start) = self.stops.iter().filter_map(|stop| self.held.find(stop)).min() {
            self.stopped = true;
            self.held.truncate(start);
            return std::mem::take(&mut self.held);
        }
        let starts_a_stop =
            |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let certain = self
            .held
            .char_indices()
            .map(|(at, _)| at)
            .find(starts_a_stop)
            .unwrap_or(self.held.len());
        self.held.drain(..certain).collect()
    }

    /// Whether a stop string has occurred.
    pub fn stopped(&self) -> bool {
        self.stopped
    }

    /// The text that was held back. An unfinished character becomes U+FFFD.
    pub fn finish(mut self) -> String {
        if self.stopped { self.held } else { self.held + &self.decoder.flush() }
    }
}
