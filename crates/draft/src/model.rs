//! A smaller model of the same vocabulary, as a drafter.

use blockdraft_backend::Backend;
use blockdraft_formats::Checkpoint;
use blockdraft_models::{Input, LoadOptions, Logits, Model, ModelConfig, Target};
use blockdraft_verify::{Lattice, Tree};

use crate::error::Result;
use crate::{Accepted, Anchor, DraftError, Drafter, stepwise};

/// Each position costs a pass, and a small model is seldom right for longer.
const DEPTH: usize = 15;

pub(crate) struct ModelDrafter<B: Backend>(Model<B>);

impl<B: Backend> ModelDrafter<B> {
    pub(crate) fn load(
        b: &mut B,
        checkpoint: &Checkpoint,
        target: &ModelConfig,
        options: LoadOptions,
    ) -> Result<Self> {
        let vocab = ModelConfig::read(checkpoint)?.vocab;
        if vocab != target.vocab {
            return Err(DraftError::misfit(
                checkpoint,
                target,
                "vocab_size",
                vocab,
                format!("has vocabulary size {}", target.vocab),
            ));
        }
        Ok(ModelDrafter(Model::load(b, checkpoint, options)?))
    }
}

impl<B: Backend> Drafter<B> for ModelDrafter<B> {
    fn taps(&self) -> &[usize] {
        &[]
    }

    fn depth(&self) -> usize {
        DEPTH
    }

    fn extend(&mut self, b: &mut B, _: &Target<'_, B>, accepted: &[Accepted<'_>]) -> Result<()> {
        let chains = Vec::from_iter(
            accepted.iter().map(|accepted| (accepted.sequence, Tree::chain(accepted.tokens))),
        );
        let inputs = chains
            .iter()
            .map(|(sequence, chain)| Input::new(*sequence, chain, Logits::None).kept());
        self.0.forward(b, &Vec::from_iter(inputs), &[])?;
        Ok(chains.iter().try_for_each(|(sequence, chain)| {
            self.0.commit(b, *sequence, &Vec::from_iter(0..chain.width()))
        })?)
    }

    fn truncate(&mut self, sequence: usize, len: usize) -> usize {
        self.0.truncate(sequence, len)
    }

    /// Runs the whole chain again for each position, which costs little more than its last token
    /// and leaves nothing to take back, even from a recurrent model.
    fn draft(
        &mut self,
        b: &mut B,
        _: &Target<'_, B>,
        anchors: &[Anchor<'_>],
        depth: usize,
    ) -> Result<Vec<Lattice>> {
        let draft_one = |anchor: &Anchor<'_>| {
            stepwise::lattice(anchor, depth.min(DEPTH), |chain| {
                let logits = self.0.forward(
                    b,
                    &[Input::new(anchor.sequence, &Tree::chain(chain), Logits::Last)],
                    &[],
                )?;
                Ok(b.candidates(logits, stepwise::CANDIDATES)?.remove(0))
            })
        };
        anchors.iter().map(draft_one).collect()
    }
}
