//! Attention. It stops short of its output matrix, because layers differ in what they do with the
//! result.

use std::ops::Range;

use blockdraft_backend::{Activation, Backend, Heads, Mask, Norm};
use blockdraft_formats::Zeros;

use super::indexer::Indexer;
use super::source::Rows;
use super::{LayerNames, LayerShape, Pass, Positions, Scratch, Weights};
use crate::error::Result;
use crate::spec::{self, Gate, Name};

const QUERIES: Name = Name("self_attn.q_proj", "attn_q");
const KEYS: Name = Name("self_attn.k_proj", "attn_k");
const VALUES: Name = Name("self_attn.v_proj", "attn_v");
/// A file may stack those three.
const STACKED: Name = Name("self_attn.qkv_proj", "attn_qkv");
const OUTPUT: Name = Name("self_attn.o_proj", "attn_output");

/// The weights of one layer's attention.
pub struct Attention<B: Backend> {
    /// Its number among the layers of its cache.
    layer: usize,
    head_dim: usize,
    mask: Mask,
    /// Its numbers in the model's [`Positions`].
    rope: Option<usize>,
    temperature: Option<usize>,
    queries: Projection<B>,
    keys: Projection<B>,
    values: Projection<B>,
    gate: Option<B::Matrix>,
    head_norms: Option<[Norm<B>; 2]>,
    indexer: Option<Indexer<B>>,
    /// What the result of [`attend`](Self::attend) goes through.
    pub output: B::Matrix,
}

struct Projection<B: Backend> {
    matrix: B::Matrix,
    bias: Option<B::Vector>,
}

/// The tensors that hold a layer's queries, keys and values.
struct Stored<'a> {
    names: &'a LayerNames,
    hidden: usize,
    /// The rows of the one tensor, if they are stacked.
    stacked: Option<usize>,
    has_biases: bool,
}

impl Stored<'_> {
    /// `wanted` from the tensor `name`, which would lie at `rows` of a stack.
    fn load<B: Backend>(
        &self,
        weights: &mut Weights<'_, B>,
        (name, rows): (Name, Range<usize>),
        wanted: Rows<'_>,
    ) -> Result<Projection<B>> {
        let (name, first, len) = match self.stacked {
            Some(len) => (STACKED, rows.start, len),
            None => (name, 0, rows.len()),
        };
        let place = |row| first + (wanted.place)(row);
        let placed = Rows { place: &place, ..wanted };
        let matrix =
            weights.load(&self.names.weight_of(name), [len, self.hidden], Zeros::Few, placed)?;
        let load_bias = || -> Result<_> {
            let stored = weights.floats(&(self.names.tensor(name.0, name.1) + ".bias"), &[len])?;
            let biases = (0..wanted.outputs).map(|row| wanted.scale * stored[place(row)]);
            Ok(weights.backend.vector(&Vec::from_iter(biases))?)
        };
        Ok(Projection { matrix, bias: self.has_biases.then(load_bias).transpose()? })
    }
}

impl<B: Backend> Projection<B> {
    fn add_bias(&self, b: &mut B, x: &mut B::Buffer) -> Result<()> {
        Ok(self.bias.iter().try_for_each(|bias| b.add_bias(x, bias, Activation::Identity))?)
    }
}

impl<B: Backend> Attention<B> {
    /// Loads the attention that `spec` describes, as the `layer`th of its cache.
    pub fn load(
        weights: &mut Weights<'_, B>,
        positions: &mut Positions<B>,
        names: &LayerNames,
        shape: &LayerShape,
        spec: &spec::Attention,
        layer: usize,
    ) -> Result<Self> {
        let LayerShape { hidden, heads, kv_heads, head_dim: d, .. } = *shape;
        let wide = heads * d;
        let narrow = kv_heads * d;
        let holds_gates = spec.gate == Some(Gate::AfterQueries);
        let first_key = if holds_gates { 2 * wide } else { wide };
        let first_value = first_key + narrow;
        let stacked = weights.has(&names.weight_of(STACKED)).then_some(first_value + narrow);
        let stored = Stored { names, hidden, stacked, has_biases: spec.has_biases };

        let key_row = |row: usize| match spec.has_paired_rows {
            true => row - row % d + row % (d / 2) * 2 + row % d / (d / 2),
            false => row,
        };
        let query_row = |row: usize| key_row(row) + if holds_gates { row / d * d } else { 0 };
        assert!(
            spec.query_scale == 1.0 || spec.head_norms.is_none(),
            "a norm would undo the scale"
        );
        let queries = Rows { outputs: wide, place: &query_row, scale: spec.query_scale };
        let queries = stored.load(weights, (QUERIES, 0..first_key), queries)?;
        let gate = match spec.gate {
            None => None,
            Some(Gate::Apart(name)) => {
                Some(weights.matrix(&names.weight_of(name), [wide, hidden])?)
            }
            Some(Gate::AfterQueries) => {
                assert!(!spec.has_biases, "gates among the queries cannot have biases");
                let gate_row = |row: usize| row + row / d * d + d;
                let gates = Rows { place: &gate_row, ..Rows::all(wide) };
                Some(stored.load(weights, (QUERIES, 0..first_key), gates)?.matrix)
            }
        };
        let value_rows = first_value..first_value + narrow;
        let keys = Rows { place: &key_row, ..Rows::all(narrow) };
        let outputs = Rows { scale: spec.output_scale, ..Rows::all(hidden) };
        Ok(Attention {
            layer,
            head_dim: d,
            mask: spec.mask(),
            queries,
            gate,
            keys: stored.load(weights, (KEYS, first_key..first_value), keys)?,
            values: stored.load(weights, (VALUES, value_rows), Rows::all(narrow))?,
            output: weights.load(&names.weight_of(OUTPUT), [hidden, wide], Zeros::All, outputs)?,
            head_norms: spec.head_norms.map(|norms| weights.norms(names, norms, d)).transpose()?,
            indexer: spec
                .indexer
                .map(|own| Indexer::load(weights, names, hidden, &own))
                .transpose()?,
            rope: spec.rope.map(|rope| positions.add_rope(weights, rope)).transpose()?,
            temperature: spec.temperature.map(|own| positions.add_temperature(own, d)),
        })
    }

