//! One sequence's guesses: a drafter's lattice and a lookup, fused, calibrated and grown best-first.

mod calibration;
mod constraint;
mod contest;
mod grow;
mod lookup;
mod shortlist;
mod trust;

pub(crate) use self::calibration::{Calibration, Weights};
use self::calibration::{Candidate, Evidence};
pub use self::constraint::Constraint;
use self::contest::Contest;
pub use self::grow::{Draft, Source};
pub(crate) use self::grow::{Guess, Limits, expected};
use self::lookup::Lookup;
use self::shortlist::Coverage;
pub use self::shortlist::Shortlist;
use self::trust::{HitRates, Trust};
use crate::noise::Noise;
use crate::{Lattice, Sampling};

/// A run of right guesses is never taken to be longer than this hit rate would make it.
const MOST_HIT_RATE: f32 = 0.9;

/// How a drafter's candidates become a draft.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Shape {
    /// The best candidate at each position in turn.
    Chain,
    /// The likeliest paths, which may branch.
    #[default]
    Tree,
}

/// How one sequence speculates. The default is a tree of the planner's width, with no lookup.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Speculation {
    /// The shape of a draft.
    pub shape: Shape,
    /// The rows of each pass, the anchor included, or None to leave them to the planner.
    pub width: Option<usize>,
    /// Whether to guess from the text so far too.
    pub lookup: bool,
}

impl Speculation {
    /// Whether this is the published algorithm, which follows the drafter's own scores.
    pub(crate) fn is_plain_chain(self) -> bool {
        self.shape == Shape::Chain && self.width.is_some() && !self.lookup
    }
}

/// A place in a lattice.
#[derive(Clone, Copy, Debug)]
struct Cursor {
    position: usize,
    /// The index of the candidate that was taken at the position before.
    previous: usize,
}

/// A step from a [`Cursor`] to one of the candidates at its position.
#[derive(Clone, Copy, Debug)]
struct Edge {
    index: usize,
    log_probability: f32,
}

/// Follows one sequence, and guesses how it goes on. A [`Planner`](crate::Planner) makes one.
#[derive(Clone, Debug)]
pub struct Guesser {
    pub(crate) speculation: Speculation,
    pub(crate) calibration: Calibration,
    /// The noise of the next token.
    noise: Noise,
    temperature: f32,
    anchor: u32,
    /// The tokens that the reply still has room for.
    pub(crate) room: usize,
    lookup: Option<Lookup>,
    coverage: Coverage,
    /// The last lattice. It serves for as long as the text stays on it.
    lattice: Lattice,
    /// The tokens that have come since its anchor.
    lattice_age: usize,
    /// The last token's index among its candidates, or None once the text has left it.
    previous: Option<usize>,
    hit_rates: HitRates,
    pub(crate) trust: Trust,
    /// The tree that a grammar allows now, of which every other is a start.
    constrained: Option<Vec<Guess>>,
    /// The number of the drafter whose lattices it is offered.
    drafter: usize,
    pub(crate) contest: Option<Contest>,
}

impl Guesser {
    pub(crate) fn new(
        before: &[u32],
        anchor: u32,
        sampling: &Sampling,
        speculation: Speculation,
        calibration: Calibration,
        vocab: usize,
    ) -> Self {
        let mut lookup = speculation.lookup.then(Lookup::default);
        if let Some(lookup) = &mut lookup {
            before.iter().chain([&anchor]).for_each(|&token| lookup.push(token));
        }
        let mut coverage = Coverage::new(vocab);
        let recent = &before[before.len().saturating_sub(Shortlist::RECENT)..];
        recent.iter().chain([&anchor]).for_each(|&token| coverage.push(token));
        let position = before.len() as u32 + 1;
        Guesser {
            speculation,
            calibration,
            noise: Noise { seed: sampling.seed, choice: sampling.choice, position },
            temperature: sampling.temperature,
            anchor,
            room: usize::MAX,
            lookup,
            coverage,
            lattice: Lattice::new(),
            lattice_age: 0,
            previous: None,
            hit_rates: HitRates::UNKNOWN,
            trust: if speculation.width.is_none() { Trust::ON_TRIAL } else { Trust::NEUTRAL },
            constrained: None,
            drafter: 0,
            contest: None,
        }
    }

    /// The same, for a reply that ends after `tokens` more, so that no row is planned past them.
    pub fn with_room(self, tokens: usize) -> Self {
        Guesser { room: tokens, ..self }
    }

    /// Lets the lookup copy from `tokens` too, which are no part of the sequence.
    pub fn read_aside(&mut self, tokens: &[u32]) {
        self.lookup.iter_mut().for_each(|lookup| lookup.read_aside(tokens));
    }

    /// The last token, which the target has chosen but not run.
    pub fn anchor(&self) -> u32 {
        self.anchor
    }

    pub(crate) fn len(&self) -> usize {
        self.noise.position as usize
    }

