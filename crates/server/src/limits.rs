//! The limits that no flag changes. docs/server.md states them.

use std::time::Duration;

pub(crate) const JSON_DEPTH: usize = 64;
/// Enough for a prompt of a million token ids.
pub(crate) const JSON_VALUES: usize = 2_000_000;
/// Objects, lists and keys.
pub(crate) const JSON_STRUCTURES: usize = 500_000;
/// Values outside `prompt` and `logit_bias`, which are copied several times on the way to a template.
pub(crate) const COPIED_VALUES: usize = 250_000;
/// Of a prompt's text, or [`TOKEN_BYTES`] for each token of the context if that is more. One long word
/// takes some fifty times its length to tokenize.
pub(crate) const PROMPT_BYTES: usize = 4 << 20;
pub(crate) const TOKEN_BYTES: usize = 16;
pub(crate) const IMAGES: usize = 64;
/// Of all a request's images together.
pub(crate) const PIXELS: u64 = 64_000_000;
/// Of the images of all the requests that run or wait.
pub(crate) const HELD_PIXELS: usize = 128_000_000;
/// Replies to one request.
pub(crate) const CHOICES: usize = 128;
pub(crate) const STOPS: usize = 64;
pub(crate) const STOP_BYTES: usize = 1024;
pub(crate) const TOP_LOGPROBS: usize = 20;
/// Tokens that `/tokenize` describes one by one.
pub(crate) const PIECES: usize = 250_000;
pub(crate) const RESPONSE_FIELDS: usize = 64;
/// Connections besides one for each reply that may run or wait.
pub(crate) const SPARE_CONNECTIONS: usize = 1024;
/// Those that may wait to be accepted.
pub(crate) const BACKLOG: u16 = 1024;
/// How long a client may be silent before its connection can be closed to make room.
pub(crate) const GRACE: Duration = Duration::from_millis(100);
pub(crate) const HEADER_BYTES: usize = 128 << 10;
pub(crate) const HEADER_TIME: Duration = Duration::from_secs(300);
pub(crate) const BODY_TIME: Duration = Duration::from_secs(60);
/// A body up to this size never waits for room.
pub(crate) const SMALL_BODY: usize = 128 << 10;
/// The room for larger ones, in bodies of the largest size.
pub(crate) const LARGEST_BODIES: usize = 8;
/// The least that a body must grow, and in what time, to keep room that others wait for.
pub(crate) const PACE: (usize, Duration) = (128 << 10, Duration::from_secs(1));
/// Bodies with more bytes or values than these, or with images, are prepared one at a time.
pub(crate) const HEAVY_BODY: usize = 1 << 20;
pub(crate) const HEAVY_VALUES: usize = 10_000;
/// How often the device is asked whether it still answers.
pub(crate) const CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// A pass that takes longer is taken to hang.
pub(crate) const PASS_TIME: Duration = Duration::from_secs(600);
/// The longest that a stream stays silent.
pub(crate) const SILENCE: Duration = Duration::from_secs(3);
/// Threads that parse requests, render prompts and decode images.
pub(crate) const PREPARING_THREADS: usize = 4;
