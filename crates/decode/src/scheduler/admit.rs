//! Who runs: requests start in order while there are pages, and the latest gives way when they run out.
//! Those that were submitted together take turns with the rest, as if they were one.

use blockdraft_kv::{Hit, PAGE_LEN};

use super::Scheduler;
use super::job::Job;
use super::stored::Restore;
use crate::error::Result;

/// A shared start that is shorter than this is worth neither a wait nor a checkpoint.
pub(super) const WORTH_SHARING: usize = 64;

/// The number of different pages in some sequences.
pub(super) fn distinct<'a>(sequences: impl Iterator<Item = &'a [u32]>) -> usize {
    let mut is_counted = Vec::new();
    let mut count = 0;
    for &page in sequences.flatten() {
        is_counted.resize(is_counted.len().max(page as usize + 1), false);
        count += usize::from(!std::mem::replace(&mut is_counted[page as usize], true));
    }
    count
}

impl<'a> Scheduler<'a> {
    pub(super) fn admit(&mut self) -> Result<()> {
        self.share_places();
        let mut next = 0;
        while self.running.len() < self.capacity.parallel
            && let Some(job) = self.waiting.get(next)
        {
            let hit = self.find(job);
            if let Some((reader, shared)) = self.reader_of(job, hit) {
                if self.leaves_checkpoints() && !self.running[reader].marks.contains(&shared) {
                    self.running[reader].marks.push(shared);
                }
                next += 1;
            } else if self.running.is_empty() || self.has_pages_for(job, hit) {
                let group = job.group;
                self.start(next, hit)?;
                // The rest of its group goes to the back of the queue, so that groups take turns.
                next -= self.waiting.range(..next).filter(|job| job.group == group).count();
                self.waiting.make_contiguous().sort_by_key(|job| job.group == group);
            } else {
                break;
            }
        }
        Ok(())
    }

    fn find(&self, job: &Job<'_>) -> Hit {
        self.cache.find(&*self.decoder.passes, job.context())
    }

    /// If every place is taken, the group that has the most gives one to a group that has none.
    fn share_places(&mut self) {
        if self.running.len() < self.capacity.parallel || self.waiting.is_empty() {
            return;
        }
        let places =
            |job: &Job<'_>| self.running.iter().filter(|own| own.group == job.group).count();
        let latest = (0..self.running.len()).max_by_key(|&index| places(&self.running[index]));
        let Some(giver) = latest.filter(|&index| places(&self.running[index]) > 1) else { return };
        let can_start = |job| places(job) == 0 && self.reader_of(job, self.find(job)).is_none();
        if let Some(taker) = self.waiting.iter().position(can_start) {
            self.waiting.make_contiguous()[..=taker].rotate_right(1);
            let job = self.set_aside(giver);
            self.waiting.insert(1, job);
        }
    }

    /// A running request that is about to read much of this one's prompt, and the length that they
    /// share. The job waits for it, so that the shared start is read once.
    fn reader_of(&self, job: &Job<'_>, hit: Hit) -> Option<(usize, usize)> {
        let passes = &*self.decoder.passes;
        let mut readers =
            self.running.iter().enumerate().filter(|(_, other)| other.unread(passes) > 0);
        readers.find_map(|(index, other)| {
            let shared = job.context().shared_len(other.text());
            // Waiting must gain enough over the cache's best. If that best is the reader's own text so
            // far, it does not count, or the job would start as soon as the reader was nearly done.
            let known = if hit.sequence == other.sequence { 0 } else { hit.len };
            let is_unread = shared > passes.committed(other.sequence).len();
            (is_unread && shared >= known + WORTH_SHARING).then_some((index, shared))
        })
    }

    /// Whether it would fit if the prefix cache gave up everything, with a page to spare for each request.
    fn has_pages_for(&self, job: &Job<'_>, hit: Hit) -> bool {
        let passes = &*self.decoder.passes;
        let shared = &passes.pages(hit.sequence)[..hit.len / PAGE_LEN];
        let held = self.running.iter().map(|job| passes.pages(job.sequence)).chain([shared]);
        let needed = distinct(held) + self.pages_owed() + job.pages() + 1 - shared.len();
        needed + self.running.len() <= self.page_limit()
    }

    fn start(&mut self, index: usize, hit: Hit) -> Result<()> {
        // Its marked checkpoints are renewed twice: first so that `resume` does not overwrite them, and
        // then because `resume` may have made one.
        self.waiting[index].keep_marked(&mut self.cache, &*self.decoder.passes);
        let sequence = self.cache.resume(&mut *self.decoder.passes, hit)?;
        let mut job = self.waiting.remove(index).expect("it was found there");
        job.sequence = sequence;
        job.restore = Restore::Due;
        job.keep_marked(&mut self.cache, &*self.decoder.passes);
        self.decoder.passes.assign(sequence, job.scope, job.images.clone(), job.grids.clone());
        // A cached text shares more with this one than the cache could go back to. A later request
        // may well share the same, so this one leaves a checkpoint where the two part.
        if self.leaves_checkpoints() && hit.shared >= hit.len + WORTH_SHARING {
            job.marks.push(hit.shared);
        }
        let reply = &mut job.writer.reply;
        if reply.prefilled == 0 {
            reply.cached = hit.len;
            reply.queue_time = job.arrival.elapsed();
        }
        self.running.push(job);
        Ok(())
    }

    /// The pages that running requests may take before their next steps end.
    fn pages_owed(&self) -> usize {
        let held = |job: &Job<'_>| self.decoder.passes.pages(job.sequence).len();
        // A last page that is shared must be copied.
        self.running.iter().map(|job| 1 + job.pages().saturating_sub(held(job))).sum()
    }

    /// Shrinks the prefix cache, and then sets requests aside, until the rest have their pages.
    pub(super) fn make_room(&mut self) {
        loop {
            let needed = self.decoder.passes.pages_in_use() + self.pages_owed();
            let lacking = needed.saturating_sub(self.page_limit());
            if lacking == 0 {
                return;
            }
            if !self.cache.evict(&mut *self.decoder.passes, lacking * PAGE_LEN) {
                // A lone request always fits.
                if self.running.len() <= 1 {
                    return;
                }
                let job = self.set_aside(self.running.len() - 1);
                self.waiting.push_front(job);
            }
        }
    }

    /// It leaves its text in the cache, and will read again only what is evicted.
    fn set_aside(&mut self, index: usize) -> Job<'a> {
        let mut job = self.running.remove(index);
        self.cache.release(&mut *self.decoder.passes, job.sequence);
        job.embedded.clear();
        job.restore = Restore::Done;
        self.preemptions += 1;
        job
    }
}
