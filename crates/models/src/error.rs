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
    Architecture { file: String, found: String, supported: &'static str },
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
    #[error("{file}: tensor `{tensor}` is {found}, but must be a scale above 0")]
    Scale { file: String, tensor: String, found: f32 },
    #[error("token {token} is outside the model's vocabulary of {vocab} tokens")]
    UnknownToken { token: u32, vocab: usize },
}

pub(crate) type Result<T> = std::result::Result<T, ModelError>;
