//! Recurrent state on the card, and the launches of cuda/delta_net.cu.

use std::collections::HashSet;
use std::sync::Arc;

use blockdraft_backend::{DeltaNet, Layout, Result, StateShape, paths_to_leaves};
use blockdraft_verify::Tree;
use bytemuck::{Zeroable, cast_slice};

use crate::Cuda;
use crate::args::*;
use crate::batch::Batch;
use crate::buffer::Buffer;
use crate::device::Device;
use crate::error::unsupported;
use crate::kernels::Kernel;
use crate::memory::{Memory, Purpose};
use crate::ownership::{AddressTables, Resident};
use crate::queue::{Grid, Queue};

/// So that an offset within a layer's state fits in 31 bits.
const MOST_HEADS: usize = 1 << 12;
/// The limit of a grid's third dimension.
const MOST_LAYERS: usize = 65_535;
/// One block gates a head's rows at the end of their walk. More than these get a launch of their own.
const MOST_GATED_IN_A_WALK: i32 = 48;

/// The state of every recurrent layer of a model, for each sequence.
pub struct State {
    shape: StateShape,
    sequences: Vec<Sequence>,
    tables: AddressTables,
    /// The runs in `tables`, each with the width of its tree.
    prepared: Vec<(DeltaRun, usize)>,
    /// The shape, and the tables of the pass in hand.
    args: DeltaArgs,
}

struct Sequence {
    state: Memory,
    notes: Memory,
    /// Its part in the last pass.
    run: DeltaRun,
}

fn steps_of(path: &[usize]) -> impl Iterator<Item = u32> {
    path.iter().map(|&node| node as u32 | if node == 0 { STEP_RESTARTS } else { 0 })
}

/// A walk that reaches every node. The saved state moves down the longest path, and each other path
/// is walked from where it leaves that one.
fn steps_over(tree: &Tree) -> Vec<u32> {
    let mut paths = paths_to_leaves(tree);
    let trunk = paths.iter().max_by_key(|path| path.len()).expect("a tree has a leaf").clone();
    let on_trunk = |path: &[usize]| path.iter().zip(&trunk).take_while(|(a, b)| a == b).count();
    paths.sort_by_cached_key(|path| on_trunk(path));
    let (mut steps, mut saved) = (Vec::new(), 0);
    for path in paths {
        let (first, fork) = (steps.len(), on_trunk(&path));
        steps.extend(path[saved..].iter().map(|&node| node as u32));
        steps[first] |= STEP_RESTARTS;
        if saved < fork && fork < path.len() {
            steps[first + fork - saved - 1] |= STEP_SAVES;
        }
        saved = fork;
    }
    steps
}

impl Resident for State {
    fn is_on(&self, device: &Arc<Device>) -> bool {
        // It grows only after this check, so the first sequence speaks for all.
        let first = self.sequences.first().map(|sequence| &sequence.state);
        first.is_on(device) && self.tables.memory.is_on(device)
    }
}

impl State {
    pub(crate) fn new(shape: StateShape) -> Result<State> {
        let StateShape { key_dim, value_dim, taps, .. } = shape;
        if !key_dim.is_multiple_of(4)
            || !(4..=128).contains(&key_dim)
            || ![16, 32, 64, 128].contains(&value_dim)
            || !(1..=MOST_TAPS as usize).contains(&taps)
        {
            return Err(unsupported(format!(
                "recurrent heads of {key_dim} by {value_dim} with {taps} taps"
            )));
        }
        let StateShape { layers, key_heads, value_heads, .. } = shape;
        if !(1..=MOST_HEADS).contains(&value_heads)
            || !value_heads.is_multiple_of(key_heads)
            || layers > MOST_LAYERS
        {
            return Err(unsupported(format!(
                "{layers} recurrent layers with {key_heads} key heads and {value_heads} value heads"
            )));
        }
        let on_card = DeltaShape {
            key_heads: shape.key_heads as i32,
            key_dim: key_dim as i32,
            value_heads: shape.value_heads as i32,
            value_dim: value_dim as i32,
            taps: taps as i32,
            takes_turns: shape.takes_turns.into(),
            channels: shape.channels() as i32,
            state_len: shape.state_len() as i32,
            note_len: shape.note_len() as i32,
            has_sigmoid_gate: shape.has_sigmoid_gate.into(),
        };
        let args = DeltaArgs { shape: on_card, ..DeltaArgs::zeroed() };
        Ok(State {
            shape,
            sequences: Vec::new(),
            tables: AddressTables::default(),
            prepared: Vec::new(),
            args,
        })
    }

