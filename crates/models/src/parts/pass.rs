//! What the layers of a pass share.

use blockdraft_backend::{Backend, KvShape, Layout, Paged, Rotation};

use crate::error::Result;

/// The rows of a pass, as the layers of one cache see them.
pub struct Pass<B: Backend> {
    pub batch: B::Batch,
    pub cache: Paged<B>,
    /// None for layers without RoPE.
    pub angles: Option<(Rotation<B>, B::Buffer)>,
}

impl<B: Backend> Pass<B> {
    pub fn new(
        b: &mut B,
        cache: KvShape,
        window: Option<usize>,
        rotation: Option<Rotation<B>>,
    ) -> Result<Self> {
        let (cache, angles) = (
            Paged::new(b, cache)?.with_window(window),
            rotation.map(|rotation| (rotation, Default::default())),
        );
        Ok(Pass { batch: Default::default(), cache, angles })
    }

    pub fn begin(&mut self, b: &mut B, layout: &Layout) -> Result<()> {
        self.cache.prepare(b, &mut self.batch, layout)?;
        if let Some((rotation, angles)) = &mut self.angles {
            b.rope_angles(angles, rotation, &self.batch)?;
        }
        Ok(())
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
}
