//! The indexer, which chooses the groups of positions that sparse attention sees.

use blockdraft_backend::{Backend, KvFormat, KvShape, Layout, Norm, Sparsity};

use super::{LayerNames, Pass, Positions, Weights};
use crate::error::Result;
use crate::spec;

/// The keys of a model's indexers, for [`Pass::with_index`].
pub struct Index<B: Backend> {
    pub(super) pass: Pass<B>,
    group_len: usize,
    /// With the number of its one RoPE, which turns a group as its first position.
    positions: (Positions<B>, usize),
}

impl<B: Backend> Index<B> {
    /// For `layers` layers of this attention, if it has an indexer. `format` is that of their own cache.
    pub fn load(
        weights: &mut Weights<'_, B>,
        attention: &spec::Attention,
        layers: usize,
        format: KvFormat,
    ) -> Result<Option<Self>> {
        let Some((indexer, rope)) = attention.indexer.zip(attention.rope) else { return Ok(None) };
        // Coarser keys would change which groups are chosen.
        let format = if format == KvFormat::F32 { format } else { KvFormat::F16 };
        let mut positions = Positions::default();
        let rope = positions.add_rope(weights, rope)?;
        Ok(Some(Index {
            pass: Pass::new(
                weights.backend,
                KvShape::trail(layers, indexer.head_dim, format),
                None,
            )?,
            group_len: indexer.sparsity.group_len,
            positions: (positions, rope),
        }))
    }

    /// Starts a pass over the trees of `layout`, which is the attention's.
    pub(super) fn begin(&mut self, b: &mut B, layout: &Layout) -> Result<()> {
        let mut own = self.pass.place_like(layout);
        own.turn_in_runs(self.group_len);
        self.pass.begin(b, &own)?;
        self.positions.0.begin(b, &own, &self.pass.batch)
    }
}

/// The weights of one layer's indexer.
pub(super) struct Indexer<B: Backend> {
    pub(super) sparsity: Sparsity,
    head_dim: usize,
    pub(super) queries: B::Matrix,
    pub(super) keys: B::Matrix,
    /// Over each query head, and over a group's key.
    norms: [Norm<B>; 2],
}

impl<B: Backend> Indexer<B> {
    pub(super) fn load(
        weights: &mut Weights<'_, B>,
        names: &LayerNames,
        hidden: usize,
        &spec::Indexer { heads, head_dim, sparsity, norms }: &spec::Indexer,
    ) -> Result<Self> {
        // Safetensors stack the two.
        let wide = heads * head_dim;
        let mut load = |own: &str, first: usize, outputs: usize| {
            let name = names.weight("self_attn.indexer.index_qk_proj", own);
            match weights.is_gguf() {
                true => weights.matrix(&name, [outputs, hidden]),
                false => {
                    weights.rows(&name, [wide + head_dim, hidden], outputs, &|row| first + row)
                }
            }
        };
        Ok(Indexer {
            sparsity,
            head_dim,
            queries: load("indexer.q_proj", 0, wide)?,
            keys: load("indexer.k_proj", wide, head_dim)?,
            norms: weights.norms(names, norms, head_dim)?,
        })
    }

    /// Takes in the rows' keys.
    pub(super) fn store(
        &self,
        b: &mut B,
        keys: &B::Buffer,
        index: &mut Index<B>,
        layer: usize,
    ) -> Result<()> {
        let Index { pass: Pass { cache, batch, .. }, positions: (positions, rope), .. } = index;
        let (keys, angles) = ((keys, &self.norms[1]), positions.angles(*rope));
        Ok(b.store_groups((&mut cache.storage, layer), keys, angles, self.sparsity, batch)?)
    }

    /// Sets `out` to each row's groups. `angles` are those of the rows' own positions.
    pub(super) fn choose(
        &self,
        b: &mut B,
        out: &mut B::Buffer,
        (queries, angles): (&mut B::Buffer, Option<&B::Buffer>),
        Index { pass, .. }: &Index<B>,
        layer: usize,
    ) -> Result<()> {
        b.norm_rope(queries, self.head_dim, Some(&self.norms[0]), angles)?;
        Ok(b.choose_groups(out, queries, (&pass.cache.storage, layer), self.sparsity, &pass.batch)?)
    }
}
