//! Connects each operation to its kernel.

use std::time::Instant;

use blockdraft_backend::{
    Activation, Addend, Backend, BackendError, Convolution, DeltaNet, Experts, Heads, KvShape,
    Layout, Mask, Mix, Mixture, NGramGate, Norm, Profile, Residence, Result, Rotation, Routing,
    Selector, Sparsity, StackSource, StateShape, Usage,
};
use blockdraft_kv::Move;
use blockdraft_parallel::{Isa, ThreadPool, vectorize};
use blockdraft_quant::{Arena, Matmul, MatrixSource, Packed};
use blockdraft_verify::{Lattice, Sampler, Shortlist, Step, Tree};

use crate::attention::{Attention, Partials};
use crate::buffer::Buffer;
use crate::cache::{Kv, Side};
use crate::delta_net::State;
use crate::{experts, indexer, light, rows, select, streams};

/// Values that are worth a task of their own in an operation along rows.
const VALUES_PER_TASK: usize = 1 << 13;

/// Runs models on this machine's cores.
pub struct Cpu {
    isa: Isa,
    pool: ThreadPool,
    arena: Arena,
    matmul: Matmul,
    partials: Partials,
    mixtures: experts::Scratch,
    /// What a sublayer adds to several streams.
    branch: Buffer,
    group_scores: Vec<f32>,
    profile: Option<Profile>,
}

impl Cpu {
    /// A backend on `threads` threads, the caller's among them.
    pub fn new(isa: Isa, threads: usize) -> Result<Cpu> {
        let pool =
            ThreadPool::new(threads).map_err(|cause| BackendError::Threads { threads, cause })?;
        Ok(Cpu::with_pool(isa, pool))
    }

    /// A backend on the threads of `pool`.
    pub fn with_pool(isa: Isa, pool: ThreadPool) -> Cpu {
        Cpu {
            isa,
            pool,
            arena: Arena::new(),
            matmul: Matmul::new(isa),
            partials: Partials::default(),
            mixtures: experts::Scratch::default(),
            branch: Buffer::default(),
            group_scores: Vec::new(),
            profile: None,
        }
    }

    /// One thread for each physical core that this process may use.
    pub fn default_threads() -> usize {
        ThreadPool::default_threads()
    }

    /// For studying a model's routing: `watcher` hears the experts of each mixture that runs, row after row.
    pub fn watch_routes(&mut self, watcher: impl FnMut(&[usize]) + Send + 'static) {
        self.mixtures.watcher = Some(Box::new(watcher));
    }

    fn timed<T>(&mut self, operation: &'static str, run: impl FnOnce(&mut Self) -> T) -> Result<T> {
        let start = self.profile.is_some().then(Instant::now);
        let result = run(self);
        if let (Some(profile), Some(start)) = (&mut self.profile, start) {
            profile.add(operation, start.elapsed());
        }
        Ok(result)
    }

    fn run_attention(
        &mut self,
        out: &mut Buffer,
        attention: Attention<'_>,
        gates: Option<&Buffer>,
        batch: &Layout,
    ) -> Result<()> {
        self.timed("attend", |cpu| {
            attention.run(cpu.isa, &cpu.pool, batch, &mut cpu.partials, out);
            light::gate(out, gates);
        })
    }

    fn for_each_row(&self, x: &mut Buffer, task: impl Fn(usize, &mut [f32]) + Sync) {
        let columns = x.columns();
        let rows = VALUES_PER_TASK.div_ceil(columns);
        self.pool.for_each_chunk(x.values_mut(), rows * columns, |index, values| {
            (index * rows..)
                .zip(values.chunks_mut(columns))
                .for_each(|(row, values)| task(row, values));
        });
    }
}

#[deny(clippy::missing_trait_methods, reason = "a default would run the scalar reference")]
impl Backend for Cpu {
    type Matrix = Packed;
    type Vector = Vec<f32>;
    type Buffer = Buffer;
    type Kv = Kv;
    type State = State;
    type Batch = Layout;

    fn matrix(&mut self, source: &dyn MatrixSource) -> Result<Packed> {
        Packed::new(source, &mut self.arena, &self.pool).map_err(BackendError::no_room_for_weights)
    }

