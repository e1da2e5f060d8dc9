//! The parts of a step, for one sequence on any backend.

mod images;
#[cfg(test)]
mod tests;

use blockdraft_backend::{Backend, Profile, Usage};
use blockdraft_draft::{Accepted, Anchor, Drafter};
use blockdraft_formats::Checkpoint;
use blockdraft_models::{Input, LoadOptions, Logits, Model, ModelConfig, VisionTower};
use blockdraft_verify::{Lattice, Sampler, Step, Tree};

use self::images::Shown;
use crate::error::Result;
use crate::fit::WeightBytes;
use crate::image_prompt::Placed;

const SEQUENCE: usize = 0;

/// Where a drafter comes from.
#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    Checkpoint(&'a Checkpoint),
    /// The target's own MTP head.
    Mtp,
}

/// Hides the backend's type from the engine.
pub(crate) trait Decode: Send {
    fn config(&self) -> &ModelConfig;
    fn weight_bytes(&self) -> &[(&'static str, usize)];
    fn cache_bytes(&self) -> usize;
    /// Zeros, and None, on a backend that keeps no count.
    fn weights(&self) -> WeightBytes;
    fn usage(&self) -> Option<Usage>;
    /// The most positions that the drafter can draft, if there is one.
    fn draft_depth(&self) -> Option<usize>;
    /// The tokens that both caches hold.
    fn committed(&self) -> &[u32];
    /// Keeps at most the first `len` of them: none, if a cache cannot go back that far.
    fn truncate(&mut self, len: usize);
    /// Like `rewind_to`, but keeps nothing that saw other images. The positions of `images` take
    /// their embeddings in the passes that follow.
    fn rewind_and_show(&mut self, tokens: &[u32], images: &[Placed]) -> Result<usize>;
    /// Has no positions if there is no drafter.
    fn draft(&mut self, anchor: u32, depth: usize, sampler: &Sampler) -> Result<Lattice>;
    /// Runs a chain that will be committed whole, for the cache alone.
    fn run(&mut self, tree: &Tree) -> Result<()>;
    /// The same, and samples after its last node.
    fn sample_last(&mut self, tree: &Tree, sampler: &mut Sampler) -> Result<u32>;
    /// Runs the target, and walks the tree.
    fn verify(&mut self, tree: &Tree, sampler: &mut Sampler) -> Result<Vec<Step>>;
    /// Runs a chain that will be committed whole, and returns every node's logits.
    fn logits(&mut self, tree: &Tree) -> Result<Vec<f32>>;
    /// Keeps a path of the tree that was run last, and passes it on to the drafter.
    fn commit(&mut self, tree: &Tree, path: &[usize]) -> Result<()>;
    /// Waits for what a backend has queued.
    fn finish(&mut self) -> Result<()>;
    fn prefill_rows(&self) -> usize;
    fn kernel_launches(&self) -> u64;
    fn start_profile(&mut self);
    fn finish_profile(&mut self) -> Result<Profile>;
}

pub(crate) struct Decoder<B: Backend> {
    model: Model<B>,
    drafter: Option<Box<dyn Drafter<B>>>,
    tower: Option<VisionTower<B>>,
    backend: B,
    committed: Vec<u32>,
    weights: WeightBytes,
    /// The images among the committed tokens, and in the prompt that is being run.
    images: Vec<Shown>,
}

impl<B: Backend> Decoder<B> {
    pub(crate) fn load(
        mut backend: B,
        target: &Checkpoint,
        drafter: Option<Source<'_>>,
        options: LoadOptions,
    ) -> Result<Self> {
        // The drafter goes first, so that a misfit is refused before the long part of loading.
        let drafter = drafter
            .map(|drafter| match drafter {
                Source::Checkpoint(drafter) => {
                    blockdraft_draft::load(&mut backend, drafter, target, options)
                }
                Source::Mtp => blockdraft_draft::load_mtp(&mut backend, target, options),
            })
            .transpose()?;
        let loaded = |backend: &B| backend.usage().map_or(0, |usage| usage.weights);
        let mut weights = WeightBytes { drafter: loaded(&backend), ..WeightBytes::default() };
        let model = Model::load(&mut backend, target, options)?;
        weights.target = loaded(&backend) - weights.drafter;
        Ok(Decoder {
            model,
            drafter,
            tower: None,
            backend,
            committed: Vec::new(),
            weights,
            images: Vec::new(),
        })
    }

    fn forward(&mut self, input: Input<'_>) -> Result<(&mut B, &B::Buffer)> {
        let taps = self.drafter.as_ref().map_or(&[][..], |drafter| drafter.taps());
        let first = self.committed.len();
        let embeddings = images::rows_within(&self.images, first..first + input.width());
        let input = input.with_embeddings(&embeddings);
        let logits = self.model.forward(&mut self.backend, &[input], taps)?;
        Ok((&mut self.backend, logits))
    }
}

impl<B: Backend> Decode for Decoder<B> {
    fn config(&self) -> &ModelConfig {
        self.model.config()
    }

    fn weight_bytes(&self) -> &[(&'static str, usize)] {
        self.model.weight_bytes()
    }

    fn cache_bytes(&self) -> usize {
        self.model.cache_bytes()
    }

    fn weights(&self) -> WeightBytes {
        self.weights
    }

    fn usage(&self) -> Option<Usage> {
        self.backend.usage()
    }

    fn draft_depth(&self) -> Option<usize> {
        self.drafter.as_ref().map(|drafter| drafter.depth())
    }

    fn committed(&self) -> &[u32] {
        &self.committed
    }

    fn truncate(&mut self, len: usize) {
        let len = len.min(self.committed.len());
        let kept = self.model.truncate(SEQUENCE, len);
        let also_kept =
            self.drafter.as_mut().map_or(kept, |drafter| drafter.truncate(SEQUENCE, kept));
        self.committed.truncate(also_kept);
        self.images.retain(|shown| shown.ends_by(also_kept));
        if also_kept != kept {
            self.truncate(0);
        }
    }

    fn rewind_and_show(&mut self, tokens: &[u32], images: &[Placed]) -> Result<usize> {
        let (shown, alike) = (self.embed_images(images)?, self.first_other_image(images));
        let kept = <dyn Decode>::rewind_to(self, &tokens[..alike.min(tokens.len())]);
        self.images = shown;
        Ok(kept)
    }

    fn draft(&mut self, anchor: u32, depth: usize, sampler: &Sampler) -> Result<Lattice> {
        let Some(drafter) = &mut self.drafter else { return Ok(Lattice::new()) };
        let anchors = [Anchor::new(SEQUENCE, anchor).with_sampler(sampler)];
        Ok(drafter.draft(&mut self.backend, &self.model.as_target(), &anchors, depth)?.remove(0))
    }

    fn run(&mut self, tree: &Tree) -> Result<()> {
        self.forward(Input::new(SEQUENCE, tree, Logits::None).kept()).map(drop)
    }

    fn sample_last(&mut self, tree: &Tree, sampler: &mut Sampler) -> Result<u32> {
        let (backend, logits) = self.forward(Input::new(SEQUENCE, tree, Logits::Last).kept())?;
        let last = Tree::new(tree.tokens()[tree.width() - 1]);
        Ok(backend.walk(logits, &mut [(&last, sampler)])?[0][0].token)
    }

    fn verify(&mut self, tree: &Tree, sampler: &mut Sampler) -> Result<Vec<Step>> {
        let (backend, logits) = self.forward(Input::new(SEQUENCE, tree, Logits::All))?;
        Ok(backend.walk(logits, &mut [(tree, sampler)])?.remove(0))
    }

    fn logits(&mut self, tree: &Tree) -> Result<Vec<f32>> {
        let (backend, logits) = self.forward(Input::new(SEQUENCE, tree, Logits::All).kept())?;
        Ok(backend.read(logits)?)
    }

    fn commit(&mut self, tree: &Tree, path: &[usize]) -> Result<()> {
        let tokens: Vec<u32> = path.iter().map(|&node| tree.tokens()[node]).collect();
        self.model.commit(&mut self.backend, SEQUENCE, path)?;
        if let Some(drafter) = &mut self.drafter {
            drafter.extend(
                &mut self.backend,
                &self.model.as_target(),
                &[Accepted::new(SEQUENCE, &tokens, path)],
            )?;
        }
        self.committed.extend(tokens);
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        Ok(self.backend.finish()?)
    }

    fn prefill_rows(&self) -> usize {
        B::PREFILL_ROWS
    }

    fn kernel_launches(&self) -> u64 {
        self.backend.kernel_launches()
    }

    fn start_profile(&mut self) {
        self.backend.start_profile();
    }

    fn finish_profile(&mut self) -> Result<Profile> {
        Ok(self.backend.finish_profile()?)
    }
}

impl dyn Decode {
    /// Keeps what the caches hold of the start of `tokens`, and returns its length. Rows have the
    /// same bits in any pass, so reusing them changes nothing.
    pub(crate) fn rewind_to(&mut self, tokens: &[u32]) -> usize {
        let shared = self.committed().iter().zip(tokens).take_while(|(a, b)| a == b).count();
        self.truncate(shared);
        self.committed().len()
    }

    /// Commits `tokens`, and samples the token after them if there is a sampler.
    pub(crate) fn prefill(
        &mut self,
        tokens: &[u32],
        mut sampler: Option<&mut Sampler>,
    ) -> Result<Option<u32>> {
        let (mut chunks, mut sampled) =
            (tokens.chunks(self.prefill_rows()).map(Tree::chain).peekable(), None);
        while let Some(chain) = chunks.next() {
            match sampler.as_mut().filter(|_| chunks.peek().is_none()) {
                Some(sampler) => sampled = Some(self.sample_last(&chain, sampler)?),
                None => self.run(&chain)?,
            }
            self.commit(&chain, &Vec::from_iter(0..chain.width()))?;
        }
        self.finish()?;
        Ok(sampled)
    }
}
