//! A loaded target: its weights, its cache and its one forward pass.

use blockdraft_backend::{Backend, Norm, Paged, Part};
use blockdraft_formats::Checkpoint;

use crate::error::Result;
use crate::parts::{Connection, Exit, Names, Weights};
use crate::placement::{AwayStage, Placement};
use crate::spec::Streams;
use crate::stage::{Stage, StageSpec};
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

/// A target model on one backend, which every call must be given. Parts of it may be [placed](Placement)
/// on others.
pub struct Model<B: Backend> {
    config: ModelConfig,
    weight_bytes: Vec<(&'static str, usize)>,
    embedding: B::Matrix,
    embedding_norm: Option<Norm<B>>,
    home: Stage<B>,
    away: Vec<Box<dyn AwayStage>>,
    exit: Exit<B>,
    head: Option<B::Matrix>,
    row_bytes: [usize; 2],
    buffers: Buffers<B::Buffer>,
}

#[derive(Default)]
struct Buffers<Buffer> {
    /// Tokens' rows before their norm, and later the rows that get logits.
    picked: Buffer,
    /// Hidden states on their way from another device to the features.
    tapped: Buffer,
    /// For each reader of hidden states.
    features: [Buffer; MOST_READERS],
    logits: Buffer,
}

impl<B: Backend> Model<B> {
    /// Loads a checkpoint, which is not needed afterwards.
    pub fn load(b: &mut B, checkpoint: &Checkpoint, options: LoadOptions) -> Result<Self> {
        Self::load_placed(b, checkpoint, options, &Placement::default())
    }

    /// The same, with some of it on other devices. Panics if their split is not of its layers.
    pub fn load_placed(
        b: &mut B,
        checkpoint: &Checkpoint,
        options: LoadOptions,
        placement: &Placement,
    ) -> Result<Self> {
        let config = ModelConfig::read(checkpoint)?;
        let ModelConfig { spec, hidden, vocab, .. } = &config;
        let names = Names::of(checkpoint);
        let mut weights = Weights::new(b, checkpoint, options.quantization);
        let has_own_head = config.has_own_head(checkpoint);
        let load_embedding = |weights: &mut Weights<'_, B>| {
            weights.table(&names.embedding(spec.root), [*vocab, *hidden])
        };
        // A pass reads all of it only if it is the output head too.
        let embedding = if has_own_head {
            weights.seldom_read(load_embedding)
        } else {
            load_embedding(&mut weights)
        }?;
        let stage = |layers| StageSpec { model: spec, layers, kv: options.kv, placement };
        let home = Stage::load(&mut weights, stage(placement.home_layers(config.layers)))?;
        let away = placement.stages().map(|(site, layers)| {
            weights.on_site(site, |site, from| site.stage(from, stage(layers)))
        });
        let away = away.collect::<Result<_>>()?;

        let streams = spec.layers[0].stream_count();
        let top = names.top(spec.root);
        let mut load_norm = |norm, len| weights.described_norm(&top, norm, len);
        let final_norm = load_norm(spec.final_norm, streams * hidden)?;
        let embedding_norm = spec.embedding_norm.map(|own| load_norm(own, *hidden)).transpose()?;
        let connection = spec.layers[0].streams.map(|own| {
            Connection::load(&mut weights, (&top, Streams::FINAL), (own, *hidden), false)
        });
        let exit = Exit::new(final_norm, connection.transpose()?);
        let load_head = || weights.table(spec.head, [*vocab, *hidden]);
        let head = has_own_head.then(load_head).transpose()?;
        let row_bytes = [weights.row_bytes(), weights.lent_row_bytes()];
        let weight_bytes =
            weights.finish(|name| name == spec.head || config.is_loaded_apart(checkpoint, name))?;
        Ok(Model {
            config,
            weight_bytes,
            embedding,
            embedding_norm,
            home,
            away,
            exit,
            head,
            row_bytes,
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

    /// Those that a pass of one row reads at home, and those that the host reads in place of any card.
    pub fn row_bytes(&self) -> [usize; 2] {
        self.row_bytes
    }

    /// The bytes that its cache has grown to.
    pub fn cache_bytes(&self) -> usize {
        self.away.iter().fold(self.home.memory.cache_bytes(), |sum, own| sum + own.cache_bytes())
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
        let layers = self.config.layers;
        let mut tapped = readers.concat();
        assert!(
            readers.len() <= MOST_READERS && tapped.iter().all(|&tap| tap <= layers),
            "taps {readers:?} of {layers} layers"
        );
        tapped.retain(|&tap| tap + 1 < layers);
        inputs.iter().try_for_each(|input| self.config.check_tokens(input.tree.tokens()))?;
        self.home.begin(b, inputs)?;
        let Buffers { picked, tapped: brought, features, logits } = &mut self.buffers;
        let (batch, scale) = (&self.home.memory.full.batch, self.config.spec.embedding_scale);
        self.home.residual.start(b, |b, out| {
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

        self.home.run(b, &tapped, &mut tap)?;
        let residual = &mut self.home.residual;
        if !self.away.is_empty() && !inputs.is_empty() {
            let ([_, columns], mut values) =
                (b.shape_of(&residual.values), b.read(&residual.values)?);
            for stage in &mut self.away {
                for (layer, states) in stage.forward(inputs, &mut values, &tapped)? {
                    b.write(brought, &states, self.config.hidden)?;
                    tap(b, brought, layer)?;
                }
            }
            b.write(&mut residual.values, &values, columns)?;
        }
        tap(b, &residual.values, layers)?;
        let states = self.exit.states(b, residual)?;
        tap(b, states, layers - 1)?;
        b.pick_rows(picked, states, &self.home.memory.full.batch)?;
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
        self.home.memory.commit(b, sequence, path)?;
        self.away.iter_mut().try_for_each(|stage| stage.commit(sequence, path))
    }

    /// Keeps at most the first `len` positions of a sequence, and returns how many it kept. That is
    /// none if it would have to rewind a recurrent layer, or a window by more than a few positions.
    pub fn truncate(&mut self, sequence: usize, len: usize) -> usize {
        let len = if self.can_go_back(sequence, len) { len } else { 0 };
        let kept = self.home.memory.truncate(sequence, len);
        self.away.iter_mut().fold(kept, |kept, stage| stage.truncate(sequence, kept))
    }

    /// Whether [`truncate`](Self::truncate) could go back to `len` positions.
    pub fn can_go_back(&self, sequence: usize, len: usize) -> bool {
        self.home.memory.can_go_back(sequence, len)
            && self.away.iter().all(|stage| stage.can_go_back(sequence, len))
    }

    /// Makes sequence `to` a copy of what is committed of `from`. The two share their pages.
    pub fn fork(&mut self, b: &mut B, from: usize, to: usize) -> Result<()> {
        self.home.memory.fork(b, from, to)?;
        self.away.iter_mut().try_for_each(|stage| stage.fork(from, to))
    }

    /// All that it remembers of its sequences, for copying one out or in between passes.
    pub fn parts(&mut self) -> Vec<Part<'_, B>> {
        let away = self.away.iter_mut().flat_map(|stage| stage.parts());
        self.home.memory.parts().into_iter().chain(away.map(Part::Elsewhere)).collect()
    }

    /// The cache of the layers at home that see every position.
    pub fn full_cache(&self) -> &Paged<B> {
        &self.home.memory.full.cache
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
