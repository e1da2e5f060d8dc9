//! The pieces that targets and drafters are built from. Shared within this workspace; not part of
//! the API.

mod layers;
mod names;
mod rope;
mod shape;
mod weights;

pub use layers::{Attention, Mlp, Pass, Scratch};
pub use names::{LayerNames, Names};
pub use rope::Rope;
pub use shape::LayerShape;
pub use weights::Weights;
