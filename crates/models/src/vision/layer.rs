//! One layer of the vision tower.

use blockdraft_backend::{Activation, Backend, Heads, Layout, Mask};
use blockdraft_kv::{BlockTable, PagePool};
use blockdraft_verify::Tree;

use super::affine::{LayerNorm, Linear};
use crate::error::Result;

/// What a window's patches carry from layer to layer.
pub(super) struct WindowState<B: Backend> {
    rows: usize,
    pub(super) residual: B::Buffer,
    pub(super) angles: B::Buffer,
}

impl<B: Backend> WindowState<B> {
    pub(super) fn new(rows: usize) -> Self {
        WindowState { rows, residual: Default::default(), angles: Default::default() }
    }
}

/// What all windows and layers share.
pub(super) struct Scratch<B: Backend> {
    kv: B::Kv,
    batch: B::Batch,
    pub(super) buffers: Buffers<B::Buffer>,
}

#[derive(Default)]
pub(super) struct Buffers<Buffer> {
    pub(super) normed: Buffer,
    pub(super) expanded: Buffer,
    /// Keys, and later queries.
    turned: Buffer,
    /// Values, and later what attention makes of them.
    mixed: Buffer,
}

impl<B: Backend> Scratch<B> {
    pub(super) fn new(kv: B::Kv) -> Self {
        Scratch { kv, batch: Default::default(), buffers: Default::default() }
    }

    /// Makes the batch a chain of `rows` rows from position `first` of the cache's one sequence.
    fn place(&mut self, b: &mut B, first: usize, rows: usize) -> Result<()> {
        // A new pool numbers its pages alike each time, so a position always has the same slot.
        let (mut table, mut layout) = (BlockTable::new(), Layout::new());
        table.reserve(&mut PagePool::new(), first + rows);
        let moves = table.commit(&Vec::from_iter(0..first));
        debug_assert!(moves.is_empty(), "a chain stays where it is");
        layout.push(0, Tree::chain(&vec![0; rows]), &table);
        Ok(b.prepare(&mut self.batch, &layout, &mut self.kv)?)
    }
}

pub(super) struct Layer<B: Backend> {
    pub(super) head_dim: usize,
    pub(super) attention_norm: LayerNorm<B>,
    pub(super) queries: Linear<B>,
    pub(super) keys: Linear<B>,
    pub(super) values: Linear<B>,
    pub(super) output: Linear<B>,
    pub(super) mlp_norm: LayerNorm<B>,
    pub(super) up: Linear<B>,
    pub(super) activation: Activation,
    pub(super) down: Linear<B>,
}

impl<B: Backend> Layer<B> {
    /// Stores a window's keys and values, after the `before` of windows that it shares attention with.
    pub(super) fn store(
        &self,
        b: &mut B,
        window: &WindowState<B>,
        before: usize,
        s: &mut Scratch<B>,
    ) -> Result<()> {
        s.place(b, before, window.rows)?;
        let Buffers { normed, turned: keys, mixed: values, .. } = &mut s.buffers;
        self.attention_norm.apply(b, normed, &window.residual)?;
        self.keys.apply(b, keys, normed, Activation::Identity)?;
        self.values.apply(b, values, normed, Activation::Identity)?;
        let heads = Heads::new(None, (keys, None), values, Some(&window.angles), self.head_dim);
        Ok(b.rope_and_store(&mut s.kv, 0, heads, &s.batch)?)
    }

    /// Runs a window, once all the `keys` that it sees are stored.
    pub(super) fn update(
        &self,
        b: &mut B,
        window: &mut WindowState<B>,
        keys: usize,
        s: &mut Scratch<B>,
    ) -> Result<()> {
        // Posing as the last block shows these rows every key. Their angles do not come from it.
        s.place(b, keys - window.rows, window.rows)?;
        let Buffers { normed, expanded, turned: queries, mixed } = &mut s.buffers;
        // Normed again, which is cheaper than keeping a second copy of the whole image.
        self.attention_norm.apply(b, normed, &window.residual)?;
        self.queries.apply(b, queries, normed, Activation::Identity)?;
        b.norm_rope(queries, self.head_dim, None, Some(&window.angles))?;
        b.attend(mixed, (queries, None), &s.kv, 0, Mask::BLOCK, &s.batch)?;
        self.output.add_to(b, &mut window.residual, mixed)?;
        self.mlp_norm.apply(b, normed, &window.residual)?;
        self.up.apply(b, expanded, normed, self.activation)?;
        self.down.add_to(b, &mut window.residual, expanded)
    }
}
