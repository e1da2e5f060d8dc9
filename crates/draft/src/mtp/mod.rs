//! A target's built-in head for multi-token prediction: one more layer, which drafts a token a pass.
//!
//! A row pairs a hidden state with the token after it. So the target's newest state waits for the
//! anchor, and each further draft pairs the head's own output with the draft before.

mod join;
mod names;

use blockdraft_backend::{Backend, ImageSpan, Layout, Part};
use blockdraft_formats::Checkpoint;
use blockdraft_models::parts::{
    Connection, Exit, Index, Layer, Pass, Positions, Residual, Scratch, Weights,
};
use blockdraft_models::spec::Gains;
use blockdraft_models::{LoadOptions, ModelConfig, Target};
use blockdraft_verify::{Lattice, Tree};

use self::join::Join;
use self::names::MtpNames;
pub(crate) use self::names::is_in;
use crate::error::Result;
use crate::{Accepted, Anchor, DraftError, Drafter, stepwise};

/// The head is trained for a few steps, and each costs a reading of the output matrix.
const DEPTH: usize = 7;

pub(crate) struct Mtp<B: Backend> {
    taps: [usize; 1],
    /// The values in one of the states that it reads.
    state_len: usize,
    join: Join<B>,
    layer: Layer<B>,
    exit: Exit<B>,
    has_streams: bool,
    /// Most heads have neither of these, and use the target's.
    embedding: Option<B::Matrix>,
    output: Option<B::Matrix>,
    pass: Pass<B>,
    positions: Positions<B>,
    residual: Residual<B>,
    scratch: Scratch<B::Buffer>,
    buffers: Buffers<B::Buffer>,
    /// Each sequence's newest state, if it has any tokens.
    newest: Vec<(bool, B::Buffer)>,
}

#[derive(Default)]
struct Buffers<Buffer> {
    states: Buffer,
    logits: Buffer,
}

impl<B: Backend> Mtp<B> {
    pub(crate) fn load(
        b: &mut B,
        checkpoint: &Checkpoint,
        target: &ModelConfig,
        options: LoadOptions,
    ) -> Result<Self> {
        let config = ModelConfig::read(checkpoint)?;
        let Some(spec) = config.spec.mtp.filter(|_| is_in(checkpoint)) else {
            return Err(DraftError::NoMtp { model: checkpoint.name().to_owned() });
        };
        let streams = spec.stream_count();
        for (field, found, needed) in [
            ("hidden_size", config.hidden, target.hidden),
            ("vocab_size", config.vocab, target.vocab),
            ("hc_count", streams, target.spec.layers[0].stream_count()),
        ] {
            if found != needed {
                return Err(DraftError::misfit(
                    checkpoint,
                    target,
                    field,
                    found,
                    format!("has {needed}"),
                ));
            }
        }
        let hidden = config.hidden;
        let is_less_one = matches!(spec.norms.before[0].gains, Gains::LessOne(_));
        let names = MtpNames::new(checkpoint, config.layers, is_less_one, streams > 1);
        let mut weights = Weights::new(b, checkpoint, options.quantization);
        let mut positions = Positions::default();
        let epsilon = config.layer.epsilon;
        let join = Join::load(&mut weights, &names, [streams, hidden], epsilon)?;
        let last_norm =
            weights.offset_norm(&names.norms[2], streams * hidden, epsilon, names.norm_offset)?;
        let (prefix, stem) = &names.connection;
        let connection = spec
            .streams
            .map(|own| Connection::load(&mut weights, (prefix, *stem), (own, hidden), false));
        let exit = Exit::new(last_norm, connection.transpose()?);
        let layer =
            Layer::load(&mut weights, &mut positions, &names.layer, &config.layer, &spec, 0)?;
        let [embedding, output] = names.tables.each_ref().map(|name| {
            weights.has(name).then(|| weights.table(name, [config.vocab, hidden])).transpose()
        });
        let (embedding, output) = (embedding?, output?);
        let attention = spec.mixer.attention();
        let index =
            attention.map(|own| Index::load(&mut weights, own, 1, options.kv)).transpose()?;
        weights.finish(|name| !names.includes(name))?;
        let window = attention.and_then(|attention| attention.window);
        let pass =
            Pass::new(b, config.layer.kv_shape(1, options.kv), window)?.with_index(index.flatten());
        Ok(Mtp {
            // It reads one stream after the final norm, and several before they are mixed.
            taps: [target.layers - usize::from(streams == 1)],
            state_len: streams * hidden,
            exit,
            has_streams: streams > 1,
            residual: Residual::new(streams),
            join,
            layer,
            embedding,
            output,
            pass,
            positions,
            scratch: Scratch::default(),
            buffers: Buffers::default(),
            newest: Vec::new(),
        })
    }

