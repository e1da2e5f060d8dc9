//! Finding a memory plan, by running the real passes on a backend that only counts bytes.

use blockdraft_backend::{Backend, Usage};
use blockdraft_draft::Anchor;
use blockdraft_kv::PAGE_LEN;
use blockdraft_models::{Logits, ModelConfig, VisionTower};
use blockdraft_verify::{Planner, Shortlist, Tree};

use crate::error::Result;
use crate::passes::{ALONE, OnBackend, Passes};
use crate::{Capacity, Decoder, MemoryPlan, Overhead, Setup};

/// A rehearsal goes this far, and the cache's growth is extrapolated from there.
const MOST_REHEARSED: usize = 300_000;

/// A model on a backend that counts what it would allocate.
pub struct Rehearsal {
    passes: Box<dyn Passes>,
    workload: Workload,
    /// The tokens that the cache is meant to hold.
    tokens: usize,
    vision_bytes: usize,
}

/// The settings that decide which passes can come, and how many texts are held.
#[derive(Clone, Copy)]
struct Workload {
    lookup: bool,
    parallel: usize,
    checkpoints: usize,
}

impl Rehearsal {
    /// Loads what `setup` names, on backends from `counting` that report their
    /// [`usage`](Backend::usage).
    pub fn new<B: Backend>(setup: &Setup<'_>, counting: impl Fn() -> Result<B>) -> Result<Self> {
        let mut vision_bytes = 0;
        if let Some(tower) = setup.tower {
            // On a backend of its own, whose peak is then that of the largest image.
            let mut backend = counting()?;
            VisionTower::load(
                &mut backend,
                tower,
                &ModelConfig::read(setup.target)?,
                setup.options,
            )?
            .embed_largest_blank(&mut backend)?;
            vision_bytes = backend.usage().map_or(0, |usage| usage.peak);
        }
        let passes = Box::new(OnBackend::load(counting()?, &Setup { tower: None, ..*setup })?);
        let Setup { lookup, checkpoints, .. } = *setup;
        Ok(Rehearsal {
            passes,
            workload: Workload { lookup, parallel: setup.places(), checkpoints },
            tokens: setup.cache_tokens.unwrap_or(setup.wanted_context()?),
            vision_bytes,
        })
    }

    /// Fills the cache as far as the setup asks, and then on for a while if `budget` bytes allow.
    pub fn plan(mut self, overhead: Overhead, budget: usize) -> Result<MemoryPlan> {
        // This far on, the cache grows evenly, and scratch hardly at all.
        let far_enough = self.tokens.max(4096).saturating_mul(2);
        let is_done = |len, held: Usage| {
            let is_full = held.total() + self.vision_bytes + overhead.bytes > budget;
            len >= MOST_REHEARSED || len >= far_enough || (len >= self.tokens && is_full)
        };
        let usage = self.workload.fill(&mut *self.passes, self.tokens, is_done)?;
        Ok(MemoryPlan {
            weights: self.passes.weights(),
            vision: self.vision_bytes,
            overhead,
            usage,
        })
    }
}

impl Workload {
    /// Fills the context a chunk at a time, with one ending at `context`, and runs the passes that take
    /// the most memory at each length. Returns each length with what is held there.
    fn fill(
        self,
        passes: &mut dyn Passes,
        context: usize,
        is_done: impl Fn(usize, Usage) -> bool,
    ) -> Result<Vec<(usize, Usage)>> {
        let mut usage = Vec::new();
        passes.truncate(ALONE, 0);
        loop {
            let start = passes.committed(ALONE).len();
            let most = passes.prefill_rows();
            let end = if start < context { context.min(start + most) } else { start + most };
            passes.append(ALONE, &vec![0; end - start], Logits::Last)?;
            self.leave_copies(passes, start, end)?;
            self.take_widest_steps(passes, start == 0)?;
            let held = passes.usage().unwrap_or_default();
            usage.push((end, held));
            if is_done(end, held) {
                return Ok(usage);
            }
        }
    }

    /// Texts take the most memory when no two share a page of their windows. So every other sequence
    /// is made a copy of the first chunk, and again when the first sequence is a whole window past the
    /// copy before it.
    fn leave_copies(self, passes: &mut dyn Passes, start: usize, end: usize) -> Result<()> {
        let spacing = passes.retained().map(|window| window + passes.prefill_rows() + 2 * PAGE_LEN);
        for other in 1..self.parallel + self.checkpoints {
            let is_due = |spacing| (start..end).contains(&((other - 1) * spacing));
            if start == 0 || spacing.is_some_and(is_due) {
                passes.fork(ALONE, other)?;
            }
        }
        Ok(())
    }

    /// The largest draft, the widest tree of one request, and the widest pass of all together.
    fn take_widest_steps(self, passes: &mut dyn Passes, is_first: bool) -> Result<()> {
        let slots = Vec::from_iter(0..self.parallel);
        let vocab = passes.config().vocab;
        let longest = Shortlist::new(vocab / 2, (0..vocab as u32).rev().take(Shortlist::RECENT));
        for (place, shortlist) in
            [0, 1].into_iter().flat_map(|own| [(own, None), (own, Some(&longest))])
        {
            let anchors = slots.iter().map(|&slot| Anchor::new(slot, 0).with_shortlist(shortlist));
            passes.draft(place, &Vec::from_iter(anchors), Planner::MOST_ROWS - 1)?;
        }
        if self.lookup || passes.draft_depth().is_some() {
            for &slot in if is_first { &slots } else { &slots[..1] } {
                passes.try_tree(&[slot], &Tree::chain(&[0; Planner::MOST_ROWS]))?;
            }
        }
        if self.parallel > 1 {
            let width = Planner::MOST_PASS_ROWS.div_ceil(self.parallel).max(2);
            passes.try_tree(&slots, &Tree::chain(&vec![0; width]))?;
        }
        Ok(())
    }
}

impl Decoder {
    /// Runs what a [`MemoryPlan`] counts on for a context, and returns the bytes that the backend then
    /// holds, if it counts them. For checking plans.
    #[doc(hidden)]
    pub fn rehearse(&mut self, context: usize) -> Result<Option<usize>> {
        let Capacity { parallel, checkpoints, .. } = self.capacity;
        let workload = Workload { lookup: self.lookup, parallel, checkpoints };
        workload.fill(&mut *self.passes, context, |len, _| len >= context)?;
        (0..parallel + checkpoints).for_each(|sequence| self.passes.truncate(sequence, 0));
        Ok(self.passes.usage().map(|usage| usage.total() - usage.rounding))
    }
}
