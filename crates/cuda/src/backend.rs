//! The backend's operations, each of which checks its shapes and queues launches.

use blockdraft_backend::{
    Activation, Addend, Backend, Convolution, DeltaNet, Experts, Heads, KvShape, Layout, Mask, Mix,
    Mixture, NGramGate, Norm, Profile, Residence, Result, Rotation, Routing, Selector, Sparsity,
    StackSource, StateShape, Usage,
};
use blockdraft_kv::Move;
use blockdraft_parallel::{Isa, ThreadPool};
use blockdraft_quant::MatrixSource;
use blockdraft_verify::{Lattice, Sampler, Shortlist, Step, Tree};
use bytemuck::Zeroable;

use crate::CudaError;
use crate::args::*;
use crate::attention::MOST_PARTIAL_BYTES;
use crate::batch::Batch;
use crate::buffer::{Buffer, Vector};
use crate::cache::{Kv, MOST_HEAD_DIM};
use crate::device::Device;
use crate::error::unsupported;
use crate::kernels::Kernel;
use crate::lent::Host;
use crate::matmul::Mode;
use crate::matrix::Matrix;
use crate::memory::{Memory, Purpose};
use crate::ownership::Resident;
use crate::queue::{Grid, Queue};
use crate::state::State;

/// One NVIDIA card. What it loads and computes belongs to this value, and an operation panics
/// if it is given another's, or a batch that was prepared for another cache or state.
pub struct Cuda {
    pub(crate) queue: Queue,
    pub(crate) scratch: Scratch,
    /// Tests lower it.
    pub(crate) most_partial_bytes: usize,
    /// Repacks weights as they load, and runs the experts that the card lacks.
    pub(crate) pool: ThreadPool,
    pub(crate) host: Host,
}

/// Memory whose contents last only for one operation.
#[derive(Default)]
pub(crate) struct Scratch {
    pub(crate) tables: Memory,
    pub(crate) staged: Memory,
    pub(crate) sums: Memory,
    pub(crate) totals: Memory,
    pub(crate) summaries: Memory,
    pub(crate) pair: [Buffer; 2],
    /// What a sublayer adds to several streams.
    pub(crate) branch: Buffer,
    pub(crate) group_scores: Memory,
    /// Counters by which a block learns that it is the last of a few.
    pub(crate) arrivals: Memory,
    pub(crate) experts: crate::experts::Scratch,
}

impl Cuda {
    /// The most of the card's memory that its graphs take, which [`Backend::usage`] does not count.
    pub const GRAPH_BYTES: usize = 128 << 20;

    /// Opens the first card that the driver shows.
    pub fn new() -> std::result::Result<Cuda, CudaError> {
        Self::numbered(0)
    }

    /// Opens any of them. They are numbered from 0, and `CUDA_VISIBLE_DEVICES` can hide or reorder them.
    pub fn numbered(card: usize) -> std::result::Result<Cuda, CudaError> {
        Self::on(Device::open(card, false)?)
    }

    /// Runs the same kernels and host code on the CPU, very slowly, and checks every access. A
    /// process can use either this or [`new`](Self::new).
    #[cfg(feature = "emulated")]
    pub fn emulated() -> std::result::Result<Cuda, CudaError> {
        Self::emulated_numbered(0)
    }

    /// The same for either of the two cards that the emulator plays.
    #[cfg(feature = "emulated")]
    pub fn emulated_numbered(card: usize) -> std::result::Result<Cuda, CudaError> {
        crate::emulator::load()?;
        Self::on(Device::open(card, true)?)
    }

    /// A backend that needs no card, for planning. It counts the very allocations that a card would
    /// make, but reads no weights and launches nothing, and every result is zero.
    pub fn dry() -> std::result::Result<Cuda, CudaError> {
        Self::on(Device::dry())
    }

