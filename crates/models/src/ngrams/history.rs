//! What n-grams need of a sequence's past: its last tokens, and the inputs of their convolution.

use blockdraft_backend::{Backend, KvFormat, KvShape, Layout, Part};

use crate::error::Result;
use crate::parts::Pass;
use crate::spec;

/// Only models with recurrent layers have n-grams, so a sequence never goes back, except to its start.
pub(crate) struct History<B: Backend> {
    pub(crate) pass: Pass<B>,
    /// Each sequence's latest committed tokens, the newest first.
    tokens: Vec<Vec<u32>>,
    /// What those are at the start of a text.
    blank: Vec<u32>,
    /// The tokens of each sequence's last tree.
    trees: Vec<Vec<u32>>,
}

impl<B: Backend> History<B> {
    /// For `layers` layers of these n-grams, and a residual of `columns` values.
    pub(crate) fn new(
        b: &mut B,
        spec: &spec::NGrams,
        layers: usize,
        columns: usize,
    ) -> Result<Self> {
        let window = (spec.taps - 1) * spec.longest + 1;
        Ok(History {
            pass: Pass::new(b, KvShape::trail(layers, columns, KvFormat::F32), Some(window))?,
            tokens: Vec::new(),
            blank: vec![spec.end_token; spec.longest - 1],
            trees: Vec::new(),
        })
    }

    /// Starts a pass over the trees of `layout`.
    pub(crate) fn begin(&mut self, b: &mut B, layout: &Layout) -> Result<()> {
        for segment in layout.segments() {
            self.include(segment.sequence);
            self.trees[segment.sequence] = segment.tree.tokens().to_vec();
            if segment.committed == 0 {
                self.tokens[segment.sequence].clone_from(&self.blank);
            }
        }
        let own = self.pass.place_like(layout);
        self.pass.begin(b, &own)
    }

    /// For each row of the pass, its token and then those before it.
    pub(super) fn latest_tokens(&self) -> impl Iterator<Item = Vec<u32>> {
        self.pass.batch.as_ref().nodes().map(|(segment, node)| {
            let in_tree = segment.lineage(node).map(|own| segment.tree.tokens()[own]);
            let all = in_tree.chain(self.tokens[segment.sequence].iter().copied());
            all.take(1 + self.blank.len()).collect()
        })
    }

    /// Notes the tokens of a path. Its cache is committed with the model's others.
    pub(crate) fn commit(&mut self, sequence: usize, path: &[usize]) {
        let tokens = &mut self.tokens[sequence];
        tokens.splice(..0, path.iter().rev().map(|&node| self.trees[sequence][node]));
        tokens.truncate(self.blank.len());
    }

    /// Copies a sequence's tokens. Its cache is forked with the model's others.
    pub(crate) fn fork(&mut self, from: usize, to: usize) {
        self.include(from.max(to));
        self.tokens[to] = self.tokens[from].clone();
    }

    pub(crate) fn parts(&mut self) -> [Part<'_, B>; 2] {
        let pages = Part::Pages { cache: &mut self.pass.cache, lag: 0 };
        [pages, Part::Tokens(&mut self.tokens, self.blank.len())]
    }

    fn include(&mut self, sequence: usize) {
        for all in [&mut self.tokens, &mut self.trees] {
            all.resize(all.len().max(sequence + 1), Vec::new());
        }
    }
}