    fn experts(
        &mut self,
        routing: Routing,
        sources: [StackSource; 3],
        residence: Residence,
    ) -> Result<Experts<Self>> {
        Experts::load(self, routing, sources, |cpu, rows| {
            let kept = [residence.in_memory.unwrap_or(routing.experts), routing.experts];
            let stack = Packed::stack(rows, kept, &mut cpu.arena, &cpu.pool);
            stack.map_err(BackendError::no_room_for_weights)
        })
    }

    fn vector(&mut self, values: &[f32]) -> Result<Vec<f32>> {
        Ok(values.to_vec())
    }

    fn kv(&mut self, shape: KvShape) -> Result<Kv> {
        Kv::new(shape)
    }

    fn write(&mut self, out: &mut Buffer, values: &[f32], columns: usize) -> Result<()> {
        self.timed("copy", |_| out.set(values, columns))
    }

    fn read(&mut self, x: &Buffer) -> Result<Vec<f32>> {
        self.timed("copy", |_| x.values().to_vec())
    }

    fn shape_of(&self, x: &Buffer) -> [usize; 2] {
        [x.rows(), x.columns()]
    }

    fn read_vector(&mut self, vector: &Vec<f32>) -> Result<Vec<f32>> {
        Ok(vector.clone())
    }

    fn read_row(&mut self, x: &Buffer, row: usize) -> Result<Vec<f32>> {
        Ok(x.row(row).to_vec())
    }

    fn prepare(&mut self, batch: &mut Layout, layout: &Layout, kv: &mut Kv) -> Result<()> {
        batch.clone_from(layout);
        self.timed("prepare", |_| kv.grow(layout.pages()))?
    }

    fn embed(
        &mut self,
        out: &mut Buffer,
        table: &Packed,
        scale: f32,
        batch: &Layout,
    ) -> Result<()> {
        self.timed("embed", |cpu| {
            light::embed(
                out,
                table.shape().1,
                |token, out| table.decode_row(cpu.isa, token, out),
                scale,
                batch,
            );
        })
    }

    fn pick_rows(&mut self, out: &mut Buffer, x: &Buffer, batch: &Layout) -> Result<()> {
        self.timed("copy", |_| light::pick_rows(out, x, batch))
    }

    fn copy_columns(
        &mut self,
        out: &mut Buffer,
        x: &Buffer,
        part: usize,
        parts: usize,
    ) -> Result<()> {
        self.timed("copy", |_| light::copy_columns(out, x, part, parts))
    }

    fn add_rows(&mut self, sum: &mut Buffer, x: &Buffer) -> Result<()> {
        assert_eq!(self.shape_of(sum), self.shape_of(x), "the sum's shape");
        self.timed("add_rows", |_| {
            sum.values_mut().iter_mut().zip(x.values()).for_each(|(sum, x)| *sum += x)
        })
    }

    fn rms_norm(&mut self, out: &mut Buffer, x: &Buffer, norm: &Norm<Self>) -> Result<()> {
        let isa = self.isa;
        out.reshape(x.rows(), x.columns());
        self.timed("rms_norm", |cpu| {
            cpu.for_each_row(out, |row, out| {
                out.copy_from_slice(x.row(row));
                vectorize!(isa, |s| rows::normalise(s, out, norm));
            });
        })
    }

    fn layer_norm(
        &mut self,
        out: &mut Buffer,
        x: &Buffer,
        norm: &Norm<Self>,
        bias: &Vec<f32>,
    ) -> Result<()> {
        let isa = self.isa;
        out.reshape(x.rows(), x.columns());
        self.timed("layer_norm", |cpu| {
            cpu.for_each_row(out, |row, out| {
                out.copy_from_slice(x.row(row));
                vectorize!(isa, |s| rows::layer_norm(s, out, norm, bias));
            });
        })
    }

    fn add_bias(&mut self, x: &mut Buffer, bias: &Vec<f32>, activation: Activation) -> Result<()> {
        let isa = self.isa;
        self.timed("add_bias", |cpu| {
            cpu.for_each_row(x, |_, row| {
                vectorize!(isa, |s| rows::add_bias(s, row, bias, activation))
            });
        })
    }

