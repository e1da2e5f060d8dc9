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

    /// The hidden states that the output head reads, after the last layer has run.
    pub fn states<'r>(&self, b: &mut B, residual: &'r mut Residual<B>) -> Result<&'r B::Buffer> {
        residual.norm(b, &self.norm)?;
        residual.output(b, self.connection.as_ref())
    }
}
