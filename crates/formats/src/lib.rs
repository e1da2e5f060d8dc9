//! GGUF and safetensors checkpoints behind one view.
//!
//! [`Checkpoint::open`] takes a file or a folder, follows splits and shards, and checks every count
//! and offset against the size of its file. A damaged file gives an error that names it.
//!
//! ```
#![doc = include_str!("../examples/list_tensors.rs")]
//! ```

#![forbid(unsafe_code)]

mod checkpoint;
mod error;
mod fields;
mod file;
mod finite;
mod gguf;
mod locate;
mod matrix;
mod quantization;
mod safetensors;
mod scaled;
mod table;
mod tensor;
mod zeros;

pub use checkpoint::Checkpoint;
pub use error::FormatError;
pub use fields::{FieldType, Fields};
pub use matrix::Matrix;
pub use table::Table;
pub use tensor::Tensor;
pub use zeros::Zeros;
