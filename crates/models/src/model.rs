//! A loaded target: its weights, its cache and its one forward pass.

use blockdraft_backend::{Backend, ImageSpan, Norm, Paged, Part};
use blockdraft_formats::Checkpoint;
use blockdraft_verify::{Shortlist, Tree};

use crate::error::Result;
use crate::memory::{Memory, Store};
use crate::parts::{Layer, Names, Positions, Scratch, Weights};
use crate::{LoadOptions, ModelConfig};

/// The drafters that one pass can serve.
const MOST_READERS: usize = 2;

/// Which of a tree's nodes need logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Logits {
    /// None, as in the middle of a prompt.
    None,
    /// The last node.
    Last,
    /// Every node.
    All,
}

/// One sequence's part in a pass.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    pub(crate) sequence: usize,
    pub(crate) tree: &'a Tree,
    pub(crate) logits: Logits,
    pub(crate) is_kept: bool,
    pub(crate) images: &'a [ImageSpan],
    embeddings: &'a [(usize, &'a [f32])],
    shortlist: Option<&'a Shortlist>,
}

impl<'a> Input<'a> {
    /// Runs `tree` after what is committed of a sequence. The caller numbers sequences from 0.
    pub fn new(sequence: usize, tree: &'a Tree, logits: Logits) -> Self {
        Input {
            sequence,
            tree,
            logits,
            is_kept: false,
            images: &[],
            embeddings: &[],
            shortlist: None,
        }
    }

    /// The number of rows.
    pub fn width(&self) -> usize {
        self.tree.width()
    }

    /// Promises that the tree is a chain which will be committed whole, as a prompt is. Recurrent
    /// layers then need no notes of it.
    pub fn kept(self) -> Self {
        Input { is_kept: true, ..self }
    }

    /// Lets a pass of this input alone leave out the logits of other tokens, as a drafter may.
    pub fn with_shortlist(self, shortlist: Option<&'a Shortlist>) -> Self {
        Input { shortlist, ..self }
    }

    /// Gives runs of nodes these rows, such as an image's, in place of their tokens' embeddings. Each
    /// run comes with its first node. The rows enter the first layer as they are.
    pub fn with_embeddings(self, embeddings: &'a [(usize, &'a [f32])]) -> Self {
        Input { embeddings, ..self }
    }

    /// Says where the whole sequence has images, for a model that places their tokens in a grid. They
    /// shift all that follows, so every later pass of the sequence needs them too.
    pub fn with_images(self, images: &'a [ImageSpan]) -> Self {
        Input { images, ..self }
    }
}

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
    final_norm: Norm<B>,
    head: Option<B::Matrix>,
    positions: Positions<B>,
    memory: Memory<B>,
    scratch: Scratch<B::Buffer>,
    buffers: Buffers<B::Buffer>,
}

#[derive(Default)]
struct Buffers<Buffer> {
    residual: Buffer,
    normed: [Buffer; 2],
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
        let mut layers = Vec::new();
        for (index, own) in spec.layers.iter().enumerate() {
            let names = names.layer(spec.root, index);
            let store = Store::of(own);
            let in_store = store.count_in(&spec.layers[..index]);
            let layer =
                Layer::load(&mut weights, &mut positions, &names, &spec.shape, own, in_store)?;
            layers.push((layer, store));
        }
        let mut load_norm = |norm| weights.described_norm(&names.top(spec.root), norm, *hidden);
        let final_norm = load_norm(spec.final_norm)?;
        let embedding_norm = spec.embedding_norm.map(load_norm).transpose()?;
        let load_head = || weights.table(spec.head, [*vocab, *hidden]);
        let head = config.has_own_head(checkpoint).then(load_head).transpose()?;
        let weight_bytes =
            weights.finish(|name| name == spec.head || config.is_loaded_apart(checkpoint, name))?;
        Ok(Model {
            memory: Memory::new(b, spec, options.kv)?,
            config,
            weight_bytes,
            embedding,
            embedding_norm,
            layers,
            final_norm,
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
    /// last layer are taken after the final norm.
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
                && readers.iter().copied().flatten().all(|&tap| tap < self.layers.len()),
            "taps {readers:?} of {} layers",
            self.layers.len()
        );
        inputs.iter().try_for_each(|input| self.config.check_tokens(input.tree.tokens()))?;
        let layout = self.memory.begin(b, inputs)?;
        let batch = &self.memory.full.batch;
        self.positions.begin(b, &layout, batch)?;
        let Buffers { residual, normed, picked, features, logits } = &mut self.buffers;
        let scale = self.config.spec.embedding_scale;
        match &self.embedding_norm {
            Some(norm) => {
                b.embed(&mut normed[0], &self.embedding, scale, batch)?;
                b.rms_norm(residual, &normed[0], norm)?;
            }
            None => b.embed(residual, &self.embedding, scale, batch)?,
        }
        replace_embeddings(b, residual, inputs, self.config.hidden)?;
        b.rms_norm(&mut normed[0], residual, &self.layers[0].0.norms[0])?;
        for (index, (layer, store)) in self.layers.iter().enumerate() {
            let memory = self.memory.for_layer(*store);
            let next = self.layers.get(index + 1).map(|(next, _)| &next.norms[0]);
            layer.forward(
                b,
                (residual, normed),
                next,
                memory,
                &self.positions,
                &mut self.scratch,
            )?;
            if next.is_none() {
                b.rms_norm(&mut normed[0], residual, &self.final_norm)?;
            }
            let states = if next.is_none() { &normed[0] } else { &*residual };
            for (features, taps) in features.iter_mut().zip(readers) {
                for part in (0..taps.len()).filter(|&part| taps[part] == index) {
                    b.copy_columns(features, states, part, taps.len())?;
                }
            }
        }
        b.pick_rows(picked, &normed[0], &self.memory.full.batch)?;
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
