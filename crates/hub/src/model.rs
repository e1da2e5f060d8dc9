//! An open checkpoint, and where it came from.

use std::ops::Deref;
use std::path::PathBuf;

use blockdraft_formats::Checkpoint;
use tempfile::TempDir;

use crate::cache::Snapshot;

/// How much of a model to fetch. One that is on this machine is always opened whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Extent {
    /// The settings, the tokenizer, and the tensors' names and shapes. The tensors may read as zeros.
    Header,
    /// Also the small tensors, which is enough to plan its memory. The matrices may read as zeros.
    Vectors,
    /// Everything, to run it.
    #[default]
    Whole,
}

/// A checkpoint that a name led to.
pub struct Model {
    pub(crate) checkpoint: Checkpoint,
    pub(crate) extent: Extent,
    /// The commit that it is from, and its file or folder there.
    pub(crate) origin: Option<(Snapshot, String)>,
    /// Holds the files, if they are only an outline.
    pub(crate) outline: Option<TempDir>,
    /// The tower that the program which downloaded it says is its own.
    pub(crate) known_tower: Option<PathBuf>,
}

impl Model {
    /// A name that leads to it again: its path, or its hub id if only a part of it is here.
    pub fn label(&self) -> String {
        self.outline.as_ref().and(self.hub_id()).unwrap_or_else(|| self.name().to_owned())
    }

    /// If it came from the hub: its repository, and the file if it is a GGUF.
    pub fn hub_id(&self) -> Option<String> {
        self.origin.as_ref().map(|(snapshot, entry)| snapshot.label(entry))
    }
}

impl From<Checkpoint> for Model {
    fn from(checkpoint: Checkpoint) -> Model {
        Model { checkpoint, extent: Extent::Whole, origin: None, outline: None, known_tower: None }
    }
}

impl Deref for Model {
    type Target = Checkpoint;

    fn deref(&self) -> &Checkpoint {
        &self.checkpoint
    }
}

/// Where a model's drafter or vision tower is.
pub enum Companion {
    /// In the model's own files. A drafter there is an MTP head.
    BuiltIn,
    /// In files of its own.
    Apart(Box<Model>),
}

impl Companion {
    /// Its own files, if it has any.
    pub fn apart(self) -> Option<Model> {
        match self {
            Companion::BuiltIn => None,
            Companion::Apart(model) => Some(*model),
        }
    }
}

impl From<Model> for Companion {
    fn from(model: Model) -> Companion {
        Companion::Apart(Box::new(model))
    }
}
