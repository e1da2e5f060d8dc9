//! Why there is no card to run on, and failed driver calls.

use blockdraft_backend::BackendError;
use cudarc::driver::{DriverError, sys::CUresult};

/// The CUDA backend cannot start, or the driver refused a call.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum CudaError {
    #[error("no NVIDIA driver is installed: its library, libcuda, was not found")]
    NoDriver,
    #[error(
        "the NVIDIA driver supports CUDA {}.{}, but 12.0 is needed (driver 525 or later)",
        version / 1000, version % 1000 / 10
    )]
    OldDriver { version: i32 },
    #[error(
        "the {name} has compute capability {major}.{minor}, but 8.0 (Ampere) or later is needed"
    )]
    OldCard { name: String, major: usize, minor: usize },
    #[error(
        "cannot find a card with the number {number}: the driver shows {count}, counted from 0"
    )]
    NoSuchCard { number: usize, count: usize },
    #[error("one process cannot use both a real CUDA driver and the emulated one")]
    MixedDrivers,
    #[error("the CUDA emulator cannot be used: {0}")]
    Emulator(String),
    #[error("cannot start threads: {0}")]
    Threads(std::io::Error),
    #[error(
        "an earlier CUDA failure dropped the work that was queued for this pass; prepare it again"
    )]
    LostPass,
    #[error("CUDA could not {action}: {cause}")]
    Driver { action: &'static str, cause: String },
}

impl From<CudaError> for BackendError {
    fn from(error: CudaError) -> Self {
        BackendError::Device(Box::new(error))
    }
}

pub(crate) fn unsupported(what: String) -> BackendError {
    BackendError::Unsupported { backend: "cuda", what }
}

/// Names what a driver call was for.
pub(crate) trait Attempt<T> {
    fn to(self, action: &'static str) -> Result<T, CudaError>;
}

impl<T> Attempt<T> for Result<T, DriverError> {
    fn to(self, action: &'static str) -> Result<T, CudaError> {
        self.map_err(|error| {
            let text = error.error_string().map(|text| text.to_string_lossy());
            CudaError::Driver {
                action,
                cause: format!("{} ({:?})", text.unwrap_or_default(), error.0),
            }
        })
    }
}

impl Attempt<()> for CUresult {
    fn to(self, action: &'static str) -> Result<(), CudaError> {
        self.result().to(action)
    }
}
