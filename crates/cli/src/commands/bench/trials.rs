//! Running the contenders in turn on the same prompts.

use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use anyhow::{Context, Result};
use blockdraft_runtime::{Engine, Error, Listener, Reply, Request, Scheduler};

use super::contenders::{Contender, Way};
use super::peer::PeerReply;
use super::scenario::{Asked, Scenario};

/// What one contender made of one batch.
pub(super) enum Trial {
    Own(Vec<Reply>),
    Peer(Vec<PeerReply>),
}

pub(super) struct Runner<'a> {
    pub(super) engine: &'a mut Engine,
    pub(super) contenders: &'a [Contender],
}

struct Collector(Sender<Result<Reply, Error>>);

impl Listener for Collector {
    fn on_end(&mut self, reply: Result<Reply, Error>) {
        let _ = self.0.send(reply);
    }
}

/// Answers a session's turns as a server would, each from what the cache holds of those before.
fn answer_in_turn(engine: &mut Engine, turns: Vec<Request>) -> Result<Vec<Reply>, Error> {
    let (intake, (sender, replies)) = (engine.intake().clone(), mpsc::channel());
    let mut scheduler = Scheduler::new(engine);
    for request in turns {
        scheduler.submit(intake.prepare(request)?, Collector(sender.clone()))?;
        while !scheduler.is_idle() {
            scheduler.turn()?;
        }
    }
    replies.try_iter().collect()
}

impl Runner<'_> {
    /// Lets every contender allocate its scratch before it is timed.
    pub(super) fn warm_up(&mut self, asked: &Asked) -> Result<()> {
        let mut asked = asked.clone();
        asked.request.prompt.truncate(256);
        asked.request.max_tokens = Some(16);
        self.contenders.iter().try_for_each(|own| self.run(own, &[&asked], false).map(drop))
    }

    /// A trial for each contender. `turn` says who starts, so that no one always follows the same.
    pub(super) fn round(
        &mut self,
        scenario: &Scenario,
        batch: &[usize],
        turn: usize,
    ) -> Result<Vec<Trial>> {
        let batch = Vec::from_iter(batch.iter().map(|&index| &scenario.prompts[index]));
        let (contenders, first) = (self.contenders, turn % self.contenders.len());
        let order = contenders[first..].iter().chain(&contenders[..first]);
        let mut trials = order
            .map(|own| self.run(own, &batch, scenario.is_session))
            .collect::<Result<Vec<_>>>()?;
        trials.rotate_right(first);
        Ok(trials)
    }

    fn run(&mut self, contender: &Contender, batch: &[&Asked], is_session: bool) -> Result<Trial> {
        let setting = match &contender.way {
            Way::Own(setting) => setting,
            Way::Peer(peer) => {
                let mut replies = Vec::new();
                for together in batch.chunks(if is_session { 1 } else { batch.len() }) {
                    replies.extend(peer.generate(together)?);
                }
                // Its threads may spin for a moment, on the cores that the next contender needs.
                std::thread::sleep(Duration::from_millis(50));
                return Ok(Trial::Peer(replies));
            }
        };
        self.engine.use_rivals(setting.neural, setting.lookup);
        let requests = batch.iter().map(|asked| {
            let mut request = asked.request.clone();
            (request.width, request.shape, request.trace) =
                (setting.width, Some(setting.shape), true);
            request
        });
        let replies = match is_session {
            true => answer_in_turn(self.engine, requests.collect()),
            false => self.engine.generate_batch(&Vec::from_iter(requests)),
        };
        replies.map(Trial::Own).with_context(|| format!("{} failed", contender.name))
    }
}

impl Trial {
    pub(super) fn replies(&self) -> &[Reply] {
        if let Trial::Own(replies) = self { replies } else { &[] }
    }

    /// The tokens after each reply's first, and the seconds that they took together.
    pub(super) fn work(&self) -> (f64, f64) {
        let (tokens, time): (Vec<_>, _) = match self {
            Trial::Own(replies) => (
                replies.iter().map(|reply| reply.tokens.len()).collect(),
                replies.iter().map(|reply| reply.decode_time).max(),
            ),
            Trial::Peer(replies) => {
                let (start, end) =
                    (replies.iter().map(|r| r.first).min(), replies.iter().map(|r| r.last).max());
                (
                    replies.iter().map(|r| r.tokens).collect(),
                    end.zip(start).map(|(end, start)| end - start),
                )
            }
        };
        let tokens: usize = tokens.iter().map(|tokens| tokens.saturating_sub(1)).sum();
        (tokens as f64, time.unwrap_or_default().as_secs_f64())
    }

    /// The seconds of a session, in which its prompts are read too.
    pub(super) fn session_time(&self) -> f64 {
        let time: Duration = match self {
            Trial::Own(replies) => {
                replies.iter().map(|own| own.queue_time + own.prefill_time + own.decode_time).sum()
            }
            Trial::Peer(replies) => replies.iter().map(|reply| reply.last).sum(),
        };
        time.as_secs_f64()
    }

    pub(super) fn tells_steps(&self) -> bool {
        !matches!(self, Trial::Peer(replies) if replies.iter().all(|reply| reply.steps.is_none()))
    }

    /// The passes after each reply's first token. A peer that says nothing took one for each token.
    pub(super) fn steps(&self) -> usize {
        match self {
            Trial::Own(replies) => replies.iter().map(|reply| reply.steps).sum(),
            Trial::Peer(replies) => {
                replies.iter().map(|r| r.steps.unwrap_or(r.tokens.saturating_sub(1))).sum()
            }
        }
    }

    /// The mean seconds from the start of the batch to a reply's first token.
    pub(super) fn first_token(&self) -> f64 {
        let times: Vec<Duration> = match self {
            Trial::Own(replies) => {
                replies.iter().map(|own| own.queue_time + own.prefill_time).collect()
            }
            Trial::Peer(replies) => replies.iter().map(|reply| reply.first).collect(),
        };
        times.iter().sum::<Duration>().as_secs_f64() / times.len() as f64
    }

    /// How many replies are not those of `plain`: by their ids, or a peer's by their text.
    pub(super) fn differing(&self, plain: &[&Reply]) -> usize {
        match self {
            Trial::Own(own) => own.iter().zip(plain).filter(|(a, b)| a.tokens != b.tokens).count(),
            Trial::Peer(own) => {
                own.iter().zip(plain).filter(|(a, b)| a.text.trim() != b.text.trim()).count()
            }
        }
    }
}
