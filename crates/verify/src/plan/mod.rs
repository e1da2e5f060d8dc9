//! Choosing each step's trees for the most tokens per second.
//!
//! At the going rate, a second is worth some number of tokens. So a row is taken if its chance is worth
//! more than its time, and likewise a run of the drafter.

mod costs;
mod gate;
mod market;

use std::time::Duration;

use self::costs::Costs;
use self::gate::{Allowance, Gate, confidence, recent};
use self::market::Market;
use crate::guess::{Calibration, Guess};
use crate::mean::Mean;
use crate::{Draft, Guesser, Sampling, Speculation};

/// Contexts shorter than twice this share a cost curve.
const SHORT_CONTEXT: usize = 256;

/// What the parts of a step took.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Timing {
    /// The neural drafter's run, if there was one.
    pub draft: Duration,
    /// Everything else that grows with the trees.
    pub verify: Duration,
}

/// Learns what passes cost on this machine, and shares their rows among sequences. A step calls
/// [`draft_depth`](Self::draft_depth), [`plan`](Self::plan) and [`record`](Self::record) in turn.
#[derive(Clone, Debug)]
pub struct Planner {
    vocab: usize,
    row_step: usize,
    /// The most positions that the neural drafter gives.
    reach: usize,
    calibration: Calibration,
    /// By rows and context, and by depth and sequences.
    verify: Costs,
    draft: Costs,
    gate: Gate,
    /// Of late: the tokens and rows of a sequence in a step, and a draft's time against a pass's.
    usual: [Mean; 3],
    plain_probes: Allowance,
    step: Step,
}

/// What the parts of a step tell each other.
#[derive(Clone, Debug, Default)]
struct Step {
    depth: usize,
    /// For each sequence, the lookup's confidence and its tree's surplus before the draft.
    undrafted: Vec<(usize, f32)>,
    sequences: usize,
    context: usize,
    rows: usize,
}

impl Planner {
    /// The most rows that it gives one sequence.
    pub const MOST_ROWS: usize = 48;
    /// It adds no row to a pass that has this many, which bounds the scratch of a large batch.
    pub const MOST_PASS_ROWS: usize = 128;

    /// A planner with no neural drafter, for a device that computes `row_step` rows for the price of
    /// one. It then keeps to multiples of that, where it can.
    pub fn new(vocab: usize, row_step: usize) -> Self {
        let row_step = row_step.max(1);
        Planner {
            vocab,
            row_step,
            reach: 0,
            calibration: Calibration::default(),
            verify: Costs::new(4.0 + 5.0 * row_step as f32),
            draft: Costs::new(1.0),
            gate: Gate::new(),
            usual: [1.5, 3.0, 0.1].map(recent),
            plain_probes: Allowance(0.3),
            step: Step::default(),
        }
    }

    /// The same, with a drafter that gives `depth` positions at most, in one pass or in a pass each.
    pub fn with_drafter(self, depth: usize, is_one_pass: bool) -> Self {
        Planner { reach: depth, draft: Costs::new(if is_one_pass { 30.0 } else { 1.0 }), ..self }
    }

    /// Starts on a sequence whose `tokens` end with its anchor. Panics if there are none.
    ///
    /// At a fixed width it learns from that sequence alone, so that its τ can be reproduced.
    pub fn guesser(
        &self,
        tokens: &[u32],
        sampling: &Sampling,
        speculation: Speculation,
    ) -> Guesser {
        let (&anchor, before) = tokens.split_last().expect("a sequence has an anchor");
        let calibration = match speculation.width {
            Some(_) => Calibration::default(),
            None => self.calibration.clone(),
        };
        Guesser::new((anchor, before), sampling, (speculation, calibration), self.vocab)
    }

    /// Keeps what a sequence has learned, for those to come.
    pub fn retire(&mut self, guesser: Guesser) {
        if guesser.speculation.width.is_none() {
            self.calibration = guesser.calibration;
        }
    }

    /// The positions for the neural drafter to draft for each sequence. 0 skips it.
    pub fn draft_depth(&mut self, guessers: &[&Guesser]) -> usize {
        self.step = Step::default();
        let fixed = guessers.iter().filter_map(|guesser| guesser.speculation.width).max();
        let mut depth = fixed.map_or(0, |width| self.reach.min(width.saturating_sub(1)));
        if self.reach > 0 && guessers.iter().any(|guesser| guesser.speculation.width.is_none()) {
            depth = depth.max(self.worthwhile_depth(guessers));
        }
        self.step.depth = depth;
        depth
    }

