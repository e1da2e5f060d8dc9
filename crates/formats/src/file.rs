//! Reading parts of a file, and telling what it really holds.
//!
//! Files are read by position and never mapped. Another process can rewrite or shorten a file at
//! any time, which under a mapping is undefined behaviour, and loading repacks every weight anyway.

use std::io::ErrorKind;
use std::ops::Range;
use std::path::Path;
use std::sync::OnceLock;
use std::time::SystemTime;

use serde_json::Value;

use crate::FormatError;
use crate::error::{Result, invalid, unreadable};
use crate::zeros::are_zeros;

/// The largest JSON or text file that is read; the largest real tokenizers are under 40 MiB.
const MAX_TEXT_BYTES: usize = 256 << 20;
/// The bytes at a file's start that show what kind it is.
const HEAD_BYTES: usize = 256;

pub(crate) struct File {
    pub(crate) name: String,
    /// Its length when it was opened.
    pub(crate) len: usize,
    contents: Contents,
    head: Vec<u8>,
    last_zeros: OnceLock<usize>,
}

enum Contents {
    /// With the time of its last change, as it was opened.
    OnDisk(std::fs::File, Option<SystemTime>),
    Static(&'static [u8]),
}

impl File {
    pub(crate) fn open(path: &Path) -> Result<File> {
        let name = path.display().to_string();
        // Opening a pipe would block.
        if !path.metadata().map_err(unreadable(path))?.is_file() {
            return Err(invalid(name, "it is not a regular file"));
        }
        let file = std::fs::File::open(path).map_err(unreadable(path))?;
        let metadata = file.metadata().map_err(unreadable(path))?;
        let len = metadata.len();
        let len = usize::try_from(len)
            .map_err(|_| invalid(&name, format!("{len} bytes is too large for this system")))?;
        File::new(name, len, Contents::OnDisk(file, metadata.modified().ok()))
    }

    pub(crate) fn from_static(name: &str, bytes: &'static [u8]) -> Result<File> {
        File::new(name.to_owned(), bytes.len(), Contents::Static(bytes))
    }

    fn new(name: String, len: usize, contents: Contents) -> Result<File> {
        let mut file = File { name, len, contents, head: Vec::new(), last_zeros: OnceLock::new() };
        file.head = file.read(0..len.min(HEAD_BYTES))?;
        file.unless_impostor()
    }

    /// Fills `out` with the bytes from `start` on, which must lie within `len`.
    pub(crate) fn read_at(&self, start: usize, out: &mut [u8]) -> Result<()> {
        match &self.contents {
            Contents::Static(bytes) => out.copy_from_slice(&bytes[start..][..out.len()]),
            Contents::OnDisk(file, _) => blockdraft_system::read_exact_at(file, start as u64, out)
                .map_err(|cause| {
                    let file = self.name.clone();
                    match cause.kind() {
                        ErrorKind::UnexpectedEof => FormatError::Shrunk { file, had: self.len },
                        _ => FormatError::Io { file, cause },
                    }
                })?,
        }
        Ok(())
    }

    /// Weights that are read long after loading must still be those of the rest.
    pub(crate) fn check_unchanged(&self) -> Result<()> {
        let Contents::OnDisk(file, opened) = &self.contents else { return Ok(()) };
        if file.metadata().map_err(unreadable(Path::new(&self.name)))?.modified().ok() == *opened {
            return Ok(());
        }
        Err(invalid(&self.name, "it has been written to since it was opened; load the model again"))
    }

    /// Asks the system to start reading some bytes, if it takes such hints.
    pub(crate) fn prefetch(&self, start: usize, len: usize) {
        if let Contents::OnDisk(file, _) = &self.contents {
            blockdraft_system::will_read(file, start as u64, len as u64);
        }
    }

    pub(crate) fn read(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        self.read_at(range.start, &mut bytes)?;
        Ok(bytes)
    }

    pub(crate) fn is_gguf(&self) -> bool {
        self.head.starts_with(b"GGUF")
    }

    pub(crate) fn is_safetensors(&self) -> bool {
        self.head.get(8) == Some(&b'{')
    }

    /// The contents as UTF-8, without a byte order mark.
    pub(crate) fn text(&self) -> Result<String> {
        if self.len > MAX_TEXT_BYTES {
            let cause = format!("{} bytes is too large for a text file", self.len);
            return Err(invalid(&self.name, cause));
        }
        let mut text = String::from_utf8(self.read(0..self.len)?)
            .map_err(|error| invalid(&self.name, format!("it is not UTF-8: {error}")))?;
        text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
        Ok(text)
    }

    pub(crate) fn json(&self) -> Result<Value> {
        match serde_json::from_str(&self.text()?) {
            Ok(object @ Value::Object(_)) => Ok(object),
            Ok(_) => Err(invalid(&self.name, "it does not hold a JSON object")),
            Err(error) => Err(invalid(&self.name, format!("it is not valid JSON: {error}"))),
        }
    }

    /// Checks that the file reaches byte `end`, which `part` needs.
    pub(crate) fn reach(&self, end: u128, part: impl FnOnce() -> String) -> Result<usize> {
        let found = self.len;
        if end > found as u128 {
            return Err(FormatError::Truncated {
                file: self.name.clone(),
                part: part(),
                found,
                needed: end.to_string(),
            });
        }
        Ok(end as usize)
    }

    /// Where the zeros that end the file start.
    pub(crate) fn last_zeros(&self) -> Result<usize> {
        const RUN: usize = 1 << 16;
        if let Some(&known) = self.last_zeros.get() {
            return Ok(known);
        }
        let mut end = self.len;
        loop {
            let start = end.saturating_sub(RUN);
            let run = self.read(start..end)?;
            if start == 0 || !are_zeros(&run) {
                let filled = run.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
                return Ok(*self.last_zeros.get_or_init(|| start + filled));
            }
            end = start;
        }
    }

    /// Refuses the things that a failed download leaves under a model file's name.
    fn unless_impostor(self) -> Result<File> {
        let bytes = &self.head;
        let start = bytes.trim_ascii_start().to_ascii_lowercase();
        let cause = if bytes.is_empty() {
            "it is empty; download it again"
        } else if start.starts_with(b"version https://git-lfs") {
            "it is a Git LFS pointer, not the file itself; run `git lfs pull`"
        } else if [&b"<!doctype html"[..], b"<html", b"<?xml"]
            .iter()
            .any(|tag| start.starts_with(tag))
        {
            "it is an HTML page, probably an error from a download; download it again"
        } else if bytes.starts_with(b"PK\x03\x04") && !self.is_safetensors() {
            "it is a zip archive, such as a PyTorch checkpoint; convert it to safetensors or GGUF"
        } else {
            return Ok(self);
        };
        Err(invalid(&self.name, cause))
    }
}