    fn project(&mut self, x: &Buffer, outputs: &mut [(&Packed, &mut Buffer)]) -> Result<()> {
        let shaped = outputs
            .iter_mut()
            .map(|(matrix, out)| (*matrix, out.reshape(x.rows(), matrix.shape().0)));
        self.timed("project", |cpu| {
            cpu.matmul.multiply(&cpu.pool, x.values(), &mut Vec::from_iter(shaped))
        })
    }

    fn project_head(
        &mut self,
        out: &mut Buffer,
        x: &Buffer,
        head: &Packed,
        shortlist: Option<&Shortlist>,
    ) -> Result<()> {
        let Some(list) = shortlist else { return self.project(x, &mut [(head, out)]) };
        out.reshape(x.rows(), head.shape().0);
        self.timed("project_head", |cpu| {
            cpu.for_each_row(out, |_, row| row[list.first()..].fill(f32::NEG_INFINITY));
            let listed = (list.first(), list.others());
            cpu.matmul.multiply_some(&cpu.pool, x.values(), head, listed, out.values_mut());
        })
    }

    fn project_add(&mut self, sum: &mut Buffer, x: &Buffer, matrix: &Packed) -> Result<()> {
        self.timed("project_add", |cpu| {
            cpu.matmul.multiply_add(&cpu.pool, x.values(), matrix, sum.values_mut())
        })
    }

    fn project_gated(
        &mut self,
        out: &mut Buffer,
        x: &Buffer,
        gate: &Packed,
        up: &Packed,
    ) -> Result<()> {
        let out = out.reshape(x.rows(), gate.shape().0);
        self.timed("project_gated", |cpu| {
            cpu.matmul.multiply_gated(&cpu.pool, x.values(), gate, up, out)
        })
    }

    fn add_experts(&mut self, sum: &mut Buffer, mixture: Mixture<'_, Self>) -> Result<()> {
        self.timed("add_experts", |cpu| {
            experts::add((cpu.isa, &cpu.pool, &mut cpu.matmul), &mut cpu.mixtures, sum, mixture)
        })?
    }

    fn run_experts(&mut self, out: &mut Buffer, mixture: Mixture<'_, Self>) -> Result<()> {
        out.reshape(mixture.x.rows(), mixture.x.columns()).fill(0.0);
        self.add_experts(out, mixture)
    }

    fn add_and_norm(
        &mut self,
        sum: &mut Buffer,
        addend: Addend<'_, Self>,
        out: &mut Buffer,
        norm: &Norm<Self>,
    ) -> Result<()> {
        addend.add_to(self, sum)?;
        self.rms_norm(out, sum, norm)
    }

    fn norm_streams(
        &mut self,
        out: &mut Buffer,
        x: &Buffer,
        streams: usize,
        norm: &Norm<Self>,
    ) -> Result<()> {
        let isa = self.isa;
        out.reshape(x.rows(), x.columns());
        self.timed("rms_norm", |cpu| {
            cpu.for_each_row(out, |row, out| {
                out.copy_from_slice(x.row(row));
                vectorize!(isa, |s| streams::normalise(s, out, streams, norm));
            });
        })
    }

    fn mix_streams(
        &mut self,
        out: &mut Buffer,
        x: &Buffer,
        streams: usize,
        mix: Mix<'_, Self>,
    ) -> Result<()> {
        let isa = self.isa;
        out.reshape(x.rows(), x.columns() / streams);
        self.timed("streams", |cpu| {
            cpu.for_each_row(out, |row, out| {
                vectorize!(isa, |s| streams::mix(s, out, (x, row), &mix))
            });
        })
    }

