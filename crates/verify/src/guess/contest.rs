//! Two drafters' lattices for the same anchor, scored against the text that then comes.
//!
//! Easy and hard text differ far more than drafters do. On the same text that cancels, so a few
//! contests tell what many steps of each drafter alone would not.

use crate::Lattice;

/// About how often a tree holds a lattice's first, second, third and fourth choice.
const CREDIT_BY_RANK: [f32; 4] = [1.0, 0.5, 0.25, 0.25];

#[derive(Clone, Debug)]
struct Entry {
    lattice: Lattice,
    /// The last token's index among its candidates.
    previous: usize,
    /// The credit of the whole text so far, which is 0 once that has left the lattice.
    reach: f32,
    tokens: f32,
}

#[derive(Clone, Debug)]
pub(crate) struct Contest {
    /// By the number of their drafter.
    entries: [Entry; 2],
    /// The tokens that have come since the anchor.
    age: usize,
}

impl Contest {
    pub(super) fn new(lattices: [Lattice; 2]) -> Self {
        let entries =
            lattices.map(|lattice| Entry { lattice, previous: 0, reach: 1.0, tokens: 1.0 });
        Contest { entries, age: 0 }
    }

    fn is_running(&self, entry: &Entry) -> bool {
        entry.reach > 0.0 && self.age < entry.lattice.depth()
    }

    /// `nudge` is what the sampler's noise added to a candidate's logit.
    pub(super) fn advance(&mut self, token: u32, nudge: impl Fn(u32) -> f32) {
        for index in 0..2 {
            if !self.is_running(&self.entries[index]) {
                continue;
            }
            let entry = &mut self.entries[index];
            let candidates = entry.lattice.candidates(self.age);
            let edges = entry.lattice.log_probabilities(self.age, entry.previous);
            let mut ranked =
                Vec::from_iter(edges.map(|(at, own)| (at, own + nudge(candidates[at]))));
            ranked.sort_by(|one, other| other.1.total_cmp(&one.1));
            let hit =
                ranked.iter().zip(CREDIT_BY_RANK).find(|((at, _), _)| candidates[*at] == token);
            let (previous, credit) = hit.map_or((0, 0.0), |(&(at, _), credit)| (at, credit));
            entry.previous = previous;
            entry.reach *= credit;
            entry.tokens += entry.reach;
        }
        self.age += 1;
    }

    /// The tokens that a step would have had from each, once that is known.
    pub(crate) fn result(&self) -> Option<[f32; 2]> {
        let is_over = !self.entries.iter().any(|entry| self.is_running(entry));
        is_over.then(|| self.entries.each_ref().map(|entry| entry.tokens))
    }
}
