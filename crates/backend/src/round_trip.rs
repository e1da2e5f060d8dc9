//! What the default operations are made of: a backend's values go to the host, where the reference
//! works on them, and the result comes back.

use std::collections::HashMap;

use blockdraft_verify::{Lattice, Tree};

use crate::reference::{Buffer, experts, lattice};
use crate::{
    Backend, KvFormat, KvShape, Layout, Mixture, Norm, Paged, Reference, Result, Selector,
};

pub(crate) fn fetch<B: Backend>(b: &mut B, x: &B::Buffer) -> Result<Buffer> {
    match b.shape_of(x) {
        [0, columns] => Ok(Buffer::from_rows([], columns)),
        [_, columns] => Ok(Buffer::from_values(&b.read(x)?, columns)),
    }
}

pub(crate) fn fetch_norm<B: Backend>(b: &mut B, norm: &Norm<B>) -> Result<Norm<Reference>> {
    Ok(Norm::new(b.read_vector(&norm.gain)?, norm.epsilon))
}

/// Sets `out` to what `operation` makes of an empty buffer.
pub(crate) fn set<B: Backend>(
    b: &mut B,
    out: &mut B::Buffer,
    operation: impl FnOnce(&mut Buffer) -> Result<()>,
) -> Result<()> {
    let mut result = Buffer::default();
    operation(&mut result)?;
    b.write(out, &result.rows.concat(), result.columns)
}

/// Sets `x` to what `operation` makes of a copy of it.
pub(crate) fn change<B: Backend>(
    b: &mut B,
    x: &mut B::Buffer,
    operation: impl FnOnce(&mut Buffer) -> Result<()>,
) -> Result<()> {
    let mut copy = fetch(b, x)?;
    operation(&mut copy)?;
    b.write(x, &copy.rows.concat(), copy.columns)
}

/// Each of `matrices` times `x`.
pub(crate) fn products<B: Backend, const N: usize>(
    b: &mut B,
    x: &B::Buffer,
    matrices: [&B::Matrix; N],
) -> Result<[Buffer; N]> {
    let mut outputs = matrices.map(|_| B::Buffer::default());
    b.project(x, &mut Vec::from_iter(matrices.into_iter().zip(&mut outputs)))?;
    let mut products = matrices.map(|_| Buffer::default());
    for (product, output) in products.iter_mut().zip(&outputs) {
        *product = fetch(b, output)?;
    }
    Ok(products)
}

/// Only `project` multiplies, so each row goes through whole stacks.
pub(crate) fn add_experts<B: Backend>(
    b: &mut B,
    sum: &mut B::Buffer,
    Mixture { experts: all, x, scores, shared }: Mixture<'_, B>,
) -> Result<()> {
    let (mut total, x, scores) = (fetch(b, sum)?, fetch(b, x)?, fetch(b, scores)?);
    let shared = shared.map(|shared| fetch(b, shared)).transpose()?;
    let mut input = B::Buffer::default();
    experts::add(&mut total, [&x, &scores], shared.as_ref(), all.routing, |stack, expert, row| {
        let stack = [&all.gate, &all.up, &all.down][stack];
        b.write(&mut input, row, row.len())?;
        let [product] = products(b, &input, [&stack.matrix])?;
        let outputs = product.columns / all.routing.experts;
        let scale = b.read_vector(&stack.scales)?[expert];
        Ok(product.rows[0][expert * outputs..][..outputs].iter().map(|own| scale * own).collect())
    })?;
    b.write(sum, &total.rows.concat(), total.columns)
}

pub(crate) fn lattices<B: Backend>(
    b: &mut B,
    logits: &B::Buffer,
    projected: &B::Buffer,
    selector: &Selector<B>,
    anchors: &[u32],
) -> Result<Vec<Lattice>> {
    let logits = fetch(b, logits)?;
    let projected = fetch(b, projected)?;
    let best = logits.rows.iter().flat_map(|row| lattice::largest(row, selector.top_k));
    let candidates = Vec::from_iter(best.map(|(token, _)| token));
    let predecessors = rows_of(b, &selector.predecessors, &[anchors, &candidates].concat())?;
    let successors = rows_of(b, &selector.successors, &candidates)?;
    Ok(lattice::lattices(
        &logits.rows,
        &projected.rows,
        anchors,
        selector.top_k,
        |token| predecessors[&token].clone(),
        |token| successors[&token].clone(),
    ))
}

/// Some tokens' rows of a matrix. Only `embed` decodes rows, and its batch needs a cache.
fn rows_of<B: Backend>(
    b: &mut B,
    table: &B::Matrix,
    tokens: &[u32],
) -> Result<HashMap<u32, Vec<f32>>> {
    if tokens.is_empty() {
        return Ok(HashMap::new());
    }
    let mut cache = Paged::new(b, KvShape::new(1, 1, 16, KvFormat::F16))?;
    let mut layout = Layout::new();
    cache.place(&mut layout, 0, Tree::chain(tokens));
    let mut batch = B::Batch::default();
    cache.prepare(b, &mut batch, &layout)?;
    let mut rows = B::Buffer::default();
    b.embed(&mut rows, table, 1.0, &batch)?;
    Ok(tokens.iter().copied().zip(fetch(b, &rows)?.rows).collect())
}
