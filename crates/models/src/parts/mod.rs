//! The pieces that targets and drafters are built from. Shared within this workspace; not part of
//! the API.

mod attention;
mod layer;
mod mlp;
mod names;
mod pass;
mod recurrent;
mod rope;
mod shape;
mod weights;

pub use attention::{Attention, HeadRows};
pub use layer::{Layer, Mixer};
pub use mlp::Mlp;
pub use names::{LayerNames, Names};
pub use pass::{Pass, Scratch};
pub use recurrent::Recurrent;
pub use rope::Rope;
pub use shape::LayerShape;
pub use weights::Weights;
