//! Counts the memory that [`Cpu`](crate::Cpu) would take, and computes nothing.

use blockdraft_backend::*;
use blockdraft_kv::{Move, PAGE_LEN};
use blockdraft_parallel::LANES;
use blockdraft_quant::{Matmul, MatrixSource};
use blockdraft_verify::{Lattice, Sampler, Shortlist, Step, Tree, walk_chosen};

/// A backend that follows only shapes, for planning. It reads no weights, and every result is zero.
#[derive(Default)]
pub struct DryCpu {
    usage: Usage,
    /// The most values that a matmul has had to round.
    widest_input: usize,
    /// The most that a mixture of experts has needed.
    widest_mixture: usize,
    branch: Shape,
    group_scores: usize,
}

#[derive(Default)]
pub struct Shape {
    rows: usize,
    columns: usize,
    most: usize,
}

impl DryCpu {
    fn shape(&mut self, out: &mut Shape, rows: usize, columns: usize) -> Result<()> {
        (out.rows, out.columns) = (rows, columns);
        grow(&mut self.usage.scratch, &mut out.most, 4 * rows * columns);
        Ok(())
    }

    fn multiply(&mut self, out: &mut Shape, x: &Shape, outputs: usize) -> Result<()> {
        // A byte for each value, and 12 for each 32.
        let rounded = x.rows.min(Matmul::MOST_ROWS) * x.columns * 11 / 8;
        grow(&mut self.usage.scratch, &mut self.widest_input, rounded);
        self.shape(out, x.rows, outputs)
    }
}

/// Counts something that only ever grows.
fn grow(total: &mut usize, held: &mut usize, bytes: usize) {
    *total += bytes.saturating_sub(*held);
    *held = bytes.max(*held);
}

fn holds_no_bytes() -> BackendError {
    BackendError::Unsupported { backend: "dry CPU", what: "copying its caches".to_owned() }
}

#[deny(
    clippy::missing_trait_methods,
    reason = "a default would compute, and count scratch that `Cpu` never takes"
)]
impl Backend for DryCpu {
    /// Outputs and inputs.
    type Matrix = (usize, usize);
    type Vector = usize;
    type Buffer = Shape;
    type Kv = (KvShape, usize);
    /// With the bytes of all states, and of each sequence's notes.
    type State = (StateShape, usize, Vec<usize>);
    type Batch = Layout;

    fn usage(&self) -> Option<Usage> {
        // Nothing is ever given back here.
        let mut usage = self.usage;
        usage.peak = usage.total();
        Some(usage)
    }

    fn matrix(&mut self, source: &dyn MatrixSource) -> Result<Self::Matrix> {
        let (outputs, inputs) = source.shape();
        self.usage.weights +=
            outputs.next_multiple_of(LANES) * source.format().packed_bytes_for(inputs);
        Ok((outputs, inputs))
    }

    fn experts(
        &mut self,
        routing: Routing,
        sources: [StackSource; 3],
        residence: Residence,
    ) -> Result<Experts<Self>> {
        let absent = routing.experts.saturating_sub(residence.in_memory.unwrap_or(usize::MAX));
        Experts::load(self, routing, sources, |dry, rows| {
            let (outputs, inputs) = dry.matrix(&*rows)?;
            let each = outputs / routing.experts * rows.format().packed_bytes_for(inputs);
            dry.usage.weights -= absent * each;
            Ok((outputs, inputs))
        })
    }

    fn vector(&mut self, values: &[f32]) -> Result<usize> {
        self.usage.weights += size_of_val(values);
        Ok(values.len())
    }

    fn kv(&mut self, shape: KvShape) -> Result<Self::Kv> {
        crate::cache::Kv::new(shape).map(|_| (shape, 0))
    }

    fn state(&mut self, shape: StateShape) -> Result<Self::State> {
        Ok((shape, 0, Vec::new()))
    }

