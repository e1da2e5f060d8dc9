//! The figures of a run. Their fields are the JSON report's.

use anyhow::Result;
use blockdraft_runtime::{Reply, Source, Tokenizer};
use serde::Serialize;

use super::contenders::{Contender, MTP, Way};
use super::scenario::Scenario;
use super::trials::Trial;
use crate::model_args::ModelArgs;

/// Changes if a field of the JSON or the HTML report goes, or changes its meaning.
pub(super) const VERSION: u32 = 1;

#[derive(Serialize)]
pub(super) struct Report {
    pub(super) version: u32,
    /// None if no reply was long enough to time.
    pub(super) advice: Option<Advice>,
    pub(super) model: String,
    pub(super) device: String,
    pub(super) temperature: f32,
    pub(super) seed: u64,
    pub(super) max_tokens: usize,
    /// Whether every reply of ours had the ids of plain decoding, one request at a time.
    pub(super) same_tokens: bool,
    pub(super) contenders: Vec<Overall>,
    pub(super) results: Vec<Figures>,
}

/// The fastest of our own contenders.
#[derive(Serialize)]
pub(super) struct Advice {
    pub(super) contender: String,
    pub(super) against_plain: f64,
    /// For a POSIX shell.
    pub(super) command: String,
}

#[derive(Serialize)]
pub(super) struct Overall {
    pub(super) name: String,
    /// None for a peer.
    pub(super) flags: Option<String>,
    pub(super) memory_bytes: Option<usize>,
    /// The geometric mean over the results.
    pub(super) against_plain: Option<f64>,
}

/// One contender in one scenario.
#[derive(Serialize)]
pub(super) struct Figures {
    pub(super) workload: String,
    pub(super) depth: usize,
    pub(super) concurrency: usize,
    pub(super) contender: String,
    pub(super) trials: usize,
    pub(super) tokens: usize,
    /// In a session, this and the ratios count the time of reading its prompts too.
    pub(super) tokens_per_second: Option<f64>,
    /// The mean time of a whole session.
    pub(super) session_seconds: Option<f64>,
    /// The share of its prompts' tokens that came from the cache.
    pub(super) cached_share: Option<f64>,
    pub(super) against_plain: Option<Ratio>,
    pub(super) against_mtp: Option<Ratio>,
    pub(super) tau: Option<f64>,
    pub(super) mean_width: Option<f64>,
    pub(super) draft_ms: Option<f64>,
    pub(super) verify_ms: Option<f64>,
    pub(super) first_token_ms: f64,
    pub(super) first_token_against_plain: Option<Ratio>,
    /// The share of steps that accepted at least 1, 2, ... drafted tokens.
    pub(super) acceptance_by_position: Vec<f64>,
    pub(super) differing_replies: usize,
    /// The first reply, in runs of one source. The target's own tokens have none.
    #[serde(skip)]
    pub(super) sample: Vec<(String, Option<Source>)>,
}

/// A ratio of totals, with the spread of the ratios in each round.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Ratio {
    pub(super) value: f64,
    pub(super) lowest: f64,
    pub(super) lower_quartile: f64,
    pub(super) median: f64,
    pub(super) upper_quartile: f64,
    pub(super) highest: f64,
}

fn divide(amount: f64, per: f64) -> Option<f64> {
    (per > 0.0).then(|| amount / per)
}

fn pooled(work: &[(f64, f64)]) -> Option<f64> {
    divide(work.iter().map(|work| work.0).sum(), work.iter().map(|work| work.1).sum())
}

impl Ratio {
    /// Each side has an amount, and what it is per, for each round.
    fn of(own: &[(f64, f64)], other: &[(f64, f64)]) -> Option<Ratio> {
        let ratios = own.iter().zip(other).filter_map(|(a, b)| divide(a.0 * b.1, a.1 * b.0));
        let mut ratios = Vec::from_iter(ratios);
        ratios.sort_by(f64::total_cmp);
        let last = ratios.len().checked_sub(1)? as f64;
        let [lowest, lower_quartile, median, upper_quartile, highest] = [0.0, 0.25, 0.5, 0.75, 1.0]
            .map(|share: f64| {
                let place = share * last;
                let (below, above) = (ratios[place as usize], ratios[place.ceil() as usize]);
                below + place.fract() * (above - below)
            });
        let value = divide(pooled(own)?, pooled(other)?)?;
        Some(Ratio { value, lowest, lower_quartile, median, upper_quartile, highest })
    }
}

