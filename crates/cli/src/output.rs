//! Results go to stdout, and everything else to stderr. Neither panics if its reader has gone.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};

pub(crate) fn print(line: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{line}").context("cannot write to stdout")
}

pub(crate) fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// A reader such as `head` that has seen enough is no failure.
pub(crate) fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

pub(crate) fn size(bytes: usize) -> impl Display {
    indicatif::BinaryBytes(bytes as u64)
}

/// Shows how much of a prompt has been read, on a terminal and once that has taken a while.
pub(crate) fn prefill_bar() -> impl FnMut(usize, usize) + Send {
    let style = indicatif::ProgressStyle::with_template(
        "reading the prompt {wide_bar} {pos}/{len} tokens, {eta} left",
    );
    let (style, mut bar) = (style.expect("the template is valid"), None::<indicatif::ProgressBar>);
    move |done, total| {
        if done == total {
            bar.take().inspect(|bar| bar.finish_and_clear());
        } else if let Some(bar) = &bar {
            if bar.elapsed().as_millis() > 300 {
                bar.set_position(done as u64);
            }
        } else {
            bar = Some(indicatif::ProgressBar::new(total as u64).with_style(style.clone()));
        }
    }
}
