//! The CPU backend: scalar, AVX2 and AVX-512 VNNI kernels, chosen at run time.
//!
//! ```
#![doc = include_str!("../examples/attend.rs")]
//! ```

mod attention;
mod backend;
mod buffer;
mod cache;
mod delta_net;
mod dry;
mod experts;
mod indexer;
mod light;
mod rows;
mod select;
mod streams;

pub use backend::Cpu;
pub use blockdraft_parallel::Isa;
pub use dry::DryCpu;
