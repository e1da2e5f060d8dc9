//! The seam between models and devices.
//!
//! A model is written once, in the coarse operations of [`Backend`]. [`Reference`] implements them
//! in plain scalar code, as the definition that other backends are tested against. A new backend
//! writes 13 methods, and `blockdraft-conformance` checks it.
//!
//! ```
#![doc = include_str!("../examples/reference.rs")]
//! ```

#![forbid(unsafe_code)]

mod addend;
mod backend;
mod error;
mod expert_cache;
mod experts;
mod layout;
mod paged;
mod profile;
mod recurrent;
mod reference;
mod round_trip;
mod shapes;
mod sparse;
mod stored;
mod streams;
mod usage;

pub use addend::Addend;
pub use backend::Backend;
pub use blockdraft_kv::{Move, PAGE_LEN};
pub use blockdraft_quant::MatrixSource;
pub use error::{BackendError, Result};
pub use expert_cache::{Deal, ExpertCache};
pub use experts::{Experts, Mixture, Residence, Routing, Stack, StackSource};
pub use layout::{ImageSpan, Layout, Segment};
pub use paged::Paged;
pub use profile::Profile;
pub use recurrent::{DeltaNet, StateShape, paths_to_leaves};
pub use reference::Reference;
pub use shapes::{
    Activation, Convolution, Heads, KvFormat, KvShape, Mask, Norm, Rotation, Selector,
};
pub use sparse::Sparsity;
pub use stored::{Extent, Part, Pieces};
pub use streams::{Mix, NGramGate};
pub use usage::Usage;
