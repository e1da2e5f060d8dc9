//! Tokens to text, one at a time.

use splintr::StreamingDecoder;

use crate::Scanner;

/// Decodes a reply as it grows. Each piece is whole UTF-8, the pieces join to the whole text, and
/// none holds any part of the stop string that ends it. Control tokens have no text.
pub struct TextStream {
    decoder: StreamingDecoder,
    silent_tokens: Vec<u32>,
    stops: Vec<String>,
    scanner: Scanner,
    stopped: bool,
}

impl TextStream {
    pub(crate) fn new(
        decoder: StreamingDecoder,
        silent_tokens: Vec<u32>,
        stops: &[String],
    ) -> Self {
        TextStream {
            decoder,
            silent_tokens,
            stops: stops.to_vec(),
            scanner: Scanner::default(),
            stopped: false,
        }
    }

    /// Takes a token, and returns the text that is now certain, which may be none.
    pub fn push(&mut self, token: u32) -> String {
        if self.stopped || self.silent_tokens.binary_search(&token).is_ok() {
            return String::new();
        }
        self.scanner.push(&self.decoder.add_token_lossy(token).unwrap_or_default());
        let (text, stop) = self.scanner.take_until(&self.stops);
        self.stopped = stop.is_some();
        text
    }

    /// Whether a stop string has occurred.
    pub fn stopped(&self) -> bool {
        self.stopped
    }

    /// The text that was held back. An unfinished character becomes U+FFFD.
    pub fn finish(mut self) -> String {
        if self.stopped { String::new() } else { self.scanner.take_rest() + &self.decoder.flush() }
    }
}