    fn on(device: Device) -> std::result::Result<Cuda, CudaError> {
        let pool = ThreadPool::new(ThreadPool::default_threads()).map_err(CudaError::Threads)?;
        Ok(Cuda {
            queue: Queue::new(device)?,
            scratch: Scratch::default(),
            most_partial_bytes: MOST_PARTIAL_BYTES,
            pool,
            host: Host::new(Isa::best()),
        })
    }

    /// Sets what the host runs the experts with that the card has no [room](Residence) for. By default that is
    /// its best instruction set and all of its cores. Neither changes a [portable](blockdraft_quant::Format::is_portable) one's bits.
    pub fn with_host(mut self, isa: Isa, threads: usize) -> std::result::Result<Cuda, CudaError> {
        self.pool = ThreadPool::new(threads).map_err(CudaError::Threads)?;
        self.host.use_isa(isa);
        Ok(self)
    }

    /// The card's name.
    pub fn name(&self) -> &str {
        &self.queue.device.card.name
    }

    /// The card's model and limits, and the driver that compiles its kernels. Rounding may depend on them.
    pub fn identity(&self) -> String {
        format!("{:?}, CUDA {}", self.queue.device.card, self.queue.device.driver_version)
    }

    /// The card's free and total memory, in bytes.
    pub fn memory(&self) -> Result<(usize, usize)> {
        Ok(self.queue.device.memory()?)
    }

    /// How many times the queue has run as a graph.
    pub fn graph_replays(&self) -> u64 {
        self.queue.graphs.replays
    }

    /// Adds to `sum`, and then starts the norm `next` unless that is null.
    fn add(&mut self, sum: &mut Buffer, addend: Addend<'_, Self>, next: NormStart) -> Result<()> {
        match addend {
            Addend::Rows(x) => {
                self.assert_owns(&[sum, x]);
                assert_eq!(sum.shape(), x.shape(), "the sum's shape");
                let args = AddRowsArgs { sum: sum.modify(), x: x.address(), next };
                self.launch_rows("add_rows", x.shape(), args)
            }
            Addend::Product(x, matrix) => {
                self.assert_owns(&[sum, x, matrix]);
                assert_eq!(sum.shape(), (x.rows, matrix.outputs), "the sum's shape");
                let product = (matrix, sum.modify().values, matrix.outputs);
                self.multiply(x, &[product], Mode::Add(next), None)
            }
            Addend::Normed(x, norm) => {
                self.assert_owns(&[sum, x, norm]);
                assert_eq!(sum.shape(), x.shape(), "the sum's shape");
                self.launch_norm(sum.modify(), x, norm, Some(next))
            }
            Addend::Experts(mixture) => self.launch_experts((sum, true), mixture, next),
        }
    }
}

#[deny(clippy::missing_trait_methods, reason = "a default would copy to the host and back")]
impl Backend for Cuda {
    type Matrix = Matrix;
    type Vector = Vector;
    type Buffer = Buffer;
    type Kv = Kv;
    type State = State;
    type Batch = Batch;

    const PREFILL_ROWS: usize = 512;
    const ROW_STEP: usize = GROUP_ROWS as usize;

    fn matrix(&mut self, source: &dyn MatrixSource) -> Result<Matrix> {
        self.load_matrix(source)
    }

    fn experts(
        &mut self,
        routing: Routing,
        sources: [StackSource; 3],
        residence: Residence,
    ) -> Result<Experts<Self>> {
        match residence.on_card {
            Some(slots) => self.lend(routing, sources, (slots, residence.in_memory)),
            None => Experts::whole(self, routing, sources),
        }
    }

    fn vector(&mut self, values: &[f32]) -> Result<Vector> {
        let mut memory = Memory::new(&self.queue.device, size_of_val(values), Purpose::Weights)?;
        memory.write(0, values)?;
        Ok(Vector { values: memory, len: values.len() })
    }

    fn kv(&mut self, shape: KvShape) -> Result<Kv> {
        Kv::new(shape)
    }