    fn write(&mut self, out: &mut Shape, values: &[f32], columns: usize) -> Result<()> {
        self.shape(out, values.len() / columns, columns)
    }

    fn read(&mut self, x: &Shape) -> Result<Vec<f32>> {
        Ok(vec![0.0; x.rows * x.columns])
    }

    fn shape_of(&self, x: &Shape) -> [usize; 2] {
        [x.rows, x.columns]
    }

    fn read_vector(&mut self, &len: &usize) -> Result<Vec<f32>> {
        Ok(vec![0.0; len])
    }

    fn read_row(&mut self, x: &Shape, _: usize) -> Result<Vec<f32>> {
        Ok(vec![0.0; x.columns])
    }

    fn prepare(
        &mut self,
        batch: &mut Self::Batch,
        layout: &Layout,
        (shape, held): &mut Self::Kv,
    ) -> Result<()> {
        batch.clone_from(layout);
        grow(&mut self.usage.cache, held, layout.pages() * PAGE_LEN * shape.slot_bytes());
        Ok(())
    }

    fn prepare_state(&mut self, state: &mut Self::State, layout: &Layout) -> Result<()> {
        for segment in layout.segments() {
            self.copy_state(state, 0, segment.sequence)?;
            let (shape, _, notes) = state;
            let rows = segment.tree.width() * if segment.is_kept { 1 } else { shape.layers };
            notes.resize(notes.len().max(segment.sequence + 1), 0);
            let bytes = 4 * rows * shape.note_len();
            grow(&mut self.usage.scratch, &mut notes[segment.sequence], bytes);
        }
        Ok(())
    }

    fn copy_state(
        &mut self,
        (shape, held, _): &mut Self::State,
        _: usize,
        to: usize,
    ) -> Result<()> {
        grow(&mut self.usage.state, held, 4 * (to + 1) * shape.layers * shape.state_len());
        Ok(())
    }

    fn embed(
        &mut self,
        out: &mut Shape,
        table: &Self::Matrix,
        _: f32,
        batch: &Self::Batch,
    ) -> Result<()> {
        self.shape(out, batch.rows(), table.1)
    }

    fn pick_rows(&mut self, out: &mut Shape, x: &Shape, batch: &Self::Batch) -> Result<()> {
        self.shape(out, batch.picks().len(), x.columns)
    }

    fn copy_columns(&mut self, out: &mut Shape, x: &Shape, _: usize, parts: usize) -> Result<()> {
        self.shape(out, x.rows, parts * x.columns)
    }

    fn add_rows(&mut self, _: &mut Shape, _: &Shape) -> Result<()> {
        Ok(())
    }

    fn rms_norm(&mut self, out: &mut Shape, x: &Shape, _: &Norm<Self>) -> Result<()> {
        self.shape(out, x.rows, x.columns)
    }

    fn layer_norm(&mut self, out: &mut Shape, x: &Shape, _: &Norm<Self>, _: &usize) -> Result<()> {
        self.shape(out, x.rows, x.columns)
    }

    fn add_bias(&mut self, _: &mut Shape, _: &usize, _: Activation) -> Result<()> {
        Ok(())
    }

    fn add_normed(&mut self, _: &mut Shape, _: &Shape, _: &Norm<Self>) -> Result<()> {
        Ok(())
    }

    fn project(&mut self, x: &Shape, outputs: &mut [(&Self::Matrix, &mut Shape)]) -> Result<()> {
        outputs.iter_mut().try_for_each(|(matrix, out)| self.multiply(out, x, matrix.0))
    }

    fn project_head(
        &mut self,
        out: &mut Shape,
        x: &Shape,
        head: &Self::Matrix,
        _: Option<&Shortlist>,
    ) -> Result<()> {
        self.multiply(out, x, head.0)
    }

    fn project_add(&mut self, sum: &mut Shape, x: &Shape, matrix: &Self::Matrix) -> Result<()> {
        self.multiply(sum, x, matrix.0)
    }