    fn worthwhile_depth(&mut self, guessers: &[&Guesser]) -> usize {
        let market = self.market(guessers);
        let (mut gain, mut tokens, mut rows) = (0.0, 0.0, 0.0);
        for (guesser, guesses) in guessers.iter().zip(market.choose(guessers)) {
            let (expected, surplus) = market.value(&guesses);
            gain += guesser.trust() * self.gate.gains[confidence(expected)].value;
            (tokens, rows) = (tokens + expected, rows + 1.0 + guesses.len() as f32);
            self.step.undrafted.push((confidence(expected), surplus));
        }
        let room = guessers.iter().map(|guesser| guesser.room.saturating_sub(1)).max();
        let most = self.reach.min(room.unwrap_or(0));
        if most == 0 || !self.draft.is_known() {
            return most;
        }
        let (sequences, costs) = (guessers.len(), self.draft.curve(guessers.len()));
        // The tokens that only the drafter can guess are the hard ones, which would come more slowly
        // than the usual rate, though never more slowly than this step's would without it.
        let rate = (market.rate * tokens / market.costs.seconds(rows)).sqrt();
        let (depth, cost) = self.gate.depth(most, sequences as f32, costs, rate);
        if self.gate.probes.covers(cost - gain, tokens) { depth } else { 0 }
    }

    /// A tree for each sequence, after each has been offered its lattice, if there was a draft.
    pub fn plan(&mut self, guessers: &[&Guesser]) -> Vec<Draft> {
        let market = self.market(guessers);
        let mut chosen = market.choose(guessers);
        for (index, (guesser, guesses)) in guessers.iter().zip(&chosen).enumerate() {
            let (expected, surplus) = market.value(guesses);
            self.usual[0].add(expected);
            self.usual[1].add(1.0 + guesses.len() as f32);
            // A run of misses already counts against the drafter, for as long as it lasts.
            if let Some(&(confidence, before)) = self.step.undrafted.get(index)
                && guesser.has_fresh_lattice()
                && guesser.is_trusted()
            {
                self.gate.gains[confidence].add(surplus - before);
                self.gate.record_depths(guesses, self.step.depth, market.row_cost());
            }
        }
        if self.is_time_for_a_plain_pass(guessers, &market, &chosen) {
            chosen.iter_mut().for_each(Vec::clear);
        }
        (self.step.sequences, self.step.context) = (guessers.len(), context(guessers));
        self.step.rows = chosen.iter().map(|guesses| 1 + guesses.len()).sum();
        guessers.iter().zip(chosen).map(|(guesser, guesses)| guesser.draft(&guesses)).collect()
    }

    /// Trees of much the same width cannot show what their rows cost, so now and then a step that has
    /// little to lose goes without.
    fn is_time_for_a_plain_pass(
        &mut self,
        guessers: &[&Guesser],
        market: &Market,
        chosen: &[Vec<Guess>],
    ) -> bool {
        if !self.verify.is_known()
            || guessers.iter().any(|guesser| guesser.speculation.width.is_some())
        {
            return false;
        }
        let values = chosen.iter().map(|guesses| market.value(guesses));
        let (tokens, surplus) = values.fold((0.0, 0.0), |sum, own| (sum.0 + own.0, sum.1 + own.1));
        let loss = surplus - market.sequences * market.value(&[]).1;
        // Each counts as some loss, or a run of marginal steps would all be plain.
        self.plain_probes.covers(loss.max(0.15), tokens)
    }

    /// Learns from the step that was planned last.
    pub fn record(&mut self, timing: Timing) {
        let Step { depth, sequences, context, rows, .. } = self.step;
        let [draft, verify] = [timing.draft, timing.verify].map(|time| time.as_secs_f32());
        self.verify.observe(rows, context, verify);
        if depth > 0 {
            self.draft.observe(depth, sequences, draft);
        }
        self.usual[2].add((draft / verify.max(1e-9)).min(4.0));
    }

    fn market(&self, guessers: &[&Guesser]) -> Market {
        let (costs, sequences) = (self.verify.curve(context(guessers)), guessers.len() as f32);
        let [tokens, rows, drafting] = self.usual.map(|mean| mean.value);
        let rate = tokens / (costs.seconds(sequences * rows) * (1.0 + drafting));
        let rate = sequences * rate.max(1.0 / costs.seconds(sequences));
        Market { costs, rate, sequences, row_step: self.row_step }
    }
}

/// The load of a verify pass.
fn context(guessers: &[&Guesser]) -> usize {
    let total: usize = guessers.iter().map(|guesser| guesser.len()).sum();
    total / guessers.len().max(1) / SHORT_CONTEXT
}