    /// Caches the rows' keys and values, and returns what they attend to.
    pub fn attend<'s>(
        &self,
        b: &mut B,
        x: &B::Buffer,
        pass: &mut Pass<B>,
        positions: &Positions<B>,
        s: &'s mut Scratch<B::Buffer>,
    ) -> Result<&'s B::Buffer> {
        let always = [
            (&self.queries.matrix, &mut s.queries),
            (&self.keys.matrix, &mut s.keys),
            (&self.values.matrix, &mut s.values),
        ];
        let gate = self.gate.as_ref().map(|gate| (gate, &mut s.gates));
        let indexed =
            self.indexer.iter().flat_map(|own| [&own.queries, &own.keys]).zip(&mut s.indexed);
        b.project(x, &mut Vec::from_iter(always.into_iter().chain(gate).chain(indexed)))?;
        self.queries.add_bias(b, &mut s.queries)?;
        self.store(b, true, pass, positions, s)?;
        if let Some(factors) = self.temperature.and_then(|own| positions.factors(own)) {
            b.norm_rope(&mut s.queries, self.head_dim, None, Some(factors))?;
        }
        let queries_gates = (&s.queries, self.gate.as_ref().map(|_| &s.gates));
        let Pass { cache, batch, index } = pass;
        let Some((indexer, index)) = self.indexer.as_ref().zip(index.as_ref()) else {
            b.attend(&mut s.mixed, queries_gates, &cache.storage, self.layer, self.mask, batch)?;
            return Ok(&s.mixed);
        };
        let ([queries, _, chosen], angles) =
            (&mut s.indexed, self.rope.map(|own| positions.angles(own)));
        indexer.choose(b, chosen, (queries, angles), index, self.layer)?;
        let kv_layer = (&cache.storage, self.layer);
        b.attend_chosen(&mut s.mixed, queries_gates, kv_layer, (chosen, indexer.sparsity), batch)?;
        Ok(&s.mixed)
    }

    /// Only caches the rows' keys and values.
    pub fn remember(
        &self,
        b: &mut B,
        x: &B::Buffer,
        pass: &mut Pass<B>,
        positions: &Positions<B>,
        s: &mut Scratch<B::Buffer>,
    ) -> Result<()> {
        let always = [(&self.keys.matrix, &mut s.keys), (&self.values.matrix, &mut s.values)];
        let indexed = self.indexer.as_ref().map(|own| (&own.keys, &mut s.indexed[1]));
        b.project(x, &mut Vec::from_iter(always.into_iter().chain(indexed)))?;
        self.store(b, false, pass, positions, s)
    }

    fn store(
        &self,
        b: &mut B,
        has_queries: bool,
        pass: &mut Pass<B>,
        positions: &Positions<B>,
        s: &mut Scratch<B::Buffer>,
    ) -> Result<()> {
        if let Some(indexer) = &self.indexer {
            let index = pass.index.as_mut().expect("a pass of sparse attention has an index");
            indexer.store(b, &s.indexed[1], index, self.layer)?;
        }
        self.keys.add_bias(b, &mut s.keys)?;
        self.values.add_bias(b, &mut s.values)?;
        let norm = |index: usize| self.head_norms.as_ref().map(|norms| &norms[index]);
        let queries = has_queries.then_some((&mut s.queries, norm(0)));
        let angles = self.rope.map(|rope| positions.angles(rope));
        let heads = Heads::new(queries, (&mut s.keys, norm(1)), &s.values, angles, self.head_dim);
        Ok(b.rope_and_store(&mut pass.cache.storage, self.layer, heads, &pass.batch)?)
    }
}
