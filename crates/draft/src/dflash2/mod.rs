//! DFlash2: drafts a whole block in one pass over `[anchor, mask, mask, ...]`.
//!
//! Its cache holds keys and values made straight from the target's hidden states. Row `i` of the
//! block gives the candidates for position `i`, and a low-rank selector scores neighbouring pairs.

mod config;
mod layer;
#[cfg(test)]
mod tests;

use blockdraft_backend::{Backend, Layout, Norm, Selector};
use blockdraft_formats::Checkpoint;
use blockdraft_models::parts::{Names, Pass, Scratch, Weights};
use blockdraft_models::{LoadOptions, ModelConfig, Target};
use blockdraft_verify::{Lattice, Tree};

use crate::error::Result;
use crate::{Accepted, Anchor, Drafter};
use config::Config;
use layer::{ConvolutionScratch, Layer};

/// A DFlash2 drafter.
pub struct DFlash2<B: Backend> {
    config: Config,
    context_projection: B::Matrix,
    context_norm: Norm<B>,
    layers: Vec<Layer<B>>,
    final_norm: Norm<B>,
    selector_projection: B::Matrix,
    selector: Selector<B>,
    /// Most drafters have neither of these, and use the target's.
    embedding: Option<B::Matrix>,
    head: Option<B::Matrix>,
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
    projected: Buffer,
}

impl<B: Backend> DFlash2<B> {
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
        let context_projection =
            weights.matrix("fc.weight", [hidden, config.taps.len() * hidden])?;
        let context_norm = weights.norm(
            names.pick("hidden_norm.weight", "enc.output_norm.weight"),
            hidden,
            epsilon,
        )?;
        let layers = (0..config.masks.len())
            .map(|index| Layer::load(&mut weights, &names.layer("", index), index, &config));
        let layers: Vec<_> = layers.collect::<Result<_>>()?;
        let final_norm = weights.norm(&names.final_norm(""), hidden, epsilon)?;

        let projection =
            names.pick("candidate_selector.hidden_projection.weight", "selector_hidden.weight");
        let selector_projection = weights.matrix(projection, [config.rank, hidden])?;
        let [predecessors, successors] = ["predecessor", "successor"].map(|role| {
            let stem = names
                .pick(&format!("candidate_selector.{role}_codebook"), &format!("selector_{role}"))
                .to_owned();
            let name = if weights.has(&stem) { stem } else { stem + ".weight" };
            weights.table(&name, [target.vocab, config.rank])
        });
        let selector = Selector::new(predecessors?, successors?, config.top_k);
        let [embedding, head] = [&names.embedding(""), names.head()].map(|name| {
            weights.has(name).then(|| weights.table(name, [target.vocab, hidden])).transpose()
        });
        let (embedding, head) = (embedding?, head?);
        weights.finish(|_| false)?;

        Ok(DFlash2 {
            pass: Pass::new(
                b,
                config.shape.kv_shape(layers.len(), options.kv),
                &config.rope.frequencies(),
            )?,
            config,
            context_projection,
            context_norm,
            layers,
            final_norm,
            selector_projection,
            selector,
            embedding,
            head,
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

impl<B: Backend> Drafter<B> for DFlash2<B> {
    fn taps(&self) -> &[usize] {
        &self.config.taps
    }

    fn depth(&self) -> usize {
        self.config.block - 1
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

    fn truncate(&mut self, sequence: usize, len: usize) {
        self.pass.cache.truncate(sequence, len);
    }

    /// Always runs the whole block, as in training: its rows see each other. Only the output head,
    /// which costs the most, is limited to `depth` rows.
    fn draft(
        &mut self,
        b: &mut B,
        target: &Target<'_, B>,
        anchors: &[Anchor],
        depth: usize,
    ) -> Result<Vec<Lattice>> {
        let depth = depth.min(self.depth());
        let (config, pass) = (&self.config, &mut self.pass);
        let Buffers { residual, normed, picked, logits, projected, .. } = &mut self.buffers;
        let (mut layout, mut block) = (Layout::new(), vec![config.mask_token; config.block]);
        for anchor in anchors {
            block[0] = anchor.token;
            let first = pass.cache.place(&mut layout, anchor.sequence, Tree::chain(&block));
            layout.pick(first + 1..=first + depth);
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
        let head = self.head.as_ref().unwrap_or(target.head);
        b.project(picked, &mut [(head, logits), (&self.selector_projection, projected)])?;
        if config.logit_scale != 1.0 || config.logit_cap.is_some() {
            b.scale_logits(logits, config.logit_scale, config.logit_cap)?;
        }
        Ok(b.lattices(
            logits,
            projected,
            &self.selector,
            &Vec::from_iter(anchors.iter().map(|anchor| anchor.token)),
        )?)
    }
}
