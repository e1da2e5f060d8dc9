//! Gated DeltaNet. Each sum runs down one column, so the plain loops vectorise and
//! give the same bits on every instruction set.

use blockdraft_backend::{DeltaNet, Layout, Segment, StateShape, paths_to_leaves};
use blockdraft_parallel::{Disjoint, Isa, ThreadPool, vectorize};

use crate::Cpu;
use crate::buffer::Buffer;
use crate::light::sigmoid;

/// Where to compute.
type Cores<'a> = (Isa, &'a ThreadPool);

/// The state of every recurrent layer of a model, for each sequence.
pub struct State {
    shape: StateShape,
    sequences: Vec<Sequence>,
}

#[derive(Default)]
struct Sequence {
    /// `[layer][state_len]`. It counts as zeros while nothing is committed.
    state: Vec<f32>,
    /// `[layer][node][note_len]` of the last tree, or one layer's if that was kept whole.
    notes: Vec<f32>,
    width: usize,
    committed: usize,
}

impl State {
    pub(crate) fn new(shape: StateShape) -> State {
        State { shape, sequences: Vec::new() }
    }

    pub(crate) fn prepare(&mut self, layout: &Layout) {
        for segment in layout.segments() {
            self.sequences
                .resize_with(self.sequences.len().max(segment.sequence + 1), Sequence::default);
            let shape = &self.shape;
            let sequence = &mut self.sequences[segment.sequence];
            sequence.width = segment.tree.width();
            sequence.committed = segment.committed;
            sequence.state.resize(shape.layers * shape.state_len(), 0.0);
            let notes =
                if segment.is_kept { 1 } else { shape.layers } * sequence.width * shape.note_len();
            sequence.notes.resize(sequence.notes.len().max(notes), 0.0);
        }
    }

    pub(crate) fn copy(&mut self, from: usize, to: usize) {
        self.sequences.resize_with(self.sequences.len().max(to + 1), Sequence::default);
        let [from, to] = self.sequences.get_disjoint_mut([from, to]).expect("two sequences");
        to.state.clone_from(&from.state);
    }

    pub(crate) fn read(&self, sequence: usize, layer: usize) -> Vec<u8> {
        let len = self.shape.state_len();
        bytemuck::cast_slice(&self.sequences[sequence].state[layer * len..][..len]).to_vec()
    }

    pub(crate) fn write(&mut self, sequence: usize, layer: usize, bytes: &[u8]) {
        self.sequences.resize_with(self.sequences.len().max(sequence + 1), Sequence::default);
        let state = &mut self.sequences[sequence].state;
        let len = self.shape.state_len();
        state.resize(self.shape.layers * len, 0.0);
        bytemuck::cast_slice_mut(&mut state[layer * len..][..len]).copy_from_slice(bytes);
    }

    pub(crate) fn delta_net(
        &mut self,
        (isa, pool): Cores<'_>,
        out: &mut Buffer,
        inputs @ [_, gates, ..]: [&Buffer; 4],
        (weights, layer): (&DeltaNet<Cpu>, usize),
        layout: &Layout,
    ) {
        let shape = &self.shape;
        let columns = gates.columns();
        let out = out.reshape(layout.rows(), columns);
        for segment in layout.segments() {
            let sequence = &mut self.sequences[segment.sequence];
            let len = segment.tree.width() * shape.note_len();
            let notes = &mut sequence.notes[if segment.is_kept { 0 } else { layer * len }..][..len];
            let state = &mut sequence.state[layer * shape.state_len()..][..shape.state_len()];
            let history = &state[state.len() - shape.taps * shape.channels()..];
            let vectors = [&weights.convolution[..], &weights.decay];
            pool.for_each_chunk(notes, shape.note_len(), |node, note| {
                vectorize!(isa, |_| take_note(
                    shape,
                    note,
                    (segment, node),
                    inputs,
                    history,
                    vectors
                ));
            });

            let out = &mut out[segment.first_row * columns..segment.rows().end * columns];
            let walk = Walk {
                shape,
                notes,
                committed: segment.committed,
                paths: paths_to_leaves(&segment.tree),
            };
            walk.run((isa, pool), state, segment.is_kept, out);
            let gain = &weights.norm.gain;
            let epsilon = weights.norm.epsilon;
            pool.for_each_chunk(out, columns, |node, out| {
                for (head, gates) in out
                    .chunks_mut(gain.len())
                    .zip(gates.row(segment.first_row + node).chunks(gain.len()))
                {
                    let scale = 1.0 / (squares(head) / head.len() as f32 + epsilon).sqrt();
                    for ((y, gain), gate) in head.iter_mut().zip(gain).zip(gates) {
                        let factor = if shape.has_sigmoid_gate { 1.0 } else { *gate };
                        *y = *y * scale * gain * (factor * sigmoid(*gate));
                    }
                }
            });
        }
    }

    pub(crate) fn commit(&mut self, cores: Cores<'_>, sequence: usize, path: &[usize]) {
        let shape = &self.shape;
        let sequence = &mut self.sequences[sequence];
        let notes = sequence.notes.chunks(sequence.width * shape.note_len());
        for (state, notes) in sequence.state.chunks_mut(shape.state_len()).zip(notes) {
            Walk { shape, notes, committed: sequence.committed, paths: vec![path.to_vec()] }.run(
                cores,
                state,
                true,
                &mut [],
            );
        }
    }
}

