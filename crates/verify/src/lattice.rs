//! A drafter's scored candidates.

use crate::{Sampler, Tree};

/// A few candidate tokens for each position after the anchor, with a score for every edge between
/// neighbouring positions. Scores are on the scale of logits, and minus infinity means no edge.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Lattice {
    positions: Vec<Position>,
}

#[derive(Clone, Debug, PartialEq)]
struct Position {
    candidates: Vec<u32>,
    /// `[previous candidates][candidates]`.
    scores: Vec<f32>,
}

impl Lattice {
    /// A lattice with no positions.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a position. `scores` has a row for each candidate of the position before (one row, for
    /// the anchor, at the first position) and a column for each of `candidates`.
    pub fn push(&mut self, candidates: Vec<u32>, scores: Vec<f32>) {
        let previous = self.positions.last().map_or(1, |last| last.candidates.len());
        assert!(!candidates.is_empty(), "a position needs a candidate");
        assert_eq!(scores.len(), previous * candidates.len(), "a score for each edge");
        self.positions.push(Position { candidates, scores });
    }

    /// The number of positions.
    pub fn depth(&self) -> usize {
        self.positions.len()
    }

    /// The candidates at a position; 0 follows the anchor.
    pub fn candidates(&self, position: usize) -> &[u32] {
        &self.positions[position].candidates
    }

    /// Their scores after the candidate with index `previous` at the position before.
    pub fn scores(&self, position: usize, previous: usize) -> &[f32] {
        let Position { candidates, scores } = &self.positions[position];
        &scores[previous * candidates.len()..][..candidates.len()]
    }

    /// The index of the candidate there that `sampler`'s noise makes the likeliest.
    pub fn favourite(&self, position: usize, previous: usize, sampler: &Sampler) -> usize {
        first_largest(self.coupled_scores(position, previous, sampler))
    }

    /// A chain of at most `width` nodes that takes the best edge at each position in turn.
    pub fn chain(&self, anchor: u32, width: usize, sampler: &Sampler) -> Tree {
        let (mut tree, mut previous) = (Tree::new(anchor), 0);
        for position in 0..self.depth().min(width.saturating_sub(1)) {
            previous = self.favourite(position, previous, sampler);
            tree.push(position, self.candidates(position)[previous]);
        }
        tree
    }

    /// The log-softmax of those scores, for each index that has an edge.
    pub(crate) fn log_probabilities(
        &self,
        position: usize,
        previous: usize,
    ) -> impl Iterator<Item = (usize, f32)> {
        let scores = self.scores(position, previous);
        let total = log_sum_exp(scores);
        scores.iter().map(move |score| score - total).enumerate().filter(|edge| edge.1.is_finite())
    }

    /// Adding the target's own noise makes guesses agree with its samples, not only its argmax.
    fn coupled_scores(
        &self,
        position: usize,
        previous: usize,
        sampler: &Sampler,
    ) -> impl Iterator<Item = f32> {
        let edges = self.candidates(position).iter().zip(self.scores(position, previous));
        edges.map(move |(&token, score)| score + sampler.nudge(position, token))
    }
}

fn first_largest(values: impl Iterator<Item = f32>) -> usize {
    let better = |best: (usize, f32), next: (usize, f32)| if next.1 > best.1 { next } else { best };
    values.enumerate().fold((0, f32::NEG_INFINITY), better).0
}

fn log_sum_exp(values: &[f32]) -> f32 {
    let largest = values.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    largest + values.iter().map(|value| (value - largest).exp()).sum::<f32>().ln()
}
