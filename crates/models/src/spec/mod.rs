//! What a model computes, as plain data.
//!
//! An architecture turns a checkpoint's settings into a [`ModelSpec`], with a [`LayerSpec`] for each
//! layer. The shared [`parts`](crate::parts) load and run whatever is described, so nothing else needs
//! to know which architecture a model is.

mod layer;
mod model;
mod norm;
mod streams;
mod tower;

pub use layer::{
    Attention, ExpertNames, Experts, FeedForward, Gate, Indexer, LayerSpec, Mixer, Temperature,
};
pub(crate) use model::Fingerprinted;
pub use model::{DrafterFamily, ModelSpec};
pub use norm::{Gains, Name, Norm, Norms};
pub use streams::{NGrams, Streams};
pub(crate) use tower::{Tower, TowerKind};
