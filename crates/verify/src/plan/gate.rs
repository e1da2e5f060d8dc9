//! Whether the neural drafter is worth running, and how deep.

use super::costs::Curve;
use crate::Source;
use crate::guess::Guess;
use crate::mean::Mean;

/// What a draft is taken to gain, in tokens, until drafts have shown otherwise.
const HOPE: f32 = 0.8;
const DEEPEST: usize = 32;
/// The share of the tokens that each kind of probe may lose.
const PROBING: f32 = 0.002;

/// A mean over the last few steps.
pub(super) fn recent(guess: f32) -> Mean {
    Mean::new(guess, 16.0)
}

/// The tokens that may be lost on steps which seem not to pay, to see if they do.
#[derive(Clone, Copy, Debug)]
pub(super) struct Allowance(pub(super) f32);

impl Allowance {
    /// Grows by a share of a step's `tokens`, and pays `loss` if it can.
    pub(super) fn covers(&mut self, loss: f32, tokens: f32) -> bool {
        self.0 = (self.0 + PROBING * tokens).min(loss.max(tokens));
        let is_covered = loss <= self.0;
        self.0 -= if is_covered { loss.max(0.0) } else { 0.0 };
        is_covered
    }
}

/// How sure the lookup is without the drafter, by the tokens that its best tree should yield.
pub(super) fn confidence(expected: f32) -> usize {
    [1.3, 2.0, 3.5, 7.0].partition_point(|&bound| bound < expected)
}

#[derive(Clone, Debug)]
pub(super) struct Gate {
    /// What drafts have added to a sequence's tree, less the cost of its rows, at each confidence.
    pub(super) gains: [Mean; 5],
    /// The share of that which each position has brought.
    by_depth: [Mean; DEEPEST],
    pub(super) probes: Allowance,
}

impl Gate {
    pub(super) fn new() -> Self {
        let by_depth = std::array::from_fn(|depth| recent(HOPE * 0.7_f32.powi(depth as i32)));
        Gate { gains: [recent(HOPE); 5], by_depth, probes: Allowance(0.0) }
    }

    /// The best depth up to `most`, and its cost in tokens, when a second is worth `rate` of them.
    pub(super) fn depth(
        &self,
        most: usize,
        sequences: f32,
        costs: Curve,
        rate: f32,
    ) -> (usize, f32) {
        let (mut best, mut gain) = ((f32::MIN, 1, 0.0), 0.0);
        for (depth, mean) in (1..=most).zip(&self.by_depth) {
            gain += sequences * mean.value;
            let cost = rate * costs.seconds(depth as f32);
            if gain - cost > best.0 {
                best = (gain - cost, depth, cost);
            }
        }
        (best.1, best.2)
    }

    /// Notes what each position of a draft of `depth` brought to `guesses`, whose rows cost `row` each.
    pub(super) fn record_depths(&mut self, guesses: &[Guess], depth: usize, row: f32) {
        for position in 0..DEEPEST {
            let own = guesses.iter().filter(|guess| guess.depth == position + 1);
            let worth = |guess: &Guess| match guess.source {
                Source::Neural => 1.0,
                Source::Both => 0.5,
                Source::Lookup => 0.0,
            };
            let gain = match position.checked_sub(1).filter(|_| position >= depth) {
                // Past the draft, hope that the next position is nearly as good.
                Some(before) => 0.8 * self.by_depth[before].value,
                None => own.map(|guess| worth(guess) * (guess.chance - row).max(0.0)).sum(),
            };
            self.by_depth[position].add(gain);
        }
    }
}
