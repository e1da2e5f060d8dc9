//! The loop of lossless speculative decoding, on any backend.
//!
//! Each step drafts a tree of guesses, runs the target once over all of them, keeps the path that
//! the target itself would have sampled, and drops the rest. The tokens are those of plain decoding.
//! A [`Decoder`] holds the model and its drafters, and a [`Scheduler`] takes steps for its requests.
//!
//! ```no_run
#![doc = include_str!("../examples/on_reference.rs")]
//! ```

#![forbid(unsafe_code)]

mod chat;
mod decoder;
mod digest;
mod disk;
mod error;
mod generate;
mod images;
mod intake;
mod language;
mod logprobs;
mod measure;
mod memory_plan;
mod passes;
mod placing;
mod record;
mod rehearsal;
mod reply;
mod request;
mod scheduler;
mod setup;
mod share;
mod writer;

pub use chat::{Piece, Pieces};
pub use decoder::{Decoder, DrafterId};
pub use disk::CacheDir;
pub use error::Error;
pub use images::{Image, has_vision};
pub use intake::{Intake, Prepared};
pub use language::Language;
pub use logprobs::Logprobs;
pub use measure::{Pass, Perplexity};
pub use memory_plan::{MemoryPlan, Overhead};
pub use placing::{Devices, Placed};
pub use record::{RecordOptions, Recording};
pub use rehearsal::Rehearsal;
pub use reply::{Finish, Reply, StepRecord};
pub use request::Request;
pub use scheduler::{Capacity, Load, Scheduler};
pub use setup::{DrafterSource, Setup};
pub use share::Share;
pub use writer::Listener;