    fn bytes(&self) -> usize {
        4 * self.shape.layers * self.shape.state_len()
    }

    fn make_room_for(&mut self, queue: &Queue, sequence: usize) -> Result<()> {
        while self.sequences.len() <= sequence {
            let state = Memory::new(&queue.device, self.bytes(), Purpose::State)?;
            self.sequences.push(Sequence {
                state,
                notes: Memory::default(),
                run: DeltaRun::zeroed(),
            });
        }
        Ok(())
    }

    pub(crate) fn copy(&mut self, queue: &mut Queue, from: usize, to: usize) -> Result<()> {
        self.make_room_for(queue, to)?;
        let [from, to] = [from, to].map(|sequence| self.sequences[sequence].state.address());
        queue.copy(from, to, self.bytes())
    }

    pub(crate) fn read(&self, sequence: usize, layer: usize) -> Result<Vec<u8>> {
        let len = 4 * self.shape.state_len();
        self.sequences[sequence].state.read(layer * len, len)
    }

    pub(crate) fn write(
        &mut self,
        queue: &Queue,
        sequence: usize,
        layer: usize,
        bytes: &[u8],
    ) -> Result<()> {
        assert_eq!(bytes.len(), 4 * self.shape.state_len(), "the size of a layer's state");
        self.make_room_for(queue, sequence)?;
        self.sequences[sequence].state.write(layer * bytes.len(), bytes)
    }

    pub(crate) fn prepare(&mut self, queue: &mut Queue, layout: &Layout) -> Result<()> {
        // No pass is in hand if anything below fails.
        self.prepared.clear();
        let shape = self.shape;
        let mut runs = Vec::new();
        let mut steps = Vec::new();
        let mut seen = HashSet::new();
        for segment in layout.segments() {
            // Making room for a second tree's notes would free those of the first.
            assert!(seen.insert(segment.sequence), "a pass has one tree for each sequence");
            if segment.tree.width() * shape.note_len() > i32::MAX as usize {
                let rows = segment.tree.width();
                return Err(unsupported(format!("{rows} rows in one pass of a recurrent layer")));
            }
            self.make_room_for(queue, segment.sequence)?;
            let (sequence, first_step) = (&mut self.sequences[segment.sequence], steps.len());
            let last = segment.tree.width() - 1;
            steps.extend(steps_over(&segment.tree));
            // A kept chain needs its notes only within each layer.
            let (notes, layers) = (
                segment.tree.width() * shape.note_len(),
                if segment.is_kept { 1 } else { shape.layers },
            );
            sequence.run = DeltaRun {
                state: sequence.state.address(),
                notes: sequence.notes.reserve(&queue.device, 4 * layers * notes)?,
                layer_notes: if segment.is_kept { 0 } else { notes as i32 },
                first_row: segment.first_row as i32,
                committed: segment.committed as i32,
                first_step: first_step as i32,
                steps: (steps.len() - first_step) as i32,
                is_chain: (segment.tree.depth(last) == last).into(),
                keeps: segment.is_kept.into(),
                unused: 0,
            };
            runs.push(sequence.run);
        }
        [self.args.runs, self.args.steps] =
            queue.upload_addresses(&mut self.tables, [cast_slice(&runs), cast_slice(&steps)])?;
        let widths = layout.segments().iter().map(|segment| segment.tree.width());
        self.prepared.extend(runs.into_iter().zip(widths));
        Ok(())
    }

    /// Whether its tables and the batch's agree on all that a kernel computes an address from.
    fn is_prepared_for(&self, batch: &Batch) -> bool {
        let agree = |(&(run, width), segment): (&(DeltaRun, usize), &SegmentInfo)| {
            width == segment.width as usize
                && run.committed == segment.committed
                && run.is_chain == segment.is_chain
        };
        self.prepared.len() == batch.segments.len()
            && self.prepared.iter().zip(&batch.segments).all(agree)
    }

    fn walk(
        &self,
        queue: &mut Queue,
        sequences: usize,
        layers: usize,
        args: DeltaArgs,
    ) -> Result<()> {
        let columns = DELTA_COLUMNS as usize;
        let grid = Grid {
            blocks: [self.shape.value_heads * self.shape.value_dim / columns, sequences, layers],
            threads: [8 * columns, 1, 1],
            shared_bytes: DELTA_SHARED_BYTES as usize,
        };
        queue.launch(Kernel::new("delta_net", "walk_states"), grid, args)
    }
}