    fn write(&mut self, out: &mut Buffer, values: &[f32], columns: usize) -> Result<()> {
        self.assert_owns(&[out]);
        self.queue.finish()?;
        out.reshape(&self.queue.device, values.len() / columns, columns)?;
        out.values.write(0, values)
    }

    fn read(&mut self, x: &Buffer) -> Result<Vec<f32>> {
        self.assert_owns(&[x]);
        x.assert_finished();
        self.queue.finish()?;
        x.values.read(0, x.rows * x.columns)
    }

    fn shape_of(&self, x: &Buffer) -> [usize; 2] {
        [x.rows, x.columns]
    }

    fn read_vector(&mut self, vector: &Vector) -> Result<Vec<f32>> {
        self.assert_owns(&[vector]);
        vector.values.read(0, vector.len)
    }

    fn read_row(&mut self, x: &Buffer, row: usize) -> Result<Vec<f32>> {
        self.assert_owns(&[x]);
        assert!(row < x.rows, "row {row} of {}", x.rows);
        x.assert_finished();
        self.queue.finish()?;
        x.values.read(row * x.columns, x.columns)
    }

    fn prepare(&mut self, batch: &mut Batch, layout: &Layout, kv: &mut Kv) -> Result<()> {
        self.assert_owns(&[batch, kv]);
        kv.grow(&self.queue.device, layout.pages())?;
        batch.set(&mut self.queue, layout, kv)
    }

    fn embed(&mut self, out: &mut Buffer, table: &Matrix, scale: f32, batch: &Batch) -> Result<()> {
        self.check_pass(batch, &[out, table])?;
        assert!(batch.tokens_below <= table.outputs, "a token outside the table");
        // A row's token is its first word.
        self.decode_rows(
            out,
            table,
            (batch.tables.rows, size_of::<RowInfo>() / 4, batch.rows),
            scale,
        )
    }

    fn pick_rows(&mut self, out: &mut Buffer, x: &Buffer, batch: &Batch) -> Result<()> {
        self.check_pass(batch, &[out, x])?;
        assert!(batch.picks_below <= x.rows, "a pick outside the {} rows", x.rows);
        let (picks, rows) = batch.picks;
        let out = out.reshape_rounded(&self.queue.device, rows, x.columns)?;
        let args =
            CopyRowsArgs { out, x: x.address(), picks, columns: out.columns, first_column: 0 };
        self.launch_rows("copy_rows", (rows, x.columns), args)
    }

    fn copy_columns(
        &mut self,
        out: &mut Buffer,
        x: &Buffer,
        part: usize,
        parts: usize,
    ) -> Result<()> {
        self.assert_owns(&[out, x]);
        assert!(part < parts, "part {part} of {parts}");
        let out = out.reshape(&self.queue.device, x.rows, parts.saturating_mul(x.columns))?;
        let columns = x.columns as i32;
        let args = CopyRowsArgs {
            out,
            x: x.address(),
            picks: 0,
            columns,
            first_column: part as i32 * columns,
        };
        self.launch_rows("copy_rows", x.shape(), args)
    }

    fn add_rows(&mut self, sum: &mut Buffer, x: &Buffer) -> Result<()> {
        self.add(sum, Addend::Rows(x), NormStart::zeroed())
    }

    fn rms_norm(&mut self, out: &mut Buffer, x: &Buffer, norm: &Norm<Self>) -> Result<()> {
        self.assert_owns(&[out, x, norm]);
        let out = out.reshape_rounded(&self.queue.device, x.rows, x.columns)?;
        self.launch_norm(out, x, norm, None)
    }

