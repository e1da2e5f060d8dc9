//! Text and tokens from the command line.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use blockdraft_runtime::{ChatTemplate, Engine, Message};
use blockdraft_text::chat::Chat;
use blockdraft_text::with_line_feeds;

use crate::output::note;
use crate::piped;

/// Far more than any context holds, and little enough to refuse an endless file quickly.
pub(crate) const MAX_FILE_BYTES: u64 = 256 << 20;

#[derive(clap::Args)]
#[group(id = "input", required = true, multiple = false)]
pub(crate) struct TextArgs {
    /// The text. Whatever is piped in follows it, after an empty line.
    #[arg(value_name = "TEXT")]
    text: Option<String>,
    /// The text alone.
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A file that holds the text; `-` is standard input.
    #[arg(long, value_name = "FILE")]
    prompt_file: Option<PathBuf>,
}

impl TextArgs {
    pub(crate) fn read(&self) -> Result<String> {
        self.read_with(|text| text)
    }

    /// `clean` changes what comes from a file or a pipe.
    fn read_with(&self, clean: fn(String) -> String) -> Result<String> {
        match (&self.text, &self.prompt_file) {
            (Some(text), _) => {
                let parts = [text.clone(), clean(piped::read()?)];
                Ok(Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("\n\n"))
            }
            (_, Some(path)) => read_text(path)
                .map(clean)
                .with_context(|| format!("cannot read {}", path.display())),
            _ => Ok(self.prompt.clone().unwrap_or_default()),
        }
    }

    /// Says so if text has been piped in, and is not going to be read.
    pub(crate) fn note_unread(&self) {
        if self.prompt.is_some() && piped::is_waiting() {
            note(
                "note: --prompt leaves piped text unread; to append it, give the prompt without the flag",
            );
        }
    }

    /// The same, for a message: how a file ends its lines is no part of what it says.
    pub(crate) fn read_message(&self, may_be_empty: bool) -> Result<String> {
        let text = self.read_with(|text| with_line_feeds(&text))?;
        if let Some(path) = &self.prompt_file {
            ensure!(
                may_be_empty || !text.is_empty(),
                "cannot read {}: it is empty",
                path.display()
            );
        }
        Ok(text)
    }
}

pub(crate) fn read_text(path: &Path) -> Result<String> {
    let source: Box<dyn Read> =
        if path == "-" { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
    let mut bytes = Vec::new();
    if source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
        bail!("it is larger than {} MiB", MAX_FILE_BYTES >> 20);
    }
    decode(&bytes)
}

/// UTF-8, or UTF-16 with a byte order mark, as Windows tools write it. The mark is dropped.
fn decode(bytes: &[u8]) -> Result<String> {
    ensure!(!bytes.starts_with(b"\xff\xfe\0\0"), "it is UTF-32; save it as UTF-8");
    match (encoding_rs::UTF_8.decode(bytes), str::from_utf8(bytes)) {
        ((text, _, false), _) => Ok(text.into_owned()),
        ((_, encoding, _), Err(error)) if encoding == encoding_rs::UTF_8 => {
            let at = error.valid_up_to();
            let line = bytes[..at].split(|&byte| byte == b'\n').count();
            bail!("it is not UTF-8, from byte {at} on, in line {line}; save it as UTF-8")
        }
        _ => bail!("it starts as UTF-16, but is not valid UTF-16"),
    }
}

fn template_of(engine: &Engine) -> Result<&ChatTemplate> {
    let name = &engine.config().name;
    engine.template().with_context(|| {
        format!("{name} has no chat template; use --raw with `generate` or `bench`")
    })
}

pub(crate) fn chat_of(engine: &Engine) -> Result<Chat> {
    Ok(Chat::new(template_of(engine)?.clone(), engine.intake().tokenizer().clone()))
}

/// The tokens that ask for the assistant's next turn. What the messages say stays text.
pub(crate) fn chat_prompt(engine: &Engine, messages: &[Message]) -> Result<Vec<u32>> {
    Ok(template_of(engine)?.encode(engine.tokenizer(), messages)?)
}

/// A number of tokens, such as 32768 or 32k, that is at least `LEAST`.
pub(crate) fn tokens<const LEAST: usize>(text: &str) -> Result<usize> {
    let (number, unit) =
        text.trim().split_at(text.trim().find(char::is_alphabetic).unwrap_or(text.trim().len()));
    let power = ["", "k", "m"].iter().position(|own| own.eq_ignore_ascii_case(unit));
    let count = number
        .trim()
        .parse::<usize>()
        .ok()
        .zip(power)
        .map(|(number, power)| number.saturating_mul(1 << (10 * power)));
    count
        .filter(|&count| count >= LEAST)
        .with_context(|| format!("it must be a whole number from {LEAST} up, such as 4096 or 32k"))
}

/// The same, for a context or a cache, whose positions are counted in 32 bits.
pub(crate) fn positions(text: &str) -> Result<usize> {
    let count = tokens::<1>(text)?;
    ensure!(count <= i32::MAX as usize, "it may be at most {}", i32::MAX);
    Ok(count)
}

/// A size, such as 24GiB.
pub(crate) fn bytes(text: &str) -> Result<usize> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (unit, number) = (unit.to_ascii_lowercase(), number.trim().parse::<f64>().ok());
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|&prefix| prefix == unit.trim_end_matches('b').trim_end_matches('i'));
    let (number, power) =
        number.zip(power).context("it must be a number with a unit, such as 24GiB or 900MB")?;
    ensure!(number > 0.0, "it must be above 0");
    let is_decimal = unit.ends_with('b') && !unit.contains('i');
    Ok((number * f64::powi(if is_decimal { 1000.0 } else { 1024.0 }, power as i32)) as usize)
}

#[cfg(test)]
#[test]
fn a_k_is_1024_tokens() {
    assert_eq!(
        ["7", "32k", "8K", "1m"].map(|text| positions(text).unwrap()),
        [7, 32_768, 8192, 1 << 20]
    );
    assert!(
        ["", "0", "0k", "k", "-1", "1.5k", "32kb", "2048m"]
            .iter()
            .all(|text| positions(text).is_err())
    );
}

#[cfg(test)]
#[test]
fn sizes_take_binary_and_decimal_units() {
    let sizes = ["24GiB", "24 GB", "1.5g", "900mb", "4096"].map(|text| bytes(text).unwrap());
    assert_eq!(sizes, [24 << 30, 24_000_000_000, 3 << 29, 900_000_000, 4096]);
    assert!(
        ["", "GiB", "0GB", "-1GB", "24 parsecs", "NaN"].iter().all(|text| bytes(text).is_err())
    );
}
