//! Lossless speculative decoding: open a model, and chat.
//!
//! ```no_run
#![doc = include_str!("../examples/chat.rs")]
//! ```
//!
//! This crate only composes the others: it chooses a device, plans memory, loads, and hands back an
//! [`Engine`]. The engine is a [`Decoder`], whose steps each draft a tree of guesses, run the target
//! once over all of them, and keep the path that the target itself would have sampled. So the tokens
//! are those of plain decoding.
//!
//! | Feature | Adds | Default |
//! |---|---|---|
//! | `cuda` | NVIDIA cards | on |
//! | `images` | reading PNG, JPEG and WebP files | on |
//! | `hub` | `Engine::open`, which takes hub ids and finds drafters | on |
//! | `cuda-emulated` | the CUDA kernels on the CPU, for tests | off |

#![forbid(unsafe_code)]

mod builder;
#[cfg_attr(not(feature = "cuda"), path = "no_card.rs")]
mod card;
mod device;
mod engine;
mod host;
mod learned;
mod load;
#[cfg(feature = "hub")]
mod open;
mod room;
mod saving;
mod spread;

pub use blockdraft_backend::{KvFormat, Profile};
pub use blockdraft_cpu::Isa;
pub use blockdraft_decode::{
    CacheDir, Capacity, Decoder, DrafterId, Error, Finish, Image, Intake, Listener, Load, Logprobs,
    MemoryPlan, Pass, Perplexity, Piece, Pieces, Prepared, RecordOptions, Recording, Reply,
    Request, Scheduler, Share, StepRecord, has_vision,
};
pub use blockdraft_draft::{fits as drafter_fits, has_mtp};
pub use blockdraft_formats::Checkpoint;
#[cfg(feature = "hub")]
pub use blockdraft_hub as hub;
pub use blockdraft_models::{ModelConfig, Quantization, fingerprint};
pub use blockdraft_quant::Format;
pub use blockdraft_text::{ChatTemplate, Grammar, Message, Tokenizer};
pub use blockdraft_verify::{LearnedFile, Sampling, Shape, Source, Speculation, Tree};
pub use builder::EngineBuilder;
pub use device::Device;
pub use engine::Engine;
#[cfg(feature = "hub")]
pub use open::OpenError;
pub use room::Arrangement;
pub use saving::Saving;

type Result<T> = std::result::Result<T, Error>;
