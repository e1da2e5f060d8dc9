//! Choosing each step's trees for the most tokens per second.
//!
//! At the going rate, a second is worth some number of tokens. So a row is taken if its chance is worth
//! more than its time, and likewise a run of the drafter.

mod costs;
mod gate;
mod market;
mod pace;
mod probes;
mod rivalry;
mod standings;

use std::io;
use std::time::Duration;

use self::costs::Costs;
pub(crate) use self::costs::Slopes;
pub(crate) use self::gate::Gains;
use self::gate::{Confidence, Gate, Run};
use self::market::Market;
pub(crate) use self::pace::Pace;
use self::probes::ProbeBudget;
use self::rivalry::Rivalry;
pub(crate) use self::standings::Standings;
use crate::guess::{Calibration, Guess};
use crate::mean::Mean;
use crate::start::ROWS_TO_DOUBLE_A_PASS;
use crate::{Draft, Guesser, Learned, LearnedFile, Sampling, Speculation};

/// Contexts shorter than twice this share a cost curve.
const SHORT_CONTEXT: usize = 256;
/// First guesses at the positions, besides the first, that double a draft's time.
const POSITIONS_TO_DOUBLE_ONE_PASS: f32 = 30.0;
const POSITIONS_TO_DOUBLE_A_PASS_EACH: f32 = 1.0;
/// On real text, the experts that a pass touches grow about as this power of its rows.
const EXPERT_GROWTH: f32 = 0.7;
/// A plain pass counts as at least this loss, in tokens, or a run of marginal steps would all be plain.
const LEAST_PLAIN_PASS_LOSS: f32 = 0.15;
/// These steps after a restore are plain, whatever they seem to lose. A curve that is too flat makes
/// every tree as wide as can be and every plain pass look dear, so nothing else would expose it.
const STEPS_THAT_CHECK_A_RESTORE: [usize; 4] = [0, 8, 64, 256];

/// What the parts of a step took.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Timing {
    /// The neural drafter's run, if there was one.
    pub draft: Duration,
    /// Its [rival's](Planner::rival_depth).
    pub rival_draft: Duration,
    /// Everything else that grows with the trees.
    pub verify: Duration,
}

/// Learns what passes cost on this machine, and shares their rows among sequences. A step calls
/// [`draft_depth`](Self::draft_depth), [`plan`](Self::plan) and [`record`](Self::record) in turn.
#[derive(Clone, Debug)]
pub struct Planner {
    vocab: usize,
    row_step: usize,
    drafting: Drafting,
    rivalry: Option<Rivalry>,
    calibration: Calibration,
    /// A pass's time by its rows, at each length of context.
    pass_costs: Costs,
    pace: Pace<Mean>,
    /// Pays for drafts that seem not to be worth their time.
    draft_probes: ProbeBudget,
    /// Pays for passes with no guesses.
    plain_probes: ProbeBudget,
    steps_since_restoring: Option<usize>,
    file: Option<LearnedFile>,
    /// Whether it has chosen any width itself.
    has_planned: bool,
    step: Step,
}

/// What it knows of one neural drafter.
#[derive(Clone, Debug)]
struct Drafting {
    /// The most positions that it gives, or 0 if there is none.
    depth: usize,
    /// A draft's time by its depth, at each number of sequences.
    costs: Costs,
    gate: Gate,
}

impl Drafting {
    fn new(depth: usize, is_one_pass: bool) -> Self {
        let to_double = match is_one_pass {
            true => POSITIONS_TO_DOUBLE_ONE_PASS,
            false => POSITIONS_TO_DOUBLE_A_PASS_EACH,
        };
        Drafting { depth, costs: Costs::new(to_double), gate: Gate::new() }
    }

    fn best_run(&self, deepest: usize, market: &Market, rate: f32) -> Run {
        let costs = self.costs.curve(market.sequences as usize);
        self.gate.best_run(deepest, market.sequences, costs, rate)
    }
}

/// What the parts of a step tell each other.
#[derive(Clone, Debug, Default)]
struct Step {
    draft_depth: usize,
    rival_depth: usize,
    /// One for each sequence, if the planner weighed a draft.
    undrafted: Vec<Undrafted>,
    sequences: usize,
    context: usize,
    rows: usize,
}

