//! What the layers of a pass share.

use blockdraft_backend::{Backend, KvShape, Layout, Paged};

use super::Index;
use crate::error::Result;

/// The rows of a pass, as the layers of one cache see them.
pub struct Pass<B: Backend> {
    /// The rows, in the backend's form.
    pub batch: B::Batch,
    /// The keys and values of those layers.
    pub cache: Paged<B>,
    pub(super) index: Option<Box<Index<B>>>,
}

impl<B: Backend> Pass<B> {
    /// For layers that all see at most `window` positions.
    pub fn new(b: &mut B, cache: KvShape, window: Option<usize>) -> Result<Self> {
        Ok(Pass {
            batch: Default::default(),
            cache: Paged::new(b, cache)?.with_window(window),
            index: None,
        })
    }

    /// The same, for layers that may have indexers.
    pub fn with_index(self, index: Option<Index<B>>) -> Self {
        Pass { index: index.map(Box::new), ..self }
    }

    /// Its own cache and that of any index, which go together through every commit, fork and truncation.
    pub fn caches(&mut self) -> impl Iterator<Item = &mut Paged<B>> {
        let index = self.index.as_mut().map(|index| &mut index.pass.cache);
        index.into_iter().chain([&mut self.cache])
    }

    /// The bytes that those have grown to.
    pub(crate) fn bytes(&self) -> usize {
        self.cache.bytes() + self.index.as_ref().map_or(0, |index| index.pass.bytes())
    }

    /// Places the trees of another cache's layout in this one.
    pub(crate) fn place_like(&mut self, other: &Layout) -> Layout {
        let mut layout = Layout::new();
        for segment in other.segments() {
            self.cache.place(&mut layout, segment.sequence, segment.tree.clone());
            layout.set_images(&segment.images);
        }
        layout
    }

    /// Starts a pass over a layout whose trees have been placed in the cache.
    pub fn begin(&mut self, b: &mut B, layout: &Layout) -> Result<()> {
        self.index.iter_mut().try_for_each(|index| index.begin(b, layout))?;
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
    /// The scores of a lone expert.
    pub(super) zeros: Buffer,
    /// A sublayer's output, where that is not added as it is.
    pub(super) branch: Buffer,
    /// An indexer's queries and keys, and the groups that it chooses.
    pub(super) indexed: [Buffer; 3],
}
