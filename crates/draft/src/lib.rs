//! Drafters: cheap guesses at a target's next tokens. A wrong guess costs time, never correctness.
//!
//! ```
#![doc = include_str!("../examples/guess.rs")]
//! ```

mod dflash2;
mod drafter;
mod error;
mod vocabulary;

pub use dflash2::DFlash2;
pub use drafter::{Accepted, Anchor, Drafter, load};
pub use error::DraftError;
