//! A loaded target: its weights, its cache and its one forward pass.

use blockdraft_backend::{Backend, Norm, Paged, Part};
use blockdraft_formats::Checkpoint;

use crate::error::Result;
use crate::memory::{Memory, Store};
use crate::ngrams::NGrams;
use crate::parts::{Connection, Exit, Index, Layer, Names, Positions, Residual, Scratch, Weights};
use crate::spec::Streams;
use crate::{Input, LoadOptions, ModelConfig};

/// The drafters that one pass can serve.
const MOST_READERS: usize = 2;

/// What a drafter borrows from its target.
#[non_exhaustive]
pub struct Target<'a, B: Backend> {
    /// `[vocabulary, hidden]`.
    pub embedding: &'a B::Matrix,
    /// `[vocabulary, hidden]`.
    pub head: &'a B::Matrix,
    /// For each row of the last pass, the hidden states after the tapped layers, side by side.
    pub features: &'a B::Buffer,
}

impl<'a, B: Backend> Target<'a, B> {
    /// A view from its fields.
    pub fn new(embedding: &'a B::Matrix, head: &'a B::Matrix, features: &'a B::Buffer) -> Self {
        Target { embedding, head, features }
    }
}

/// A target model on one backend, which every call must be given.
pub struct Model<B: Backend> {
    config: ModelConfig,
    weight_bytes: Vec<(&'static str, usize)>,
    embedding: B::Matrix,
    embedding_norm: Option<Norm<B>>,
    layers: Vec<(Layer<B>, Store)>,
    /// Each with the layer that it comes before.
    ngrams: Vec<(usize, NGrams<B>)>,
    exit: Exit<B>,
    head: Option<B::Matrix>,
    positions: Positions<B>,
    memory: Memory<B>,
    residual: Residual<B>,
    scratch: Scratch<B::Buffer>,
    buffers: Buffers<B::Buffer>,
}

#[derive(Default)]
struct Buffers<Buffer> {
    /// Tokens' rows before their norm, and later the rows that get logits.
    picked: Buffer,
    /// For each reader of hidden states.
    features: [Buffer; MOST_READERS],
    logits: Buffer,
}

impl<B: Backend> Model<B> {
    /// Loads a checkpoint, which is not needed afterwards.
    pub fn load(b: &mut B, checkpoint: &Checkpoint, options: LoadOptions) -> Result<Self> {
        let config = ModelConfig::read(checkpoint)?;
        let ModelConfig { spec, hidden, vocab, .. } = &config;
        let names = Names::of(checkpoint);
        let mut weights = Weights::new(b, checkpoint, options.quantization);
        let mut positions = Positions::default();

        let embedding = weights.table(&names.embedding(spec.root), [*vocab, *hidden])?;
        let streams = spec.layers[0].stream_count();
        let (mut layers, mut ngrams) = (Vec::new(), Vec::new());
        for (index, own) in spec.layers.iter().enumerate() {
            let names = names.layer(spec.root, index);
            let store = Store::of(own);
            let in_store = store.count_in(&spec.layers[..index]);
            let layer =
                Layer::load(&mut weights, &mut positions, &names, &spec.shape, own, in_store)?;
            layers.push((layer, store));
            if let Some(own) = &own.ngrams {
                let (from, sizes) = ((&mut weights, checkpoint), (streams, *hidden));
                ngrams.push((index, NGrams::load(from, &names, sizes, own, ngrams.len())?));
            }
        }
        let top = names.top(spec.root);
        let mut load_norm = |norm, len| weights.described_norm(&top, norm, len);
        let final_norm = load_norm(spec.final_norm, streams * hidden)?;
        let embedding_norm = spec.embedding_norm.map(|own| load_norm(own, *hidden)).transpose()?;
        let connection = spec.layers[0].streams.map(|own| {
            Connection::load(&mut weights, (&top, Streams::FINAL), (own, *hidden), false)
        });
        let exit = Exit::new(final_norm, connection.transpose()?);
        let attentions = Vec::from_iter(spec.layers.iter().filter_map(|own| own.mixer.attention()));
        let index = attentions
            .first()
            .map(|own| Index::load(&mut weights, own, attentions.len(), options.kv));
        let index = index.transpose()?.flatten();
        let load_head = || weights.table(spec.head, [*vocab, *hidden]);
        let head = config.has_own_head(checkpoint).then(load_head).transpose()?;
        let weight_bytes =
            weights.finish(|name| name == spec.head || config.is_loaded_apart(checkpoint, name))?;
        Ok(Model {
            memory: Memory::new(b, spec, options.kv, index)?,
            config,
            weight_bytes,
            embedding,
            embedding_norm,
            layers,
            ngrams,
            exit,
            residual: Residual::new(streams),
            head,
            positions,
            scratch: Scratch::default(),
            buffers: Buffers::default(),
        })
    }

