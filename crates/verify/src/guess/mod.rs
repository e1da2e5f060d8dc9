//! One sequence's guesses: a drafter's lattice and a lookup, fused, calibrated and grown best-first.

mod calibration;
mod grow;
mod lookup;
mod shortlist;

pub(crate) use self::calibration::Calibration;
use self::calibration::{Candidate, Evidence};
pub use self::grow::{Draft, Source};
pub(crate) use self::grow::{Growth, Guess, expected};
use self::lookup::Lookup;
use self::shortlist::Coverage;
pub use self::shortlist::Shortlist;
use crate::noise::Noise;
use crate::{Lattice, Sampling};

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

/// A place in a lattice: a position, and the index of the candidate before it.
type Cursor = Option<(usize, usize)>;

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
    /// The last lattice, and how many tokens have come since its anchor. It serves for as long as
    /// they stay on it.
    lattice: Lattice,
    since: usize,
    previous: Option<usize>,
    /// How often the best match, and the lattice's best first edge, have been right of late.
    lookup_record: f32,
    lattice_record: f32,
    /// Rises for each token that a lattice covered but did not hold, and falls faster for each it held.
    misses: i32,
}

impl Guesser {
    pub(crate) fn new(
        (anchor, before): (u32, &[u32]),
        sampling: &Sampling,
        (speculation, calibration): (Speculation, Calibration),
        vocab: usize,
    ) -> Self {
        let (mut lookup, mut coverage) =
            (speculation.lookup.then(Lookup::default), Coverage::new(vocab));
        if let Some(lookup) = &mut lookup {
            before.iter().chain([&anchor]).for_each(|&token| lookup.push(token));
        }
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
            since: 0,
            previous: None,
            lookup_record: 0.5,
            lattice_record: 0.5,
            // Where it could be skipped, a drafter starts on trial.
            misses: if speculation.width.is_none() { 2 } else { 0 },
        }
    }

    /// The same, for a reply that ends after `tokens` more, so that no row is planned past them.
    pub fn with_room(self, tokens: usize) -> Self {
        Guesser { room: tokens, ..self }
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
        // A miss matters only if the drafter would have been right, and then it ends a run.
        let hits = self.lattice_record.min(0.9);
        let miss_cost = hits * hits / (1.0 - hits);
        self.coverage.shortlist(head_cost, miss_cost).filter(|_| !self.speculation.is_plain_chain())
    }

    /// Takes a drafter's lattice for the positions after the anchor.
    pub fn offer(&mut self, lattice: Lattice) {
        (self.lattice, self.since, self.previous) = (lattice, 0, Some(0));
    }

    pub(crate) fn has_fresh_lattice(&self) -> bool {
        self.since == 0 && self.cursor().is_some()
    }

    /// Moves past the tokens that the target chose, and learns from each.
    pub fn advance(&mut self, tokens: &[u32]) {
        for &token in tokens {
            self.learn(token);
            if self.since < self.lattice.depth() {
                let index = self.lattice.candidates(self.since).iter().position(|&t| t == token);
                self.misses = (self.misses + if index.is_some() { -3 } else { 1 }).clamp(-12, 6);
                self.previous = self.previous.and(index);
            }
            self.lookup.iter_mut().for_each(|lookup| lookup.push(token));
            self.coverage.push(token);
            (self.anchor, self.room) = (token, self.room.saturating_sub(1));
            self.since += 1;
            self.noise.position += 1;
        }
    }

    fn learn(&mut self, token: u32) {
        if self.lookup.is_some() {
            let alone = self.evidence(&[], None);
            if let Some(best) = alone.candidates.first() {
                self.calibration.learn(&alone, token);
                self.lookup_record += (f32::from(best.token == token) - self.lookup_record) / 16.0;
            }
        }
        let fused = self.cursor().map(|cursor| self.evidence(&[], Some(cursor)));
        if let Some(fused) = fused.filter(|fused| fused.position.is_some()) {
            self.calibration.learn(&fused, token);
            // What a shortlist lacked must not count against the drafter, or it would justify the list.
            if self.since == 0 && self.coverage.always_lists(token) {
                let is_right = fused.favourite() == Some(token);
                self.lattice_record += (f32::from(is_right) - self.lattice_record) / 32.0;
            }
        }
    }

    fn cursor(&self) -> Cursor {
        self.cursor_at(self.since, self.previous)
    }

    fn cursor_at(&self, position: usize, previous: Option<usize>) -> Cursor {
        Some((position, previous?)).filter(|_| position < self.lattice.depth())
    }

    /// How far to believe the drafter, from 1 down. One that was trained for another model misses
    /// every token, and is found out in three.
    pub(crate) fn trust(&self) -> f32 {
        1.0 / (1.0 + 0.03 * 3_f32.powi(self.misses))
    }

    pub(crate) fn is_trusted(&self) -> bool {
        self.trust() > 0.5
    }

    /// What the drafters say of the token after the anchor and then `path`.
    fn evidence(&self, path: &[u32], cursor: Cursor) -> Evidence {
        let noise = Noise { position: self.noise.position + path.len() as u32, ..self.noise };
        let candidate = |token, edge, found: Option<_>| Candidate {
            token,
            edge,
            found,
            is_seen: found.is_some() || self.lookup.as_ref().is_some_and(|l| l.has_seen(token)),
            nudge: noise.nudge(self.temperature, token),
        };
        let mut matches = self.lookup.as_ref().map_or(Vec::new(), |lookup| lookup.matches(path));
        let mut candidates = Vec::new();
        if let Some((position, previous)) = cursor {
            for (index, edge) in self.lattice.log_probabilities(position, previous) {
                let token = self.lattice.candidates(position)[index];
                let found = matches.extract_if(.., |found| found.token == token).next();
                candidates.push(candidate(token, Some((index, edge)), found));
            }
        }
        let position = cursor.filter(|_| !candidates.is_empty()).map(|cursor| cursor.0);
        candidates.extend(matches.iter().map(|&found| candidate(found.token, None, Some(found))));
        Evidence {
            candidates,
            position,
            last: path.last().copied().unwrap_or(self.anchor),
            temperature: self.temperature,
            has_lookup: self.lookup.is_some(),
            records: [self.lookup_record, self.lattice_record],
            doubt: -self.trust().ln(),
        }
    }
}