    fn layer_norm(
        &mut self,
        out: &mut Buffer,
        x: &Buffer,
        norm: &Norm<Self>,
        bias: &Vector,
    ) -> Result<()> {
        self.assert_owns(&[out, x, norm, bias]);
        let args = LayerNormArgs {
            out: out.reshape_rounded(&self.queue.device, x.rows, x.columns)?,
            x: x.address(),
            gain: norm.gain.address(x.columns),
            bias: bias.address(x.columns),
            epsilon: norm.epsilon,
            unused: 0,
        };
        self.launch_rows("layer_norm", x.shape(), args)
    }

    fn add_bias(&mut self, x: &mut Buffer, bias: &Vector, activation: Activation) -> Result<()> {
        self.assert_owns(&[x, bias]);
        let (rows, columns) = x.shape();
        let activation = match activation {
            Activation::Identity => THEN_NOTHING,
            Activation::Gelu => THEN_GELU,
            Activation::GeluTanh => THEN_GELU_TANH,
            Activation::Silu => THEN_SILU,
        };
        let x = match activation {
            THEN_NOTHING => x.modify(),
            // An activation feeds a matmul.
            _ => x.reshape_rounded(&self.queue.device, rows, columns)?,
        };
        let activation = activation as i32;
        let args = BiasArgs { x, bias: bias.address(columns), activation, unused: 0 };
        self.launch_rows("add_bias", (rows, columns), args)
    }

    fn project(&mut self, x: &Buffer, outputs: &mut [(&Matrix, &mut Buffer)]) -> Result<()> {
        self.assert_owns(&[x]);
        let mut waiting = Vec::with_capacity(outputs.len());
        for (matrix, out) in outputs {
            self.assert_owns(&[*matrix, *out]);
            let out = out.reshape(&self.queue.device, x.rows, matrix.outputs)?;
            waiting.push((*matrix, out.values, matrix.outputs));
        }
        self.multiply_all(x, waiting)
    }

    fn project_head(
        &mut self,
        out: &mut Buffer,
        x: &Buffer,
        head: &Matrix,
        shortlist: Option<&Shortlist>,
    ) -> Result<()> {
        self.assert_owns(&[out, x, head]);
        match shortlist {
            Some(shortlist) => self.score_shortlist(out, x, head, shortlist),
            None => self.project(x, &mut [(head, out)]),
        }
    }

    fn project_add(&mut self, sum: &mut Buffer, x: &Buffer, matrix: &Matrix) -> Result<()> {
        self.add(sum, Addend::Product(x, matrix), NormStart::zeroed())
    }

    fn add_experts(&mut self, sum: &mut Buffer, mixture: Mixture<'_, Self>) -> Result<()> {
        self.add(sum, Addend::Experts(mixture), NormStart::zeroed())
    }

    fn run_experts(&mut self, out: &mut Buffer, mixture: Mixture<'_, Self>) -> Result<()> {
        self.assert_owns(&[out]);
        out.reshape(&self.queue.device, mixture.x.rows, mixture.x.columns)?;
        self.launch_experts((out, false), mixture, NormStart::zeroed())
    }

    fn add_and_norm(
        &mut self,
        sum: &mut Buffer,
        addend: Addend<'_, Self>,
        out: &mut Buffer,
        norm: &Norm<Self>,
    ) -> Result<()> {
        self.assert_owns(&[out, norm]);
        if !sum.columns.is_multiple_of(32) {
            addend.add_to(self, sum)?;
            return self.rms_norm(out, sum, norm);
        }
        let next = out.start_norm(&self.queue.device, sum.shape(), norm)?;
        self.add(sum, addend, next)
    }

    fn project_gated(
        &mut self,
        out: &mut Buffer,
        x: &Buffer,
        gate: &Matrix,
        up: &Matrix,
    ) -> Result<()> {
        self.assert_owns(&[out, x, gate, up]);
        assert_eq!(gate.outputs, up.outputs, "the gate's outputs");
        let out = out.reshape_rounded(&self.queue.device, x.rows, gate.outputs)?;
        if gate.shares_kernel_with(up) {
            let both = [gate, up].map(|matrix| (matrix, 0, matrix.outputs));
            return self.multiply(x, &both, Mode::Gate(out), None);
        }
        let [mut gates, mut ups] = std::mem::take(&mut self.scratch.pair);
        self.project(x, &mut [(gate, &mut gates), (up, &mut ups)])?;
        self.launch_rows(
            "gate_rows",
            ups.shape(),
            GateArgs { out, gate: gates.address(), up: ups.address() },
        )?;
        self.scratch.pair = [gates, ups];
        Ok(())
    }