    /// The model's dimensions.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// The bytes of its matrices in each format, most first.
    pub fn weight_bytes(&self) -> &[(&'static str, usize)] {
        &self.weight_bytes
    }

    /// The bytes that its cache has grown to.
    pub fn cache_bytes(&self) -> usize {
        self.memory.cache_bytes()
    }

    /// Runs one tree for each of some sequences, and returns the rows of logits that they asked for,
    /// in order. Nothing is kept until [`commit`](Self::commit).
    ///
    /// The hidden states after the layers in `taps` become the [`Target::features`]. Those of the
    /// last layer are taken after the final norm, and those of several streams are their mean. The tap
    /// after the last, which must stand alone, gives all streams as the last layer leaves them.
    pub fn forward(
        &mut self,
        b: &mut B,
        inputs: &[Input<'_>],
        taps: &[usize],
    ) -> Result<&B::Buffer> {
        self.forward_for(b, inputs, &[taps])
    }

    /// The same for up to two readers, each with its own taps. See [`target_for`](Self::target_for).
    pub fn forward_for(
        &mut self,
        b: &mut B,
        inputs: &[Input<'_>],
        readers: &[&[usize]],
    ) -> Result<&B::Buffer> {
        assert!(
            readers.len() <= MOST_READERS
                && readers.iter().copied().flatten().all(|&tap| tap <= self.layers.len()),
            "taps {readers:?} of {} layers",
            self.layers.len()
        );
        inputs.iter().try_for_each(|input| self.config.check_tokens(input.tree.tokens()))?;
        let layout = self.memory.begin(b, inputs)?;
        let batch = &self.memory.full.batch;
        self.positions.begin(b, &layout, batch)?;
        for (_, ngrams) in &mut self.ngrams {
            ngrams.fetch(b, self.memory.history.as_ref().expect("n-grams have a history"))?;
        }
        let Buffers { picked, features, logits } = &mut self.buffers;
        let (residual, scale) = (&mut self.residual, self.config.spec.embedding_scale);
        residual.start(b, |b, out| {
            match &self.embedding_norm {
                Some(norm) => {
                    b.embed(picked, &self.embedding, scale, batch)?;
                    b.rms_norm(out, picked, norm)?;
                }
                None => b.embed(out, &self.embedding, scale, batch)?,
            }
            replace_embeddings(b, out, inputs, self.config.hidden)
        })?;
        let mut tap = |b: &mut B, states: &B::Buffer, index: usize| -> Result<()> {
            for (features, taps) in features.iter_mut().zip(readers) {
                for part in (0..taps.len()).filter(|&part| taps[part] == index) {
                    b.copy_columns(features, states, part, taps.len())?;
                }
            }
            Ok(())
        };

        for (index, (layer, store)) in self.layers.iter().enumerate() {
            let ngrams = self.ngrams.iter_mut().find(|(before, _)| *before == index);
            let is_normed = index > 0 && ngrams.is_none();
            if let Some(((_, ngrams), history)) = ngrams.zip(self.memory.history.as_mut()) {
                ngrams.add_to(b, &mut residual.values, history)?;
            }
            if !is_normed {
                residual.norm(b, &layer.norms[0])?;
            }
            let memory = self.memory.for_layer(*store);
            let next = self.layers.get(index + 1).map(|(next, _)| &next.norms[0]);
            let norm = next.or(self.exit.early_norm());
            layer.forward(b, residual, norm, memory, &self.positions, &mut self.scratch)?;
            if next.is_some() && readers.iter().any(|taps| taps.contains(&index)) {
                let states = residual.mean(b)?;
                tap(b, states, index)?;
            }
        }
        tap(b, &residual.values, self.layers.len())?;
        let states = self.exit.states(b, residual)?;
        tap(b, states, self.layers.len() - 1)?;
        b.pick_rows(picked, states, &self.memory.full.batch)?;
        let shortlist = if let [only] = inputs { only.shortlist } else { None };
        b.project_head(logits, picked, self.head.as_ref().unwrap_or(&self.embedding), shortlist)?;
        if let Some((scale, cap)) = self.config.logit_scaling() {
            b.scale_logits(logits, scale, cap)?;
        }
        Ok(logits)
    }

    /// Those that the last pass returned.
    pub fn logits(&self) -> &B::Buffer {
        &self.buffers.logits
    }

    /// Keeps the nodes of `path`, which starts at the root, from a sequence's last tree.
    pub fn commit(&mut self, b: &mut B, sequence: usize, path: &[usize]) -> Result<()> {
        self.memory.commit(b, sequence, path)
    }

    /// Keeps at most the first `len` positions of a sequence, and returns how many it kept. That is
    /// none if it would have to rewind a recurrent layer, or a window by more than a few positions.
    pub fn truncate(&mut self, sequence: usize, len: usize) -> usize {
        self.memory.truncate(sequence, len)
    }

    /// Whether [`truncate`](Self::truncate) could go back to `len` positions.
    pub fn can_go_back(&self, sequence: usize, len: usize) -> bool {
        self.memory.can_go_back(sequence, len)
    }

    /// Makes sequence `to` a copy of what is committed of `from`. The two share their pages.
    pub fn fork(&mut self, b: &mut B, from: usize, to: usize) -> Result<()> {
        self.memory.fork(b, from, to)
    }

    /// All that it remembers of its sequences, for copying one out or in between passes.
    pub fn parts(&mut self) -> Vec<Part<'_, B>> {
        self.memory.parts()
    }

    /// The cache of the layers that see every position.
    pub fn full_cache(&self) -> &Paged<B> {
        &self.memory.full.cache
    }

    /// The parts that a drafter reads.
    pub fn as_target(&self) -> Target<'_, B> {
        self.target_for(0)
    }

    /// The same, for a reader of [`forward_for`](Self::forward_for).
    pub fn target_for(&self, reader: usize) -> Target<'_, B> {
        Target::new(
            &self.embedding,
            self.head.as_ref().unwrap_or(&self.embedding),
            &self.buffers.features[reader],
        )
    }
}

/// Goes through the host, which only the few passes that hold an image pay for.
fn replace_embeddings<B: Backend>(
    b: &mut B,
    residual: &mut B::Buffer,
    inputs: &[Input<'_>],
    hidden: usize,
) -> Result<()> {
    if inputs.iter().all(|input| input.embeddings.is_empty()) {
        return Ok(());
    }
    let mut values = b.read(residual)?;
    let mut first_row = 0;
    for input in inputs {
        let own = &mut values[first_row * hidden..][..input.tree.width() * hidden];
        for &(node, rows) in input.embeddings {
            own[node * hidden..][..rows.len()].copy_from_slice(rows);
        }
        first_row += input.tree.width();
    }
    Ok(b.write(residual, &values, hidden)?)
}
