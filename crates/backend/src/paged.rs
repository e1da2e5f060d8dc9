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
}

impl<B: Backend> Paged<B> {
    /// A cache that takes memory only as sequences grow.
    pub fn new(backend: &mut B, shape: KvShape) -> Result<Self> {
        Ok(Paged { storage: backend.kv(shape)?, pool: PagePool::new(), tables: Vec::new(), shape })
    }

    /// Reserves room for `tree` after a sequence, adds it to `layout`, and returns the root's row.
    pub fn place(&mut self, layout: &mut Layout, sequence: usize, tree: Tree) -> usize {
        self.tables.resize_with(self.tables.len().max(sequence + 1), BlockTable::new);
        self.tables[sequence].reserve(&mut self.pool, tree.width());
        layout.push(tree, &self.tables[sequence])
    }

    /// Keeps the nodes of `path` from the sequence's last tree, and drops the rest.
    pub fn commit(&mut self, backend: &mut B, sequence: usize, path: &[usize]) -> Result<()> {
        backend.move_slots(&mut self.storage, &self.tables[sequence].commit(path))
    }

    /// Keeps at most the first `len` positions of a sequence.
    pub fn truncate(&mut self, sequence: usize, len: usize) {
        if let Some(table) = self.tables.get_mut(sequence) {
            table.truncate(&mut self.pool, len);
        }
    }

    /// The bytes of the pages that have been needed so far.
    pub fn bytes(&self) -> usize {
        self.pool.pages() * PAGE_LEN * self.shape.slot_bytes()
    }
}
