//! Finding a memory plan, by running the real passes on a backend that only counts bytes.

use blockdraft_backend::{Backend, Usage};
use blockdraft_draft::Anchor;
use blockdraft_kv::PAGE_LEN;
use blockdraft_models::{Logits, ModelConfig, Site, VisionTower};
use blockdraft_verify::{Planner, Shortlist, Tree};

use crate::error::Result;
use crate::memory_plan::WeightBytes;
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
        let vision_bytes = vision_bytes(setup, &counting)?;
        Self::with_vision(counting()?, setup, vision_bytes)
    }

    /// The same, for a tower that has been rehearsed already.
    pub(crate) fn with_vision<B: Backend>(
        backend: B,
        setup: &Setup<'_>,
        vision_bytes: usize,
    ) -> Result<Self> {
        let passes = Box::new(OnBackend::load(backend, &Setup { tower: None, ..*setup })?);
        let Setup { lookup, checkpoints, .. } = *setup;
        Ok(Rehearsal {
            passes,
            workload: Workload { lookup, parallel: setup.places(), checkpoints },
            tokens: setup.cache_tokens.unwrap_or(setup.wanted_context()?),
            vision_bytes,
        })
    }

    /// Fills the cache as far as the setup asks, and then on for a while if `budget` bytes allow.
    pub fn plan(self, overhead: Overhead, budget: usize) -> Result<MemoryPlan> {
        Ok(self.plan_each(&[(budget, overhead)])?.remove(0))
    }

    /// The same with a budget and a plan for each device, the home first.
    pub(crate) fn plan_each(mut self, budgets: &[(usize, Overhead)]) -> Result<Vec<MemoryPlan>> {
        let away = self.passes.placement().sites().map(|site| {
            let target = site.usage().map_or(0, |usage| usage.weights);
            (WeightBytes { target, row: site.row_bytes(), ..WeightBytes::default() }, 0)
        });
        let loaded = [(self.passes.weights(), self.vision_bytes)].into_iter().chain(away);
        let mut plans =
            Vec::from_iter(loaded.zip(budgets).map(|((weights, vision), &(_, overhead))| {
                MemoryPlan { weights, vision, overhead, usage: Vec::new() }
            }));
        // Cards hold some of the host's memory only if the host is the last device.
        let held_on_host = |held: &[Usage]| held.iter().map(|usage| usage.host).sum::<usize>();
        let lent = held_on_host(&Vec::from_iter(held_by_each(&*self.passes).into_iter().flatten()));
        let (lent_row, last) = (plans[0].weights.lent_row, plans.len() - 1);
        plans[last].weights.target += lent;
        plans[last].weights.row += lent_row;
        // This far on, the cache grows evenly, and scratch hardly at all.
        let far_enough = self.tokens.max(4096).saturating_mul(2);
        self.workload.fill(&mut *self.passes, self.tokens, |len, mut held| {
            held[last].scratch += held_on_host(&held) - lent;
            plans.iter_mut().zip(held).for_each(|(plan, held)| plan.usage.push((len, held)));
            let is_full =
                plans.iter().zip(budgets).any(|(plan, own)| plan.total_bytes(len) > own.0);
            len >= MOST_REHEARSED || len >= far_enough || (len >= self.tokens && is_full)
        })?;
        Ok(plans)
    }
}

/// The most that a setup's tower takes. It runs on a backend of its own, whose peak is then that of the
/// largest image.
pub(crate) fn vision_bytes<B: Backend>(
    setup: &Setup<'_>,
    counting: &dyn Fn() -> Result<B>,
) -> Result<usize> {
    let Some(tower) = setup.tower else { return Ok(0) };
    let (mut backend, target) = (counting()?, ModelConfig::read(setup.target)?);
    VisionTower::load(&mut backend, tower, &target, setup.options)?
        .embed_largest_blank(&mut backend)?;
    Ok(backend.usage().map_or(0, |usage| usage.peak))
}

/// What each device holds, the home first. One that keeps no count has None.
fn held_by_each(passes: &dyn Passes) -> Vec<Option<Usage>> {
    [passes.usage()].into_iter().chain(passes.placement().sites().map(Site::usage)).collect()
}

impl Workload {
    /// Fills the context a chunk at a time, with one ending at `context`, and runs the passes that take
    /// the most memory at each length. `is_done` hears each length, and what each device holds there.
    fn fill(
        self,
        passes: &mut dyn Passes,
        context: usize,
        mut is_done: impl FnMut(usize, Vec<Usage>) -> bool,
    ) -> Result<()> {
        passes.truncate(ALONE, 0);
        loop {
            let start = passes.committed(ALONE).len();
            let most = passes.prefill_rows();
            let end = if start < context { context.min(start + most) } else { start + most };
            passes.append(ALONE, &vec![0; end - start], Logits::Last)?;
            self.leave_copies(passes, start, end)?;
            self.take_widest_steps(passes, start == 0)?;
            if is_done(
                end,
                held_by_each(passes).into_iter().map(Option::unwrap_or_default).collect(),
            ) {
                return Ok(());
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
    /// Runs what a [`MemoryPlan`] counts on for a context, and returns the bytes that each device then
    /// holds, if it counts them. For checking plans.
    #[doc(hidden)]
    pub fn rehearse(&mut self, context: usize) -> Result<Vec<Option<usize>>> {
        let Capacity { parallel, checkpoints, .. } = self.capacity;
        let workload = Workload { lookup: self.lookup, parallel, checkpoints };
        workload.fill(&mut *self.passes, context, |len, _| len >= context)?;
        (0..parallel + checkpoints).for_each(|sequence| self.passes.truncate(sequence, 0));
        let held = held_by_each(&*self.passes).into_iter();
        Ok(held.map(|own| own.map(|usage| usage.total() - usage.rounding)).collect())
    }
}
