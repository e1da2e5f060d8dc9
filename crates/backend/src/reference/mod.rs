//! The definition of each operation, in the plainest code.
//!
//! Other backends are checked against it, so it shares no arithmetic with them. The exception is
//! the encoding of weight formats, which has goldens of its own.

mod attention;
mod buffer;
mod delta_net;
pub(crate) mod experts;
pub(crate) mod lattice;
pub(crate) mod math;
mod matrix;
mod noise;
mod rows;
mod sparse;
pub(crate) mod streams;
mod walk;

use blockdraft_kv::Move;
use blockdraft_quant::{Encoded, MatrixSource};
use blockdraft_verify::{Lattice, Sampler, Step, Tree};

use self::attention::{Kv, visible_slots};
pub(crate) use self::buffer::Buffer;
use self::delta_net::State;
use self::math::{dot, rms_norm, silu};
use self::matrix::{multiply, row_of};
use crate::{
    Activation, Backend, Convolution, DeltaNet, KvShape, Layout, Mask, Mix, Mixture, NGramGate,
    Norm, Result, Rotation, Selector, Sparsity, StateShape,
};

/// A slow scalar backend. It decodes quantized weights, and never rounds the inputs to them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reference;

impl Backend for Reference {
    type Matrix = Encoded;
    type Vector = Vec<f32>;
    type Buffer = Buffer;
    type Kv = Kv;
    type State = State;
    type Batch = Layout;

    fn matrix(&mut self, source: &dyn MatrixSource) -> Result<Encoded> {
        Ok(Encoded::from_source(source))
    }

    fn vector(&mut self, values: &[f32]) -> Result<Vec<f32>> {
        Ok(values.to_vec())
    }

    fn read_vector(&mut self, vector: &Vec<f32>) -> Result<Vec<f32>> {
        Ok(vector.clone())
    }

    fn kv(&mut self, shape: KvShape) -> Result<Kv> {
        Ok(Kv::new(shape))
    }

    fn write(&mut self, out: &mut Buffer, values: &[f32], columns: usize) -> Result<()> {
        *out = Buffer::from_values(values, columns);
        Ok(())
    }

    fn read(&mut self, x: &Buffer) -> Result<Vec<f32>> {
        Ok(x.rows.concat())
    }

    fn shape_of(&self, x: &Buffer) -> [usize; 2] {
        x.shape()
    }

    fn read_row(&mut self, x: &Buffer, row: usize) -> Result<Vec<f32>> {
        Ok(x.rows[row].clone())
    }

    fn prepare(&mut self, batch: &mut Layout, layout: &Layout, kv: &mut Kv) -> Result<()> {
        batch.clone_from(layout);
        kv.grow(layout.pages());
        Ok(())
    }

    fn embed(
        &mut self,
        out: &mut Buffer,
        table: &Encoded,
        scale: f32,
        batch: &Layout,
    ) -> Result<()> {
        let tokens = batch.nodes().map(|(segment, node)| segment.tree.tokens()[node]);
        let rows = tokens.map(|token| row_of(table, token as usize));
        *out = Buffer::from_rows(rows, table.shape().1);
        out.rows.iter_mut().flatten().for_each(|value| *value *= scale);
        Ok(())
    }

    fn pick_rows(&mut self, out: &mut Buffer, x: &Buffer, batch: &Layout) -> Result<()> {
        *out = Buffer::from_rows(batch.picks().iter().map(|&row| x.rows[row].clone()), x.columns);
        Ok(())
    }

    fn copy_columns(
        &mut self,
        out: &mut Buffer,
        x: &Buffer,
        part: usize,
        parts: usize,
    ) -> Result<()> {
        let columns = parts * x.columns;
        if out.shape() != [x.rows.len(), columns] {
            *out = Buffer::from_rows(vec![vec![0.0; columns]; x.rows.len()], columns);
        }
        for (out, row) in out.rows.iter_mut().zip(&x.rows) {
            out[part * x.columns..][..x.columns].copy_from_slice(row);
        }
        Ok(())
    }

    fn rms_norm(&mut self, out: &mut Buffer, x: &Buffer, norm: &Norm<Self>) -> Result<()> {
        *out = x.map_rows(|row| rms_norm(row, norm));
        Ok(())
    }

    fn add_normed(&mut self, sum: &mut Buffer, x: &Buffer, norm: &Norm<Self>) -> Result<()> {
        sum.combine(&x.map_rows(|row| rms_norm(row, norm)), |sum, normed| sum + normed);
        Ok(())
    }

