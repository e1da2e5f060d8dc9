//! What the layers of a pass share.

use blockdraft_backend::{Backend, KvShape, Layout, Paged};

use crate::error::Result;

/// The rows of a pass, as the layers of one cache see them.
pub struct Pass<B: Backend> {
    /// The rows, in the backend's form.
    pub batch: B::Batch,
    /// The keys and values of those layers.
    pub cache: Paged<B>,
}

impl<B: Backend> Pass<B> {
    /// For layers that all see at most `window` positions.
    pub fn new(b: &mut B, cache: KvShape, window: Option<usize>) -> Result<Self> {
        Ok(Pass { batch: Default::default(), cache: Paged::new(b, cache)?.with_window(window) })
    }

    /// Starts a pass over a layout whose trees have been placed in the cache.
    pub fn begin(&mut self, b: &mut B, layout: &Layout) -> Result<()> {
        Ok(self.cache.prepare(b, &mut self.batch, layout)?)
    }
}

/// Buffers that layers reuse.
#[derive(Default)]
pub struct Scratch<Buffer> {
    pub(super) queries: Buffer,
    pub(super) keys: Buffer,
    pub(super) values: Buffer,
    pub(super) gates: Buffer,
    pub(super) mixed: Buffer,
    pub(super) expanded: Buffer,
    pub(super) scores: Buffer,
    /// A sublayer's output, where that is not added as it is.
    pub(super) branch: Buffer,
}
