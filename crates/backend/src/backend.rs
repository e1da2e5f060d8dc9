//! The operations.

use blockdraft_kv::{Move, PAGE_LEN};
use blockdraft_quant::MatrixSource;
use blockdraft_verify::{Lattice, Sampler, Shortlist, Step, Tree};

use crate::reference::math::silu;
use crate::reference::streams;
use crate::round_trip::{self, change, fetch, fetch_norm, products, set};
use crate::{
    Activation, Addend, BackendError, Convolution, DeltaNet, Experts, Heads, KvShape, Layout, Mask,
    Mix, Mixture, NGramGate, Norm, Profile, Reference, Residence, Result, Rotation, Routing,
    Selector, Sparsity, StackSource, StateShape, Usage,
};

/// A device, and the operations that models are written in.
///
/// **A row's result has the same bits whatever else is in the batch**, wherever its ancestors lie in
/// the cache, and however many threads run. Every promise of equal tokens rests on that.
///
/// An operation gives its output buffer the right shape, so scratch starts as `Default` and stops
/// allocating once it has seen its widest pass. A backend may queue operations until one returns a
/// value to the host. Shapes that do not agree are the caller's bug, and panic.
///
/// # Writing one
///
/// | Methods | Without them |
/// |---|---|
/// | `matrix`, `vector`, `read_vector`, `write`, `read`, `shape_of`, `kv`, `prepare`, `embed`, `project`, `store_kv`, `attend`, `move_slots` | these 13 are required |
/// | the other operations | the values go to the host, [`Reference`] works on them, and the result comes back: right, but slow |
/// | `state`, `prepare_state`, `delta_net`, `commit_state`, `copy_state` | a model with recurrent layers is refused; use `type State = ()` |
/// | `store_groups`, `choose_groups`, `attend_chosen`, `add_ngrams` | a model with sparse attention or n-grams is refused |
/// | `read_page`, `write_page`, `read_state`, `write_state` | a cache on disk is refused |
pub trait Backend: Sized + Send + 'static {
    /// Weights of shape `[outputs, inputs]`, in any format.
    type Matrix: Send;
    /// A few weights in single precision.
    type Vector: Send;
    /// Activations: `[rows, columns]` in single precision.
    type Buffer: Default + Send;
    /// The paged keys and values of every layer of a model.
    type Kv: Send;
    /// The state of every recurrent layer of a model, for each sequence.
    type State: Send;
    /// A [`Layout`] in the form that operations read, which may be the layout itself.
    type Batch: Default + Send + AsRef<Layout>;

    /// Prompt tokens in one pass. More would not be faster, and would need more scratch.
    const PREFILL_ROWS: usize = 128;
    /// Rows that a matmul computes for the price of one.
    const ROW_STEP: usize = 1;

    /// Loads a matrix.
    fn matrix(&mut self, source: &dyn MatrixSource) -> Result<Self::Matrix>;
    /// Loads a layer's experts from their gate, up and down stacks. A backend may hold more of them than
    /// `residence` has room for, and their results do not depend on which it holds at a time.
    fn experts(
        &mut self,
        routing: Routing,
        sources: [StackSource; 3],
        _residence: Residence,
    ) -> Result<Experts<Self>> {
        Experts::whole(self, routing, sources)
    }
    /// Loads a vector.
    fn vector(&mut self, values: &[f32]) -> Result<Self::Vector>;
    /// Copies a vector to the host.
    fn read_vector(&mut self, vector: &Self::Vector) -> Result<Vec<f32>>;
    /// A cache that holds no pages yet.
    fn kv(&mut self, shape: KvShape) -> Result<Self::Kv>;
    /// Sets `out` to rows of `columns` values.
    fn write(&mut self, out: &mut Self::Buffer, values: &[f32], columns: usize) -> Result<()>;
    /// Copies a buffer to the host.
    fn read(&mut self, x: &Self::Buffer) -> Result<Vec<f32>>;
    /// A buffer's rows and columns. A default buffer has no rows.
    fn shape_of(&self, x: &Self::Buffer) -> [usize; 2];
    /// Copies one of its rows to the host.
    fn read_row(&mut self, x: &Self::Buffer, row: usize) -> Result<Vec<f32>> {
        let [_, columns] = self.shape_of(x);
        Ok(self.read(x)?[row * columns..][..columns].to_vec())
    }

    /// Sets `batch` to `layout`, and makes `kv` hold the pages that it names.
    fn prepare(
        &mut self,
        batch: &mut Self::Batch,
        layout: &Layout,
        kv: &mut Self::Kv,
    ) -> Result<()>;
    /// Each row's token's row of `table`, times `scale`.
    fn embed(
        &mut self,
        out: &mut Self::Buffer,
        table: &Self::Matrix,
        scale: f32,
        batch: &Self::Batch,
    ) -> Result<()>;
    /// The rows of `x` that the batch picks.
    fn pick_rows(
        &mut self,
        out: &mut Self::Buffer,
        x: &Self::Buffer,
        batch: &Self::Batch,
    ) -> Result<()> {
        let x = fetch(self, x)?;
        set(self, out, |out| Reference.pick_rows(out, &x, batch.as_ref()))
    }
    /// Copies `x` into the `part`th of `parts` equal runs of columns.
    fn copy_columns(
        &mut self,
        out: &mut Self::Buffer,
        x: &Self::Buffer,
        part: usize,
        parts: usize,
    ) -> Result<()> {
        let x = fetch(self, x)?;
        change(self, out, |out| Reference.copy_columns(out, &x, part, parts))
    }
    /// Adds `x` to `sum`.
    fn add_rows(&mut self, sum: &mut Self::Buffer, x: &Self::Buffer) -> Result<()> {
        let x = fetch(self, x)?;
        change(self, sum, |sum| {
            sum.combine(&x, |sum, x| sum + x);
            Ok(())
        })
    }
    /// `gain * x / sqrt(mean(x²) + epsilon)` for each row.
    fn rms_norm(
        &mut self,
        out: &mut Self::Buffer,
        x: &Self::Buffer,
        norm: &Norm<Self>,
    ) -> Result<()> {
        let x = fetch(self, x)?;
        let norm = fetch_norm(self, norm)?;
        set(self, out, |out| Reference.rms_norm(out, &x, &norm))
    }
    /// Adds the same to `sum`.
    fn add_normed(
        &mut self,
        sum: &mut Self::Buffer,
        x: &Self::Buffer,
        norm: &Norm<Self>,
    ) -> Result<()> {
        let x = fetch(self, x)?;
        let norm = fetch_norm(self, norm)?;
        change(self, sum, |sum| Reference.add_normed(sum, &x, &norm))
    }
    /// The same norm of each row less its mean, plus `bias`.
    fn layer_norm(
        &mut self,
        out: &mut Self::Buffer,
        x: &Self::Buffer,
        norm: &Norm<Self>,
        bias: &Self::Vector,
    ) -> Result<()> {
        let x = fetch(self, x)?;
        let norm = fetch_norm(self, norm)?;
        let bias = self.read_vector(bias)?;
        set(self, out, |out| Reference.layer_norm(out, &x, &norm, &bias))
    }
    /// Adds `bias` to each row, and then applies `activation`.
    fn add_bias(
        &mut self,
        x: &mut Self::Buffer,
        bias: &Self::Vector,
        activation: Activation,
    ) -> Result<()> {
        let bias = self.read_vector(bias)?;
        change(self, x, |x| Reference.add_bias(x, &bias, activation))
    }

    /// Sets each output to its matrix times `x`.
    fn project(
        &mut self,
        x: &Self::Buffer,
        outputs: &mut [(&Self::Matrix, &mut Self::Buffer)],
    ) -> Result<()>;
    /// Sets `out` to `head` times `x`, for a drafter. With a shortlist, the logits of other tokens may
    /// be minus infinity, and the bits of its own may depend on the list.
    fn project_head(
        &mut self,
        out: &mut Self::Buffer,
        x: &Self::Buffer,
        head: &Self::Matrix,
        _shortlist: Option<&Shortlist>,
    ) -> Result<()> {
        self.project(x, &mut [(head, out)])
    }
    /// Adds `matrix` times `x` to `sum`.
    fn project_add(
        &mut self,
        sum: &mut Self::Buffer,
        x: &Self::Buffer,
        matrix: &Self::Matrix,
    ) -> Result<()> {
        let [product] = products(self, x, [matrix])?;
        change(self, sum, |sum| {
            sum.combine(&product, |sum, product| sum + product);
            Ok(())
        })
    }
    /// `silu(gate x) * (up x)`.
    fn project_gated(
        &mut self,
        out: &mut Self::Buffer,
        x: &Self::Buffer,
        gate: &Self::Matrix,
        up: &Self::Matrix,
    ) -> Result<()> {
        let [gates, mut ups] = products(self, x, [gate, up])?;
        ups.combine(&gates, |up, gate| up * silu(gate));
        self.write(out, &ups.rows.concat(), ups.columns)
    }
    /// Adds what each row's experts make of it to `sum`.
    fn add_experts(&mut self, sum: &mut Self::Buffer, mixture: Mixture<'_, Self>) -> Result<()> {
        round_trip::add_experts(self, sum, mixture)
    }
    /// Sets `out` to the same.
    fn run_experts(&mut self, out: &mut Self::Buffer, mixture: Mixture<'_, Self>) -> Result<()> {
        let [rows, columns] = self.shape_of(mixture.x);
        self.write(out, &vec![0.0; rows * columns], columns)?;
        self.add_experts(out, mixture)
    }
    /// Adds to `sum`, and then sets `out` to its [`rms_norm`](Self::rms_norm). A backend may leave the
    /// end of that norm to its readers, so `out` serves only as the `x` of [`project`](Self::project),
    /// [`project_gated`](Self::project_gated) and a [`Mixture`].
    fn add_and_norm(
        &mut self,
        sum: &mut Self::Buffer,
        addend: Addend<'_, Self>,
        out: &mut Self::Buffer,
        norm: &Norm<Self>,
    ) -> Result<()> {
        addend.add_to(self, sum)?;
        self.rms_norm(out, sum, norm)
    }

    /// [`rms_norm`](Self::rms_norm) on each of a row's `streams` equal parts, with gains for all.
    fn norm_streams(
        &mut self,
        out: &mut Self::Buffer,
        x: &Self::Buffer,
        streams: usize,
        norm: &Norm<Self>,
    ) -> Result<()> {
        let x = fetch(self, x)?;
        let norm = fetch_norm(self, norm)?;
        set(self, out, |out| Reference.norm_streams(out, &x, streams, &norm))
    }
    /// Makes one stream of each row's `streams`.
    fn mix_streams(
        &mut self,
        out: &mut Self::Buffer,
        x: &Self::Buffer,
        streams: usize,
        mix: Mix<'_, Self>,
    ) -> Result<()> {
        let x = fetch(self, x)?;
        let mix = match mix {
            Mix::Mean => Mix::Mean,
            Mix::Gated(gates) => Mix::Gated(&fetch(self, gates)?),
            Mix::Only(stream) => Mix::Only(stream),
        };
        set(self, out, |out| Reference.mix_streams(out, &x, streams, mix))
    }
    /// Adds `addend` to each stream of `sum`, times twice the sigmoid of that stream's column of
    /// `weights`, and then sets `out` to their [`norm_streams`](Self::norm_streams).
    fn add_to_streams(
        &mut self,
        sum: &mut Self::Buffer,
        (addend, weights): (Addend<'_, Self>, &Self::Buffer),
        out: &mut Self::Buffer,
        norm: &Norm<Self>,
    ) -> Result<()> {
        let ([rows, columns], weights) = (self.shape_of(sum), fetch(self, weights)?);
        let (len, mut branch) = (columns / weights.columns, Self::Buffer::default());
        self.write(&mut branch, &vec![0.0; rows * len], len)?;
        addend.add_to(self, &mut branch)?;
        let branch = fetch(self, &branch)?;
        change(self, sum, |sum| {
            streams::add(sum, &branch, &weights);
            Ok(())
        })?;
        self.norm_streams(out, sum, weights.columns, norm)
    }
    /// Adds embeddings of n-grams to the streams of `sum`, from a key for each stream and one value.
    fn add_ngrams(
        &mut self,
        _sum: &mut Self::Buffer,
        _keys_values: [&Self::Buffer; 2],
        _weights: &NGramGate<Self>,
        _trail_layer: (&mut Self::Kv, usize),
        _batch: &Self::Batch,
    ) -> Result<()> {
        Err(has_no_trails::<Self>())
    }

    /// For each row, the cosines and then the sines of each frequency times the row's coordinate on that
    /// pair's [axis](Rotation::axis_of). In a text with no images, every coordinate is the position.
    fn rope_angles(
        &mut self,
        out: &mut Self::Buffer,
        rotation: &Rotation<Self>,
        batch: &Self::Batch,
    ) -> Result<()> {
        let frequencies = self.read_vector(&rotation.frequencies)?;
        let rotation =
            Rotation { frequencies, gain: rotation.gain, image_pairs: rotation.image_pairs };
        set(self, out, |out| Reference.rope_angles(out, &rotation, batch.as_ref()))
    }
    /// Normalises each head of `x`, if there is a norm, and then turns channels `j` and `j + n` by
    /// the `j`th of the row's `n` angles, if there are angles.
    fn norm_rope(
        &mut self,
        x: &mut Self::Buffer,
        head_dim: usize,
        norm: Option<&Norm<Self>>,
        angles: Option<&Self::Buffer>,
    ) -> Result<()> {
        let norm = norm.map(|norm| fetch_norm(self, norm)).transpose()?;
        let angles = angles.map(|angles| fetch(self, angles)).transpose()?;
        change(self, x, |x| Reference.norm_rope(x, head_dim, norm.as_ref(), angles.as_ref()))
    }
    /// Rounds each row's keys and values into its slot.
    fn store_kv(
        &mut self,
        kv: &mut Self::Kv,
        layer: usize,
        keys_values: [&Self::Buffer; 2],
        batch: &Self::Batch,
    ) -> Result<()>;
    /// [`norm_rope`](Self::norm_rope) on the queries and the keys, and then
    /// [`store_kv`](Self::store_kv), which a backend may do at once.
    fn rope_and_store(
        &mut self,
        kv: &mut Self::Kv,
        layer: usize,
        heads: Heads<'_, Self>,
        batch: &Self::Batch,
    ) -> Result<()> {
        let Heads { queries, keys: (keys, key_norm), values, angles, head_dim } = heads;
        if let Some((queries, norm)) = queries {
            self.norm_rope(queries, head_dim, norm, angles)?;
        }
        self.norm_rope(keys, head_dim, key_norm, angles)?;
        self.store_kv(kv, layer, [keys, values], batch)
    }
    /// Grouped-query attention over the cache, in which the rows' own entries must be stored already.
    /// With gates, each result is multiplied by the sigmoid of its gate.
    fn attend(
        &mut self,
        out: &mut Self::Buffer,
        queries_gates: (&Self::Buffer, Option<&Self::Buffer>),
        kv: &Self::Kv,
        layer: usize,
        mask: Mask,
        batch: &Self::Batch,
    ) -> Result<()>;
    /// Rounds each row's key for an indexer into a trail. At a position that ends a group, the group's key
    /// then takes its place: the mean of the rounded keys, under the norm, turned by the row's angles.
    fn store_groups(
        &mut self,
        _trail_layer: (&mut Self::Kv, usize),
        _keys: (&Self::Buffer, &Norm<Self>),
        _angles: &Self::Buffer,
        _sparsity: Sparsity,
        _batch: &Self::Batch,
    ) -> Result<()> {
        Err(has_no_trails::<Self>())
    }
    /// Sets each row to the numbers of its best whole groups, in rising order, and then zeros. A group
    /// scores the sum of its key's positive dot products with the row's queries. The earlier wins a tie.
    fn choose_groups(
        &mut self,
        _out: &mut Self::Buffer,
        _queries: &Self::Buffer,
        _trail_layer: (&Self::Kv, usize),
        _sparsity: Sparsity,
        _batch: &Self::Batch,
    ) -> Result<()> {
        Err(has_no_trails::<Self>())
    }
    /// [`attend`](Self::attend) to those groups, and to each row's unfinished one.
    fn attend_chosen(
        &mut self,
        _out: &mut Self::Buffer,
        _queries_gates: (&Self::Buffer, Option<&Self::Buffer>),
        _kv_layer: (&Self::Kv, usize),
        _chosen: (&Self::Buffer, Sparsity),
        _batch: &Self::Batch,
    ) -> Result<()> {
        Err(has_no_trails::<Self>())
    }
    /// Copies slots in every layer, in order.
    fn move_slots(&mut self, kv: &mut Self::Kv, moves: &[Move]) -> Result<()>;
    /// Copies the first of two pages to the second.
    fn copy_page(&mut self, kv: &mut Self::Kv, pages: [u32; 2]) -> Result<()> {
        let [from, to] = pages.map(|page| page as usize * PAGE_LEN);
        let moves = (0..PAGE_LEN).map(|slot| Move { from: from + slot, to: to + slot });
        self.move_slots(kv, &Vec::from_iter(moves))
    }
    /// A page in the backend's own layout, which has [`KvShape::slot_bytes`] for each slot. Only a
    /// cache on disk needs this, and the three like it.
    fn read_page(&mut self, _kv: &Self::Kv, _page: u32) -> Result<Vec<u8>> {
        Err(keeps_its_bytes::<Self>())
    }
    /// Makes `kv` hold a page, and sets it to such bytes.
    fn write_page(&mut self, _kv: &mut Self::Kv, _page: u32, _bytes: &[u8]) -> Result<()> {
        Err(keeps_its_bytes::<Self>())
    }

    /// Recurrent state that holds no sequences yet. That of a sequence with nothing committed is zero.
    fn state(&mut self, _shape: StateShape) -> Result<Self::State> {
        Err(has_no_state::<Self>())
    }
    /// Makes `state` ready for the pass that `layout` describes.
    fn prepare_state(&mut self, _state: &mut Self::State, _layout: &Layout) -> Result<()> {
        Err(has_no_state::<Self>())
    }
    /// Gated DeltaNet, from each row's channels, gates, betas and decays. Each node continues from
    /// its parent. The state changes only for a chain that the layout keeps.
    fn delta_net(
        &mut self,
        _out: &mut Self::Buffer,
        _inputs: [&Self::Buffer; 4],
        _weights: &DeltaNet<Self>,
        _state: &mut Self::State,
        _layer: usize,
        _batch: &Self::Batch,
    ) -> Result<()> {
        Err(has_no_state::<Self>())
    }
    /// Moves every layer's state along a path of the sequence's last tree, which was not kept.
    fn commit_state(
        &mut self,
        _state: &mut Self::State,
        _sequence: usize,
        _path: &[usize],
    ) -> Result<()> {
        Err(has_no_state::<Self>())
    }

    /// Gives sequence `to` the committed state of `from`, which has had a pass.
    fn copy_state(&mut self, _state: &mut Self::State, _from: usize, _to: usize) -> Result<()> {
        Err(has_no_state::<Self>())
    }
    /// One layer of a sequence's committed state: [`StateShape::state_len`] floats, in its own layout.
    fn read_state(
        &mut self,
        _state: &Self::State,
        _sequence: usize,
        _layer: usize,
    ) -> Result<Vec<u8>> {
        Err(keeps_its_bytes::<Self>())
    }
    /// Sets it to such bytes. The sequence need not have had a pass.
    fn write_state(
        &mut self,
        _state: &mut Self::State,
        _sequence: usize,
        _layer: usize,
        _bytes: &[u8],
    ) -> Result<()> {
        Err(keeps_its_bytes::<Self>())
    }

    /// Convolves each sequence's rows, which form a chain. Rows before the first count as zero.
    fn convolve(
        &mut self,
        out: &mut Self::Buffer,
        x: &Self::Buffer,
        convolution: &Convolution<'_, Self>,
        batch: &Self::Batch,
    ) -> Result<()> {
        let x = fetch(self, x)?;
        let base = &self.read_vector(convolution.base)?;
        let offsets = &fetch(self, convolution.offsets)?;
        let convolution = Convolution { base, offsets, side: convolution.side };
        change(self, out, |out| Reference.convolve(out, &x, &convolution, batch.as_ref()))
    }
    /// Multiplies by `scale`, and then applies `cap * tanh(x / cap)` if there is a cap.
    fn scale_logits(
        &mut self,
        logits: &mut Self::Buffer,
        scale: f32,
        cap: Option<f32>,
    ) -> Result<()> {
        change(self, logits, |logits| Reference.scale_logits(logits, scale, cap))
    }
    /// The [`top_k`](blockdraft_verify::top_k) of each row.
    fn candidates(&mut self, logits: &Self::Buffer, k: usize) -> Result<Vec<Vec<(u32, f32)>>> {
        Reference.candidates(&fetch(self, logits)?, k)
    }
    /// One lattice for each anchor, from an equal share of the rows of `logits` and `projected`. A
    /// row's candidates are its largest logits, and candidate `b` scores
    /// `logit[b] + Σ predecessors[a] * projected * successors[b]` after token `a`.
    fn lattices(
        &mut self,
        logits: &Self::Buffer,
        projected: &Self::Buffer,
        selector: &Selector<Self>,
        anchors: &[u32],
    ) -> Result<Vec<Lattice>> {
        round_trip::lattices(self, logits, projected, selector, anchors)
    }
    /// [`walk`](blockdraft_verify::walk)s each tree. `logits` has a row for each node of each in turn.
    fn walk(
        &mut self,
        logits: &Self::Buffer,
        trees: &mut [(&Tree, &mut Sampler)],
    ) -> Result<Vec<Vec<Step>>> {
        Reference.walk(&fetch(self, logits)?, trees)
    }

    /// Runs any queued operations, and waits for them.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
    /// The memory that it holds, if it keeps count.
    fn usage(&self) -> Option<Usage> {
        None
    }
    /// Keeps other programs from the memory that it needs to reach a [`usage`](Self::usage) of `bytes`,
    /// if its device allows that.
    fn claim(&mut self, _bytes: usize) -> Result<()> {
        Ok(())
    }
    /// The kernels that have run on a device other than the host.
    fn kernel_launches(&self) -> u64 {
        0
    }
    /// Starts timing each kind of operation, which slows a pass a little.
    fn start_profile(&mut self) {}
    /// Stops timing, and returns the times. A backend that cannot time itself returns none.
    fn finish_profile(&mut self) -> Result<Profile> {
        Ok(Profile::default())
    }
}

fn keeps_its_bytes<B>() -> BackendError {
    let what = "copying its caches to or from the host".to_owned();
    BackendError::Unsupported { backend: std::any::type_name::<B>(), what }
}

fn has_no_state<B>() -> BackendError {
    let what = "models with recurrent layers".to_owned();
    BackendError::Unsupported { backend: std::any::type_name::<B>(), what }
}

fn has_no_trails<B>() -> BackendError {
    let what = "models with sparse attention or n-grams".to_owned();
    BackendError::Unsupported { backend: std::any::type_name::<B>(), what }
}