    fn layer_norm(
        &mut self,
        out: &mut Buffer,
        x: &Buffer,
        norm: &Norm<Self>,
        bias: &Vec<f32>,
    ) -> Result<()> {
        *out = x.map_rows(|row| rows::layer_norm(row, norm, bias));
        Ok(())
    }

    fn add_bias(&mut self, x: &mut Buffer, bias: &Vec<f32>, activation: Activation) -> Result<()> {
        *x = x.map_rows(|row| rows::add_bias(row, bias, activation));
        Ok(())
    }

    fn project(&mut self, x: &Buffer, outputs: &mut [(&Encoded, &mut Buffer)]) -> Result<()> {
        for (matrix, out) in outputs {
            **out = multiply(matrix, x);
        }
        Ok(())
    }

    fn project_add(&mut self, sum: &mut Buffer, x: &Buffer, matrix: &Encoded) -> Result<()> {
        sum.combine(&multiply(matrix, x), |sum, product| sum + product);
        Ok(())
    }

    fn project_gated(
        &mut self,
        out: &mut Buffer,
        x: &Buffer,
        gate: &Encoded,
        up: &Encoded,
    ) -> Result<()> {
        *out = multiply(up, x);
        out.combine(&multiply(gate, x), |up, gate| up * silu(gate));
        Ok(())
    }

    fn add_experts(&mut self, sum: &mut Buffer, mixture: Mixture<'_, Self>) -> Result<()> {
        let Mixture { experts: all, x, scores, shared } = mixture;
        experts::add(sum, [x, scores], shared, all.routing, |stack, expert, x| {
            let stack = [&all.gate, &all.up, &all.down][stack];
            let outputs = stack.matrix.shape().0 / all.routing.experts;
            let rows = (expert * outputs..).take(outputs).map(|row| row_of(&stack.matrix, row));
            Ok(rows.map(|weights| stack.scales[expert] * dot(&weights, x)).collect())
        })
    }

    fn norm_streams(
        &mut self,
        out: &mut Buffer,
        x: &Buffer,
        streams: usize,
        norm: &Norm<Self>,
    ) -> Result<()> {
        *out = x.map_rows(|row| streams::normed(row, norm, streams));
        Ok(())
    }

    fn mix_streams(
        &mut self,
        out: &mut Buffer,
        x: &Buffer,
        streams: usize,
        mix: Mix<'_, Self>,
    ) -> Result<()> {
        *out = streams::mix(x, streams, mix);
        Ok(())
    }

    fn add_ngrams(
        &mut self,
        sum: &mut Buffer,
        keys_values: [&Buffer; 2],
        weights: &NGramGate<Self>,
        trail_layer: (&mut Kv, usize),
        batch: &Layout,
    ) -> Result<()> {
        streams::add_ngrams(sum, keys_values, weights, trail_layer, batch);
        Ok(())
    }

    fn rope_angles(
        &mut self,
        out: &mut Buffer,
        rotation: &Rotation<Self>,
        batch: &Layout,
    ) -> Result<()> {
        let places = batch.nodes().map(|(segment, node)| segment.coordinates(node));
        let angles = places.map(|place| rows::angles_at(place, rotation));
        *out = Buffer::from_rows(angles, rotation.frequencies.len());
        Ok(())
    }

    fn norm_rope(
        &mut self,
        x: &mut Buffer,
        head_dim: usize,
        norm: Option<&Norm<Self>>,
        angles: Option<&Buffer>,
    ) -> Result<()> {
        for (index, row) in x.rows.iter_mut().enumerate() {
            for head in row.chunks_mut(head_dim) {
                if let Some(norm) = norm {
                    head.copy_from_slice(&rms_norm(head, norm));
                }
                if let Some(angles) = angles {
                    rows::rotate(head, &angles.rows[index]);
                }
            }
        }
        Ok(())
    }

    fn store_kv(
        &mut self,
        kv: &mut Kv,
        layer: usize,
        [keys, values]: [&Buffer; 2],
        batch: &Layout,
    ) -> Result<()> {
        for (row, (segment, node)) in batch.nodes().enumerate() {
            let slot = segment.slot(segment.committed + node);
            kv.store(slot, layer, &keys.rows[row], &values.rows[row]);
        }
        Ok(())
    }

    fn attend(
        &mut self,
        out: &mut Buffer,
        (queries, gates): (&Buffer, Option<&Buffer>),
        kv: &Kv,
        layer: usize,
        mask: Mask,
        batch: &Layout,
    ) -> Result<()> {
        let slots = batch.nodes().map(|(segment, node)| visible_slots(segment, node, mask));
        *out = kv.attend_rows((queries, gates), slots, layer);
        Ok(())
    }