    fn norm_streams(
        &mut self,
        out: &mut Buffer,
        x: &Buffer,
        streams: usize,
        norm: &Norm<Self>,
    ) -> Result<()> {
        self.assert_owns(&[out, x, norm]);
        self.launch_stream_norms(out, (x, streams), None, norm)
    }

    fn mix_streams(
        &mut self,
        out: &mut Buffer,
        x: &Buffer,
        streams: usize,
        mix: Mix<'_, Self>,
    ) -> Result<()> {
        self.assert_owns(&[out, x]);
        self.launch_stream_mix(out, (x, streams), mix)
    }

    fn add_to_streams(
        &mut self,
        sum: &mut Buffer,
        weighted: (Addend<'_, Self>, &Buffer),
        out: &mut Buffer,
        norm: &Norm<Self>,
    ) -> Result<()> {
        self.assert_owns(&[sum, weighted.1, out, norm]);
        self.launch_stream_sums(sum, weighted, out, norm)
    }

    fn add_ngrams(
        &mut self,
        sum: &mut Buffer,
        [keys, values]: [&Buffer; 2],
        weights: &NGramGate<Self>,
        (trail, layer): (&mut Kv, usize),
        batch: &Batch,
    ) -> Result<()> {
        self.check_pass(batch, &[sum, keys, values, &weights.convolution, trail])?;
        self.assert_owns(&weights.norms.each_ref().map(|norm| norm as &dyn Resident));
        self.launch_ngrams(sum, [keys, values], weights, (trail, layer), batch)
    }

    fn rope_angles(
        &mut self,
        out: &mut Buffer,
        rotation: &Rotation<Self>,
        batch: &Batch,
    ) -> Result<()> {
        self.check_pass(batch, &[out, &rotation.frequencies])?;
        let pairs = rotation.frequencies.len / 2;
        if 2 * pairs > MOST_HEAD_DIM {
            return Err(unsupported(format!("RoPE over {} channels", 2 * pairs)));
        }
        let args = AnglesArgs {
            out: out.reshape(&self.queue.device, batch.rows, 2 * pairs)?.values,
            frequencies: rotation.frequencies.address(2 * pairs),
            rows: batch.tables.rows,
            pairs: pairs as i32,
            gain: rotation.gain,
            image_pairs: rotation.image_pairs.map(|own| own.min(pairs) as i32),
        };
        self.queue.launch(
            Kernel::new("kv", "rope_angles"),
            Grid::new([batch.rows, 1], MOST_HEAD_DIM / 2),
            args,
        )
    }

    fn norm_rope(
        &mut self,
        x: &mut Buffer,
        head_dim: usize,
        norm: Option<&Norm<Self>>,
        angles: Option<&Buffer>,
    ) -> Result<()> {
        self.assert_owns(&[x, &norm, &angles]);
        x.modify();
        self.launch_heads([Some((x, norm)), None, None], head_dim, angles, None)
    }

    fn store_kv(
        &mut self,
        kv: &mut Kv,
        layer: usize,
        [keys, values]: [&Buffer; 2],
        batch: &Batch,
    ) -> Result<()> {
        self.check_pass(batch, &[kv, keys, values])?;
        let parts = [None, Some((keys, None)), Some((values, None))];
        self.launch_heads(parts, kv.shape.head_dim, None, Some((kv, layer, batch)))
    }

    fn rope_and_store(
        &mut self,
        kv: &mut Kv,
        layer: usize,
        heads: Heads<'_, Self>,
        batch: &Batch,
    ) -> Result<()> {
        let Heads { queries, keys, values, angles, head_dim, .. } = heads;
        self.check_pass(batch, &[kv, values, &angles])?;
        let [queries, keys] = [queries, Some(keys)].map(|part| {
            part.map(|(x, norm)| {
                self.assert_owns(&[x, &norm]);
                x.modify();
                (&*x, norm)
            })
        });
        self.launch_heads(
            [queries, keys, Some((values, None))],
            head_dim,
            angles,
            Some((kv, layer, batch)),
        )
    }

    fn attend(
        &mut self,
        out: &mut Buffer,
        queries: (&Buffer, Option<&Buffer>),
        kv: &Kv,
        layer: usize,
        mask: Mask,
        batch: &Batch,
    ) -> Result<()> {
        self.check_pass(batch, &[out, queries.0, &queries.1, kv])?;
        self.launch_attention(out, queries, (kv, layer), (mask, None), batch)
    }

    fn store_groups(
        &mut self,
        (trail, layer): (&mut Kv, usize),
        keys: (&Buffer, &Norm<Self>),
        angles: &Buffer,
        sparsity: Sparsity,
        batch: &Batch,
    ) -> Result<()> {
        self.check_pass(batch, &[trail, keys.0, keys.1, angles])?;
        self.launch_group_keys((trail, layer), keys, angles, sparsity, batch)
    }

    fn choose_groups(
        &mut self,
        out: &mut Buffer,
        queries: &Buffer,
        trail_layer: (&Kv, usize),
        sparsity: Sparsity,
        batch: &Batch,
    ) -> Result<()> {
        self.check_pass(batch, &[out, queries, trail_layer.0])?;
        self.launch_choice(out, queries, trail_layer, sparsity, batch)
    }

    fn attend_chosen(
        &mut self,
        out: &mut Buffer,
        queries: (&Buffer, Option<&Buffer>),
        kv_layer: (&Kv, usize),
        chosen: (&Buffer, Sparsity),
        batch: &Batch,
    ) -> Result<()> {
        self.check_pass(batch, &[out, queries.0, &queries.1, kv_layer.0, chosen.0])?;
        self.launch_attention(out, queries, kv_layer, (Mask::TREE, Some(chosen)), batch)
    }

    fn move_slots(&mut self, kv: &mut Kv, moves: &[Move]) -> Result<()> {
        self.assert_owns(&[kv]);
        self.launch_moves(kv, moves)
    }

    fn copy_page(&mut self, kv: &mut Kv, pages: [u32; 2]) -> Result<()> {
        self.assert_owns(&[kv]);
        let [from, to] = pages.map(|page| kv.pages[page as usize]);
        self.queue.copy(from, to, kv.page_bytes())
    }

    fn read_page(&mut self, kv: &Kv, page: u32) -> Result<Vec<u8>> {
        self.assert_owns(&[kv]);
        self.queue.finish()?;
        kv.read_page(page)
    }

    fn write_page(&mut self, kv: &mut Kv, page: u32, bytes: &[u8]) -> Result<()> {
        self.assert_owns(&[kv]);
        self.queue.finish()?;
        kv.write_page(&self.queue.device, page, bytes)
    }

    fn state(&mut self, shape: StateShape) -> Result<Self::State> {
        State::new(shape)
    }

    fn prepare_state(&mut self, state: &mut Self::State, layout: &Layout) -> Result<()> {
        self.assert_owns(&[state]);
        state.prepare(&mut self.queue, layout)
    }

    fn delta_net(
        &mut self,
        out: &mut Self::Buffer,
        inputs: [&Self::Buffer; 4],
        weights: &DeltaNet<Self>,
        state: &mut Self::State,
        layer: usize,
        batch: &Self::Batch,
    ) -> Result<()> {
        self.check_pass(batch, &[out, &weights.convolution, &weights.decay, &weights.norm, state])?;
        self.assert_owns(&inputs.map(|x| x as &dyn Resident));
        self.launch_delta_net(out, inputs, weights, (state, layer), batch)
    }

    fn copy_state(&mut self, state: &mut Self::State, from: usize, to: usize) -> Result<()> {
        self.assert_owns(&[state]);
        state.copy(&mut self.queue, from, to)
    }

    fn read_state(
        &mut self,
        state: &Self::State,
        sequence: usize,
        layer: usize,
    ) -> Result<Vec<u8>> {
        self.assert_owns(&[state]);
        self.queue.finish()?;
        state.read(sequence, layer)
    }

    fn write_state(
        &mut self,
        state: &mut Self::State,
        sequence: usize,
        layer: usize,
        bytes: &[u8],
    ) -> Result<()> {
        self.assert_owns(&[state]);
        self.queue.finish()?;
        state.write(&self.queue, sequence, layer, bytes)
    }

    fn commit_state(
        &mut self,
        state: &mut Self::State,
        sequence: usize,
        path: &[usize],
    ) -> Result<()> {
        self.assert_owns(&[state]);
        self.launch_state_commit(state, sequence, path)
    }

    fn add_normed(
        &mut self,
        sum: &mut Self::Buffer,
        x: &Self::Buffer,
        norm: &Norm<Self>,
    ) -> Result<()> {
        self.add(sum, Addend::Normed(x, norm), NormStart::zeroed())
    }

    fn candidates(&mut self, logits: &Self::Buffer, k: usize) -> Result<Vec<Vec<(u32, f32)>>> {
        self.assert_owns(&[logits]);
        self.find_candidates(logits, k)
    }

    fn convolve(
        &mut self,
        out: &mut Buffer,
        x: &Buffer,
        convolution: &Convolution<'_, Self>,
        batch: &Batch,
    ) -> Result<()> {
        self.check_pass(batch, &[out, x, convolution.base, convolution.offsets])?;
        self.launch_convolution(out, x, convolution, batch)
    }

    fn scale_logits(&mut self, logits: &mut Buffer, scale: f32, cap: Option<f32>) -> Result<()> {
        self.assert_owns(&[logits]);
        self.launch_rows(
            "scale_logits",
            logits.shape(),
            ScaleArgs { x: logits.modify(), scale, cap: cap.unwrap_or(0.0) },
        )
    }

    fn lattices(
        &mut self,
        logits: &Buffer,
        projected: &Buffer,
        selector: &Selector<Self>,
        anchors: &[u32],
    ) -> Result<Vec<Lattice>> {
        self.assert_owns(&[logits, projected, &selector.predecessors, &selector.successors]);
        self.find_lattices(logits, projected, selector, anchors)
    }

    fn walk(
        &mut self,
        logits: &Buffer,
        trees: &mut [(&Tree, &mut Sampler)],
    ) -> Result<Vec<Vec<Step>>> {
        self.assert_owns(&[logits]);
        self.walk_trees(logits, trees)
    }

    fn finish(&mut self) -> Result<()> {
        self.queue.finish()
    }

    fn usage(&self) -> Option<Usage> {
        Some(*self.queue.device.usage())
    }

    fn claim(&mut self, bytes: usize) -> Result<()> {
        self.queue.finish()?;
        let device = &self.queue.device;
        if device.is_dry() { Ok(()) } else { device.claim().extend_to(device, bytes) }
    }

    fn kernel_launches(&self) -> u64 {
        self.queue.launched
    }

    fn start_profile(&mut self) {
        self.queue.profile = Some(Profile::default());
    }

    fn finish_profile(&mut self) -> Result<Profile> {
        let finished = self.queue.finish();
        let profile = self.queue.profile.take().unwrap_or_default();
        finished.map(|()| profile)
    }
}
