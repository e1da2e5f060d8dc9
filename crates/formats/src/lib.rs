//! GGUF and safetensors checkpoints, memory-mapped, behind one view.
//!
//! [`Checkpoint::open`] takes a file or a folder, follows splits and shards, and checks every count
//! and offset against the size of its file. A damaged file gives an error that names it.
//!
//! ```
#![doc = include_str!("../examples/list_tensors.rs")]
//! ```

mod checkpoint;
mod error;
mod fields;
mod file;
mod gguf;
mod locate;
mod safetensors;
mod tensor;

pub use checkpoint::Checkpoint;
pub use error::FormatError;
pub use fields::{FieldType, Fields};
pub use tensor::Tensor;
