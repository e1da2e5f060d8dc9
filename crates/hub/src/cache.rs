//! A repository's folder in the Hugging Face cache, which other programs share.
//!
//! `blobs`, `snapshots` and `refs` are laid out as the Python client does. They cannot say which files
//! a commit has besides the cached ones, so that goes into a folder of our own beside them.

use std::cmp::Reverse;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::error::{Result, on_disk};
use crate::id::{Id, MAIN};
use crate::nearby::entries;

/// The version of all that lies in it is in its name.
const OWN_FOLDER: &str = "blockdraft/v1";
const LISTING: &str = "listing.json";

#[derive(Default, Deserialize, Serialize)]
struct Listing {
    /// The branches and tags that have led to the commit.
    revisions: Vec<String>,
    files: Vec<String>,
}

/// One commit of a repository.
#[derive(Clone)]
pub(crate) struct Snapshot {
    pub(crate) repository: String,
    /// The branch, tag or commit that was asked for.
    pub(crate) revision: String,
    pub(crate) commit: String,
    /// All the commit's files if `is_listed`, else only the cached ones.
    pub(crate) files: Vec<String>,
    pub(crate) is_listed: bool,
    root: PathBuf,
}

impl Snapshot {
    pub(crate) fn new(cache: &Path, id: &Id, commit: &str, files: Vec<String>) -> Snapshot {
        let (Id { repository, revision, .. }, root) = (id.clone(), root_of(cache, &id.repository));
        Snapshot { repository, revision, commit: commit.to_owned(), files, is_listed: true, root }
    }

    /// The same commit, once all its files are known.
    pub(crate) fn with_listing(&self, files: Vec<String>) -> Snapshot {
        Snapshot { files, is_listed: true, ..self.clone() }
    }

    /// The cached commits that an id's revision has led to, the latest first.
    pub(crate) fn all_of(cache: &Path, id: &Id) -> Vec<Snapshot> {
        let root = root_of(cache, &id.repository);
        let commit_of = |name: &str| {
            fs::read_to_string(root.join("refs").join(name)).ok().map(|text| text.trim().to_owned())
        };
        let current = commit_of(&id.revision);
        let named =
            Vec::from_iter(files_in(&root.join("refs")).iter().filter_map(|r| commit_of(r)));
        let mut folders = [OWN_FOLDER, "snapshots"].map(|name| entries(&root.join(name))).concat();
        folders.sort_by_cached_key(|folder| {
            let is_current = current.as_ref().is_some_and(|commit| folder.ends_with(commit));
            Reverse((is_current, folder.metadata().and_then(|folder| folder.modified()).ok()))
        });
        let mut found: Vec<Snapshot> = Vec::new();
        for commit in folders.iter().filter_map(|folder| folder.file_name()?.to_str()) {
            let mut snapshot = Snapshot::new(cache, id, commit, Vec::new());
            let listing = snapshot.listing();
            let was_reached = match &listing {
                Some(listing) => listing.revisions.contains(&id.revision),
                // Other clients keep no history, and what a branch has left behind has no name.
                None => {
                    id.revision == MAIN
                        && current.is_some()
                        && !named.iter().any(|other| other == commit)
                }
            };
            let is_meant =
                was_reached || commit == id.revision || current.as_deref() == Some(commit);
            if is_meant && found.iter().all(|other| other.commit != commit) {
                snapshot.is_listed = listing.is_some();
                snapshot.files = listing.map_or_else(|| files_in(&snapshot.path("")), |l| l.files);
                found.push(snapshot);
            }
        }
        found
    }

    fn listing(&self) -> Option<Listing> {
        serde_json::from_slice(&fs::read(self.own_folder().join(LISTING)).ok()?).ok()
    }

    /// Stores its list of files, and that its revision led to it.
    pub(crate) fn remember(&self) -> Result<()> {
        let mut revisions = self.listing().unwrap_or_default().revisions;
        if !revisions.contains(&self.revision) {
            revisions.push(self.revision.clone());
        }
        let listing = Listing { revisions, files: self.files.clone() };
        write(&self.own_folder().join(LISTING), serde_json::json!(listing).to_string().as_bytes())
    }

    /// Points its branch or tag at it.
    pub(crate) fn become_current(&self) -> Result<()> {
        if self.revision == self.commit {
            return Ok(());
        }
        write(&self.root.join("refs").join(&self.revision), self.commit.as_bytes())
    }

