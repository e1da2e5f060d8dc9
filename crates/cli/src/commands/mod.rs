//! One module for each subcommand.

pub(crate) mod bench;
pub(crate) mod chat;
pub(crate) mod fit;
pub(crate) mod generate;
pub(crate) mod inspect;
#[cfg(unix)]
pub(crate) mod launch;
pub(crate) mod models;
pub(crate) mod perplexity;
pub(crate) mod serve;
pub(crate) mod teach;
pub(crate) mod tokenize;