fn squares(x: &[f32]) -> f32 {
    x.iter().map(|x| x * x).sum()
}

#[inline(always)]
fn take_note(
    shape: &StateShape,
    note: &mut [f32],
    (segment, node): (&Segment, usize),
    [channels, _, betas, decays]: [&Buffer; 4],
    history: &[f32],
    [convolution, decay]: [&[f32]; 2],
) {
    let len = shape.channels();
    let heads = shape.value_heads;
    let row = segment.first_row + node;
    let (before, rest) = note.split_at_mut(len);
    let (after, rates) = rest.split_at_mut(len);
    before.copy_from_slice(channels.row(row));
    after.fill(0.0);
    let mut lineage = segment.lineage(node);
    for (position, weights) in (0..=segment.position(node)).rev().zip(convolution.chunks(len).rev())
    {
        let x = match lineage.next() {
            Some(ancestor) => channels.row(segment.first_row + ancestor),
            None => &history[position % shape.taps * len..][..len],
        };
        after.iter_mut().zip(weights).zip(x).for_each(|((sum, weight), x)| *sum += weight * x);
    }
    after.iter_mut().for_each(|x| *x *= sigmoid(*x));
    for (index, head) in after.chunks_mut(shape.key_dim).take(2 * shape.key_heads).enumerate() {
        let query_scale = if index < shape.key_heads { shape.key_dim as f32 } else { 1.0 };
        let scale = 1.0 / ((squares(head) + 1e-6) * query_scale).sqrt();
        head.iter_mut().for_each(|x| *x *= scale);
    }
    for head in 0..heads {
        let x = decays.row(row)[head] + decay[heads + head];
        rates[head] = (decay[head] * if x > 20.0 { x } else { x.exp().ln_1p() }).exp();
        rates[heads + head] = sigmoid(betas.row(row)[head]);
    }
}

/// Paths through one layer's notes, each from the committed state.
struct Walk<'a> {
    shape: &'a StateShape,
    notes: &'a [f32],
    committed: usize,
    paths: Vec<Vec<usize>>,
}

impl Walk<'_> {
    /// If it `keeps`, there is one path, and the state moves to its end. `out` may be empty.
    fn run(&self, (isa, pool): Cores<'_>, state: &mut [f32], keeps: bool, out: &mut [f32]) {
        let &StateShape { value_heads, key_dim, value_dim, taps, .. } = self.shape;
        let (heads, history) = state.split_at_mut(value_heads * key_dim * value_dim);
        let has_out = !out.is_empty();
        let out = Disjoint::new(out);
        pool.for_each_chunk(heads, key_dim * value_dim, |head, committed| {
            if self.committed == 0 {
                committed.fill(0.0);
            }
            let mut copy = Vec::new();
            let mut delta = vec![0.0; value_dim];
            let mut y = vec![0.0; value_dim];
            for path in &self.paths {
                if !keeps {
                    committed.clone_into(&mut copy);
                }
                for &node in path {
                    let state = if keeps { &mut *committed } else { &mut copy };
                    vectorize!(isa, |_| self.step(state, node, head, &mut delta, &mut y));
                    if has_out {
                        let first = (node * value_heads + head) * value_dim;
                        // SAFETY: a head's columns belong to its task alone.
                        unsafe { out.slice(first..first + value_dim) }.copy_from_slice(&y);
                    }
                }
            }
        });
        let len = self.shape.channels();
        for (depth, node) in
            self.paths[0].iter().enumerate().rev().take(if keeps { taps } else { 0 })
        {
            let slot = (self.committed + depth) % taps;
            history[slot * len..][..len]
                .copy_from_slice(&self.notes[node * self.shape.note_len()..][..len]);
        }
    }

    #[inline(always)]
    fn step(&self, state: &mut [f32], node: usize, head: usize, delta: &mut [f32], y: &mut [f32]) {
        let &StateShape { key_heads, key_dim, value_heads, value_dim, takes_turns, .. } =
            self.shape;
        let len = self.shape.channels();
        let key_head =
            if takes_turns { head % key_heads } else { head / (value_heads / key_heads) };
        let note = &self.notes[node * self.shape.note_len() + len..];
        let [query, key] =
            [key_head, key_heads + key_head].map(|head| &note[head * key_dim..][..key_dim]);
        let value = &note[2 * key_heads * key_dim + head * value_dim..];
        let decay = note[len + head];
        let beta = note[len + value_heads + head];

        delta.fill(0.0);
        for (row, key) in state.chunks_exact(value_dim).zip(key) {
            delta.iter_mut().zip(row).for_each(|(sum, s)| *sum += key * s);
        }
        delta
            .iter_mut()
            .zip(value)
            .for_each(|(delta, value)| *delta = beta * (value - decay * *delta));
        y.fill(0.0);
        for ((row, key), query) in state.chunks_exact_mut(value_dim).zip(key).zip(query) {
            for ((s, delta), y) in row.iter_mut().zip(&*delta).zip(&mut *y) {
                *s = decay * *s + key * delta;
                *y += query * *s;
            }
        }
    }
}
