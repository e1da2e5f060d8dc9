//! The drafters, of which up to two follow the sequences. Those have the *places* 0 and 1.

use blockdraft_backend::Backend;
use blockdraft_draft::{Anchor, Drafter};
use blockdraft_formats::Checkpoint;
use blockdraft_kv::Sequences;
use blockdraft_verify::{Lattice, Planner};

use super::OnBackend;
use crate::DrafterSource;
use crate::error::Result;

pub(crate) trait Drafting {
    /// Returns the new drafter's number.
    fn add_drafter(&mut self, drafter: DrafterSource<'_>, target: &Checkpoint) -> Result<usize>;
    /// Empties the caches too. Returns those that were in use.
    fn use_drafters(&mut self, numbers: Vec<usize>) -> Vec<usize>;
    /// The most positions that the first drafter can draft, if there is one.
    fn draft_depth(&self) -> Option<usize>;
    /// What a drafter's readings of the whole output head cost, as a share of a pass.
    fn head_cost(&self, place: usize) -> f32;
    /// One for this device, model and drafters, which has learned nothing yet.
    fn new_planner(&self) -> Planner;
    /// A lattice for each anchor, or none if no drafter has that place.
    fn draft(&mut self, place: usize, anchors: &[Anchor<'_>], depth: usize)
    -> Result<Vec<Lattice>>;
}

impl<B: Backend> OnBackend<B> {
    pub(super) fn following(&self) -> impl Iterator<Item = &dyn Drafter<B>> {
        self.active.iter().map(|&number| &*self.drafters[number])
    }
}

impl<B: Backend> Drafting for OnBackend<B> {
    fn add_drafter(&mut self, drafter: DrafterSource<'_>, target: &Checkpoint) -> Result<usize> {
        self.drafters.push(drafter.load(&mut self.backend, target, self.options)?);
        Ok(self.drafters.len() - 1)
    }

    fn use_drafters(&mut self, mut numbers: Vec<usize>) -> Vec<usize> {
        assert!(numbers.iter().all(|&own| own < self.drafters.len()), "another engine's drafter");
        numbers.dedup();
        (0..self.sequences.len()).for_each(|sequence| self.truncate(sequence, 0));
        std::mem::replace(&mut self.active, numbers)
    }

    fn draft_depth(&self) -> Option<usize> {
        self.following().next().map(Drafter::depth)
    }

    fn head_cost(&self, place: usize) -> f32 {
        let config = self.model.config();
        let share = (config.vocab * config.hidden) as f32 / self.row_weights as f32;
        // A pass for each position reads the head again, some three times in a usual draft.
        share * if self.following().nth(place).is_none_or(Drafter::is_one_pass) { 1.0 } else { 3.0 }
    }

    fn new_planner(&self) -> Planner {
        // Rows are free only if they are on every device.
        let row_step =
            self.placement.sites().fold(B::ROW_STEP, |step, own| step.min(own.row_step()));
        let mut planner = Planner::new(self.model.config().vocab, row_step);
        let [all, chosen] = self.model.config().expert_weights();
        if chosen > 0 {
            let share = chosen as f32 / self.row_weights as f32;
            planner = planner.with_experts(share, all as f32 / chosen as f32);
        }
        for (drafter, add) in self.following().zip([Planner::with_drafter, Planner::with_rival]) {
            planner = add(planner, drafter.depth(), drafter.is_one_pass());
        }
        planner
    }

    fn draft(
        &mut self,
        place: usize,
        anchors: &[Anchor<'_>],
        depth: usize,
    ) -> Result<Vec<Lattice>> {
        let Some(&number) = self.active.get(place) else { return Ok(Vec::new()) };
        let target = self.model.target_for(place);
        Ok(self.drafters[number].draft(&mut self.backend, &target, anchors, depth)?)
    }
}
