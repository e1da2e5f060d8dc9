//! The passes of a step, on any backend. The engine numbers its sequences from 0.

mod images;
#[cfg(test)]
mod tests;

use blockdraft_backend::{Backend, Profile, Usage};
use blockdraft_draft::{Accepted, Anchor, Drafter};
use blockdraft_formats::Checkpoint;
use blockdraft_models::{Input, LoadOptions, Logits, Model, ModelConfig, VisionTower};
use blockdraft_verify::{Lattice, Planner, Sampler, Step, Tree};

use self::images::Shown;
use crate::error::Result;
use crate::fit::WeightBytes;
use crate::image_prompt::Placed;

/// The sequence of a request that runs alone.
pub(crate) const ALONE: usize = 0;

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
    /// Returns the new drafter's number.
    fn add_drafter(&mut self, drafter: Source<'_>, target: &Checkpoint) -> Result<usize>;
    /// Empties the caches too.
    fn use_drafter(&mut self, number: Option<usize>);
    /// The most positions that the drafter can draft, if there is one.
    fn draft_depth(&self) -> Option<usize>;
    /// What the drafter's readings of the whole output head cost, as a share of a pass.
    fn head_cost(&self) -> f32;
    /// One for this device and drafter, which has learned nothing yet.
    fn planner(&self) -> Planner;
    /// The tokens that both caches hold.
    fn committed(&self, sequence: usize) -> &[u32];
    /// Keeps at most the first `len` of them: none, if a cache cannot go back that far.
    fn truncate(&mut self, sequence: usize, len: usize);
    /// Like `rewind_to`, but keeps nothing that saw other images. The positions of `images` take
    /// their embeddings in the passes that follow.
    fn rewind_and_show(
        &mut self,
        sequence: usize,
        tokens: &[u32],
        images: &[Placed],
    ) -> Result<usize>;
    /// A lattice for each anchor, or none if there is no drafter.
    fn draft(&mut self, anchors: &[Anchor<'_>], depth: usize) -> Result<Vec<Lattice>>;
    /// Runs a chain that will be committed whole, and samples after it if there is a sampler.
    fn run(
        &mut self,
        sequence: usize,
        chain: &Tree,
        sampler: Option<&mut Sampler>,
    ) -> Result<Option<u32>>;
    /// Runs the target over a tree for each of `sequences`, and walks them.
    fn verify(
        &mut self,
        sequences: &[usize],
        trees: &mut [(&Tree, &mut Sampler)],
    ) -> Result<Vec<Vec<Step>>>;
    /// Runs a chain that will be committed whole, and returns every node's logits.
    fn logits(&mut self, chain: &Tree) -> Result<Vec<f32>>;
    /// Keeps a path of each tree of the last pass, in its order, and passes them on to the drafter.
    fn commit(&mut self, paths: &[(usize, &Tree, &[usize])]) -> Result<()>;
    /// Waits for what a backend has queued.
    fn finish(&mut self) -> Result<()>;
    fn prefill_rows(&self) -> usize;
    fn kernel_launches(&self) -> u64;
    fn start_profile(&mut self);
    fn finish_profile(&mut self) -> Result<Profile>;
}

pub(crate) struct Decoder<B: Backend> {
    model: Model<B>,
    drafters: Vec<Box<dyn Drafter<B>>>,
    /// The one that follows the sequences.
    active: Option<usize>,
    tower: Option<VisionTower<B>>,
    backend: B,
    options: LoadOptions,
    weights: WeightBytes,
    /// The output head's share of the target's weights.
    head_share: f32,
    sequences: Vec<Sequence>,
}

#[derive(Default)]
struct Sequence {
    committed: Vec<u32>,
    /// The images among the committed tokens, and in the prompt that is being run.
    images: Vec<Shown>,
}

impl Source<'_> {
    fn load<B: Backend>(
        self,
        backend: &mut B,
        target: &Checkpoint,
        options: LoadOptions,
    ) -> Result<Box<dyn Drafter<B>>> {
        Ok(match self {
            Source::Checkpoint(drafter) => {
                blockdraft_draft::load(backend, drafter, target, options)
            }
            Source::Mtp => blockdraft_draft::load_mtp(backend, target, options),
        }?)
    }
}

impl<B: Backend> Decoder<B> {
    pub(crate) fn load(
        mut backend: B,
        target: &Checkpoint,
        drafter: Option<Source<'_>>,
        options: LoadOptions,
    ) -> Result<Self> {
        // The drafter goes first, so that a misfit is refused before the long part of loading.
        let drafter =
            drafter.map(|drafter| drafter.load(&mut backend, target, options)).transpose()?;
        let loaded = |backend: &B| backend.usage().map_or(0, |usage| usage.weights);
        let mut weights = WeightBytes { drafter: loaded(&backend), ..WeightBytes::default() };
        let model = Model::load(&mut backend, target, options)?;
        weights.target = loaded(&backend) - weights.drafter;
        let all: usize =
            target.tensors().map(|tensor| tensor.shape().iter().product::<usize>()).sum();
        Ok(Decoder {
            head_share: (model.config().vocab * model.config().hidden) as f32 / all as f32,
            model,
            active: drafter.as_ref().map(|_| 0),
            drafters: Vec::from_iter(drafter),
            tower: None,
            backend,
            options,
            weights,
            sequences: Vec::new(),
        })
    }

    fn drafter(&self) -> Option<&dyn Drafter<B>> {
        self.active.map(|number| &*self.drafters[number])
    }

    fn sequence(&mut self, sequence: usize) -> &mut Sequence {
        self.sequences.resize_with(self.sequences.len().max(sequence + 1), Sequence::default);
        &mut self.sequences[sequence]
    }

    /// A pass over a chain of one sequence's prompt.
    fn forward(
        &mut self,
        sequence: usize,
        chain: &Tree,
        logits: Logits,
    ) -> Result<(&mut B, &B::Buffer)> {
        let first = self.sequence(sequence).committed.len();
        let embeddings =
            images::rows_within(&self.sequences[sequence].images, first..first + chain.width());
        let input = Input::new(sequence, chain, logits).kept().with_embeddings(&embeddings);
        let taps = self.active.map_or(&[][..], |number| self.drafters[number].taps());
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

    fn add_drafter(&mut self, drafter: Source<'_>, target: &Checkpoint) -> Result<usize> {
        self.drafters.push(drafter.load(&mut self.backend, target, self.options)?);
        Ok(self.drafters.len() - 1)
    }

    fn use_drafter(&mut self, number: Option<usize>) {
        assert!(
            number.is_none_or(|number| number < self.drafters.len()),
            "another engine's drafter"
        );
        (0..self.sequences.len()).for_each(|sequence| self.truncate(sequence, 0));
        self.active = number;
    }

    fn draft_depth(&self) -> Option<usize> {
        self.drafter().map(Drafter::depth)
    }

    fn head_cost(&self) -> f32 {
        // A pass for each position reads the head again, some three times in a usual draft.
        self.head_share * if self.drafter().is_none_or(Drafter::is_one_pass) { 1.0 } else { 3.0 }
    }

    fn planner(&self) -> Planner {
        let planner = Planner::new(self.config().vocab, B::ROW_STEP);
        match self.drafter() {
            Some(drafter) => planner.with_drafter(drafter.depth(), drafter.is_one_pass()),
            None => planner,
        }
    }

    fn committed(&self, sequence: usize) -> &[u32] {
        self.sequences.get(sequence).map_or(&[], |sequence| &sequence.committed)
    }

    fn truncate(&mut self, sequence: usize, len: usize) {
        let len = len.min(self.committed(sequence).len());
        let kept = self.model.truncate(sequence, len);
        let also_kept =
            self.active.map_or(kept, |number| self.drafters[number].truncate(sequence, kept));
        let Sequence { committed, images } = self.sequence(sequence);
        committed.truncate(also_kept);
        images.retain(|shown| shown.ends_by(also_kept));
        if also_kept != kept {
            self.truncate(sequence, 0);
        }
    }

    fn rewind_and_show(
        &mut self,
        sequence: usize,
        tokens: &[u32],
        images: &[Placed],
    ) -> Result<usize> {
        let alike = images::first_other(&self.sequence(sequence).images, images);
        let shown = self.embed_images(sequence, images)?;
        let kept = <dyn Decode>::rewind_to(self, sequence, &tokens[..alike.min(tokens.len())]);
        self.sequence(sequence).images = shown;
        Ok(kept)
    }

    fn draft(&mut self, anchors: &[Anchor<'_>], depth: usize) -> Result<Vec<Lattice>> {
        let Some(number) = self.active else { return Ok(Vec::new()) };
        Ok(self.drafters[number].draft(
            &mut self.backend,
            &self.model.as_target(),
            anchors,
            depth,
        )?)
    }

    fn run(
        &mut self,
        sequence: usize,
        chain: &Tree,
        sampler: Option<&mut Sampler>,
    ) -> Result<Option<u32>> {
        let wanted = if sampler.is_some() { Logits::Last } else { Logits::None };
        let (backend, logits) = self.forward(sequence, chain, wanted)?;
        let Some(sampler) = sampler else { return Ok(None) };
        let last = Tree::new(chain.tokens()[chain.width() - 1]);
        Ok(Some(backend.walk(logits, &mut [(&last, sampler)])?[0][0].token))
    }

    fn verify(
        &mut self,
        sequences: &[usize],
        trees: &mut [(&Tree, &mut Sampler)],
    ) -> Result<Vec<Vec<Step>>> {
        let inputs =
            Vec::from_iter(sequences.iter().zip(&*trees).map(|(&sequence, &(tree, _))| {
                let input = Input::new(sequence, tree, Logits::All);
                // A lone anchor is sure to be committed, which saves recurrent layers a second walk.
                if tree.width() == 1 { input.kept() } else { input }
            }));
        let taps = self.active.map_or(&[][..], |number| self.drafters[number].taps());
        let logits = self.model.forward(&mut self.backend, &inputs, taps)?;
        Ok(self.backend.walk(logits, trees)?)
    }

    fn logits(&mut self, chain: &Tree) -> Result<Vec<f32>> {
        let (backend, logits) = self.forward(ALONE, chain, Logits::All)?;
        Ok(backend.read(logits)?)
    }

    fn commit(&mut self, paths: &[(usize, &Tree, &[usize])]) -> Result<()> {
        let (mut kept, mut first_row) = (Vec::new(), 0);
        for &(sequence, tree, path) in paths {
            self.model.commit(&mut self.backend, sequence, path)?;
            let tokens = Vec::from_iter(path.iter().map(|&node| tree.tokens()[node]));
            kept.push((sequence, tokens, Vec::from_iter(path.iter().map(|node| first_row + node))));
            first_row += tree.width();
        }
        if let Some(number) = self.active {
            let accepted = kept.iter().map(|(own, tokens, rows)| Accepted::new(*own, tokens, rows));
            let target = self.model.as_target();
            self.drafters[number].extend(&mut self.backend, &target, &Vec::from_iter(accepted))?;
        }
        for (sequence, tokens, _) in kept {
            self.sequence(sequence).committed.extend(tokens);
        }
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
    pub(crate) fn rewind_to(&mut self, sequence: usize, tokens: &[u32]) -> usize {
        let shared =
            self.committed(sequence).iter().zip(tokens).take_while(|(a, b)| a == b).count();
        self.truncate(sequence, shared);
        self.committed(sequence).len()
    }

    /// Keeps all of the chain that was run last.
    pub(crate) fn commit_chain(&mut self, sequence: usize, chain: &Tree) -> Result<()> {
        self.commit(&[(sequence, chain, &Vec::from_iter(0..chain.width()))])
    }

    /// Commits `tokens`, and samples the token after them if there is a sampler.
    pub(crate) fn prefill(
        &mut self,
        sequence: usize,
        tokens: &[u32],
        mut sampler: Option<&mut Sampler>,
    ) -> Result<Option<u32>> {
        let (mut chunks, mut sampled) =
            (tokens.chunks(self.prefill_rows()).map(Tree::chain).peekable(), None);
        while let Some(chain) = chunks.next() {
            sampled = self.run(sequence, &chain, sampler.take_if(|_| chunks.peek().is_none()))?;
            self.commit_chain(sequence, &chain)?;
        }
        self.finish()?;
        Ok(sampled)
    }
}
