//! The file in which what a planner has learned waits for the next start.
//!
//! It is the text of a [`Learned`], and then a checksum of that and of the key.

use std::env;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use blockdraft_system::{create_private_file, user_cache};

use crate::Learned;

const EXTENSION: &str = "planner";
/// Several times what a planner can write.
const MOST_BYTES: u64 = 1 << 16;
const MOST_FILES: usize = 64;

/// Where what is [`Learned`] with one model, drafter, device and settings is kept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LearnedFile {
    folder: PathBuf,
    key: u64,
}

impl LearnedFile {
    /// `BLOCKDRAFT_PLANNER_DIR`, or else `blockdraft/planner` in the user's cache folder. None if that
    /// variable is `off` or empty, or the user has no home.
    pub fn default_folder() -> Option<PathBuf> {
        match env::var_os("BLOCKDRAFT_PLANNER_DIR") {
            Some(folder) if folder.is_empty() || folder == "off" => None,
            Some(folder) => Some(folder.into()),
            None => Some(user_cache()?.join("blockdraft").join("planner")),
        }
    }

    /// `key` is everything that the values depend on. Only its hash is written.
    pub fn new(folder: &Path, key: &[u8]) -> Self {
        // The program may change its working folder before it writes.
        let folder = std::path::absolute(folder).unwrap_or_else(|_| folder.to_owned());
        LearnedFile { folder, key: fnv(0xcbf2_9ce4_8422_2325, key) }
    }

    /// None if the file is missing, damaged, of another version or written for another key.
    pub fn read(&self) -> Option<Learned> {
        // Opening a pipe would wait for ever.
        let path = Some(self.path("")).filter(|path| path.is_file())?;
        let whole = io::read_to_string(File::open(path).ok()?.take(MOST_BYTES)).ok()?;
        let (text, _) = whole.rsplit_once("checksum ")?;
        (self.with_checksum(text) == whole).then(|| text.parse().ok())?
    }

    /// Replaces the file in one step, and deletes the folder's oldest files of this kind beyond 64.
    pub fn write(&self, learned: &Learned) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        // Programs in containers may have the same process id.
        let unfinished = self.path(&format!("-{:x}", RandomState::new().hash_one(())));
        let mut file = create_private_file(&unfinished)?;
        // There is no sync: the checksum catches what a power cut leaves.
        file.write_all(self.with_checksum(&learned.to_string()).as_bytes())
            .and_then(|()| fs::rename(&unfinished, self.path("")))
            .inspect_err(|_| drop(fs::remove_file(&unfinished)))?;
        self.delete_oldest()
    }

    fn path(&self, suffix: &str) -> PathBuf {
        self.folder.join(format!("{:016x}{suffix}.{EXTENSION}", self.key))
    }

    fn with_checksum(&self, text: &str) -> String {
        format!("{text}checksum {}\n", fnv(self.key, text.as_bytes()))
    }

    fn delete_oldest(&self) -> io::Result<()> {
        let paths = fs::read_dir(&self.folder)?.flatten().map(|entry| entry.path());
        let others = paths.filter(|path| is_ours(path) && *path != self.path(""));
        let dated = others.filter_map(|path| Some((path.metadata().ok()?.modified().ok()?, path)));
        let mut files = Vec::from_iter(dated);
        files.sort_unstable();
        for (_, path) in files.iter().rev().skip(MOST_FILES - 1) {
            // Another program may have been quicker.
            drop(fs::remove_file(path));
        }
        Ok(())
    }
}

/// The folder may hold the user's files too.
fn is_ours(path: &Path) -> bool {
    let key = path.file_stem().and_then(|stem| stem.to_str()?.split('-').next());
    path.extension() == Some(EXTENSION.as_ref())
        && key.is_some_and(|key| key.len() == 16 && key.bytes().all(|own| own.is_ascii_hexdigit()))
}

/// FNV-1a, since the standard library's hash may change with the compiler.
fn fnv(start: u64, bytes: &[u8]) -> u64 {
    bytes.iter().fold(start, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}
