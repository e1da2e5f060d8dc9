//! Why a name did not become files.

use std::path::Path;

/// A name could not be turned into files.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum HubError {
    #[error(transparent)]
    Format(#[from] blockdraft_formats::FormatError),
    #[error(transparent)]
    Model(#[from] blockdraft_models::ModelError),
    #[error(transparent)]
    Text(#[from] blockdraft_text::TextError),
    #[error("{name} is neither a path nor a model's address on the hub: {cause}")]
    Address { name: String, cause: String },
    #[error("{name} is not a path, and cannot be fetched as a hub id: {cause}")]
    Fetch { name: String, cause: Box<HubError> },
    #[error("{cause}; its weights were not fetched")]
    Unsupported { cause: String },
    #[error("{model} cannot take images: its vocabulary lacks the token {token}")]
    NoImageToken { model: String, token: &'static str },
    #[error("{cause}")]
    NoMatch { cause: String },
    #[error("{what} is not in the cache, and {reason}")]
    Offline { what: String, reason: &'static str },
    #[error("{cause}")]
    Hub { cause: String },
    #[error("downloading {file} failed: {cause}")]
    Download { file: String, cause: String },
    #[error("{file} arrived damaged, and was deleted: the hub's checksum is {needed}, not {found}")]
    Checksum { file: String, found: String, needed: String },
    #[error("`none` cannot be combined with a drafter")]
    NoneWithDrafter,
    #[error("at most two drafters can run beside lookup, but these were given: {names}")]
    TooManyDrafters { names: String },
    #[error("{cause}")]
    DamagedTower { cause: blockdraft_formats::FormatError },
    #[error("cannot use {path}: {cause}")]
    Disk { path: String, cause: std::io::Error },
}

pub(crate) type Result<T> = std::result::Result<T, HubError>;

pub(crate) fn on_disk(path: &Path) -> impl Fn(std::io::Error) -> HubError {
    move |cause| HubError::Disk { path: path.display().to_string(), cause }
}

pub(crate) fn no_match(cause: impl Into<String>) -> HubError {
    HubError::NoMatch { cause: cause.into() }
}
