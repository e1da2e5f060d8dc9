//! The part of speculative decoding that needs no tensors: draft trees, sampling and the walk.
//!
//! A [`Sampler`] picks the token whose logit plus Gumbel noise is largest, and the noise is a pure
//! function of the seed, the position and the token. So the token at a position depends on the
//! target's logits alone. [`walk`] follows a [`Tree`] of guesses for as long as they equal those
//! tokens, which is why no drafter can change the output.
//!
//! ```
#![doc = include_str!("../examples/walk.rs")]
//! ```

mod draw;
mod lattice;
mod noise;
mod sampler;
mod top;
mod tree;

pub use lattice::Lattice;
pub use sampler::{Sampler, Sampling, SamplingError};
pub use top::top_k;
pub use tree::{Step, Tree, walk, walk_chosen};
