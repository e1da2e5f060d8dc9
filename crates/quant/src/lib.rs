//! GGUF's weight formats, and matmul over them for 1 to 32 rows and beyond.
//!
//! [`Format`] encodes and decodes blocks as they lie in a file. [`Packed`] holds a matrix in the
//! kernels' layout, at the size [`Format::packed_bytes_for`] gives. [`Matmul`] reads and unpacks each
//! weight once per call, and gives a row the same bits whatever the other rows and the number of
//! threads.
//!
//! ```
#![doc = include_str!("../examples/matmul.rs")]
//! ```

mod arena;
#[doc(hidden)]
pub mod block;
#[doc(hidden)]
pub mod codebook;
mod format;
mod iq3;
mod kernel;
mod levels;
mod matmul;
mod packed;
mod paged;
mod quantize;
mod search;
mod slots;
mod source;

pub use arena::{Arena, Region};
pub use format::{Format, UnknownFormat};
pub use matmul::{Matmul, Stacked};
pub use packed::Packed;
pub use slots::Slots;
pub use source::{Encoded, MatrixSource, SourceError};
