//! The CUDA backend, for cards from Ampere on.
//!
//! The kernels are embedded as PTX and the driver is loaded at run time, so building needs no
//! toolkit and the same program runs without a card. Operations only queue launches. When a result
//! is needed the queue runs, as one replayed graph if it has been seen before.
//!
//! ```
#![doc = include_str!("../examples/multiply.rs")]
//! ```

mod attention;
mod backend;
mod batch;
mod buffer;
mod cache;
mod claim;
mod device;
#[cfg(feature = "emulated")]
mod emulator;
mod error;
mod experts;
mod graphs;
mod indexer;
mod kernels;
mod launch;
mod lent;
mod matmul;
mod matrix;
mod memory;
mod ownership;
mod pack;
mod probe;
mod queue;
mod rows;
mod select;
mod state;
mod streams;

/// The structs and constants of cuda/args.h.
#[allow(unreachable_pub, dead_code, reason = "bindgen makes everything public")]
#[path = "generated/args.rs"]
mod args;

pub use backend::Cuda;
pub use error::CudaError;
