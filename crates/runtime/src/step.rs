//! The decoding loop: draft, plan, verify and commit, for all running requests at once.

use std::time::{Duration, Instant};

use blockdraft_draft::Anchor;
use blockdraft_verify::{Draft, Guesser, Sampler, Timing};

use crate::error::Result;
use crate::reply::Writer;
use crate::{Engine, Reply, StepRecord};

/// A request that has its first token.
pub(crate) struct Running<'a> {
    pub(crate) sequence: usize,
    pub(crate) writer: Writer<'a>,
    pub(crate) sampler: Sampler,
    pub(crate) guesser: Guesser,
    pub(crate) is_traced: bool,
}

fn guessers<'a>(running: &'a [Running<'_>]) -> Vec<&'a Guesser> {
    running.iter().map(|running| &running.guesser).collect()
}

impl Engine {
    /// Steps until every request has ended, and puts each reply at its sequence's index.
    pub(crate) fn decode(
        &mut self,
        mut running: Vec<Running<'_>>,
        replies: &mut [Reply],
    ) -> Result<()> {
        loop {
            for done in running.extract_if(.., |running| running.writer.finished()) {
                self.planner.retire(done.guesser);
                replies[done.sequence] = done.writer.into_reply();
            }
            if running.is_empty() {
                return Ok(());
            }
            self.step(&mut running)?;
        }
    }

    fn step(&mut self, running: &mut [Running<'_>]) -> Result<()> {
        let (started, launched) = (Instant::now(), self.decoder.kernel_launches());
        let mut timing = Timing::default();
        timing.draft = self.draft(running)?;
        let drafts = self.planner.plan(&guessers(running));

        let (sequences, verifying) =
            (Vec::from_iter(running.iter().map(|r| r.sequence)), Instant::now());
        let trees =
            drafts.iter().zip(&mut *running).map(|(draft, r)| (&draft.tree, &mut r.sampler));
        let walks = self.decoder.verify(&sequences, &mut Vec::from_iter(trees))?;
        let verify_time = verifying.elapsed();

        let writing = Instant::now();
        let paths = Vec::from_iter(running.iter_mut().zip(&walks).map(|(running, steps)| {
            let taken = running.writer.extend(steps.iter().map(|step| step.token));
            Vec::from_iter(steps[..taken].iter().map(|step| step.node))
        }));
        // A slow reader is no part of a pass's cost.
        let write_time = writing.elapsed();

        let kept = sequences.iter().zip(&drafts).zip(&paths);
        let kept = kept.map(|((&sequence, draft), path)| (sequence, &draft.tree, &path[..]));
        self.decoder.commit(&Vec::from_iter(kept))?;
        for (running, steps) in running.iter_mut().zip(&walks) {
            running.guesser.advance(&Vec::from_iter(steps.iter().map(|step| step.token)));
        }
        let time = started.elapsed();
        timing.verify = time.saturating_sub(timing.draft + write_time);
        self.planner.record(timing);

        let draft_time = match self.speculates() {
            true => time.saturating_sub(verify_time + write_time),
            false => Duration::ZERO,
        };
        for ((running, Draft { tree, sources, .. }), path) in
            running.iter_mut().zip(drafts).zip(paths)
        {
            let reply = &mut running.writer.reply;
            reply.steps += 1;
            reply.rows += tree.width();
            reply.decode_time += time;
            reply.draft_time += draft_time;
            reply.verify_time += verify_time;
            reply.kernel_launches += self.decoder.kernel_launches() - launched;
            reply.trace.extend(running.is_traced.then(|| StepRecord {
                tree,
                accepted: path.len() - 1,
                sources: path[1..].iter().map(|node| sources[node - 1]).collect(),
                time,
                draft_time,
                verify_time,
            }));
        }
        Ok(())
    }

    /// Offers each sequence a lattice, if the planner wants a draft. Returns the time that took.
    fn draft(&mut self, running: &mut [Running<'_>]) -> Result<Duration> {
        let (depth, started) = (self.planner.draft_depth(&guessers(running)), Instant::now());
        if depth == 0 {
            // The last commit then has a graph of its own, not one for each pairing with a width.
            if self.speculates() {
                self.decoder.finish()?;
            }
            return Ok(Duration::ZERO);
        }
        let head_cost = self.decoder.head_cost();
        let shortlists = Vec::from_iter(running.iter().map(|r| r.guesser.shortlist(head_cost)));
        let anchors = running.iter().zip(&shortlists).map(|(running, shortlist)| {
            Anchor::new(running.sequence, running.guesser.anchor())
                .with_sampler(&running.sampler)
                .with_shortlist(shortlist.as_ref())
        });
        let lattices = self.decoder.draft(&Vec::from_iter(anchors), depth)?;
        running.iter_mut().zip(lattices).for_each(|(r, lattice)| r.guesser.offer(lattice));
        Ok(started.elapsed())
    }
}