    fn store_groups(
        &mut self,
        trail_layer: (&mut Kv, usize),
        keys: (&Buffer, &Norm<Self>),
        angles: &Buffer,
        sparsity: Sparsity,
        batch: &Layout,
    ) -> Result<()> {
        sparse::store_groups(trail_layer, keys, angles, sparsity, batch);
        Ok(())
    }

    fn choose_groups(
        &mut self,
        out: &mut Buffer,
        queries: &Buffer,
        trail_layer: (&Kv, usize),
        sparsity: Sparsity,
        batch: &Layout,
    ) -> Result<()> {
        let rows = batch
            .nodes()
            .zip(&queries.rows)
            .map(|(node, queries)| sparse::choose_groups(queries, trail_layer, sparsity, node));
        *out = Buffer::from_rows(rows, sparsity.most_groups);
        Ok(())
    }

    fn attend_chosen(
        &mut self,
        out: &mut Buffer,
        (queries, gates): (&Buffer, Option<&Buffer>),
        (kv, layer): (&Kv, usize),
        (chosen, sparsity): (&Buffer, Sparsity),
        batch: &Layout,
    ) -> Result<()> {
        let slots = batch
            .nodes()
            .zip(&chosen.rows)
            .map(|(node, chosen)| sparse::visible_slots(chosen, sparsity, node));
        *out = kv.attend_rows((queries, gates), slots, layer);
        Ok(())
    }

    fn move_slots(&mut self, kv: &mut Kv, moves: &[Move]) -> Result<()> {
        moves.iter().for_each(|&copy| kv.move_slot(copy));
        Ok(())
    }

    fn state(&mut self, shape: StateShape) -> Result<State> {
        Ok(State::new(shape))
    }

    fn prepare_state(&mut self, _: &mut State, _: &Layout) -> Result<()> {
        Ok(())
    }

    fn delta_net(
        &mut self,
        out: &mut Buffer,
        inputs @ [_, gates, ..]: [&Buffer; 4],
        weights: &DeltaNet<Self>,
        state: &mut State,
        layer: usize,
        batch: &Layout,
    ) -> Result<()> {
        let segments = batch.segments().iter();
        let rows = segments.flat_map(|segment| state.run(segment, layer, inputs, weights));
        *out = Buffer::from_rows(rows, gates.columns);
        Ok(())
    }

    fn commit_state(&mut self, state: &mut State, sequence: usize, path: &[usize]) -> Result<()> {
        state.commit(sequence, path);
        Ok(())
    }

    fn copy_state(&mut self, state: &mut State, from: usize, to: usize) -> Result<()> {
        state.copy(from, to);
        Ok(())
    }

    fn convolve(
        &mut self,
        out: &mut Buffer,
        x: &Buffer,
        convolution: &Convolution<'_, Self>,
        batch: &Layout,
    ) -> Result<()> {
        let sums = rows::convolve(x, convolution, batch);
        match convolution.side {
            0 => *out = sums,
            _ => out.combine(&sums, |residual, sum| residual + sum),
        }
        Ok(())
    }

    fn scale_logits(&mut self, logits: &mut Buffer, scale: f32, cap: Option<f32>) -> Result<()> {
        for logit in logits.rows.iter_mut().flatten() {
            *logit = cap.map_or(*logit * scale, |cap| cap * (*logit * scale / cap).tanh());
        }
        Ok(())
    }

    fn candidates(&mut self, logits: &Buffer, k: usize) -> Result<Vec<Vec<(u32, f32)>>> {
        Ok(logits.rows.iter().map(|row| lattice::largest(row, k)).collect())
    }

    fn lattices(
        &mut self,
        logits: &Buffer,
        projected: &Buffer,
        selector: &Selector<Self>,
        anchors: &[u32],
    ) -> Result<Vec<Lattice>> {
        Ok(lattice::lattices(
            &logits.rows,
            &projected.rows,
            anchors,
            selector.top_k,
            |token| row_of(&selector.predecessors, token as usize),
            |token| row_of(&selector.successors, token as usize),
        ))
    }

    fn walk(
        &mut self,
        logits: &Buffer,
        trees: &mut [(&Tree, &mut Sampler)],
    ) -> Result<Vec<Vec<Step>>> {
        let mut rest = &logits.rows[..];
        let mut walks = Vec::new();
        for (tree, sampler) in trees {
            let own = rest.split_off(..tree.width()).expect("a row of logits for each node");
            walks.push(walk::walk(tree, own, sampler)?);
        }
        Ok(walks)
    }
}