    /// Starts a pass over a chain of `tokens`, which picks `rows`.
    fn begin(
        &mut self,
        b: &mut B,
        (sequence, images): (usize, &[ImageSpan]),
        tokens: &[u32],
        rows: &[usize],
    ) -> Result<()> {
        let mut layout = Layout::new();
        self.pass.cache.place(&mut layout, sequence, Tree::chain(tokens));
        layout.set_images(images);
        layout.pick(rows.iter().copied());
        self.pass.begin(b, &layout)?;
        Ok(self.positions.begin(b, &layout, &self.pass.batch)?)
    }

    /// Sets the residual from the pass's tokens and `buffers.states`, and norms it for the layer.
    fn join(&mut self, b: &mut B, target: &Target<'_, B>) -> Result<()> {
        let table = self.embedding.as_ref().unwrap_or(target.embedding);
        let inputs = (table, &self.pass.batch);
        self.join.run(b, &mut self.residual.values, inputs, &self.buffers.states)?;
        Ok(self.residual.norm(b, &self.layer.norms[0])?)
    }

    fn commit(&mut self, b: &mut B, sequence: usize, rows: usize) -> Result<()> {
        let path = Vec::from_iter(0..rows);
        Ok(self.pass.caches().try_for_each(|cache| cache.commit(b, sequence, &path))?)
    }

    fn go_back(&mut self, sequence: usize, len: usize) -> usize {
        self.pass.caches().fold(len, |len, cache| cache.truncate(sequence, len))
    }

    /// Caches the pass's `rows` rows. As there is one layer, that needs no attention.
    fn remember(
        &mut self,
        b: &mut B,
        target: &Target<'_, B>,
        sequence: usize,
        rows: usize,
    ) -> Result<()> {
        self.join(b, target)?;
        let Mtp { layer, residual, pass, positions, scratch, .. } = self;
        layer.remember(b, residual, pass, positions, scratch)?;
        self.commit(b, sequence, rows)
    }

    /// The candidates after `token`, which follows `buffers.states`. Those become the head's output.
    fn step(
        &mut self,
        b: &mut B,
        target: &Target<'_, B>,
        &Anchor { sequence, shortlist, images, .. }: &Anchor<'_>,
        token: u32,
    ) -> Result<Vec<(u32, f32)>> {
        self.begin(b, (sequence, images), &[token], &[])?;
        self.join(b, target)?;
        let Mtp { layer, residual, pass, positions, scratch, .. } = self;
        layer.forward(b, residual, None, (pass, None), positions, scratch)?;
        self.commit(b, sequence, 1)?;
        let Buffers { states, logits } = &mut self.buffers;
        let output = self.exit.states(b, &mut self.residual)?;
        b.project_head(logits, output, self.output.as_ref().unwrap_or(target.head), shortlist)?;
        if self.has_streams {
            b.copy_columns(states, &self.residual.values, 0, 1)?;
        } else {
            b.copy_columns(states, output, 0, 1)?;
        }
        Ok(b.candidates(logits, stepwise::CANDIDATES)?.remove(0))
    }
}

