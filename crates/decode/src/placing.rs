//! Choosing how to split a model over some cards and the host.
//!
//! A card reads its memory many times as fast as the host does, so the best split leaves the fewest bytes
//! of a pass to the host. Routed experts go there first, since a row reads few of them.

use blockdraft_backend::Backend;
use blockdraft_models::{ModelConfig, Placement, Site, Split};

use crate::error::Result;
use crate::rehearsal::vision_bytes;
use crate::{MemoryPlan, Overhead, Rehearsal, Setup};

/// Some cards and then the host, as a plan sees them.
pub struct Devices<'a, B> {
    /// The bytes that each may use, and those of them that no backend counts.
    pub budgets: Vec<(usize, Overhead)>,
    /// Makes a backend that counts what a card would allocate.
    pub card: &'a dyn Fn() -> Result<B>,
    /// The same for the host.
    pub host: &'a dyn Fn() -> Site,
}

/// A split that fits.
pub struct Placed {
    /// Who has what.
    pub split: Split,
    /// For each device that it uses: its number in the split, and its plan.
    pub plans: Vec<(usize, MemoryPlan)>,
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
        let vision = vision_bytes(setup, self.card)?;
        let setup = Setup { context: Some(tokens), cache_tokens: Some(tokens), ..*setup };
        let plan = |split: &Split, is_final: bool| -> Result<Vec<_>> {
            let is_card = |device| device + 1 < self.budgets.len();
            let open = |device| {
                if is_card(device) { (self.card)().map(Site::new) } else { Ok((self.host)()) }
            };
            let placement = Placement::new(split, open)?;
            let placed = Setup { placement: Some(&placement), ..setup };
            let used = Vec::from_iter((0..self.budgets.len()).filter(|&own| split.uses(own)));
            // With no budget a rehearsal stops at the tokens that it was asked for.
            let budgets = used.iter().map(|&own| self.budgets[own]);
            let budgets =
                Vec::from_iter(budgets.map(|(bytes, own)| (bytes * usize::from(is_final), own)));
            let plans =
                Rehearsal::with_vision((self.card)()?, &placed, vision)?.plan_each(&budgets)?;
            Ok(used.into_iter().zip(plans).collect())
        };
        let has_room = |(device, plan): &(usize, MemoryPlan)| {
            plan.total_bytes(tokens) <= self.budgets[*device].0
        };
        let fits = |split: &Split, device: usize| {
            Ok(plan(split, false)?.iter().filter(|own| own.0 == device).all(has_room))
        };

        let search = Search { layers: config.layers, cards: self.budgets.len() - 1, fits };
        let split = match search.fill(0, false)? {
            None if may_use_host => search.spill(config.expert_weights()[0] > 0)?,
            on_cards => on_cards,
        };
        let Some(split) = split else { return Ok(None) };
        let plans = plan(&split, true)?;
        Ok(plans.iter().all(has_room).then_some(Placed { split, plans }))
    }
}

struct Search<F> {
    layers: usize,
    cards: usize,
    /// Whether a device has room for its part of a split.
    fits: F,
}

impl<F: Fn(&Split, usize) -> Result<bool>> Search<F> {
    /// The host takes the experts of as few layers as will do, and whole layers only after all of those.
    fn spill(&self, has_experts: bool) -> Result<Option<Split>> {
        if !has_experts || self.fill(self.layers, false)?.is_none() {
            return self.fill(if has_experts { self.layers } else { 0 }, true);
        }
        let kept = most(self.layers, |kept| Ok(self.fill(self.layers - kept, false)?.is_some()))?;
        self.fill(self.layers - kept.unwrap_or(0), false)
    }

    /// Gives each card in turn as many layers as it has room for, when the model's last `lent` have their
    /// experts on the host. The host gets any that are left, if it `takes_layers`.
    fn fill(&self, lent: usize, takes_layers: bool) -> Result<Option<Split>> {
        let split = |on_cards: &[usize]| {
            let mut layers = on_cards.to_vec();
            let left = self.layers - on_cards.iter().sum::<usize>();
            layers.resize(self.cards, 0);
            layers.push(left);
            Split { layers, lent_experts: lent.saturating_sub(left) }
        };
        let (mut counts, mut left) = (Vec::new(), self.layers);
        for card in 0..self.cards {
            let holds = |count| (self.fits)(&split(&[&counts[..], &[count]].concat()), card);
            let count = match card + 1 == self.cards && !takes_layers {
                true => holds(left)?.then_some(left),
                false => most(left, holds)?,
            };
            let Some(count) = count else { return Ok(None) };
            counts.push(count);
            left -= count;
        }
        Ok(Some(split(&counts)))
    }
}

/// The largest number up to `limit` that `holds`, as all below it then do.
fn most(limit: usize, holds: impl Fn(usize) -> Result<bool>) -> Result<Option<usize>> {
    let (mut found, mut untried) = (None, 0..limit + 1);
    while !untried.is_empty() {
        let middle = untried.start.midpoint(untried.end);
        if holds(middle)? {
            (found, untried.start) = (Some(middle), middle + 1);
        } else {
            untried.end = middle;
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A layer takes 1, its experts 4 more, and the first card 3 besides.
    fn best(rooms: &[usize], has_experts: bool) -> Option<Split> {
        let fits = |split: &Split, card: usize| {
            let lent_from = split.layers_of(rooms.len()).start - split.lent_experts;
            let experts = split.layers_of(card).filter(|&layer| has_experts && layer < lent_from);
            Ok(split.layers[card] + 4 * experts.count() + 3 * usize::from(card == 0) <= rooms[card])
        };
        let search = Search { layers: 10, cards: rooms.len(), fits };
        search.fill(0, false).unwrap().or_else(|| search.spill(has_experts).unwrap())
    }

    #[test]
    fn the_host_gets_as_little_as_will_do_and_experts_first() {
        for (rooms, has_experts, layers, lent_experts) in [
            (&[13][..], false, &[10, 0][..], 0),
            (&[12], false, &[9, 1], 0),
            (&[3], false, &[0, 10], 0),
            (&[7, 0, 20], false, &[4, 0, 6, 0], 0),
            (&[7, 2], false, &[4, 2, 4], 0),
            (&[53], true, &[10, 0], 0),
            (&[52], true, &[10, 0], 1),
            (&[13], true, &[10, 0], 10),
            (&[9], true, &[6, 4], 6),
            (&[18, 15], true, &[3, 7, 0], 5),
        ] {
            let expected = Split { layers: layers.to_vec(), lent_experts };
            assert_eq!(best(rooms, has_experts), Some(expected), "{rooms:?}");
        }
        assert_eq!(best(&[2, 50], false), None);
    }
}
