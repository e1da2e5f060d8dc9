//! A loaded target: its weights, its cache and its one forward pass.

use blockdraft_backend::{Backend, Layout, Norm};
use blockdraft_formats::Checkpoint;
use blockdraft_verify::Tree;

use crate::error::Result;
use crate::parts::{Names, Pass, Scratch, Weights};
use crate::{LoadOptions, ModelConfig, ModelError, llama};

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
    sequence: usize,
    tree: &'a Tree,
    logits: Logits,
}

impl<'a> Input<'a> {
    /// Runs `tree` after what is committed of a sequence. The caller numbers sequences from 0.
    pub fn new(sequence: usize, tree: &'a Tree, logits: Logits) -> Self {
        Input { sequence, tree, logits }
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
    layers: Vec<llama::Layer<B>>,
    final_norm: Norm<B>,
    head: Option<B::Matrix>,
    pass: Pass<B>,
    scratch: Scratch<B::Buffer>,
    buffers: Buffers<B::Buffer>,
}

#[derive(Default)]
struct Buffers<Buffer> {
    residual: Buffer,
    normed: Buffer,
    picked: Buffer,
    features: Buffer,
    logits: Buffer,
}

impl<B: Backend> Model<B> {
    /// Loads a checkpoint, which is not needed afterwards.
    pub fn load(b: &mut B, checkpoint: &Checkpoint, options: LoadOptions) -> Result<Self> {
        let (config, names) = (ModelConfig::read(checkpoint)?, Names::of(checkpoint));
        let mut weights = Weights::new(b, checkpoint, options.quantization);
        let table = [config.vocab, config.hidden];
        let embedding = weights.table(&names.embedding("model."), table)?;
        let layers = (0..config.layers)
            .map(|index| llama::Layer::load(&mut weights, checkpoint, index, &config.layer));
        let layers = layers.collect::<Result<_>>()?;
        let final_norm =
            weights.norm(&names.final_norm("model."), config.hidden, config.layer.epsilon)?;
        let head = (!config.tied).then(|| weights.table(names.head(), table)).transpose()?;

        let mut frequencies = config.rope.frequencies();
        // A GGUF holds RoPE scaling as a divisor for each frequency.
        if weights.has("rope_freqs.weight") {
            let divisors = weights.floats("rope_freqs.weight", &[frequencies.len()])?;
            frequencies
                .iter_mut()
                .zip(divisors)
                .for_each(|(frequency, divisor)| *frequency /= divisor);
        }
        let weight_bytes =
            weights.finish(|name| name == names.head() || name.ends_with("rotary_emb.inv_freq"))?;
        let pass = Pass::new(b, config.layer.kv_shape(config.layers, options.kv), &frequencies)?;
        let (scratch, buffers) = Default::default();
        Ok(Model {
            config,
            weight_bytes,
            embedding,
            layers,
            final_norm,
            head,
            pass,
            scratch,
            buffers,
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
        self.pass.cache.bytes()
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
        assert!(
            taps.iter().all(|&tap| tap < self.layers.len()),
            "taps {taps:?} of {} layers",
            self.layers.len()
        );
        let layout = self.lay_out(inputs)?;
        let (pass, Buffers { residual, normed, picked, features, logits }) =
            (&mut self.pass, &mut self.buffers);
        pass.begin(b, &layout)?;
        b.embed(residual, &self.embedding, 1.0, &pass.batch)?;
        for (index, layer) in self.layers.iter().enumerate() {
            layer.forward(b, residual, normed, pass, &mut self.scratch)?;
            let is_last = index + 1 == self.layers.len();
            if is_last {
                b.rms_norm(normed, residual, &self.final_norm)?;
            }
            for part in (0..taps.len()).filter(|&part| taps[part] == index) {
                b.copy_columns(
                    features,
                    if is_last { normed } else { residual },
                    part,
                    taps.len(),
                )?;
            }
        }
        b.pick_rows(picked, normed, &pass.batch)?;
        b.project(picked, &mut [(self.head.as_ref().unwrap_or(&self.embedding), logits)])?;
        Ok(logits)
    }

    /// Keeps the nodes of `path`, which starts at the root, from a sequence's last tree.
    pub fn commit(&mut self, b: &mut B, sequence: usize, path: &[usize]) -> Result<()> {
        Ok(self.pass.cache.commit(b, sequence, path)?)
    }

    /// Keeps at most the first `len` positions of a sequence.
    pub fn truncate(&mut self, sequence: usize, len: usize) {
        self.pass.cache.truncate(sequence, len);
    }

    /// The parts that a drafter reads.
    pub fn as_target(&self) -> Target<'_, B> {
        Target::new(
            &self.embedding,
            self.head.as_ref().unwrap_or(&self.embedding),
            &self.buffers.features,
        )
    }

    fn lay_out(&mut self, inputs: &[Input<'_>]) -> Result<Layout> {
        let mut layout = Layout::new();
        for &Input { sequence, tree, logits } in inputs {
            self.config.check_tokens(tree.tokens())?;
            let first = self.pass.cache.place(&mut layout, sequence, tree.clone());
            let end = first + tree.width();
            layout.pick(match logits {
                Logits::None => end..end,
                Logits::Last => end - 1..end,
                Logits::All => first..end,
            });
        }
        Ok(layout)
    }
}

impl ModelConfig {
    /// Checks that every token is in the vocabulary.
    pub fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        let unknown = tokens.iter().find(|&&token| token as usize >= self.vocab);
        unknown.map_or(Ok(()), |&token| Err(ModelError::UnknownToken { token, vocab: self.vocab }))
    }
}
