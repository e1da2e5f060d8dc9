//! DFlash, DFlash2 and DSpark: each drafts a whole block in one pass over `[anchor, mask, mask, ...]`.
//!
//! The cache holds keys and values made straight from the target's hidden states. Each row of the
//! block gives one position's logits, which the drafter's head turns into a lattice.

mod config;
mod head;
mod layer;
#[cfg(test)]
mod tests;

use blockdraft_backend::{Backend, Layout, Norm, Rotation};
use blockdraft_formats::Checkpoint;
use blockdraft_models::parts::{Names, Pass, Scratch, Weights};
use blockdraft_models::{LoadOptions, ModelConfig, Target};
use blockdraft_verify::{Lattice, Tree};

use crate::error::Result;
use crate::{Accepted, Anchor, Drafter};
use config::Config;
use head::Head;
use layer::{ConvolutionScratch, Layer};

/// A drafter of any of those kinds.
pub struct BlockDrafter<B: Backend> {
    config: Config,
    context_projection: B::Matrix,
    context_norm: Norm<B>,
    layers: Vec<Layer<B>>,
    final_norm: Norm<B>,
    head: Head<B>,
    /// Most drafters have neither of these, and use the target's.
    embedding: Option<B::Matrix>,
    output: Option<B::Matrix>,
    pass: Pass<B>,
    scratch: (Scratch<B::Buffer>, ConvolutionScratch<B::Buffer>),
    buffers: Buffers<B::Buffer>,
}

#[derive(Default)]
struct Buffers<Buffer> {
    features: Buffer,
    residual: Buffer,
    normed: Buffer,
    picked: Buffer,
    logits: Buffer,
}

pub(crate) fn fits(checkpoint: &Checkpoint, target: &ModelConfig) -> bool {
    Config::read(checkpoint, target).is_ok()
}

impl<B: Backend> BlockDrafter<B> {
    /// Loads a checkpoint in the z-lab, speculators or GGUF layout, if its sizes fit `target`.
    pub fn load(
        b: &mut B,
        checkpoint: &Checkpoint,
        target: &ModelConfig,
        options: LoadOptions,
    ) -> Result<Self> {
        let (config, names) = (Config::read(checkpoint, target)?, Names::of(checkpoint));
        let (hidden, epsilon) = (config.shape.hidden, config.shape.epsilon);
        let mut weights = Weights::new(b, checkpoint, options.quantization);
        let [projection, norm] = match weights.has("encoder.fc.weight") {
            true => ["encoder.fc.weight", "encoder.output_norm_enc.weight"],
            false => ["fc.weight", names.pick("hidden_norm.weight", "enc.output_norm.weight")],
        };
        let context_projection =
            weights.matrix(projection, [hidden, config.taps.len() * hidden])?;
        let context_norm = weights.norm(norm, hidden, epsilon)?;
        let layers = (0..config.masks.len())
            .map(|index| Layer::load(&mut weights, &names.layer("", index), index, &config));
        let layers: Vec<_> = layers.collect::<Result<_>>()?;
        let final_norm = weights.norm(&names.final_norm(""), hidden, epsilon)?;

        let head = Head::load(&mut weights, checkpoint, &config, target.vocab)?;
        let [embedding, output] =
            [(&*names.embedding(""), target.vocab), (names.head(), config.vocab)].map(
                |(name, rows)| {
                    (weights.has(name) || rows < target.vocab)
                        .then(|| weights.table(name, [rows, hidden]))
                        .transpose()
                },
            );
        let (embedding, output) = (embedding?, output?);
        // DSpark's confidence head serves only to cut a draft short.
        weights.finish(|name| {
            ["d2t", "t2d", "confidence_head.", "conf_proj."]
                .iter()
                .any(|start| name.starts_with(start))
        })?;

        let rotation = Rotation::new(b, &config.rope.frequencies(), config.rope.gain)?;
        let window = config.masks.iter().try_fold(0, |widest, mask| Some(mask.window?.max(widest)));
        Ok(BlockDrafter {
            pass: Pass::new(
                b,
                config.shape.kv_shape(layers.len(), options.kv),
                window,
                Some(rotation),
            )?,
            config,
            context_projection,
            context_norm,
            layers,
            final_norm,
            head,
            embedding,
            output,
            scratch: Default::default(),
            buffers: Buffers::default(),
        })
    }

    /// The final hidden states and the logits of the last draft, for tests.
    #[doc(hidden)]
    pub fn last_outputs(&self) -> [&B::Buffer; 2] {
        [&self.buffers.normed, &self.buffers.logits]
    }
}

impl<B: Backend> Drafter<B> for BlockDrafter<B> {
    fn taps(&self) -> &[usize] {
        &self.config.taps
    }

    fn depth(&self) -> usize {
        self.config.block - self.config.first_row
    }

    fn extend(
        &mut self,
        b: &mut B,
        target: &Target<'_, B>,
        accepted: &[Accepted<'_>],
    ) -> Result<()> {
        let (pass, Buffers { features, residual, normed, .. }) =
            (&mut self.pass, &mut self.buffers);
        let mut layout = Layout::new();
        for accepted in accepted {
            pass.cache.place(&mut layout, accepted.sequence, Tree::chain(accepted.tokens));
            layout.pick(accepted.rows.iter().copied());
        }
        pass.begin(b, &layout)?;
        b.pick_rows(features, target.features, &pass.batch)?;
        b.project(features, &mut [(&self.context_projection, residual)])?;
        b.rms_norm(normed, residual, &self.context_norm)?;
        for layer in &self.layers {
            layer.attention.remember(b, normed, pass, &mut self.scratch.0)?;
        }
        for accepted in accepted {
            pass.cache.commit(b, accepted.sequence, &Vec::from_iter(0..accepted.tokens.len()))?;
        }
        Ok(())
    }

    fn truncate(&mut self, sequence: usize, len: usize) -> usize {
        self.pass.cache.truncate(sequence, len)
    }

    /// Always runs the whole block, as in training: its rows see each other. Only the output head,
    /// which costs the most, is limited to `depth` rows.
    fn draft(
        &mut self,
        b: &mut B,
        target: &Target<'_, B>,
        anchors: &[Anchor<'_>],
        depth: usize,
    ) -> Result<Vec<Lattice>> {
        let depth = depth.min(self.depth());
        if depth == 0 {
            return Ok(vec![Lattice::new(); anchors.len()]);
        }
        let (config, pass) = (&self.config, &mut self.pass);
        let Buffers { residual, normed, picked, logits, .. } = &mut self.buffers;
        let (mut layout, mut block) = (Layout::new(), vec![config.mask_token; config.block]);
        for anchor in anchors {
            block[0] = anchor.token;
            let first = pass.cache.place(&mut layout, anchor.sequence, Tree::chain(&block));
            layout.pick((first + config.first_row..).take(depth));
        }
        pass.begin(b, &layout)?;
        b.embed(
            residual,
            self.embedding.as_ref().unwrap_or(target.embedding),
            config.embedding_scale,
            &pass.batch,
        )?;
        for layer in &self.layers {
            layer.forward(b, residual, pass, &mut self.scratch)?;
        }
        b.rms_norm(normed, residual, &self.final_norm)?;
        b.pick_rows(picked, normed, &pass.batch)?;
        b.project(picked, &mut [(self.output.as_ref().unwrap_or(target.head), logits)])?;
        if config.logit_scale != 1.0 || config.logit_cap.is_some() {
            b.scale_logits(logits, config.logit_scale, config.logit_cap)?;
        }
        self.head.lattices(b, [picked, logits], (anchors, depth), config, pass)
    }
}
