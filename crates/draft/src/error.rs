//! Why a drafter could not be loaded or run.

/// A drafter could not be loaded or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum DraftError {
    #[error(transparent)]
    Format(#[from] blockdraft_formats::FormatError),
    #[error(transparent)]
    Backend(#[from] blockdraft_backend::BackendError),
    #[error(transparent)]
    Model(#[from] blockdraft_models::ModelError),
    #[error("{drafter} is {kind}, and only DFlash2 drafters are supported")]
    Kind { drafter: String, kind: String },
    #[error(
        "the drafter {drafter} does not fit {target}: its `{field}` is {found}, but the target {target_has}; use a drafter trained for this model"
    )]
    Misfit { drafter: String, target: String, field: String, found: String, target_has: String },
}

pub(crate) type Result<T> = std::result::Result<T, DraftError>;