impl Figures {
    /// `rounds` has a trial for each contender, and plain decoding's is first.
    pub(super) fn of(
        scenario: &Scenario,
        (contenders, index): (&[Contender], usize),
        rounds: &[Vec<Trial>],
        differing_replies: usize,
        tokenizer: &Tokenizer,
    ) -> Result<Figures> {
        let trials = |index: usize| rounds.iter().map(move |round| &round[index]);
        let work_of = |trial: &Trial| match scenario.is_session {
            true => (trial.work().0, trial.session_time()),
            false => trial.work(),
        };
        let work = |index| Vec::from_iter(trials(index).map(work_of));
        let sessions = trials(index).filter(|_| scenario.is_session);
        let sessions = Vec::from_iter(sessions.map(|trial| (trial.session_time(), 1.0)));
        let waits = |index| Vec::from_iter(trials(index).map(|trial| (trial.first_token(), 1.0)));
        let replies = || trials(index).flat_map(Trial::replies);
        let read = replies().map(|own| (own.cached as f64, (own.cached + own.prefilled) as f64));
        let steps = trials(index).map(Trial::steps).sum::<usize>() as f64;
        let per_step =
            |amount: fn(&Reply) -> f64| divide(replies().map(amount).reduce(|a, b| a + b)?, steps);

        let accepted = || replies().flat_map(|reply| &reply.trace).map(|step| step.accepted);
        let reached =
            |position| accepted().filter(|&count| count >= position).count() as f64 / steps;
        let tokens: f64 = work(index).iter().map(|work| work.0).sum();
        let mtp = contenders.iter().position(|contender| contender.name == MTP);
        Ok(Figures {
            workload: scenario.workload.clone(),
            depth: scenario.depth,
            concurrency: scenario.concurrency,
            contender: contenders[index].name.clone(),
            trials: rounds.len(),
            tokens: tokens as usize,
            tokens_per_second: pooled(&work(index)),
            session_seconds: pooled(&sessions),
            cached_share: pooled(&Vec::from_iter(read)).filter(|_| scenario.is_session),
            against_plain: Ratio::of(&work(index), &work(0)),
            against_mtp: mtp.and_then(|mtp| Ratio::of(&work(index), &work(mtp))),
            tau: divide(tokens, steps).filter(|_| trials(index).any(Trial::tells_steps)),
            mean_width: per_step(|reply| reply.rows as f64),
            draft_ms: per_step(|reply| 1e3 * reply.draft_time.as_secs_f64()),
            verify_ms: per_step(|reply| 1e3 * reply.verify_time.as_secs_f64()),
            first_token_ms: 1e3 * pooled(&waits(index)).unwrap_or(0.0),
            first_token_against_plain: Ratio::of(&waits(index), &waits(0)),
            acceptance_by_position: (1..=accepted().max().unwrap_or(0)).map(reached).collect(),
            differing_replies,
            sample: replies().next().map_or(Ok(Vec::new()), |reply| sample(reply, tokenizer))?,
        })
    }

    /// The workload, with its depth and concurrency if they are not the usual.
    pub(super) fn scenario(&self) -> String {
        let depth = (self.depth > 0).then(|| format!(", after {} tokens", self.depth));
        let concurrency = (self.concurrency > 1).then(|| format!(", {} at once", self.concurrency));
        self.workload.clone() + &String::from_iter(depth.into_iter().chain(concurrency))
    }
}

fn sample(reply: &Reply, tokenizer: &Tokenizer) -> Result<Vec<(String, Option<Source>)>> {
    let steps =
        reply.trace.iter().flat_map(|step| step.sources.iter().copied().map(Some).chain([None]));
    let (mut stream, mut runs) = (tokenizer.stream(&[])?, Vec::<(String, _)>::new());
    for (&token, source) in reply.tokens.iter().zip([None].into_iter().chain(steps)) {
        match (runs.last_mut(), stream.push(token)) {
            (Some((run, own)), text) if *own == source => *run += &text,
            (_, text) => runs.push((text, source)),
        }
    }
    Ok(runs)
}

impl Advice {
    pub(super) fn of(contenders: &[Overall], model: &ModelArgs) -> Option<Advice> {
        let own = contenders
            .iter()
            .filter_map(|own| Some((own.against_plain?, own.flags.as_ref()?, &own.name)));
        let (against_plain, flags, name) = own.max_by(|one, other| one.0.total_cmp(&other.0))?;
        let command = format!("blockdraft serve {} {flags}", model.flags());
        Some(Advice { contender: name.clone(), against_plain, command })
    }
}

impl Overall {
    pub(super) fn of(contender: &Contender, results: &[Figures]) -> Overall {
        let own = results.iter().filter(|figures| figures.contender == contender.name);
        let logs = Vec::from_iter(
            own.filter_map(|figures| Some((figures.against_plain?.value.ln(), 1.0))),
        );
        let setting = if let Way::Own(setting) = &contender.way { Some(setting) } else { None };
        Overall {
            name: contender.name.clone(),
            flags: setting.map(|setting| setting.flags.clone()),
            memory_bytes: setting.map(|setting| setting.bytes),
            against_plain: pooled(&logs).map(f64::exp),
        }
    }
}

#[cfg(test)]
#[test]
fn a_ratio_pools_the_totals_and_spreads_the_rounds() {
    let own = [(10.0, 1.0), (10.0, 2.0), (30.0, 1.0), (0.0, 0.0)];
    let ratio = Ratio::of(&own, &[(10.0, 2.0), (10.0, 2.0), (30.0, 4.0), (0.0, 0.0)]).unwrap();
    assert_eq!((ratio.value, ratio.lowest, ratio.median, ratio.highest), (2.0, 1.0, 2.0, 4.0));
    assert_eq!((ratio.lower_quartile, ratio.upper_quartile), (1.5, 3.0));
    assert!(Ratio::of(&own[3..], &own[3..]).is_none());
}
