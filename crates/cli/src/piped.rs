//! Text that is piped in beside a prompt.

use std::io::{IsTerminal, stdin};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::input::read_text;
use crate::output::note;

/// A program may be started with a pipe that nobody writes to or closes.
const PATIENCE: Duration = Duration::from_secs(3);

/// All of standard input, unless that is a terminal.
pub(crate) fn read() -> Result<String> {
    if stdin().is_terminal() {
        return Ok(String::new());
    }
    let (reading, done) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        if done.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
            note("waiting for the end of standard input; --prompt does not read it");
        }
    });
    let text = read_text(Path::new("-")).context("cannot read standard input");
    drop(reading);
    text
}

/// Whether text is waiting there. None of it is taken, since it may be meant for a script's next command.
pub(crate) fn is_waiting() -> bool {
    !stdin().is_terminal() && blockdraft_system::has_waiting_input()
}
