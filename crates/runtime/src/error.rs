//! Everything that loading or generating can fail with.

/// Loading or generating failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum Error {
    #[error(transparent)]
    Format(#[from] blockdraft_formats::FormatError),
    #[error(transparent)]
    Text(#[from] blockdraft_text::TextError),
    #[error(transparent)]
    Backend(#[from] blockdraft_backend::BackendError),
    #[error(transparent)]
    Cuda(#[from] blockdraft_cuda::CudaError),
    #[error(transparent)]
    Model(#[from] blockdraft_models::ModelError),
    #[error(transparent)]
    Draft(#[from] blockdraft_draft::DraftError),
    #[error(transparent)]
    Sampling(#[from] blockdraft_verify::SamplingError),
    #[error("the prompt is empty")]
    EmptyPrompt,
    #[error("{tokens} tokens do not fit in a context of {context}")]
    ContextFull { tokens: usize, context: usize },
    #[error("a width of {width} needs a drafter, and none is loaded")]
    NoDrafter { width: usize },
    #[error("the width is {width}, but must be from 1 to {most}")]
    Width { width: usize, most: usize },
    #[error(
        "there is no token to score: the text has {tokens} tokens, and the first {unscored} of each {context} are not scored"
    )]
    NothingToScore { tokens: usize, unscored: usize, context: usize },
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
