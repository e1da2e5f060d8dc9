//! Choosing between two drafters. One *leads* and drafts as a lone drafter would. Now and then its
//! *rival* drafts too, for a contest.

use super::probes::ProbeBudget;
use super::standings::Standings;
use super::{Drafting, Planner, context};
use crate::Guesser;

/// The share of the tokens that contests may cost, once a length of context has had its first.
const SHARE_FOR_CONTESTS: f32 = 0.01;
/// Where the lookup alone promises a sequence this many tokens, it matters little who drafts.
const SURE_LOOKUP: f32 = 3.5;

#[derive(Clone, Debug)]
pub(super) struct Rivalry {
    /// The number of the drafter that the planner's own [`Drafting`] describes.
    leader: usize,
    rival: Drafting,
    pub(super) standings: Standings,
    budget: ProbeBudget,
    /// What each drafter took in the last contest, as a share of the pass.
    time_shares: [f32; 2],
}

impl Planner {
    /// The same, with a second drafter, which is number 1. Each step then starts with
    /// [`choose_drafter`](Self::choose_drafter), and ends with [`judge`](Self::judge).
    pub fn with_rival(self, depth: usize, is_one_pass: bool) -> Self {
        let rivalry = Rivalry {
            leader: 0,
            rival: Drafting::new(depth, is_one_pass),
            standings: Standings::default(),
            budget: ProbeBudget::with_share(SHARE_FOR_CONTESTS),
            time_shares: [0.0; 2],
        };
        Planner { rivalry: Some(rivalry), ..self }
    }

    /// The number of the drafter that has done best at this length of context. At a fixed width it is
    /// the first, so that τ can be reproduced.
    pub fn choose_drafter(&mut self, guessers: &mut [&mut Guesser]) -> usize {
        let Some(rivalry) = &self.rivalry else { return 0 };
        let shared = Vec::from_iter(guessers.iter().map(|guesser| &**guesser));
        let leader = match shared.iter().any(|guesser| guesser.speculation.width.is_some()) {
            true => 0,
            false => rivalry.standings.leader(context(&shared), rivalry.leader),
        };
        self.lead_with(leader);
        guessers.iter_mut().for_each(|guesser| guesser.follow(leader));
        leader
    }

    pub(super) fn lead_with(&mut self, leader: usize) {
        if let Some(rivalry) = self.rivalry.as_mut().filter(|own| own.leader != leader) {
            std::mem::swap(&mut self.drafting, &mut rivalry.rival);
            rivalry.leader = leader;
        }
    }

    pub(super) fn first_drafting(&self) -> &Drafting {
        self.rivalry.as_ref().filter(|own| own.leader == 1).map_or(&self.drafting, |own| &own.rival)
    }

    /// The depths of the leader's draft and the rival's, if a contest is due.
    pub(super) fn contest_depths(&mut self, guessers: &[&Guesser]) -> Option<[usize; 2]> {
        let (market, load) = (self.market(guessers), context(guessers));
        let rivalry = self.rivalry.as_mut()?;
        let deepest = self.drafting.depth.max(rivalry.rival.depth);
        let is_free = |own: &&Guesser| {
            own.speculation.width.is_none() && own.contest.is_none() && own.room > deepest
        };
        let undrafted: f32 = self.step.undrafted.iter().map(|own| own.tokens).sum();
        if !guessers.iter().all(is_free) || undrafted > SURE_LOOKUP * market.sequences {
            return None;
        }
        // The leader's draft is lost too, if the step would have gone without.
        let share = |drafter| rivalry.standings.time_share(load, drafter);
        let forced = if self.step.draft_depth == 0 { share(rivalry.leader) } else { 0.0 };
        let loss = undrafted * (share(1 - rivalry.leader) + forced);
        let is_due = rivalry.standings.is_open(load) || rivalry.budget.pays(loss, undrafted);
        let best_depth = |own: &Drafting| match own.costs.has_been_timed() {
            true => own.best_run(own.depth, &market, market.rate).depth,
            false => own.depth,
        };
        is_due.then(|| [&self.drafting, &rivalry.rival].map(best_depth))
    }

    /// The positions for the other drafter to draft in this step, after the chosen one. Its lattices go
    /// to [`Guesser::offer_rival`]. 0 skips it.
    pub fn rival_depth(&self) -> usize {
        self.step.rival_depth
    }

    pub(super) fn record_contest(&mut self, [leaders, rivals]: [f32; 2], pass_seconds: f32) {
        if let Some(rivalry) = self.rivalry.as_mut().filter(|_| self.step.rival_depth > 0) {
            rivalry.rival.costs.observe(self.step.rival_depth, self.step.sequences, rivals);
            rivalry.time_shares = [leaders, rivals].map(|seconds| seconds / pass_seconds.max(1e-9));
            rivalry.time_shares.rotate_left(rivalry.leader);
        }
    }

    /// Learns from a sequence's contest, if the tokens that it has [advanced](Guesser::advance) by decide it.
    pub fn judge(&mut self, guesser: &mut Guesser) {
        let result = guesser.contest.as_ref().and_then(|contest| contest.result());
        if let Some((rivalry, tokens)) = self.rivalry.as_mut().zip(result) {
            rivalry.standings.record(self.step.context, tokens, rivalry.time_shares);
            guesser.contest = None;
        }
    }
}
