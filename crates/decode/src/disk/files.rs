//! The folder and its files, as docs/cache.md describes them.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::digest::{SHA256, digest};

/// The user's folder may hold anything and be open to anyone, so ours is inside it.
const FOLDER: &str = "blockdraft-cache";
/// It ends in the format's version.
const MAGIC: &[u8; 8] = b"bdcache1";
const TAG_LEN: usize = 16;
const OVERHEAD: usize = MAGIC.len() + NONCE_LEN + TAG_LEN;
/// What a file system hands out at a time.
const BLOCK: usize = 4096;
const UNFINISHED: &str = ".unfinished";

/// What a piece's file is called.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Name {
    /// A number that pieces can be searched by.
    pub(crate) rank: usize,
    digest: u128,
}

/// What finds a piece, and opens it.
#[derive(Clone, Copy)]
pub(crate) struct Key {
    pub(crate) name: Name,
    secret: [u8; 32],
}

impl Key {
    pub(crate) fn new(rank: usize, secret: [u8; 32]) -> Key {
        let hashed = digest(&SHA256, &secret);
        let digest = u128::from_be_bytes(*hashed.as_ref().first_chunk().expect("it has 32 bytes"));
        Key { name: Name { rank, digest }, secret }
    }

    /// Its tag is the checksum, and is several times as fast as SHA-256 on most machines.
    fn cipher(&self) -> LessSafeKey {
        LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &self.secret).expect("it has 256 bits"))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:032x}.piece", self.rank, self.digest)
    }
}

impl Name {
    pub(super) fn last_of(rank: usize) -> Name {
        Name { rank, digest: u128::MAX }
    }

    /// The name that a file's starts with, and the rest.
    fn parse(file: &str) -> Option<(Name, &str)> {
        let (rank, digest) = file.split_once(".piece")?.0.split_once('-')?;
        let name =
            Name { rank: rank.parse().ok()?, digest: u128::from_str_radix(digest, 16).ok()? };
        Some((name, file.strip_prefix(&name.to_string())?))
    }
}

pub(super) fn size_on_disk(piece_bytes: usize) -> usize {
    (piece_bytes + OVERHEAD).next_multiple_of(BLOCK)
}

/// One of our files.
pub(super) struct Listed {
    /// None for one that is being written, or that a crash has left.
    pub(super) name: Option<Name>,
    pub(super) bytes: usize,
    pub(super) used: SystemTime,
    path: PathBuf,
}

impl Listed {
    pub(super) fn remove(&self) -> io::Result<()> {
        match fs::remove_file(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }
}

pub(super) struct Folder(PathBuf);

impl Folder {
    pub(super) fn within(parent: &Path) -> io::Result<Folder> {
        Ok(Folder(std::path::absolute(parent)?.join(FOLDER)))
    }

    pub(super) fn path(&self) -> &Path {
        &self.0
    }

    fn path_of(&self, name: &Name) -> PathBuf {
        self.0.join(name.to_string())
    }

    /// Makes it if it is missing, and closes it to all but its owner.
    pub(super) fn prepare(&self) -> io::Result<()> {
        blockdraft_system::create_private_folder(&self.0)?;
        if !self.0.symlink_metadata()?.is_dir() {
            return Err(io::Error::other(format!("{FOLDER} in it is a link, not a folder")));
        }
        Ok(())
    }

    /// When a file was last added or removed, unless the folder is gone.
    pub(super) fn changed(&self) -> Option<SystemTime> {
        self.0.metadata().and_then(|found| found.modified()).ok()
    }

    pub(super) fn list(&self) -> io::Result<Vec<Listed>> {
        let ours = |entry: fs::DirEntry| {
            let file = entry.file_name();
            let (name, rest) = Name::parse(file.to_str()?)?;
            let found = entry.metadata().ok().filter(fs::Metadata::is_file)?;
            (rest.is_empty() || rest.ends_with(UNFINISHED)).then_some(Listed {
                name: rest.is_empty().then_some(name),
                bytes: (found.len() as usize).next_multiple_of(BLOCK),
                used: found.modified().ok()?,
                path: entry.path(),
            })
        };
        fs::read_dir(&self.0)?.filter_map(|entry| entry.map(ours).transpose()).collect()
    }

    pub(super) fn renew(&self, name: &Name) -> io::Result<()> {
        File::options().write(true).open(self.path_of(name))?.set_modified(SystemTime::now())
    }

    /// It does not wait for the disk: what a power cut spoils fails its check.
    pub(super) fn write(&self, key: &Key, bytes: &[u8]) -> io::Result<()> {
        let mut nonce = [0; NONCE_LEN];
        let mut sealed = bytes.to_vec();
        aws_lc_rs::rand::fill(&mut nonce).map_err(io::Error::other)?;
        let unique = Nonce::assume_unique_for_key(nonce);
        let tag = key.cipher().seal_in_place_separate_tag(unique, Aad::from(MAGIC), &mut sealed);
        let tag = tag.map_err(io::Error::other)?;
        // Only its owner can read a temporary file.
        let mut file = tempfile::Builder::new()
            .prefix(&format!("{}.", key.name))
            .suffix(UNFINISHED)
            .tempfile_in(&self.0)?;
        for part in [&MAGIC[..], &nonce, &sealed, tag.as_ref()] {
            file.write_all(part)?;
        }
        // The kernel's own stamp is too coarse to keep the order.
        file.as_file().set_modified(SystemTime::now())?;
        file.persist(self.path_of(&key.name))?;
        Ok(())
    }

    pub(super) fn read(&self, key: &Key, len: usize) -> io::Result<Vec<u8>> {
        let mut file = File::open(self.path_of(&key.name))?;
        let mut magic = [0; MAGIC.len()];
        let mut nonce = [0; NONCE_LEN];
        let mut bytes = vec![0; len + TAG_LEN];
        for part in [&mut magic[..], &mut nonce, &mut bytes] {
            file.read_exact(part)?;
        }
        let nonce = Nonce::assume_unique_for_key(nonce);
        if magic != *MAGIC
            || key.cipher().open_in_place(nonce, Aad::from(MAGIC), &mut bytes).is_err()
        {
            return Err(ErrorKind::InvalidData.into());
        }
        bytes.truncate(len);
        Ok(bytes)
    }
}
