//! What a backend can fail at.

/// A backend could not do what was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum BackendError {
    #[error("cannot get memory for {purpose}: {cause}")]
    Memory { purpose: &'static str, cause: String },
    #[error("cannot start {threads} threads: {cause}")]
    Threads { threads: usize, cause: std::io::Error },
    #[error("the {backend} backend does not support {what}")]
    Unsupported { backend: &'static str, what: String },
    #[error(transparent)]
    Device(Box<dyn std::error::Error + Send + Sync>),
    #[error(transparent)]
    Weights(blockdraft_quant::SourceError),
    #[error(transparent)]
    Sampling(#[from] blockdraft_verify::SamplingError),
}

/// The result of a backend's operation.
pub type Result<T> = std::result::Result<T, BackendError>;

impl BackendError {
    /// The system has refused the memory for a matrix.
    pub fn no_room_for_weights(cause: std::io::Error) -> Self {
        BackendError::Memory { purpose: "the weights", cause: cause.to_string() }
    }
}
