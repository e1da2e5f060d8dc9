//! Attention and the gated MLP. Each stops short of its output matrix, because architectures differ
//! in what they do with the result.

use blockdraft_backend::{Backend, Heads, KvShape, Layout, Mask, Norm, Paged};

use super::{LayerNames, LayerShape, Weights};
use crate::error::Result;

/// The rows of a pass, as every layer sees them.
pub struct Pass<B: Backend> {
    pub batch: B::Batch,
    pub angles: B::Buffer,
    pub cache: Paged<B>,
    frequencies: B::Vector,
}

impl<B: Backend> Pass<B> {
    pub fn new(b: &mut B, cache: KvShape, frequencies: &[f32]) -> Result<Self> {
        let (cache, frequencies) = (Paged::new(b, cache)?, b.vector(frequencies)?);
        Ok(Pass { batch: Default::default(), angles: Default::default(), cache, frequencies })
    }

    pub fn begin(&mut self, b: &mut B, layout: &Layout) -> Result<()> {
        b.prepare(&mut self.batch, layout, &mut self.cache.storage)?;
        Ok(b.rope_angles(&mut self.angles, &self.frequencies, &self.batch)?)
    }
}

/// Buffers that layers reuse.
#[derive(Default)]
pub struct Scratch<Buffer> {
    queries: Buffer,
    keys: Buffer,
    values: Buffer,
    attended: Buffer,
    gated: Buffer,
}

pub struct Attention<B: Backend> {
    layer: usize,
    head_dim: usize,
    queries: B::Matrix,
    keys: B::Matrix,
    values: B::Matrix,
    pub output: B::Matrix,
    query_norm: Option<Norm<B>>,
    key_norm: Option<Norm<B>>,
}

impl<B: Backend> Attention<B> {
    /// `paired` says that the file interleaves the rows of each query and key head.
    pub fn load(
        weights: &mut Weights<'_, B>,
        names: &LayerNames,
        layer: usize,
        shape: &LayerShape,
        paired: bool,
    ) -> Result<Self> {
        let LayerShape { hidden, heads, kv_heads, head_dim, .. } = *shape;
        let (wide, narrow, paired) =
            (heads * head_dim, kv_heads * head_dim, paired.then_some(head_dim));
        Ok(Attention {
            layer,
            head_dim,
            queries: weights.paired_matrix(
                &names.weight("self_attn.q_proj", "attn_q"),
                [wide, hidden],
                paired,
            )?,
            keys: weights.paired_matrix(
                &names.weight("self_attn.k_proj", "attn_k"),
                [narrow, hidden],
                paired,
            )?,
            values: weights
                .matrix(&names.weight("self_attn.v_proj", "attn_v"), [narrow, hidden])?,
            output: weights
                .matrix(&names.weight("self_attn.o_proj", "attn_output"), [hidden, wide])?,
            query_norm: None,
            key_norm: None,
        })
    }

    /// Adds a norm over each query head and each key head.
    pub fn with_head_norms(
        self,
        weights: &mut Weights<'_, B>,
        names: &LayerNames,
        epsilon: f32,
    ) -> Result<Self> {
        let mut norm = |safetensors, gguf| {
            weights.norm(&names.weight(safetensors, gguf), self.head_dim, epsilon)
        };
        let query_norm = Some(norm("self_attn.q_norm", "attn_q_norm")?);
        Ok(Attention {
            query_norm,
            key_norm: Some(norm("self_attn.k_norm", "attn_k_norm")?),
            ..self
        })
    }

    /// Caches the rows' keys and values, and returns what they attend to.
    pub fn attend<'s>(
        &self,
        b: &mut B,
        x: &B::Buffer,
        mask: Mask,
        pass: &mut Pass<B>,
        s: &'s mut Scratch<B::Buffer>,
    ) -> Result<&'s B::Buffer> {
        b.project(
            x,
            &mut [
                (&self.queries, &mut s.queries),
                (&self.keys, &mut s.keys),
                (&self.values, &mut s.values),
            ],
        )?;
        self.store(b, true, pass, s)?;
        b.attend(&mut s.attended, &s.queries, &pass.cache.storage, self.layer, mask, &pass.batch)?;
        Ok(&s.attended)
    }

    /// Only caches the rows' keys and values.
    pub fn remember(
        &self,
        b: &mut B,
        x: &B::Buffer,
        pass: &mut Pass<B>,
        s: &mut Scratch<B::Buffer>,
    ) -> Result<()> {
        b.project(x, &mut [(&self.keys, &mut s.keys), (&self.values, &mut s.values)])?;
        self.store(b, false, pass, s)
    }

    fn store(
        &self,
        b: &mut B,
        has_queries: bool,
        pass: &mut Pass<B>,
        s: &mut Scratch<B::Buffer>,
    ) -> Result<()> {
        let queries = has_queries.then_some((&mut s.queries, self.query_norm.as_ref()));
        let keys = (&mut s.keys, self.key_norm.as_ref());
        let heads = Heads::new(queries, keys, &s.values, &pass.angles, self.head_dim);
        Ok(b.rope_and_store(&mut pass.cache.storage, self.layer, heads, &pass.batch)?)
    }
}

pub struct Mlp<B: Backend> {
    gate: B::Matrix,
    up: B::Matrix,
    pub down: B::Matrix,
}

impl<B: Backend> Mlp<B> {
    pub fn load(
        weights: &mut Weights<'_, B>,
        names: &LayerNames,
        &LayerShape { hidden, mlp, .. }: &LayerShape,
    ) -> Result<Self> {
        Ok(Mlp {
            gate: weights.matrix(&names.weight("mlp.gate_proj", "ffn_gate"), [mlp, hidden])?,
            up: weights.matrix(&names.weight("mlp.up_proj", "ffn_up"), [mlp, hidden])?,
            down: weights.matrix(&names.weight("mlp.down_proj", "ffn_down"), [hidden, mlp])?,
        })
    }

    /// The input to `down`.
    pub fn expand<'s>(
        &self,
        b: &mut B,
        x: &B::Buffer,
        s: &'s mut Scratch<B::Buffer>,
    ) -> Result<&'s B::Buffer> {
        b.project_gated(&mut s.gated, x, &self.gate, &self.up)?;
        Ok(&s.gated)
    }
}
