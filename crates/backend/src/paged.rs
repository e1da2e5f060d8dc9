//! A backend's KV storage together with its bookkeeping.

use blockdraft_kv::{BlockTable, PAGE_LEN, PagePool};
use blockdraft_verify::Tree;

use crate::{Backend, KvShape, Layout, Result};

/// One model's cache. Sequences are numbered from 0 by the caller, and start empty.
pub struct Paged<B: Backend> {
    /// What operations read and write.
    pub storage: B::Kv,
    pool: PagePool,
    tables: Vec<BlockTable>,
    shape: KvShape,
    window: Option<usize>,
}

impl<B: Backend> Paged<B> {
    /// A cache that takes memory only as sequences grow.
    pub fn new(backend: &mut B, shape: KvShape) -> Result<Self> {
        Ok(Paged {
            storage: backend.kv(shape)?,
            pool: PagePool::new(),
            tables: Vec::new(),
            shape,
            window: None,
        })
    }

    /// The same, for layers that all see at most `window` positions. It frees the pages behind them.
    pub fn with_window(self, window: Option<usize>) -> Self {
        Paged { window, ..self }
    }

    /// The committed positions of a sequence.
    pub fn len(&self, sequence: usize) -> usize {
        self.tables.get(sequence).map_or(0, BlockTable::len)
    }

    /// Reserves room for `tree` after a sequence, adds it to `layout`, and returns the root's row.
    pub fn place(&mut self, layout: &mut Layout, sequence: usize, tree: Tree) -> usize {
        self.tables.resize_with(self.tables.len().max(sequence + 1), BlockTable::new);
        self.tables[sequence].reserve(&mut self.pool, tree.width());
        layout.push(sequence, tree, &self.tables[sequence])
    }

    /// Keeps the nodes of `path` from the sequence's last tree, and drops the rest.
    pub fn commit(&mut self, backend: &mut B, sequence: usize, path: &[usize]) -> Result<()> {
        let table = &mut self.tables[sequence];
        let moves = table.commit(path);
        if let Some(window) = self.window {
            // A page to spare lets a sequence go back a little.
            table.release_before(&mut self.pool, table.len().saturating_sub(window + PAGE_LEN));
        }
        backend.move_slots(&mut self.storage, &moves)
    }

    /// Keeps at most the first `len` positions of a sequence, and returns how many it kept: none if
    /// the window would need pages that it has freed.
    pub fn truncate(&mut self, sequence: usize, len: usize) -> usize {
        let Some(table) = self.tables.get_mut(sequence) else { return 0 };
        let is_held =
            (len + 1).saturating_sub(self.window.unwrap_or(usize::MAX)) >= table.first_held();
        table.truncate(&mut self.pool, if is_held { len } else { 0 });
        table.len()
    }

    /// The bytes of the pages that have been needed so far.
    pub fn bytes(&self) -> usize {
        self.pool.pages() * PAGE_LEN * self.shape.slot_bytes()
    }
}
