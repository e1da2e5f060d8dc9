//! The CPU backend: scalar, AVX2 and AVX-512 VNNI kernels, chosen at run time.
//!
//! ```
#![doc = include_str!("../examples/attend.rs")]
//! ```

mod attention;
mod backend;
mod cache;
mod dry;
mod rows;

pub use backend::Cpu;
pub use blockdraft_parallel::Isa;
pub use dry::DryCpu;
