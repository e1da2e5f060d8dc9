//! Embeddings of n-grams: hashes of the last few tokens pick rows of a table that stays on disk.

mod hashes;
mod history;

use blockdraft_backend::{Backend, NGramGate};
use blockdraft_formats::Table;

use self::hashes::Hashes;
pub(crate) use self::history::History;
use crate::error::Result;
use crate::parts::{LayerNames, Weights, check_shape};
use crate::spec;

const GGUF_TABLE: &str = "per_layer_token_embd";
/// After a layer's prefix.
const SAFETENSORS_TABLE: &str = "ple.ple_embedding.ngram_embedding";

/// Whether a tensor is part of such a table.
pub(crate) fn is_in_table(tensor: &str) -> bool {
    tensor.starts_with(GGUF_TABLE) || tensor.contains(SAFETENSORS_TABLE)
}

/// The n-grams that enter the streams before one layer.
pub(crate) struct NGrams<B: Backend> {
    /// Its number among those of its stage.
    number: usize,
    hashes: Hashes,
    table: Table,
    width: usize,
    /// They give a key for each stream, and one value.
    matrices: [B::Matrix; 2],
    gate: NGramGate<B>,
    /// The rows of the table for this pass, and then their products with the matrices.
    buffers: [B::Buffer; 3],
}

impl<B: Backend> NGrams<B> {
    pub(crate) fn load(
        weights: &mut Weights<'_, B>,
        names: &LayerNames,
        (streams, hidden): (usize, usize),
        spec: &spec::NGrams,
        number: usize,
    ) -> Result<Self> {
        let (wide, width) = (streams * hidden, spec.width);
        let name = |stem: &str| names.weight(&format!("ple.{stem}"), &format!("ple_{stem}"));
        let matrices = [
            weights.matrix(&names.weight("ple.key_proj", "ple_key"), [wide, width])?,
            weights.addend(&names.weight("ple.value_proj", "ple_value"), [hidden, width])?,
        ];
        let [first, second, third] =
            spec.norms.map(|norm| weights.described_norm(names, norm, wide));
        let taps = spec.taps;
        let shape: &[usize] = if weights.is_gguf() { &[wide, taps] } else { &[wide, 1, taps] };
        let by_channel = weights.floats(&name("conv1d"), shape)?;
        let newest_first = (0..taps).rev().flat_map(|tap| by_channel[tap..].iter().step_by(taps));
        let convolution = weights.backend.vector(&Vec::from_iter(newest_first.copied()))?;

        let table = open_table(weights, names, spec)?;
        Ok(NGrams {
            number,
            hashes: Hashes::load(weights, names, spec, table.shape()[0])?,
            table,
            width,
            matrices,
            gate: NGramGate::new([first?, second?, third?], convolution, spec.longest),
            buffers: Default::default(),
        })
    }

    /// Reads the rows of the table that a pass needs. On a card that waits for queued work, so it belongs
    /// at the start of the pass.
    pub(crate) fn fetch(&mut self, b: &mut B, history: &History<B>) -> Result<()> {
        let rows = history.latest_tokens().flat_map(|tokens| self.hashes.rows(&tokens));
        let values = self.table.read(&Vec::from_iter(rows))?;
        Ok(b.write(&mut self.buffers[0], &values, self.width)?)
    }

    /// Adds them to the streams of `x`.
    pub(crate) fn add_to(
        &mut self,
        b: &mut B,
        x: &mut B::Buffer,
        history: &mut History<B>,
    ) -> Result<()> {
        let [rows, keys, values] = &mut self.buffers;
        b.project(rows, &mut [(&self.matrices[0], &mut *keys), (&self.matrices[1], &mut *values)])?;
        let trail = (&mut history.pass.cache.storage, self.number);
        Ok(b.add_ngrams(x, [keys, values], &self.gate, trail, &history.pass.batch)?)
    }
}

fn open_table<B: Backend>(
    weights: &mut Weights<'_, B>,
    names: &LayerNames,
    spec: &spec::NGrams,
) -> Result<Table> {
    let (stem, scale) = match weights.is_gguf() {
        true => (GGUF_TABLE.to_owned(), "scale"),
        false => (names.tensor(SAFETENSORS_TABLE, ""), "weight_scale"),
    };
    let whole = format!("{stem}.weight");
    let shards = match weights.has(&whole) || weights.is_gguf() {
        true => vec![whole],
        false => (0..spec.shards).map(|shard| format!("{stem}.shard_{shard}.weight")).collect(),
    };
    let (table, first) = weights.left_on_disk(&shards, &format!("{stem}.{scale}"))?;
    check_shape(first, first.shape(), &[first.shape()[0], spec.width / spec.heads()])?;
    Ok(table)
}
