//! Choosing where to run.

use std::fmt;

use blockdraft_backend::BackendError;
use blockdraft_draft::DraftError;
use blockdraft_models::ModelError;

use crate::Error;

/// Where an engine runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The first NVIDIA card, and as far as the model needs them the others and the CPU. With no card that
    /// can hold any of it, the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The first NVIDIA card, or the [`cards`](crate::EngineBuilder::cards) that are named, and the CPU for
    /// what they cannot hold. It needs the feature `cuda`, which is on by default.
    Cuda,
    /// The CUDA kernels on the CPU, for testing them. It needs the feature `cuda-emulated`.
    CudaEmulated,
    /// The backend that was given to [`build_on`](crate::EngineBuilder::build_on).
    External,
}

impl Device {
    /// The name in lower case, such as `cuda-emulated`.
    pub fn name(self) -> &'static str {
        match self {
            Device::Auto => "auto",
            Device::Cpu => "cpu",
            Device::Cuda => "cuda",
            Device::CudaEmulated => "cuda-emulated",
            Device::External => "external",
        }
    }

    pub(crate) fn or_card(self) -> Device {
        if self == Device::Auto { Device::Cuda } else { self }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Why this build cannot open a device.
pub(crate) fn unavailable(device: Device) -> Error {
    let cause = match device.or_card() {
        Device::External => "an external device needs `EngineBuilder::build_on`".to_owned(),
        card => format!("this build lacks the cargo feature `{card}`"),
    };
    BackendError::Device(cause.into()).into()
}

/// Whether another device might do.
pub(crate) fn is_the_devices_fault(error: &Error) -> bool {
    match error {
        Error::DoesNotFit { .. } => true,
        Error::Backend(error)
        | Error::Model(ModelError::Backend(error))
        | Error::Draft(
            DraftError::Backend(error) | DraftError::Model(ModelError::Backend(error)),
        ) => !matches!(error, BackendError::Sampling(_) | BackendError::Weights(_)),
        _ => false,
    }
}
