//! The pieces that targets and drafters are built from. Each loads what a [`spec`](crate::spec)
//! describes, and runs it on any backend.
//!
//! To load, make a [`Weights`] and a [`Positions`], and give them to each [`Layer`]. For a pass, place
//! the trees in a [`Pass`]'s cache, begin it and the positions, and run the layers on a [`Residual`] with one [`Scratch`].

mod attention;
mod connection;
mod exit;
mod experts;
mod indexer;
mod layer;
mod ledger;
mod mlp;
mod names;
mod pass;
mod positions;
mod recurrent;
mod residual;
mod rope;
mod shape;
mod source;
mod stacks;
mod unknown_keys;
mod weights;

pub use attention::Attention;
pub use connection::Connection;
pub use exit::Exit;
pub use indexer::Index;
pub use layer::Layer;
pub(crate) use ledger::Ledger;
pub use mlp::Mlp;
pub use names::{LayerNames, Names};
pub use pass::{Pass, Scratch};
pub use positions::Positions;
pub use recurrent::Recurrent;
pub use residual::Residual;
pub(crate) use rope::positive;
pub use rope::{Rope, UsualRope};
pub use shape::LayerShape;
pub(crate) use unknown_keys::refuse_unknown;
pub use weights::Weights;
pub(crate) use weights::check_shape;
