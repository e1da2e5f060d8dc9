//! The limits that no flag changes. docs/server.md states them.

use std::time::Duration;

pub(crate) const JSON_DEPTH: usize = 64;
pub(crate) const IMAGES: usize = 64;
/// Of all a request's images together.
pub(crate) const PIXELS: u64 = 64_000_000;
/// Replies to one request.
pub(crate) const CHOICES: usize = 128;
pub(crate) const STOPS: usize = 64;
pub(crate) const STOP_BYTES: usize = 1024;
pub(crate) const TOP_LOGPROBS: usize = 20;
pub(crate) const HEADER_TIME: Duration = Duration::from_secs(300);
pub(crate) const BODY_TIME: Duration = Duration::from_secs(60);
/// The longest that a stream stays silent.
pub(crate) const SILENCE: Duration = Duration::from_secs(3);
/// Threads that parse requests, render prompts and decode images.
pub(crate) const PREPARING_THREADS: usize = 4;