impl<B: Backend> Drafter<B> for Mtp<B> {
    fn taps(&self) -> &[usize] {
        &self.taps
    }

    fn depth(&self) -> usize {
        DEPTH
    }

    fn extend(
        &mut self,
        b: &mut B,
        target: &Target<'_, B>,
        accepted: &[Accepted<'_>],
    ) -> Result<()> {
        for &Accepted { sequence, tokens, rows, images } in accepted {
            self.newest.resize_with(self.newest.len().max(sequence + 1), Default::default);
            if self.newest[sequence].0 {
                b.copy_columns(&mut self.buffers.states, &self.newest[sequence].1, 0, 1)?;
                self.begin(b, (sequence, images), &tokens[..1], &[])?;
                self.remember(b, target, sequence, 1)?;
            }
            let (last, earlier) = rows.split_last().expect("at least one token is accepted");
            if !earlier.is_empty() {
                self.begin(b, (sequence, images), &tokens[1..], earlier)?;
                b.pick_rows(&mut self.buffers.states, target.features, &self.pass.batch)?;
                self.remember(b, target, sequence, earlier.len())?;
            }
            self.begin(b, (sequence, images), &tokens[..1], &[*last])?;
            b.pick_rows(&mut self.newest[sequence].1, target.features, &self.pass.batch)?;
            self.newest[sequence].0 = true;
        }
        Ok(())
    }

    /// Only the newest state is at hand, so it cannot go back.
    fn truncate(&mut self, sequence: usize, len: usize) -> usize {
        let Some((has_tokens @ true, _)) = self.newest.get_mut(sequence) else { return 0 };
        let held = self.pass.cache.len(sequence) + 1;
        *has_tokens = len >= held;
        if *has_tokens { held } else { self.go_back(sequence, 0) }
    }

    fn can_go_back(&self, sequence: usize, len: usize) -> bool {
        len > self.pass.cache.len(sequence)
    }

    fn retained(&self) -> Option<usize> {
        Some(0)
    }

    fn fork(&mut self, b: &mut B, from: usize, to: usize) -> Result<()> {
        self.pass.caches().for_each(|cache| cache.fork(from, to));
        self.newest.resize_with(self.newest.len().max(from.max(to) + 1), Default::default);
        let [from, to] = self.newest.get_disjoint_mut([from, to]).expect("two sequences");
        to.0 = from.0;
        if from.0 {
            b.copy_columns(&mut to.1, &from.1, 0, 1)?;
        }
        Ok(())
    }

    fn parts(&mut self, sequence: usize) -> Vec<Part<'_, B>> {
        self.newest.resize_with(self.newest.len().max(sequence + 1), Default::default);
        let pages = self.pass.caches().map(|cache| Part::Pages { cache, lag: 1 });
        pages.chain([Part::Row(&mut self.newest[sequence].1, self.state_len)]).collect()
    }

    fn laid_out(&mut self, sequence: usize, len: usize) {
        self.newest[sequence].0 = len > 0;
    }

    fn draft(
        &mut self,
        b: &mut B,
        target: &Target<'_, B>,
        anchors: &[Anchor<'_>],
        depth: usize,
    ) -> Result<Vec<Lattice>> {
        let draft_one = |anchor: &Anchor<'_>| {
            let Some((true, newest)) = self.newest.get(anchor.sequence) else {
                return Ok(Lattice::new());
            };
            b.copy_columns(&mut self.buffers.states, newest, 0, 1)?;
            let context = self.pass.cache.len(anchor.sequence);
            let lattice = stepwise::lattice(anchor, depth.min(DEPTH), |chain| {
                self.step(b, target, anchor, chain[chain.len() - 1])
            });
            // Even accepted drafts come again, with the target's own states.
            self.go_back(anchor.sequence, context);
            lattice
        };
        anchors.iter().map(draft_one).collect()
    }
}
