//! Which of a layer's experts a card runs in a pass, when the host has them all and the card a few.
//!
//! The card copies experts while the host runs the others, so it takes only as many as end the pass sooner.
//! Times are counted in copies of an expert. They assume a link of 20 GB/s, and a host that reads 50 GB/s
//! and makes 400 billion products a second with 4-bit weights.

use blockdraft_quant::Slots;

/// What the host takes to read an expert.
const READ: f32 = 0.4;
/// The rows that it puts through one in the time of a copy.
const ROWS_PER_COPY: usize = 12;
/// A pass of more rows reads a prompt. Only then is an expert copied for one use, so that a slow link
/// cannot hold up a reply.
const WIDEST_STEP: usize = 32;
/// An expert takes the slot of one that is this many times colder, so that two do not keep trading places.
const MARGIN: f32 = 1.5;

/// The books of one layer's *rooms* on a card. Each holds an expert: the first are slots, which keep it, and
/// the rest hold it for one pass.
#[derive(Clone, Debug)]
pub struct ExpertCache {
    slots: Slots,
    passing: usize,
}

/// The card's part of a pass.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Deal {
    /// The experts to copy first, each with its room.
    pub fetched: Vec<(usize, usize)>,
    /// All that it runs, likewise.
    pub on_card: Vec<(usize, usize)>,
}

impl ExpertCache {
    /// So many `slots`, which hold the first of so many `experts`.
    pub fn new(slots: usize, experts: usize) -> Self {
        let mut books = Slots::new(slots, experts);
        (0..slots).for_each(|slot| books.put(slot, Some(slot)));
        ExpertCache { slots: books, passing: experts.div_ceil(4).min(experts - slots) }
    }

    /// The number of its slots, and of its other rooms.
    pub fn rooms(&self) -> [usize; 2] {
        [self.slots.count(), self.passing]
    }

    /// Empties every slot, as after copies that may have failed.
    pub fn clear(&mut self) {
        (0..self.slots.count()).for_each(|slot| self.slots.put(slot, None));
    }

    /// Deals out a pass of so many `rows`, from each expert that it `uses` with the rows that go through it.
    pub fn deal(&mut self, uses: &[(usize, usize)], rows: usize) -> Deal {
        let (slots, mut deal) = (&mut self.slots, Deal::default());
        slots.note(uses, rows);
        let time_of = |rows: usize| READ.max(rows as f32 / ROWS_PER_COPY as f32);
        let mut absent = Vec::from_iter(uses.iter().filter(|own| slots.slot_of(own.0).is_none()));
        absent.sort_by(|one, other| {
            other.1.cmp(&one.1).then(slots.heat(other.0).total_cmp(&slots.heat(one.0)))
        });
        let mut host_time: f32 = absent.iter().map(|own| time_of(own.1)).sum();
        let mut passing = slots.count()..slots.count() + self.passing;
        for &(expert, own_rows) in absent {
            if (deal.fetched.len() + 1) as f32 > host_time {
                break;
            }
            let fetched = Vec::from_iter(deal.fetched.iter().map(|own| own.0));
            let is_colder = |old| MARGIN * slots.heat(old) < slots.heat(expert);
            let slot =
                slots.coldest(&fetched).filter(|&own| slots.holder(own).is_none_or(is_colder));
            if let Some(slot) = slot {
                let evicted = uses.iter().find(|own| Some(own.0) == slots.holder(slot));
                host_time += evicted.map_or(0.0, |own| time_of(own.1));
                slots.put(slot, Some(expert));
                deal.fetched.push((expert, slot));
            } else if rows > WIDEST_STEP
                && own_rows >= ROWS_PER_COPY
                && let Some(room) = passing.next()
            {
                deal.fetched.push((expert, room));
                deal.on_card.push((expert, room));
            } else {
                continue;
            }
            host_time -= time_of(own_rows);
        }
        deal.on_card.extend(uses.iter().filter_map(|own| Some((own.0, slots.slot_of(own.0)?))));
        deal
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_expert_is_run_from_a_room_that_holds_it() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let experts = rng.usize(1..40);
            let mut cache = ExpertCache::new(rng.usize(..=experts), experts);
            let [slots, passing] = cache.rooms();
            let mut rooms = Vec::from_iter((0..slots).map(Some));
            for _ in 0..30 {
                rooms.truncate(slots);
                rooms.resize(slots + passing, None);
                let rows = [1, 8, 200][rng.usize(..3)];
                let mut uses = Vec::from_iter((0..experts).map(|own| (own, rng.usize(..=rows))));
                uses.retain(|own| own.1 > 0);
                let deal = cache.deal(&uses, rows);
                deal.fetched.iter().for_each(|&(expert, room)| rooms[room] = Some(expert));
                assert!(deal.on_card.iter().all(|&(expert, room)| rooms[room] == Some(expert)));
                assert!(deal.fetched.iter().all(|own| deal.on_card.contains(own)), "{deal:?}");
            }
        }
    }

    #[test]
    fn the_experts_that_are_used_most_move_to_the_card() {
        let mut cache = ExpertCache::new(4, 16);
        let mut step = |first: usize| cache.deal(&[0, 1, 2, 3].map(|own| (first + own, 8)), 8);
        for first in [12, 4] {
            assert!(step(first).on_card.len() < 4);
            let last = (0..100).map(|_| step(first)).last().unwrap();
            assert!(last.on_card.len() >= 3 && last.fetched.is_empty(), "{last:?}");
        }
    }

    #[test]
    fn a_lone_expert_is_copied_for_a_prompt_and_never_for_a_step() {
        let mut cache = ExpertCache::new(0, 1);
        let fetched = [1, 16, 32, 33, 512].map(|rows| cache.deal(&[(0, rows)], rows).fetched.len());
        assert_eq!(fetched, [0, 0, 0, 1, 1]);
    }
}