    fn project_gated(
        &mut self,
        out: &mut Shape,
        x: &Shape,
        gate: &Self::Matrix,
        _: &Self::Matrix,
    ) -> Result<()> {
        self.multiply(out, x, gate.0)
    }

    fn add_experts(&mut self, _: &mut Shape, mixture: Mixture<'_, Self>) -> Result<()> {
        let Mixture { experts, x, .. } = mixture;
        let (hidden, width) = (x.columns, experts.down.matrix.1);
        // Each choice has its results from both matmuls, and rounded inputs before and after gathering.
        let each = 4 * (width + hidden) + (width + hidden.max(width)) * 11 / 8;
        let bytes = x.rows * experts.routing.chosen * each;
        grow(&mut self.usage.scratch, &mut self.widest_mixture, bytes);
        Ok(())
    }

    fn run_experts(&mut self, out: &mut Shape, mixture: Mixture<'_, Self>) -> Result<()> {
        self.shape(out, mixture.x.rows, mixture.x.columns)?;
        self.add_experts(out, mixture)
    }

    fn add_and_norm(
        &mut self,
        sum: &mut Shape,
        addend: Addend<'_, Self>,
        out: &mut Shape,
        norm: &Norm<Self>,
    ) -> Result<()> {
        addend.add_to(self, sum)?;
        self.rms_norm(out, sum, norm)
    }

    fn norm_streams(&mut self, out: &mut Shape, x: &Shape, _: usize, _: &Norm<Self>) -> Result<()> {
        self.shape(out, x.rows, x.columns)
    }

    fn mix_streams(
        &mut self,
        out: &mut Shape,
        x: &Shape,
        streams: usize,
        _: Mix<'_, Self>,
    ) -> Result<()> {
        self.shape(out, x.rows, x.columns / streams)
    }

