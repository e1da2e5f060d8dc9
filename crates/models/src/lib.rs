//! Target architectures, each written once for every [`Backend`](blockdraft_backend::Backend) and
//! weight format. One [`Model::forward`] serves prefill, decoding and verification.
//!
//! [`ModelConfig::read`] turns a checkpoint's settings into a [`spec`], which the [`parts`] load and run.
//!
//! ```no_run
#![doc = include_str!("../examples/greedy.rs")]
//! ```

mod architectures;
mod config;
mod error;
mod fingerprint;
mod input;
mod memory;
mod model;
mod ngrams;
pub mod parts;
mod placement;
pub mod spec;
mod stage;
mod vision;

pub use config::{LoadOptions, ModelConfig, Quantization};
pub use error::ModelError;
pub use fingerprint::fingerprint;
pub use input::{Input, Logits};
pub use model::{Model, Target};
pub use placement::{Placement, Site, Split};
pub use vision::{Embedding, Patches, Pixels, VisionConfig, VisionTower};