    /// The tokens for a drafter to score, or None for all. `head_cost` is the share of the target's
    /// weights that its output head holds.
    pub fn shortlist(&self, head_cost: f32) -> Option<Shortlist> {
        // A token that the list lacks matters only if the drafter would have been right. Then it
        // ends a run of right guesses, which would have gone on for hits / (1 - hits) more.
        let hits = self.hit_rates.lattice.min(MOST_HIT_RATE);
        let miss_cost = hits * hits / (1.0 - hits);
        self.coverage.shortlist(head_cost, miss_cost).filter(|_| !self.speculation.is_plain_chain())
    }

    /// Takes a drafter's lattice for the positions after the anchor.
    pub fn offer(&mut self, lattice: Lattice) {
        self.lattice = lattice;
        self.lattice_age = 0;
        self.previous = Some(0);
        self.constrained = None;
    }

    /// Takes the other drafter's lattice for the same positions, only to [compare](crate::Planner::judge) the two.
    pub fn offer_rival(&mut self, lattice: Lattice) {
        let mut lattices = [self.lattice.clone(), lattice];
        lattices.rotate_left(self.drafter);
        self.contest = Some(Contest::new(lattices));
    }

    /// One drafter's misses say nothing of another.
    pub(crate) fn follow(&mut self, drafter: usize) {
        if std::mem::replace(&mut self.drafter, drafter) != drafter {
            self.trust = Trust::NEUTRAL;
            self.hit_rates.lattice = HitRates::UNKNOWN.lattice;
        }
    }

    pub(crate) fn has_fresh_lattice(&self) -> bool {
        self.lattice_age == 0 && self.cursor().is_some()
    }

    /// Moves past the tokens that the target chose, and learns from each.
    pub fn advance(&mut self, tokens: &[u32]) {
        let constrained = self.constrained.take().unwrap_or_default();
        for (&token, is_forced) in tokens.iter().zip(constraint::were_forced(&constrained, tokens))
        {
            // What the target did not choose says nothing of the drafters.
            if !is_forced {
                self.learn(token);
            }
            if self.lattice_age < self.lattice.depth() {
                let candidates = self.lattice.candidates(self.lattice_age);
                let index = candidates.iter().position(|&candidate| candidate == token);
                if !is_forced {
                    self.trust.note(index.is_some());
                }
                self.previous = self.previous.and(index);
            }
            if let Some(contest) = &mut self.contest {
                contest.advance(token, |candidate| self.noise.nudge(self.temperature, candidate));
            }
            self.lookup.iter_mut().for_each(|lookup| lookup.push(token));
            self.coverage.push(token);
            self.anchor = token;
            self.room = self.room.saturating_sub(1);
            self.lattice_age += 1;
            self.noise.position += 1;
        }
    }

    fn learn(&mut self, token: u32) {
        if self.lookup.is_some() {
            let alone = self.evidence(&[], None);
            if let Some(best) = alone.candidates.first() {
                self.calibration.learn(&alone, token);
                self.hit_rates.note_lookup(best.token == token);
            }
        }
        let fused = self.cursor().map(|cursor| self.evidence(&[], Some(cursor)));
        if let Some(fused) = fused.filter(|fused| fused.position.is_some()) {
            self.calibration.learn(&fused, token);
            // What a shortlist lacked must not count against the drafter, or it would justify the list.
            if self.lattice_age == 0 && self.coverage.always_lists(token) {
                self.hit_rates.note_lattice(fused.favourite() == Some(token));
            }
        }
    }

    /// Where the text is in the lattice, if it is still on it.
    fn cursor(&self) -> Option<Cursor> {
        self.cursor_at(self.lattice_age, self.previous?)
    }

    fn cursor_at(&self, position: usize, previous: usize) -> Option<Cursor> {
        (position < self.lattice.depth()).then_some(Cursor { position, previous })
    }

    /// What the drafters say of the token after the anchor and then `path`.
    fn evidence(&self, path: &[u32], cursor: Option<Cursor>) -> Evidence {
        let noise = Noise { position: self.noise.position + path.len() as u32, ..self.noise };
        let is_in_text = |token| self.lookup.as_ref().is_some_and(|lookup| lookup.has_seen(token));
        let candidate = |token, edge, found: Option<_>| Candidate {
            token,
            edge,
            found,
            is_seen: found.is_some() || is_in_text(token),
            nudge: noise.nudge(self.temperature, token),
        };
        let mut matches = self.lookup.as_ref().map_or(Vec::new(), |lookup| lookup.matches(path));
        let mut candidates = Vec::new();
        if let Some(Cursor { position, previous }) = cursor {
            for (index, log_probability) in self.lattice.log_probabilities(position, previous) {
                let token = self.lattice.candidates(position)[index];
                let found = matches.extract_if(.., |found| found.token == token).next();
                candidates.push(candidate(token, Some(Edge { index, log_probability }), found));
            }
        }
        let position = cursor.filter(|_| !candidates.is_empty()).map(|cursor| cursor.position);
        candidates.extend(matches.iter().map(|&found| candidate(found.token, None, Some(found))));
        Evidence {
            candidates,
            position,
            last: path.last().copied().unwrap_or(self.anchor),
            temperature: self.temperature,
            has_lookup: self.lookup.is_some(),
            hit_rates: self.hit_rates,
            penalty: -self.trust.share().ln(),
        }
    }
}
