//! The two kinds of parallelism that blockdraft's CPU kernels use.
//!
//! - [`Simd`]: 16-lane vectors. A kernel is written once, and [`vectorize!`] compiles it for each
//!   instruction set and picks one at run time. Every float operation rounds the same way on all of
//!   them.
//! - [`ThreadPool`]: a fork and join that costs about a microsecond, so that it can be used
//!   hundreds of times per token.
//!
//! ```
#![doc = include_str!("../examples/sum_of_squares.rs")]
//! ```

mod isa;
mod pool;
mod simd;
mod sync;
mod tile;

pub use isa::{Isa, IsaError, Token};
pub use pool::{Disjoint, ThreadPool};
pub use simd::{Floats, Ints, LANES, Simd, exp, prefetch};
pub use tile::{accumulate, accumulate_halves, accumulate_runs};