    fn add_to_streams(
        &mut self,
        sum: &mut Shape,
        (addend, weights): (Addend<'_, Self>, &Shape),
        out: &mut Shape,
        _: &Norm<Self>,
    ) -> Result<()> {
        let mut branch = std::mem::take(&mut self.branch);
        self.shape(&mut branch, sum.rows, sum.columns / weights.columns)?;
        addend.add_to(self, &mut branch)?;
        self.branch = branch;
        self.shape(out, sum.rows, sum.columns)
    }

    fn add_ngrams(
        &mut self,
        _: &mut Shape,
        _: [&Shape; 2],
        _: &NGramGate<Self>,
        _: (&mut Self::Kv, usize),
        _: &Layout,
    ) -> Result<()> {
        Ok(())
    }

    fn rope_angles(
        &mut self,
        out: &mut Shape,
        rotation: &Rotation<Self>,
        batch: &Self::Batch,
    ) -> Result<()> {
        self.shape(out, batch.rows(), rotation.frequencies)
    }

    fn norm_rope(
        &mut self,
        _: &mut Shape,
        _: usize,
        _: Option<&Norm<Self>>,
        _: Option<&Shape>,
    ) -> Result<()> {
        Ok(())
    }

    fn store_kv(
        &mut self,
        _: &mut Self::Kv,
        _: usize,
        _: [&Shape; 2],
        _: &Self::Batch,
    ) -> Result<()> {
        Ok(())
    }

    fn rope_and_store(
        &mut self,
        _: &mut Self::Kv,
        _: usize,
        _: Heads<'_, Self>,
        _: &Layout,
    ) -> Result<()> {
        Ok(())
    }

    fn attend(
        &mut self,
        out: &mut Shape,
        (queries, _): (&Shape, Option<&Shape>),
        _: &Self::Kv,
        _: usize,
        _: Mask,
        _: &Self::Batch,
    ) -> Result<()> {
        self.shape(out, queries.rows, queries.columns)
    }

    fn store_groups(
        &mut self,
        _: (&mut Self::Kv, usize),
        _: (&Shape, &Norm<Self>),
        _: &Shape,
        _: Sparsity,
        _: &Layout,
    ) -> Result<()> {
        Ok(())
    }

    fn choose_groups(
        &mut self,
        out: &mut Shape,
        queries: &Shape,
        _: (&Self::Kv, usize),
        sparsity: Sparsity,
        batch: &Layout,
    ) -> Result<()> {
        for segment in batch.segments() {
            let rows = segment.tree.width().min(crate::indexer::ROWS_AT_ONCE);
            let groups = sparsity.whole_groups(segment.committed + segment.tree.width());
            grow(&mut self.usage.scratch, &mut self.group_scores, 4 * rows * groups);
        }
        self.shape(out, queries.rows, sparsity.most_groups)
    }

    fn attend_chosen(
        &mut self,
        out: &mut Shape,
        (queries, _): (&Shape, Option<&Shape>),
        _: (&Self::Kv, usize),
        _: (&Shape, Sparsity),
        _: &Layout,
    ) -> Result<()> {
        self.shape(out, queries.rows, queries.columns)
    }

    fn move_slots(&mut self, _: &mut Self::Kv, _: &[Move]) -> Result<()> {
        Ok(())
    }

    fn copy_page(&mut self, _: &mut Self::Kv, _: [u32; 2]) -> Result<()> {
        Ok(())
    }

    fn read_page(&mut self, _: &Self::Kv, _: u32) -> Result<Vec<u8>> {
        Err(holds_no_bytes())
    }

    fn write_page(&mut self, _: &mut Self::Kv, _: u32, _: &[u8]) -> Result<()> {
        Err(holds_no_bytes())
    }

    fn read_state(&mut self, _: &Self::State, _: usize, _: usize) -> Result<Vec<u8>> {
        Err(holds_no_bytes())
    }

    fn write_state(&mut self, _: &mut Self::State, _: usize, _: usize, _: &[u8]) -> Result<()> {
        Err(holds_no_bytes())
    }

    fn delta_net(
        &mut self,
        out: &mut Shape,
        [_, gates, ..]: [&Shape; 4],
        _: &DeltaNet<Self>,
        _: &mut Self::State,
        _: usize,
        _: &Self::Batch,
    ) -> Result<()> {
        self.shape(out, gates.rows, gates.columns)
    }

    fn commit_state(&mut self, _: &mut Self::State, _: usize, _: &[usize]) -> Result<()> {
        Ok(())
    }

    fn convolve(
        &mut self,
        out: &mut Shape,
        x: &Shape,
        _: &Convolution<'_, Self>,
        _: &Self::Batch,
    ) -> Result<()> {
        self.shape(out, x.rows, x.columns)
    }

    fn scale_logits(&mut self, _: &mut Shape, _: f32, _: Option<f32>) -> Result<()> {
        Ok(())
    }

    fn candidates(&mut self, logits: &Shape, _: usize) -> Result<Vec<Vec<(u32, f32)>>> {
        Ok(vec![vec![(0, 0.0)]; logits.rows])
    }

    fn lattices(
        &mut self,
        _: &Shape,
        _: &Shape,
        _: &Selector<Self>,
        anchors: &[u32],
    ) -> Result<Vec<Lattice>> {
        Ok(vec![Lattice::new(); anchors.len()])
    }

    fn walk(&mut self, _: &Shape, trees: &mut [(&Tree, &mut Sampler)]) -> Result<Vec<Vec<Step>>> {
        trees.iter_mut().map(|(tree, sampler)| Ok(walk_chosen(tree, sampler, |_| Ok(0))?)).collect()
    }

    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    fn claim(&mut self, _: usize) -> Result<()> {
        Ok(())
    }

    fn kernel_launches(&self) -> u64 {
        0
    }

    fn start_profile(&mut self) {}

    fn finish_profile(&mut self) -> Result<Profile> {
        Ok(Profile::default())
    }
}