    /// The id of a file or a folder in it.
    pub(crate) fn label(&self, entry: &str) -> String {
        match entry.strip_suffix(".gguf") {
            Some(_) => format!("{}:{entry}", self.repository),
            None => self.repository.clone(),
        }
    }

    /// Where a file is, once it is cached.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        let folder = self.root.join("snapshots").join(&self.commit);
        if name.is_empty() { folder } else { folder.join(name) }
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.path(name).exists()
    }

    /// Where a file's contents are, for all commits.
    pub(crate) fn blob(&self, etag: &str) -> PathBuf {
        self.root.join("blobs").join(etag)
    }

    /// What every client locks while it writes that blob.
    pub(crate) fn lock(&self, etag: &str) -> PathBuf {
        let own = self.root.file_name().unwrap_or_default();
        self.root.with_file_name(".locks").join(own).join(format!("{etag}.lock"))
    }

    /// Puts a blob in its place among the commit's files.
    pub(crate) fn add(&self, name: &str, etag: &str) -> Result<()> {
        let up = "../".repeat(2 + name.matches('/').count());
        link(&Path::new(&up).join("blobs").join(etag), &self.path(name))?;
        let _ = fs::remove_dir_all(self.pieces(name));
        Ok(())
    }

    /// The folder for the parts of a file that were fetched without the rest.
    pub(crate) fn pieces(&self, name: &str) -> PathBuf {
        self.own_folder().join("pieces").join(format!("{name}.pieces"))
    }

    /// Saves such a part, unless another run has finished the file meanwhile.
    pub(crate) fn keep_piece(&self, name: &str, piece: &str, bytes: &[u8]) -> Result<()> {
        let written = write(&self.pieces(name).join(piece), bytes);
        if !self.has(name) {
            return written;
        }
        let _ = fs::remove_dir_all(self.pieces(name));
        Ok(())
    }

    /// The file that says when a hub last gave no answer about it.
    pub(crate) fn silence(&self) -> PathBuf {
        self.own_folder().join("silence")
    }

    fn own_folder(&self) -> PathBuf {
        self.root.join(OWN_FOLDER).join(&self.commit)
    }
}

pub(crate) fn root_of(cache: &Path, repository: &str) -> PathBuf {
    cache.join(format!("models--{}", repository.replace('/', "--")))
}

/// Those that have a folder in the cache.
pub(crate) fn repositories(cache: &Path) -> Vec<String> {
    let name_of = |root: &PathBuf| {
        let (owner, name) =
            root.file_name()?.to_str()?.strip_prefix("models--")?.split_once("--")?;
        Some(format!("{owner}/{name}"))
    };
    entries(cache).iter().filter_map(name_of).collect()
}

/// The names of the files below a folder, with slashes.
pub(crate) fn files_in(folder: &Path) -> Vec<String> {
    let of_entry = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        match path.symlink_metadata() {
            Ok(entry) if entry.is_dir() => {
                files_in(path).iter().map(|file| format!("{name}/{file}")).collect()
            }
            _ => Vec::from_iter(path.is_file().then(|| name.into_owned())),
        }
    };
    entries(folder).iter().flat_map(of_entry).collect()
}

/// Makes the folder that `path` is to lie in.
pub(crate) fn make_folder_for(path: &Path) -> Result<&Path> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).map_err(on_disk(folder))?;
    Ok(folder)
}

/// Writes a file so that nobody sees a part of it.
pub(crate) fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    // Unlike a temporary file's own, the usual permissions let a shared cache be read.
    let create = |draft: &Path| fs::File::create_new(draft);
    let draft = tempfile::Builder::new().make_in(make_folder_for(path)?, create);
    let written = draft.and_then(|mut draft| {
        draft.write_all(bytes)?;
        blockdraft_system::replace(&draft.into_temp_path(), path)
    });
    written.map_err(on_disk(path))
}

/// Makes `path` lead to `target`, which may be relative to its folder. A disk that has no links
/// gets a copy.
pub(crate) fn link(target: &Path, path: &Path) -> Result<()> {
    let source = make_folder_for(path)?.join(target);
    // Never one that another run has just made, and is about to follow.
    if fs::read_link(path).is_ok_and(|old| old != target) && !path.exists() {
        let _dangling = fs::remove_file(path);
    }
    match blockdraft_system::link(target, path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
            fs::copy(source, path).map(drop).map_err(on_disk(path))
        }
        _ => Ok(()),
    }
}
