//! Choosing how to split a model over some cards and the host.

mod search;

use std::cell::RefCell;
use std::collections::HashMap;

use blockdraft_backend::Backend;
use blockdraft_models::{ModelConfig, Placement, Site, Split};

use self::search::Search;
use crate::error::Result;
use crate::rehearsal::vision_bytes;
use crate::{MemoryPlan, Overhead, Rehearsal, Setup, Share};

/// A host that reads experts from their file leaves one in this many of its bytes to the system's file cache.
const FILE_CACHE_SHARE: usize = 16;

/// Any cards and then the host, as a plan sees them.
pub struct Devices<'a, B> {
    /// Each card's number and budget.
    pub cards: &'a [(usize, usize)],
    /// The host's budget.
    pub host: usize,
    /// The bytes that no backend counts: on a card, and on the host.
    pub overheads: [Overhead; 2],
    /// Makes a backend that counts what a card would allocate, or with no cards the host.
    pub home: &'a dyn Fn() -> Result<B>,
    /// The same for a host beside cards.
    pub host_site: &'a dyn Fn() -> Site,
}

/// A split that fits.
pub struct Placed {
    /// Who has what.
    pub split: Split,
    /// For each device that it uses.
    pub shares: Vec<Share>,
}

impl<B: Backend> Devices<'_, B> {
    /// The best split that has room for `tokens` of cache, if there is one. Unless it `may_use_host`,
    /// everything must fit on the cards.
    pub fn place(
        &self,
        setup: &Setup<'_>,
        tokens: usize,
        may_use_host: bool,
    ) -> Result<Option<Placed>> {
        let config = ModelConfig::read(setup.target)?;
        let (vision, experts) = (vision_bytes(setup, self.home)?, config.experts());
        let setup = Setup { context: Some(tokens), cache_tokens: Some(tokens), ..*setup };
        let tried = RefCell::new(HashMap::<Split, Vec<_>>::new());
        let spare = |split: &Split, device: usize| {
            let mut tried = tried.borrow_mut();
            if !tried.contains_key(split) {
                tried.insert(split.clone(), self.plans((&setup, vision), split, false)?);
            }
            let plan = tried[split].iter().find(|own| own.0 == device);
            let needed = plan.map_or(0, |(_, plan)| plan.total_bytes(tokens));
            Ok(self.budget_of(device) as i128 - needed as i128)
        };
        let search = Search { layers: config.layers, experts, cards: self.cards.len(), spare };
        let Some(split) = search.best(may_use_host)? else { return Ok(None) };

        let share = |(device, plan): (usize, MemoryPlan)| {
            let card = self.cards.get(device).map(|own| own.0);
            Share {
                card,
                layers: split.layers[device],
                lent_layers: card.map_or(split.lent, |_| 0),
                experts,
                experts_in_memory: card.map_or(split.experts_in_memory, |_| None),
                budget: self.budget_of(device),
                plan,
            }
        };
        let shares =
            Vec::from_iter(self.plans((&setup, vision), &split, true)?.into_iter().map(share));
        let fits = shares.iter().all(|share| share.plan.total_bytes(tokens) <= share.budget);
        Ok(fits.then_some(Placed { split, shares }))
    }

    fn budget_of(&self, device: usize) -> usize {
        self.cards.get(device).map_or(self.host, |own| own.1)
    }

    /// The plan of each device that a split uses, with its number there. Unless it `is_final`, it is right only for
    /// the setup's context.
    fn plans(
        &self,
        (setup, vision): (&Setup<'_>, usize),
        split: &Split,
        is_final: bool,
    ) -> Result<Vec<(usize, MemoryPlan)>> {
        let is_card = |device| device < self.cards.len();
        let used = Vec::from_iter((0..split.layers.len()).filter(|&own| split.uses(own)));
        let open = |&own: &usize| {
            if is_card(own) { (self.home)().map(Site::new) } else { Ok((self.host_site)()) }
        };
        let placement = Placement::new(split, used[1..].iter().map(open).collect::<Result<_>>()?);
        let [on_card, mut on_host] = self.overheads;
        on_host.bytes += split.experts_in_memory.map_or(0, |_| self.host / FILE_CACHE_SHARE);
        // With no budget a rehearsal stops at the tokens that it was asked for.
        let budget = |&own: &usize| {
            (
                self.budget_of(own) * usize::from(is_final),
                if is_card(own) { on_card } else { on_host },
            )
        };
        let placed = Setup { placement: Some(&placement), ..*setup };
        let rehearsal = Rehearsal::with_vision((self.home)()?, &placed, vision)?;
        let plans = rehearsal.plan_each(&Vec::from_iter(used.iter().map(budget)))?;
        Ok(used.into_iter().zip(plans).collect())
    }
}
