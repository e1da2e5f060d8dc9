//! Reading prompts, one pass at a time.

use std::time::Instant;

use blockdraft_models::Logits;
use blockdraft_verify::Tree;

use super::job::{Job, walk};
use super::{Observer, Rows, Scheduler, images};
use crate::error::Result;
use crate::passes::{Chunk, Passes};

impl Scheduler<'_> {
    /// Runs one pass over prompts, and returns whether there were any. The shortest go first, so that
    /// a long one holds nobody up.
    pub(super) fn prefill(&mut self) -> Result<bool> {
        let passes = &mut *self.decoder.passes;
        let started = Instant::now();
        let (mut reading, decoding): (Vec<_>, Vec<_>) =
            self.running.iter_mut().partition(|job| job.unread(passes) > 0);
        reading.retain(|job| !job.restore.is_reading());
        if reading.is_empty() {
            return Ok(false);
        }
        reading.sort_by_key(|job| job.unread(passes));
        let done: usize = reading.iter().map(|job| job.writer.reply.prefilled).sum();
        let all = done + reading.iter().map(|job| job.unread(passes)).sum::<usize>();
        (self.decoder.on_prefill)(done, all);

        let launched = passes.kernel_launches();
        images::embed(passes, &mut reading)?;
        reading.retain(|job| job.readable(passes) > 0);
        let chunks = cut_chunks(passes, &reading);
        reading.truncate(chunks.len());
        if !chunks.is_empty() {
            run(passes, &mut reading, &chunks, self.observer.as_deref_mut())?;
        }
        let rows: usize = chunks.iter().map(|chunk| chunk.chain.width()).sum();
        (self.decoder.on_prefill)(done + rows, all);

        for (job, chunk) in reading.into_iter().zip(chunks) {
            let read = passes.committed(job.sequence).len();
            job.embedded.retain(|&(index, _)| job.images[index].positions.end > read);
            if job.marks.contains(&read) {
                job.save(&mut self.cache, passes)?;
            }
            let reply = &mut job.writer.reply;
            reply.prefilled += chunk.chain.width();
            reply.kernel_launches += passes.kernel_launches() - launched;
            if ends_prompt(&chunk) {
                reply.prefill_time = job.arrival.elapsed().saturating_sub(reply.queue_time);
                let indexing = Instant::now();
                job.start_guessing(&self.decoder.planner, &self.decoder.intake.tokenizer);
                job.writer.reply.decode_time = indexing.elapsed();
                job.writer.end_pass();
            } else if job.writer.reply.tokens.is_empty() {
                job.writer.listener.on_prompt(read, job.tokens.len());
            }
        }
        for job in decoding.into_iter().filter(|_| !self.reads_first) {
            job.writer.reply.decode_time += started.elapsed();
        }
        Ok(true)
    }
}

/// Shares a pass's rows among the first of `jobs`. A chunk ends where a checkpoint is due.
fn cut_chunks(passes: &dyn Passes, jobs: &[&mut Job<'_>]) -> Vec<Chunk> {
    let mut rows = passes.prefill_rows();
    let cut = |job: &&mut Job<'_>| {
        let start = passes.committed(job.sequence).len();
        let marks = job.marks.iter().copied().filter(|&mark| mark > start);
        let end = marks.fold(start + job.readable(passes).min(rows), usize::min);
        rows -= end - start;
        (end > start).then(|| Chunk {
            sequence: job.sequence,
            chain: Tree::chain(&job.tokens[start..end]),
            logits: if end == job.tokens.len() { Logits::Last } else { Logits::None },
        })
    };
    jobs.iter().map_while(cut).collect()
}

/// Such a chunk yields the reply's first token.
fn ends_prompt(chunk: &Chunk) -> bool {
    chunk.logits == Logits::Last
}

fn run(
    passes: &mut dyn Passes,
    jobs: &mut [&mut Job<'_>],
    chunks: &[Chunk],
    observer: Option<&mut (dyn Observer + '_)>,
) -> Result<()> {
    let starts = Vec::from_iter(chunks.iter().map(|own| passes.committed(own.sequence).len()));
    let positions = |index: usize| starts[index]..starts[index] + chunks[index].chain.width();
    passes.forward_chunks(chunks, |index| images::rows(jobs[index], &positions(index)))?;
    if let Some(observer) = observer {
        let parts = jobs.iter().zip(chunks).zip(&starts).map(|((job, chunk), &start)| Rows {
            submission: job.group,
            before: &job.tokens[..start],
            tokens: chunk.chain.tokens(),
            yields_token: ends_prompt(chunk),
        });
        observer.after_forward(passes, &Vec::from_iter(parts))?;
    }

    let ending = jobs.iter_mut().zip(chunks).filter(|(_, chunk)| ends_prompt(chunk));
    let mut ending = Vec::from_iter(ending.map(|(job, _)| &mut **job));
    let roots =
        Vec::from_iter(ending.iter().map(|job| Tree::new(job.tokens[job.tokens.len() - 1])));
    if !ending.is_empty() {
        let walks = walk(passes, &mut ending, &Vec::from_iter(&roots))?;
        for (row, job) in ending.into_iter().enumerate() {
            job.follow(passes, (&roots[row], &[]), row, &walks[row])?;
        }
    }
    passes.keep_chunks(chunks)
}
