//! One step: draft, plan, verify and commit, for all the requests that have read their prompts.

use std::time::{Duration, Instant};

use blockdraft_draft::Anchor;
use blockdraft_verify::{Draft, Guesser, Lattice, Timing};

use super::job::{Job, walk};
use super::{Observer, Rows, Scheduler};
use crate::error::Result;
use crate::{Decoder, StepRecord};

fn guessers<'a>(jobs: &'a [&mut Job<'_>]) -> Vec<&'a Guesser> {
    jobs.iter().flat_map(|job| &job.guesser).collect()
}

fn guessers_mut<'a>(jobs: &'a mut [&mut Job<'_>]) -> Vec<&'a mut Guesser> {
    jobs.iter_mut().flat_map(|job| &mut job.guesser).collect()
}

impl Scheduler<'_> {
    pub(super) fn step(&mut self) -> Result<Vec<StepRecord>> {
        let decoding = self.running.iter_mut().filter(|job| job.unread(&*self.decoder.passes) == 0);
        match &mut Vec::from_iter(decoding)[..] {
            [] => Ok(Vec::new()),
            jobs => self.decoder.step(jobs, self.observer.as_deref_mut()),
        }
    }
}

impl Decoder {
    fn step(
        &mut self,
        jobs: &mut [&mut Job<'_>],
        observer: Option<&mut (dyn Observer + '_)>,
    ) -> Result<Vec<StepRecord>> {
        let started = Instant::now();
        let launched = self.passes.kernel_launches();
        jobs.iter_mut().for_each(|job| job.constrain_guesses());
        let mut timing = self.draft(jobs)?;
        let drafts = self.planner.plan(&guessers(jobs));

        let passes = &mut *self.passes;
        let verifying = Instant::now();
        let trees = Vec::from_iter(drafts.iter().map(|draft| &draft.tree));
        let sequences = Vec::from_iter(jobs.iter().map(|job| job.sequence));
        passes.forward_trees(&sequences, &trees)?;
        if let Some(observer) = observer {
            let parts = jobs.iter().zip(&trees).map(|(job, tree)| Rows {
                submission: job.group,
                before: job.context().tokens,
                tokens: tree.tokens(),
                yields_token: true,
            });
            observer.after_forward(passes, &Vec::from_iter(parts))?;
        }
        let walks = walk(passes, jobs, &trees)?;
        let verify_time = verifying.elapsed();

        let writing = Instant::now();
        let mut paths = Vec::new();
        let mut first_row = 0;
        for ((job, Draft { tree, sources, .. }), walked) in jobs.iter_mut().zip(&drafts).zip(&walks)
        {
            paths.push(job.follow(passes, (tree, sources), first_row, walked)?);
            first_row += tree.width();
        }
        // A reader or a grammar costs the same for each token, so it is no part of a pass's cost.
        let write_time = writing.elapsed();

        let kept = sequences.iter().zip(trees).zip(&paths);
        let kept = kept.map(|((&sequence, tree), path)| (sequence, tree, &path[..]));
        passes.commit(&Vec::from_iter(kept))?;
        for (job, path) in jobs.iter_mut().zip(&paths) {
            job.advance_guesses(path.len());
        }
        let time = started.elapsed();
        timing.verify = time.saturating_sub(timing.draft + timing.rival_draft + write_time);
        self.planner.record(timing);
        guessers_mut(jobs).into_iter().for_each(|guesser| self.planner.judge(guesser));

        let draft_time = match self.speculates() {
            true => time.saturating_sub(verify_time + write_time),
            false => Duration::ZERO,
        };
        let records =
            drafts.into_iter().zip(paths).map(|(Draft { tree, sources, .. }, path)| StepRecord {
                tree,
                accepted: path.len() - 1,
                sources: path[1..].iter().map(|node| sources[node - 1]).collect(),
                time,
                draft_time,
                verify_time,
            });
        let records = Vec::from_iter(records);
        for (job, record) in jobs.iter_mut().zip(&records) {
            // After the planner's timing, since it is no part of a pass's cost.
            let noticing = Instant::now();
            job.notice_escapes(&self.intake.tokenizer);
            let reply = &mut job.writer.reply;
            reply.steps += 1;
            reply.rows += record.tree.width();
            reply.decode_time += time + noticing.elapsed();
            reply.draft_time += draft_time;
            reply.verify_time += verify_time;
            reply.kernel_launches += self.passes.kernel_launches() - launched;
            reply.trace.extend(job.is_traced.then(|| record.clone()));
            job.writer.end_pass();
        }
        Ok(records)
    }

    /// Offers each sequence a lattice, if the planner wants a draft, and a rival's if it wants that too.
    fn draft(&mut self, jobs: &mut [&mut Job<'_>]) -> Result<Timing> {
        let leader = self.planner.choose_drafter(&mut guessers_mut(jobs));
        let depth = self.planner.draft_depth(&guessers(jobs));
        let (rival_depth, mut timing) = (self.planner.rival_depth(), Timing::default());
        // A card records the work between two waits as a graph, to replay it. With no draft to end it,
        // the last commit would be recorded with the next pass, once for every pair of widths. In a
        // contest, it would count against one drafter.
        if (depth == 0 && self.speculates()) || rival_depth > 0 {
            self.passes.finish()?;
        }
        if depth > 0 {
            let started = Instant::now();
            let lattices = self.lattices(leader, jobs, depth)?;
            guessers_mut(jobs)
                .into_iter()
                .zip(lattices)
                .for_each(|(own, lattice)| own.offer(lattice));
            jobs.iter_mut().for_each(|job| job.constrain_guesses());
            timing.draft = started.elapsed();
        }
        if rival_depth > 0 {
            let started = Instant::now();
            let lattices = self.lattices(1 - leader, jobs, rival_depth)?;
            let offers = guessers_mut(jobs).into_iter().zip(lattices);
            offers.for_each(|(own, lattice)| own.offer_rival(lattice));
            timing.rival_draft = started.elapsed();
        }
        Ok(timing)
    }

    fn lattices(
        &mut self,
        place: usize,
        jobs: &[&mut Job<'_>],
        depth: usize,
    ) -> Result<Vec<Lattice>> {
        let (guessers, head_cost) = (guessers(jobs), self.passes.head_cost(place));
        let shortlists =
            Vec::from_iter(guessers.iter().map(|guesser| guesser.shortlist(head_cost)));
        let anchors =
            jobs.iter().zip(guessers).zip(&shortlists).map(|((job, guesser), shortlist)| {
                Anchor::new(job.sequence, guesser.anchor())
                    .with_images(&job.grids)
                    .with_sampler(&job.sampler)
                    .with_shortlist(shortlist.as_ref())
            });
        self.passes.draft(place, &Vec::from_iter(anchors), depth)
    }
}
