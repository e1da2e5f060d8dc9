//! Why a model could not be loaded or run.

/// A model could not be loaded or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum ModelError {
    #[error(transparent)]
    Format(#[from] blockdraft_formats::FormatError),
    #[error(transparent)]
    Backend(#[from] blockdraft_backend::BackendError),
    #[error(
        "{file}: the architecture `{found}` is not supported as a target; the supported ones are: {supported}"
    )]
    Architecture { file: String, found: String, supported: String },
    #[error(
        "{file} is a drafter, not a target; give it as the drafter of the model that it was trained for"
    )]
    IsDrafter { file: String },
    #[error(
        "{file}: tensor `{tensor}` has shape {found:?}, but the model's settings call for {needed:?}"
    )]
    Shape { file: String, tensor: String, found: Vec<usize>, needed: Vec<usize> },
    #[error("{file}: tensor `{tensor}` is no part of the model that its settings describe")]
    UnusedTensor { file: String, tensor: String },
    #[error(
        "{file}: head {head} of its n-grams has {len} rows from row {first} on, but needs at least 1 within the table's {rows}"
    )]
    NGramRows { file: String, head: usize, first: i64, len: i64, rows: usize },
    #[error("{model} cannot take images: no vision tower is supported for its architecture")]
    NoVision { model: String },
    #[error("{file} holds no vision tower; {advice}")]
    NoTower { file: String, advice: &'static str },
    #[error(
        "{tower} makes embeddings of width {found}, but {model} has width {needed}; use the vision tower that was published with this model"
    )]
    TowerWidth { tower: String, model: String, found: usize, needed: usize },
    #[error("token {token} is outside the model's vocabulary of {vocab} tokens")]
    UnknownToken { token: u32, vocab: usize },
}

pub(crate) type Result<T> = std::result::Result<T, ModelError>;