impl Cuda {
    pub(crate) fn launch_delta_net(
        &mut self,
        out: &mut Buffer,
        inputs: [&Buffer; 4],
        weights: &DeltaNet<Self>,
        (state, layer): (&State, usize),
        batch: &Batch,
    ) -> Result<()> {
        let (shape, rows) = (&state.shape, batch.rows);
        let (heads, columns) = (shape.value_heads, shape.value_heads * shape.value_dim);
        assert!(state.is_prepared_for(batch), "the state was prepared for another layout");
        self.check_current(&state.tables)?;
        assert!(layer < shape.layers, "layer {layer} of {}", shape.layers);
        assert_eq!(
            inputs.map(Buffer::shape),
            [shape.channels(), columns, heads, heads].map(|len| (rows, len))
        );
        let [channels, gates, betas, decays] = inputs.map(Buffer::address);
        let gates_in_walk = shape.value_dim == 128
            && columns.is_multiple_of(ROUNDED_STEP as usize)
            && batch.segments.iter().all(|segment| segment.width <= MOST_GATED_IN_A_WALK);
        let counters = batch.segments.len() * heads;
        let arrivals = self.scratch.arrivals.reserve_counters(&self.queue.device, counters)?;
        let args = DeltaArgs {
            arrivals: if gates_in_walk { arrivals } else { 0 },
            tables: batch.tables,
            out: out.reshape_rounded(&self.queue.device, rows, columns)?,
            channels,
            gates,
            betas,
            decays,
            convolution: weights.convolution.address(shape.taps * shape.channels()),
            decay: weights.decay.address(2 * heads),
            gain: weights.norm.gain.address(shape.value_dim),
            epsilon: weights.norm.epsilon,
            layer: layer as i32,
            ..state.args
        };
        let notes = Grid::new([rows, 2 * shape.key_heads + heads], 32);
        self.queue.launch(Kernel::new("delta_net", "take_notes"), notes, args)?;
        state.walk(&mut self.queue, batch.segments.len(), 1, args)?;
        if gates_in_walk {
            return Ok(());
        }
        self.queue.launch(
            Kernel::new("delta_net", "gate_heads"),
            Grid::over_steps(rows, columns),
            args,
        )
    }

    pub(crate) fn launch_state_commit(
        &mut self,
        state: &State,
        sequence: usize,
        path: &[usize],
    ) -> Result<()> {
        let (last, steps) = (state.sequences[sequence].run, Vec::from_iter(steps_of(path)));
        let width = last.layer_notes as usize / state.shape.note_len();
        assert!(
            path.first() == Some(&0) && path.iter().all(|&node| node < width),
            "a path of the last tree"
        );
        let run = DeltaRun { first_step: 0, steps: steps.len() as i32, keeps: 1, ..last };
        let [runs, steps] = self
            .queue
            .upload(&mut self.scratch.tables, [bytemuck::bytes_of(&run), cast_slice(&steps)])?;
        state.walk(&mut self.queue, 1, state.shape.layers, DeltaArgs { runs, steps, ..state.args })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_walk_gives_each_node_its_parents_state_and_passes_the_trunk_once() {
        for seed in 0..200 {
            let (mut rng, mut tree) = (fastrand::Rng::with_seed(seed), Tree::new(0));
            for token in 1..rng.u32(1..50) {
                tree.push(rng.usize(tree.width().saturating_sub(5)..tree.width()), token);
            }
            let (mut saved, mut now, mut visits) = (None, None, vec![0; tree.width()]);
            for step in steps_over(&tree) {
                let node = (step % STEP_SAVES) as usize;
                let before = if step & STEP_RESTARTS != 0 { saved } else { now };
                assert_eq!(before, tree.parent(node), "seed {seed}");
                (now, visits[node]) = (Some(node), visits[node] + 1);
                saved = if step & STEP_SAVES != 0 { now } else { saved };
            }
            assert!(!visits.contains(&0), "seed {seed}");
            let mut trunk = std::iter::successors(now, |&node| tree.parent(node));
            assert!(trunk.all(|node| visits[node] == 1), "seed {seed}");
        }
    }
}
