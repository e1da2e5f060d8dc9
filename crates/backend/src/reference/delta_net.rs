//! Gated DeltaNet, as `recurrent.rs` states it. Every node of a tree gets a whole memory of its own,
//! copied from its parent's, so a commit only picks one.

use std::collections::HashMap;

use super::math::{dot, rms_norm, sigmoid, silu};
use super::{Buffer, Reference};
use crate::{DeltaNet, Segment, StateShape};

/// What one layer remembers of a text.
#[derive(Clone, Debug)]
struct Memory {
    /// Each value head's `S`, as `[value_dim][key_dim]`.
    heads: Vec<Vec<Vec<f32>>>,
    /// The channels of the latest `taps` rows before the convolution, the oldest first.
    recent: Vec<Vec<f32>>,
}

/// The reference's recurrent state.
#[derive(Debug)]
pub struct State {
    shape: StateShape,
    /// By sequence and layer, the memory after the committed text.
    committed: HashMap<(usize, usize), Memory>,
    /// Likewise, the memory after each node of the last tree that was not kept.
    nodes: HashMap<(usize, usize), Vec<Memory>>,
}

impl State {
    pub(super) fn new(shape: StateShape) -> State {
        State { shape, committed: HashMap::new(), nodes: HashMap::new() }
    }

    /// The output of each of a segment's rows.
    pub(super) fn run(
        &mut self,
        segment: &Segment,
        layer: usize,
        inputs: [&Buffer; 4],
        weights: &DeltaNet<Reference>,
    ) -> Vec<Vec<f32>> {
        let place = (segment.sequence, layer);
        if segment.committed == 0 {
            self.committed.insert(place, Memory::empty(&self.shape));
        }
        let mut nodes: Vec<Memory> = Vec::new();
        let mut outputs = Vec::new();
        for (node, row) in segment.rows().enumerate() {
            let mut memory = match segment.tree.parent(node) {
                Some(parent) => nodes[parent].clone(),
                None => self.committed[&place].clone(),
            };
            outputs.push(memory.step(&self.shape, inputs.map(|x| &x.rows[row][..]), weights));
            nodes.push(memory);
        }
        if segment.is_kept {
            self.committed.insert(place, nodes.pop().expect("a tree has a node"));
        } else {
            self.nodes.insert(place, nodes);
        }
        outputs
    }

    pub(super) fn commit(&mut self, sequence: usize, path: &[usize]) {
        let Some(&last) = path.last() else { return };
        for layer in 0..self.shape.layers {
            let place = (sequence, layer);
            self.committed.insert(place, self.nodes[&place][last].clone());
        }
    }

    pub(super) fn copy(&mut self, from: usize, to: usize) {
        for layer in 0..self.shape.layers {
            self.committed.insert((to, layer), self.committed[&(from, layer)].clone());
        }
    }
}

impl Memory {
    fn empty(shape: &StateShape) -> Memory {
        Memory {
            heads: vec![vec![vec![0.0; shape.key_dim]; shape.value_dim]; shape.value_heads],
            recent: vec![vec![0.0; shape.channels()]; shape.taps],
        }
    }

    /// Takes in one row, and returns its output.
    fn step(
        &mut self,
        shape: &StateShape,
        [channels, gates, betas, decays]: [&[f32]; 4],
        weights: &DeltaNet<Reference>,
    ) -> Vec<f32> {
        let &StateShape { key_heads, key_dim, value_heads, value_dim, .. } = shape;
        let mixed = self.convolve(channels, &weights.convolution);
        let (queries, rest) = mixed.split_at(key_heads * key_dim);
        let (keys, values) = rest.split_at(key_heads * key_dim);

        let mut output = Vec::new();
        for (head, columns) in self.heads.iter_mut().enumerate() {
            let key_head =
                if shape.takes_turns { head % key_heads } else { head * key_heads / value_heads };
            let query = unit_length(&queries[key_head * key_dim..][..key_dim]);
            let key = unit_length(&keys[key_head * key_dim..][..key_dim]);
            let rate = softplus(decays[head] + weights.decay[value_heads + head]);
            let decay = (weights.decay[head] * rate).exp();
            let beta = sigmoid(betas[head]);

            let mut recalled = Vec::new();
            for (column, value) in columns.iter_mut().zip(&values[head * value_dim..]) {
                column.iter_mut().for_each(|held| *held *= decay);
                let correction = beta * (value - dot(column, &key));
                column.iter_mut().zip(&key).for_each(|(held, key)| *held += key * correction);
                recalled.push(dot(column, &query) / (key_dim as f32).sqrt());
            }
            let normed = rms_norm(&recalled, &weights.norm);
            let gated = normed.iter().zip(&gates[head * value_dim..]);
            let open = if shape.has_sigmoid_gate { sigmoid } else { silu };
            output.extend(gated.map(|(value, &gate)| value * open(gate)));
        }
        output
    }

    fn convolve(&mut self, channels: &[f32], kernel: &[f32]) -> Vec<f32> {
        self.recent.remove(0);
        self.recent.push(channels.to_vec());
        let mix = |channel: usize| {
            let taps = self.recent.iter().zip(kernel.chunks(channels.len()));
            silu(taps.map(|(row, weights)| row[channel] * weights[channel]).sum())
        };
        (0..channels.len()).map(mix).collect()
    }
}

fn unit_length(x: &[f32]) -> Vec<f32> {
    let length = (dot(x, x) + 1e-6).sqrt();
    x.iter().map(|x| x / length).collect()
}

/// `ln(1 + e^x)`, in a form that cannot overflow.
fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
