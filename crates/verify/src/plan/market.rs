//! Sharing one pass's rows among sequences.

use super::costs::Curve;
use crate::guess::{Growth, Guess, expected};
use crate::{Guesser, Planner};

/// Tokens that are easy now would be easy in the next step too, so a step that promises more than the
/// usual rate prices its rows at this share of its own.
const EASE: f32 = 0.9;

/// The price of rows in one step, in tokens.
pub(super) struct Market {
    pub(super) costs: Curve,
    /// Tokens per second.
    pub(super) rate: f32,
    pub(super) sequences: f32,
    pub(super) row_step: usize,
}

impl Market {
    /// The cost of a pass with this many rows besides the anchors.
    fn cost(&self, guesses: f32) -> f32 {
        self.rate * self.costs.seconds(self.sequences + guesses)
    }

    /// The most tokens per second that this step could give with a start of `chances`, beside `fixed` rows.
    fn best_rate(&self, fixed: usize, chances: impl Iterator<Item = f32>) -> f32 {
        let (mut tokens, mut rows, mut best) =
            (self.sequences, self.sequences + fixed as f32, 0.0_f32);
        for chance in chances.chain([0.0]) {
            best = best.max(tokens / self.costs.seconds(rows));
            (tokens, rows) = (tokens + chance, rows + 1.0);
        }
        best
    }

    /// The usual cost of a row.
    pub(super) fn row_cost(&self) -> f32 {
        (self.cost(8.0) - self.cost(0.0)) / 8.0
    }

    /// The tokens that one sequence's tree should yield, and those less its share of the cost.
    pub(super) fn value(&self, guesses: &[Guess]) -> (f32, f32) {
        let expected = expected(guesses);
        (expected, expected - self.cost(self.sequences * guesses.len() as f32) / self.sequences)
    }

    /// The likeliest guesses of all sequences, as many as leave the largest surplus.
    pub(super) fn choose(&self, guessers: &[&Guesser]) -> Vec<Vec<Guess>> {
        // Rows that fill out a device's step are free.
        let least_chance = if self.row_step > 1 { 1e-3 } else { self.row_cost() / 4.0 };
        let grow = |guesser: &&Guesser| {
            guesser.grow(match guesser.speculation.width {
                Some(width) => {
                    Growth { guesses: width.saturating_sub(1), depth: width, least_chance: 0.0 }
                }
                None => Growth {
                    guesses: Planner::MOST_ROWS - 1,
                    depth: guesser.room.saturating_sub(1),
                    least_chance,
                },
            })
        };
        let mut grown = Vec::from_iter(guessers.iter().map(grow));
        let (mut open, mut kept) = (Vec::new(), vec![0; grown.len()]);
        for (index, guesses) in grown.iter().enumerate() {
            match guessers[index].speculation.width {
                Some(_) => kept[index] = guesses.len(),
                None => open.extend(guesses.iter().map(|guess| (guess.chance, index))),
            }
        }
        open.sort_by(|a, b| b.0.total_cmp(&a.0));

        let fixed: usize = kept.iter().sum();
        open.truncate(Planner::MOST_PASS_ROWS.saturating_sub(grown.len() + fixed));
        let rate = self.rate.max(EASE * self.best_rate(fixed, open.iter().map(|guess| guess.0)));
        let cost =
            |count: usize| rate * self.costs.seconds(self.sequences + (fixed + count) as f32);
        let (mut best, mut expected) = ((0, -cost(0)), 0.0);
        for (count, (chance, _)) in (1..).zip(&open) {
            expected += chance;
            let surplus = expected - cost(count);
            let is_whole = (grown.len() + fixed + count).is_multiple_of(self.row_step);
            if surplus > best.1 && (is_whole || count == open.len()) {
                best = (count, surplus);
            }
        }
        open[..best.0].iter().for_each(|&(_, index)| kept[index] += 1);
        grown.iter_mut().zip(kept).for_each(|(guesses, kept)| guesses.truncate(kept));
        grown
    }
}