    fn add_to_streams(
        &mut self,
        sum: &mut Buffer,
        (addend, weights): (Addend<'_, Self>, &Buffer),
        out: &mut Buffer,
        norm: &Norm<Self>,
    ) -> Result<()> {
        let mut branch = std::mem::take(&mut self.branch);
        branch.reshape(sum.rows(), sum.columns() / weights.columns()).fill(0.0);
        addend.add_to(self, &mut branch)?;
        self.timed("streams", |cpu| {
            cpu.for_each_row(sum, |row, sum| streams::add(sum, branch.row(row), weights.row(row)));
        })?;
        self.branch = branch;
        self.norm_streams(out, sum, weights.columns(), norm)
    }

    fn add_ngrams(
        &mut self,
        sum: &mut Buffer,
        keys_values: [&Buffer; 2],
        weights: &NGramGate<Self>,
        (trail, layer): (&mut Kv, usize),
        batch: &Layout,
    ) -> Result<()> {
        self.timed("add_ngrams", |cpu| {
            vectorize!(cpu.isa, |s| streams::add_ngrams(
                s,
                sum,
                keys_values,
                weights,
                (trail, layer),
                batch
            ))
        })
    }

    fn rope_angles(
        &mut self,
        out: &mut Buffer,
        rotation: &Rotation<Self>,
        batch: &Layout,
    ) -> Result<()> {
        self.timed("rope_angles", |_| light::rope_angles(out, rotation, batch))
    }

    fn norm_rope(
        &mut self,
        x: &mut Buffer,
        head_dim: usize,
        norm: Option<&Norm<Self>>,
        angles: Option<&Buffer>,
    ) -> Result<()> {
        let isa = self.isa;
        self.timed("norm_rope", |cpu| {
            cpu.for_each_row(x, |row, x| {
                vectorize!(isa, |s| rows::norm_rope(
                    s,
                    x,
                    head_dim,
                    norm,
                    angles.map_or(&[], |angles| angles.row(row))
                ))
            });
        })
    }

    fn store_kv(
        &mut self,
        kv: &mut Kv,
        layer: usize,
        [keys, values]: [&Buffer; 2],
        batch: &Layout,
    ) -> Result<()> {
        self.timed("store_kv", |cpu| {
            for (row, (segment, node)) in batch.nodes().enumerate() {
                for (side, x) in [(Side::Keys, keys), (Side::Values, values)] {
                    vectorize!(cpu.isa, |s| kv.store(
                        s,
                        layer,
                        side,
                        segment.slot(segment.committed + node),
                        x.row(row)
                    ));
                }
            }
        })
    }

    fn rope_and_store(
        &mut self,
        kv: &mut Kv,
        layer: usize,
        heads: Heads<'_, Self>,
        batch: &Layout,
    ) -> Result<()> {
        let Heads { queries, keys: (keys, key_norm), values, angles, head_dim, .. } = heads;
        if let Some((queries, norm)) = queries {
            self.norm_rope(queries, head_dim, norm, angles)?;
        }
        self.norm_rope(keys, head_dim, key_norm, angles)?;
        self.store_kv(kv, layer, [keys, values], batch)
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
        let attention = Attention { queries, kv, layer, mask, chosen: None };
        self.run_attention(out, attention, gates, batch)
    }

    fn store_groups(
        &mut self,
        (trail, layer): (&mut Kv, usize),
        keys: (&Buffer, &Norm<Self>),
        angles: &Buffer,
        sparsity: Sparsity,
        batch: &Layout,
    ) -> Result<()> {
        self.timed("store_kv", |cpu| {
            vectorize!(cpu.isa, |s| indexer::store(
                s,
                (trail, layer),
                keys,
                angles,
                sparsity,
                batch
            ))
        })
    }

    fn choose_groups(
        &mut self,
        out: &mut Buffer,
        queries: &Buffer,
        (trail, layer): (&Kv, usize),
        sparsity: Sparsity,
        batch: &Layout,
    ) -> Result<()> {
        let choice = indexer::Choice { queries, trail, layer, sparsity };
        self.timed("choose_groups", |cpu| {
            choice.run((cpu.isa, &cpu.pool), batch, &mut cpu.group_scores, out)
        })
    }

    fn attend_chosen(
        &mut self,
        out: &mut Buffer,
        (queries, gates): (&Buffer, Option<&Buffer>),
        (kv, layer): (&Kv, usize),
        chosen: (&Buffer, Sparsity),
        batch: &Layout,
    ) -> Result<()> {
        let attention = Attention { queries, kv, layer, mask: Mask::TREE, chosen: Some(chosen) };
        self.run_attention(out, attention, gates, batch)
    }

    fn move_slots(&mut self, kv: &mut Kv, moves: &[Move]) -> Result<()> {
        self.timed("move_slots", |_| moves.iter().for_each(|&copy| kv.copy_slot(copy)))
    }

    fn copy_page(&mut self, kv: &mut Kv, pages: [u32; 2]) -> Result<()> {
        self.timed("copy", |_| kv.copy_page(pages))
    }

    fn read_page(&mut self, kv: &Kv, page: u32) -> Result<Vec<u8>> {
        Ok(kv.read_page(page))
    }

    fn write_page(&mut self, kv: &mut Kv, page: u32, bytes: &[u8]) -> Result<()> {
        kv.write_page(page, bytes)
    }

    fn state(&mut self, shape: StateShape) -> Result<Self::State> {
        Ok(State::new(shape))
    }

    fn prepare_state(&mut self, state: &mut Self::State, layout: &Layout) -> Result<()> {
        self.timed("prepare", |_| state.prepare(layout))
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
        self.timed("delta_net", |cpu| {
            state.delta_net((cpu.isa, &cpu.pool), out, inputs, (weights, layer), batch)
        })
    }

    fn copy_state(&mut self, state: &mut Self::State, from: usize, to: usize) -> Result<()> {
        state.copy(from, to);
        Ok(())
    }

    fn read_state(
        &mut self,
        state: &Self::State,
        sequence: usize,
        layer: usize,
    ) -> Result<Vec<u8>> {
        Ok(state.read(sequence, layer))
    }

    fn write_state(
        &mut self,
        state: &mut Self::State,
        sequence: usize,
        layer: usize,
        bytes: &[u8],
    ) -> Result<()> {
        state.write(sequence, layer, bytes);
        Ok(())
    }

    fn commit_state(
        &mut self,
        state: &mut Self::State,
        sequence: usize,
        path: &[usize],
    ) -> Result<()> {
        self.timed("commit_state", |cpu| state.commit((cpu.isa, &cpu.pool), sequence, path))
    }

    fn add_normed(
        &mut self,
        sum: &mut Self::Buffer,
        x: &Self::Buffer,
        norm: &Norm<Self>,
    ) -> Result<()> {
        let isa = self.isa;
        self.timed("rms_norm", |cpu| {
            cpu.for_each_row(sum, |row, sum| {
                let mut normed = x.row(row).to_vec();
                vectorize!(isa, |s| rows::normalise(s, &mut normed, norm));
                sum.iter_mut().zip(normed).for_each(|(sum, y)| *sum += y);
            });
        })
    }

    fn candidates(&mut self, logits: &Self::Buffer, k: usize) -> Result<Vec<Vec<(u32, f32)>>> {
        self.timed("candidates", |_| select::candidates(logits, k))
    }

    fn convolve(
        &mut self,
        out: &mut Buffer,
        x: &Buffer,
        convolution: &Convolution<'_, Self>,
        batch: &Layout,
    ) -> Result<()> {
        self.timed("convolve", |_| {
            light::convolve(
                out,
                x,
                (convolution.base, convolution.offsets, convolution.side),
                batch,
            )
        })
    }

    fn scale_logits(&mut self, logits: &mut Buffer, scale: f32, cap: Option<f32>) -> Result<()> {
        let isa = self.isa;
        self.timed("scale_logits", |cpu| {
            cpu.for_each_row(logits, |_, row| {
                vectorize!(isa, |s| rows::scale_logits(s, row, scale, cap))
            });
        })
    }

    fn lattices(
        &mut self,
        logits: &Buffer,
        projected: &Buffer,
        selector: &Selector<Self>,
        anchors: &[u32],
    ) -> Result<Vec<Lattice>> {
        let (isa, tables) = (self.isa, [&selector.predecessors, &selector.successors]);
        let decode =
            |table: usize, token, out: &mut _| tables[table].decode_row(isa, token as usize, out);
        self.timed("lattices", |_| {
            select::lattices(logits, projected, decode, selector.top_k, anchors)
        })
    }

    fn walk(
        &mut self,
        logits: &Buffer,
        trees: &mut [(&Tree, &mut Sampler)],
    ) -> Result<Vec<Vec<Step>>> {
        self.timed("walk", |_| select::walk(logits, trees))?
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

    fn usage(&self) -> Option<Usage> {
        None
    }

    fn start_profile(&mut self) {
        self.profile = Some(Profile::default());
    }

    fn finish_profile(&mut self) -> Result<Profile> {
        Ok(self.profile.take().unwrap_or_default())
    }
}
