//! The two kinds of pass: over prompts, whose rows are all kept, and over trees, whose rows may not be.

use blockdraft_models::{Input, Logits};
use blockdraft_verify::{Sampler, Tree};

use super::Passes;
use crate::error::Result;

/// One sequence's part in a pass over prompts.
pub(crate) struct Chunk {
    pub(crate) sequence: usize,
    pub(crate) chain: Tree,
    pub(crate) logits: Logits,
}

impl dyn Passes + '_ {
    /// Runs the target over `chunks`. `embeddings` gives each chunk's rows of images, in runs with their
    /// first rows. Once the logits have been used, [`keep_chunks`](Self::keep_chunks) must follow.
    pub(crate) fn forward_chunks<'a>(
        &mut self,
        chunks: &[Chunk],
        embeddings: impl FnMut(usize) -> Vec<(usize, &'a [f32])>,
    ) -> Result<()> {
        let embeddings = Vec::from_iter((0..chunks.len()).map(embeddings));
        let grids = Vec::from_iter(chunks.iter().map(|chunk| self.grids(chunk.sequence)));
        let inputs =
            chunks.iter().zip(&embeddings).zip(&grids).map(|((chunk, embeddings), grids)| {
                Input::new(chunk.sequence, &chunk.chain, chunk.logits)
                    .kept()
                    .with_embeddings(embeddings)
                    .with_images(grids)
            });
        self.forward(&Vec::from_iter(inputs))
    }

    pub(crate) fn keep_chunks(&mut self, chunks: &[Chunk]) -> Result<()> {
        let longest = chunks.iter().map(|chunk| chunk.chain.width()).max();
        let nodes = Vec::from_iter(0..longest.unwrap_or(0));
        let kept = chunks.iter().map(|own| (own.sequence, &own.chain, &nodes[..own.chain.width()]));
        self.commit(&Vec::from_iter(kept))?;
        self.finish()
    }

    /// Runs the target over a tree for each of `sequences`, with logits for every node.
    pub(crate) fn forward_trees(&mut self, sequences: &[usize], trees: &[&Tree]) -> Result<()> {
        let grids = Vec::from_iter(sequences.iter().map(|&sequence| self.grids(sequence)));
        let inputs = sequences.iter().zip(trees).zip(&grids).map(|((&sequence, tree), grids)| {
            let input = Input::new(sequence, tree, Logits::All).with_images(grids);
            // A lone anchor is sure to be committed, which saves recurrent layers a second walk.
            if tree.width() == 1 { input.kept() } else { input }
        });
        self.forward(&Vec::from_iter(inputs))
    }

    /// The same with one tree for all, and a greedy walk of each. Nothing is kept.
    pub(crate) fn try_tree(&mut self, sequences: &[usize], tree: &Tree) -> Result<()> {
        self.forward_trees(sequences, &vec![tree; sequences.len()])?;
        self.walk_greedily(tree, sequences.len())
    }

    /// Adds a text that is no request's to a sequence, for a measurement. With [`Logits::Last`] it
    /// also samples the next token, as the end of a prompt does.
    pub(crate) fn append(&mut self, sequence: usize, tokens: &[u32], logits: Logits) -> Result<()> {
        let mut runs = tokens.chunks(self.prefill_rows()).peekable();
        while let Some(run) = runs.next() {
            let logits = if runs.peek().is_none() { logits } else { Logits::None };
            let chunks = [Chunk { sequence, chain: Tree::chain(run), logits }];
            self.forward_chunks(&chunks, |_| Vec::new())?;
            if logits == Logits::Last {
                self.walk_greedily(&Tree::new(run[run.len() - 1]), 1)?;
            }
            self.keep_chunks(&chunks)?;
        }
        Ok(())
    }

    fn walk_greedily(&mut self, tree: &Tree, sequences: usize) -> Result<()> {
        let mut samplers = vec![Sampler::new(Default::default(), &[])?; sequences];
        self.walk(&mut Vec::from_iter(samplers.iter_mut().map(|sampler| (tree, sampler)))).map(drop)
    }
}
