//! A name becomes local files: a model, its drafter and its vision tower.
//!
//! A name is a path, or a Hugging Face id such as `owner/repo`, `owner/repo:Q4_K_M`,
//! `owner/repo@revision`, or the address of a repository's page or file. What Ollama and LM Studio
//! have downloaded opens by the names that [`Hub::stored`] gives. Files go into the standard
//! Hugging Face cache, and what is there is used without asking the hub. Calls block, so make them
//! outside an async runtime.
//!
//! ```no_run
#![doc = include_str!("../examples/resolve.rs")]
//! ```

mod apps;
pub mod bundled;
mod cache;
mod checksum;
mod choose;
mod download;
mod draft_choice;
mod drafters;
mod error;
mod event;
mod files;
mod find_drafter;
mod hub;
mod id;
mod kind;
mod model;
mod names;
mod nearby;
mod outline;
mod probe;
mod remote;
mod resolve;
mod stored;
mod tower;

pub use draft_choice::DraftChoice;
pub use drafters::{Drafter, Drafters};
pub use error::HubError;
pub use event::Event;
pub use files::{Files, Vision, Wanted};
pub use find_drafter::published_drafter;
pub use hub::Hub;
pub use model::{Companion, Extent, Model};
pub use stored::{Keeper, Stored, Use};
