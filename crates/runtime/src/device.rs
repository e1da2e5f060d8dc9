//! Choosing where to run.

use std::fmt;

use blockdraft_backend::BackendError;
use blockdraft_cuda::{Cuda, CudaError};
use blockdraft_draft::DraftError;
use blockdraft_models::ModelError;

use crate::Error;

/// Where an engine runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// An NVIDIA card if there is one that can hold the model, else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The first NVIDIA card.
    Cuda,
    /// The CUDA kernels on the CPU, for testing them. It needs the feature `cuda-emulated`.
    CudaEmulated,
}

impl Device {
    /// The name in lower case, such as `cuda-emulated`.
    pub fn name(self) -> &'static str {
        match self {
            Device::Auto => "auto",
            Device::Cpu => "cpu",
            Device::Cuda => "cuda",
            Device::CudaEmulated => "cuda-emulated",
        }
    }

    pub(crate) fn or_card(self) -> Device {
        if self == Device::Auto { Device::Cuda } else { self }
    }

    pub(crate) fn open_card(self) -> Result<Cuda, CudaError> {
        match self {
            #[cfg(feature = "cuda-emulated")]
            Device::CudaEmulated => Cuda::emulated(),
            #[cfg(not(feature = "cuda-emulated"))]
            Device::CudaEmulated => Err(CudaError::Emulator(
                "this build lacks the cargo feature `cuda-emulated`".to_owned(),
            )),
            _ => Cuda::new(),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl Error {
    /// Whether the fault lies with the device, so that another might do.
    pub(crate) fn is_the_devices(&self) -> bool {
        match self {
            Error::Cuda(_) | Error::DoesNotFit { .. } => true,
            Error::Backend(error)
            | Error::Model(ModelError::Backend(error))
            | Error::Draft(
                DraftError::Backend(error) | DraftError::Model(ModelError::Backend(error)),
            ) => !matches!(error, BackendError::Sampling(_)),
            _ => false,
        }
    }
}
