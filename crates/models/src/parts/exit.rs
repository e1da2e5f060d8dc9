//! What follows the last layer: a norm, and a connection if the residual has several streams.

use blockdraft_backend::{Backend, Norm};

use super::{Connection, Residual};
use crate::error::Result;

/// The weights between the last layer and the output head.
pub struct Exit<B: Backend> {
    norm: Norm<B>,
    connection: Option<Connection<B>>,
}

impl<B: Backend> Exit<B> {
    /// Weights from their fields.
    pub fn new(norm: Norm<B>, connection: Option<Connection<B>>) -> Self {
        Exit { norm, connection }
    }

    /// The `next` of the last layer. One stream gets its norm later, since a norm that follows an addition
    /// serves only matmuls.
    pub fn early_norm(&self) -> Option<&Norm<B>> {
        self.connection.as_ref().map(|_| &self.norm)
    }

    /// The hidden states that the output head reads, after the last layer has run.
    pub fn states<'r>(&self, b: &mut B, residual: &'r mut Residual<B>) -> Result<&'r B::Buffer> {
        if self.connection.is_none() {
            residual.norm(b, &self.norm)?;
        }
        residual.output(b, self.connection.as_ref())
    }
}
