//! A target's built-in head for multi-token prediction: one more layer, which drafts a token a pass.
//!
//! A row pairs a hidden state with the token after it. So the target's newest state waits for the
//! anchor, and each further draft pairs the head's own output with the draft before.

mod names;

use blockdraft_backend::{Backend, ImageSpan, Layout, Norm, Part};
use blockdraft_formats::Checkpoint;
use blockdraft_models::parts::{Layer, Mixer, Pass, Positions, Scratch, Weights};
use blockdraft_models::spec::Gains;
use blockdraft_models::{LoadOptions, ModelConfig, Target};
use blockdraft_verify::{Lattice, Tree};

use self::names::MtpNames;
pub(crate) use self::names::is_in;
use crate::error::Result;
use crate::{Accepted, Anchor, DraftError, Drafter, stepwise};

/// The head is trained for a few steps, and each costs a reading of the output matrix.
const DEPTH: usize = 7;

pub(crate) struct Mtp<B: Backend> {
    taps: [usize; 1],
    hidden: usize,
    /// Over the token's embedding, the state and the output.
    norms: [Norm<B>; 3],
    join: B::Matrix,
    layer: Layer<B>,
    /// Most heads have neither of these, and use the target's.
    embedding: Option<B::Matrix>,
    output: Option<B::Matrix>,
    pass: Pass<B>,
    positions: Positions<B>,
    scratch: Scratch<B::Buffer>,
    buffers: Buffers<B::Buffer>,
    /// Each sequence's newest state, if it has any tokens.
    newest: Vec<(bool, B::Buffer)>,
}

#[derive(Default)]
struct Buffers<Buffer> {
    states: Buffer,
    normed: [Buffer; 2],
    joined: Buffer,
    residual: Buffer,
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
        for (field, found, needed) in [
            ("hidden_size", config.hidden, target.hidden),
            ("vocab_size", config.vocab, target.vocab),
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
        let names = MtpNames::new(checkpoint, config.layers, is_less_one);
        let mut weights = Weights::new(b, checkpoint, options.quantization);
        let mut positions = Positions::default();
        let [first, second, last] = names
            .norms
            .each_ref()
            .map(|name| weights.offset_norm(name, hidden, config.layer.epsilon, names.norm_offset));
        let norms = [first?, second?, last?];
        let join = weights.matrix(&names.join, [hidden, 2 * hidden])?;
        let layer =
            Layer::load(&mut weights, &mut positions, &names.layer, &config.layer, &spec, 0)?;
        let [embedding, output] = names.tables.each_ref().map(|name| {
            weights.has(name).then(|| weights.table(name, [config.vocab, hidden])).transpose()
        });
        let (embedding, output) = (embedding?, output?);
        weights.finish(|name| !names.includes(name))?;
        let window = spec.mixer.attention().and_then(|attention| attention.window);
        let pass = Pass::new(b, config.layer.kv_shape(1, options.kv), window)?;
        Ok(Mtp {
            taps: [target.layers - 1],
            hidden,
            norms,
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
        let Buffers { states, normed: [normed, _], joined, residual, .. } = &mut self.buffers;
        b.embed(
            residual,
            self.embedding.as_ref().unwrap_or(target.embedding),
            1.0,
            &self.pass.batch,
        )?;
        for (part, x) in [&*residual, states].into_iter().enumerate() {
            b.rms_norm(normed, x, &self.norms[part])?;
            b.copy_columns(joined, normed, part, 2)?;
        }
        b.project(joined, &mut [(&self.join, residual)])?;
        Ok(b.rms_norm(normed, residual, &self.layer.norms[0])?)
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
        if let Mixer::Attention(attention) = &self.layer.mixer {
            attention.remember(
                b,
                &self.buffers.normed[0],
                &mut self.pass,
                &self.positions,
                &mut self.scratch,
            )?;
        }
        Ok(self.pass.cache.commit(b, sequence, &Vec::from_iter(0..rows))?)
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
        let Buffers { states, normed, residual, logits, .. } = &mut self.buffers;
        self.layer.forward(
            b,
            (residual, normed),
            None,
            (&mut self.pass, None),
            &self.positions,
            &mut self.scratch,
        )?;
        self.pass.cache.commit(b, sequence, &[0])?;
        b.rms_norm(states, residual, &self.norms[2])?;
        b.project_head(logits, states, self.output.as_ref().unwrap_or(target.head), shortlist)?;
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
        if *has_tokens { held } else { self.pass.cache.truncate(sequence, 0) }
    }

    fn can_go_back(&self, sequence: usize, len: usize) -> bool {
        len > self.pass.cache.len(sequence)
    }

    fn retained(&self) -> Option<usize> {
        Some(0)
    }

    fn fork(&mut self, b: &mut B, from: usize, to: usize) -> Result<()> {
        self.pass.cache.fork(from, to);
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
        vec![
            Part::Pages { cache: &mut self.pass.cache, lag: 1 },
            Part::Row(&mut self.newest[sequence].1, self.hidden),
        ]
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
            self.pass.cache.truncate(anchor.sequence, context);
            lattice
        };
        anchors.iter().map(draft_one).collect()
    }
}