/// A sequence's best tree before the draft, which shows afterwards what the draft added.
#[derive(Clone, Copy, Debug)]
struct Undrafted {
    confidence: Confidence,
    tokens: f32,
    surplus: f32,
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
            drafting: Drafting::new(0, false),
            rivalry: None,
            calibration: Calibration::default(),
            pass_costs: Costs::new(rows_to_double(row_step)),
            pace: Pace::new(),
            draft_probes: ProbeBudget::new(0.0),
            // The first plain passes teach the most, so two are paid for in advance.
            plain_probes: ProbeBudget::new(2.0 * LEAST_PLAIN_PASS_LOSS),
            steps_since_restoring: None,
            file: None,
            has_planned: false,
            step: Step::default(),
        }
    }

    /// The same, with a drafter that gives `depth` positions at most, in one pass or in a pass each.
    pub fn with_drafter(self, depth: usize, is_one_pass: bool) -> Self {
        Planner { drafting: Drafting::new(depth, is_one_pass), ..self }
    }

    /// The same, for a model whose wider passes read more weights. One row's experts are `share` of the
    /// weights that it reads, and all the experts are `most` times as many. This is only a first guess:
    /// what rows cost on the text at hand is learned from the passes, as for any model.
    pub fn with_experts(self, share: f32, most: f32) -> Self {
        let to_double = rows_to_double(self.row_step);
        let touched = |rows: f32| rows.powf(EXPERT_GROWTH).min(most.max(1.0));
        let added = |rows: f32| (rows - 1.0) / to_double + share * (touched(rows) - 1.0);
        Planner { pass_costs: Costs::starting_from(added), ..self }
    }

    /// What it has learned from its steps, and from the sequences that it has [retired](Self::retire).
    pub fn learned(&self) -> Learned {
        let Drafting { costs, gate, .. } = self.first_drafting();
        Learned {
            pace: self.pace.values(),
            gains: gate.gains(),
            weights: self.calibration.weights(),
            pass_slopes: self.pass_costs.slopes(),
            draft_slopes: costs.slopes(),
            standings: self.rivalry.as_ref().map(|own| own.standings.clone()).unwrap_or_default(),
        }
    }

    /// Starts again from what a planner learned with the same model, drafter and device. Call it
    /// after [`with_drafter`](Self::with_drafter).
    ///
    /// Each value is only a first guess. It is kept near the built-in one, and the next steps correct
    /// it, so values from a busy or another machine do no lasting harm.
    pub fn restore(&mut self, learned: &Learned) {
        self.lead_with(0);
        self.rivalry.iter_mut().for_each(|own| own.standings = learned.standings.restored());
        self.pace = Pace::restored(learned.pace);
        self.drafting.gate = Gate::restored(&learned.gains);
        self.calibration = Calibration::restored(&learned.weights);
        self.pass_costs.restore(&learned.pass_slopes);
        self.drafting.costs.restore(&learned.draft_slopes);
        self.plain_probes = ProbeBudget::new(0.0);
        self.steps_since_restoring = Some(0);
    }

    /// [Restores](Self::restore) what `file` holds, if it is sound, and [saves](Self::save) there later.
    pub fn remember_in(&mut self, file: LearnedFile) {
        if let Some(learned) = file.read() {
            self.restore(&learned);
        }
        self.file = Some(file);
    }

    /// Writes what it has learned to [its file](Self::remember_in), if it has one. Steps at fixed widths
    /// alone are not worth keeping, since they tell little of the trees that it would choose.
    pub fn save(&self) -> io::Result<()> {
        match &self.file {
            Some(file) if self.has_planned => file.write(&self.learned()),
            _ => Ok(()),
        }
    }

    fn is_checking_a_restore(&self) -> bool {
        self.steps_since_restoring.is_some_and(|steps| STEPS_THAT_CHECK_A_RESTORE.contains(&steps))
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
        Guesser::new(before, anchor, sampling, speculation, calibration, self.vocab)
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
        let widths = || guessers.iter().map(|guesser| guesser.speculation.width);
        let widest_fixed = widths().flatten().max().unwrap_or(0);
        let mut depth = self.drafting.depth.min(widest_fixed.saturating_sub(1));
        let is_planned = widths().any(|width| width.is_none());
        if self.drafting.depth > 0 && is_planned && !self.is_checking_a_restore() {
            depth = depth.max(self.worthwhile_depth(guessers));
        }
        self.step.draft_depth = depth;
        if !self.step.undrafted.is_empty()
            && self.rivalry.is_some()
            && let Some(depths) = self.contest_depths(guessers)
        {
            [self.step.draft_depth, self.step.rival_depth] = depths;
        }
        self.step.draft_depth
    }

    fn worthwhile_depth(&mut self, guessers: &[&Guesser]) -> usize {
        let market = self.market(guessers);
        let mut hoped_gain = 0.0;
        let mut undrafted_tokens = 0.0;
        let mut undrafted_rows = 0;
        for (guesser, guesses) in guessers.iter().zip(market.choose(guessers)) {
            let worth = market.worth(&guesses);
            let confidence = Confidence::of(worth.tokens);
            hoped_gain += guesser.trust.share() * self.drafting.gate.gain(confidence);
            undrafted_tokens += worth.tokens;
            undrafted_rows += 1 + guesses.len();
            self.step.undrafted.push(Undrafted {
                confidence,
                tokens: worth.tokens,
                surplus: worth.surplus,
            });
        }
        let room = guessers.iter().map(|guesser| guesser.room.saturating_sub(1)).max();
        let deepest = self.drafting.depth.min(room.unwrap_or(0));
        if deepest == 0 || !self.drafting.costs.has_been_timed() {
            return deepest;
        }
        // The tokens that only the drafter can guess are the hard ones. They would come more slowly
        // than the usual rate, though never more slowly than this step's would without a draft, so
        // the draft's time is priced at the geometric mean of the two.
        let undrafted_seconds = market.costs.seconds(undrafted_rows as f32);
        let rate = (market.rate * undrafted_tokens / undrafted_seconds).sqrt();
        let run = self.drafting.best_run(deepest, &market, rate);
        if self.draft_probes.pays(run.cost - hoped_gain, undrafted_tokens) { run.depth } else { 0 }
    }

    /// A tree for each sequence, after each has been offered its lattice, if there was a draft.
    pub fn plan(&mut self, guessers: &[&Guesser]) -> Vec<Draft> {
        let market = self.market(guessers);
        let mut chosen = market.choose(guessers);
        for (index, (guesser, guesses)) in guessers.iter().zip(&chosen).enumerate() {
            let worth = market.worth(guesses);
            self.pace.record_tree(worth.tokens, guesses.len());
            // A run of misses already counts against the drafter, for as long as it lasts.
            if let Some(undrafted) = self.step.undrafted.get(index)
                && guesser.has_fresh_lattice()
                && guesser.trust.holds()
            {
                self.drafting
                    .gate
                    .record_gain(undrafted.confidence, worth.surplus - undrafted.surplus);
                self.drafting.gate.record_positions(
                    guesses,
                    self.step.draft_depth,
                    market.row_cost(),
                );
            }
        }
        if self.is_time_for_a_plain_pass(guessers, &market, &chosen) {
            chosen.iter_mut().for_each(Vec::clear);
        }
        self.has_planned |= guessers.iter().any(|guesser| guesser.speculation.width.is_none());
        self.step.sequences = guessers.len();
        self.step.context = context(guessers);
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
        if guessers.iter().any(|guesser| guesser.speculation.width.is_some()) {
            return false;
        }
        if self.is_checking_a_restore() {
            return true;
        }
        if !self.pass_costs.has_been_timed() {
            return false;
        }
        let worths = Vec::from_iter(chosen.iter().map(|guesses| market.worth(guesses)));
        let tokens = worths.iter().map(|worth| worth.tokens).sum();
        let surplus: f32 = worths.iter().map(|worth| worth.surplus).sum();
        let plain_surplus = market.sequences * market.worth(&[]).surplus;
        self.plain_probes.pays((surplus - plain_surplus).max(LEAST_PLAIN_PASS_LOSS), tokens)
    }

    /// Learns from the step that was planned last.
    pub fn record(&mut self, timing: Timing) {
        let Step { draft_depth, sequences, context, rows, .. } = self.step;
        let draft_seconds = timing.draft.as_secs_f32();
        let pass_seconds = timing.verify.as_secs_f32();
        self.pass_costs.observe(rows, context, pass_seconds);
        if draft_depth > 0 {
            self.drafting.costs.observe(draft_depth, sequences, draft_seconds);
        }
        self.record_contest([draft_seconds, timing.rival_draft.as_secs_f32()], pass_seconds);
        self.pace.record_seconds(draft_seconds, pass_seconds);
        self.steps_since_restoring =
            self.steps_since_restoring.map(|steps| steps.saturating_add(1));
    }

    /// The time of a plain pass over that of one with so many `rows`, after `tokens` tokens. It is None until
    /// enough passes of both kinds have been timed.
    pub fn plain_share(&self, rows: f32, tokens: usize) -> Option<f32> {
        self.pass_costs.share_of_smallest(rows.max(1.0), tokens / SHORT_CONTEXT)
    }

    fn market(&self, guessers: &[&Guesser]) -> Market {
        let costs = self.pass_costs.curve(context(guessers));
        let sequences = guessers.len() as f32;
        Market { costs, rate: self.pace.rate(sequences, costs), sequences, row_step: self.row_step }
    }
}

/// A first guess at the rows, besides the first, that double the time of a dense model's pass.
fn rows_to_double(row_step: usize) -> f32 {
    match row_step {
        1 => ROWS_TO_DOUBLE_A_PASS,
        // For a card: a little over five tiles.
        _ => 5.0 * row_step as f32 + 4.0,
    }
}

/// The load of a verify pass: the mean length of its sequences, in short contexts.
fn context(guessers: &[&Guesser]) -> usize {
    let total: usize = guessers.iter().map(|guesser| guesser.len()).sum();
    total / guessers.len().max(1) / SHORT_CONTEXT
}
