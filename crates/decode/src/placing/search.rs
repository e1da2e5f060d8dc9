//! The order in which splits are tried.
//!
//! A card reads its memory many times as fast as the host does, and the host many times as fast as a disk. So the
//! host first takes feed-forwards alone. Their layers' attention and cache stay on the card, which can also read a
//! prompt through them. Whole layers go only after all of those.

use blockdraft_models::Split;

use crate::error::Result;

pub(super) struct Search<F> {
    pub(super) layers: usize,
    /// Those of a layer: 0 in a dense model.
    pub(super) experts: usize,
    pub(super) cards: usize,
    /// The bytes that a device has left under a split, which are negative if it has no room.
    pub(super) spare: F,
}

impl<F: Fn(&Split, usize) -> Result<i128>> Search<F> {
    pub(super) fn best(&self, may_use_host: bool) -> Result<Option<Split>> {
        let (on_cards, spare) = self.fill(0, 0, false)?;
        if self.cards == 0 {
            return self.page(on_cards);
        } else if spare >= 0 || !may_use_host {
            return Ok((spare >= 0).then_some(on_cards));
        }
        // Beyond half of a layer's experts, a cache saves less than lending a further layer costs.
        let Some(cached) = self.spill(self.experts / 2)? else { return Ok(None) };
        let suits_host = |split: &Split| (self.spare)(split, self.cards).map(|spare| spare >= 0);
        if suits_host(&cached)? {
            return Ok(Some(cached));
        }
        // A cache holds copies, so without one the host holds less.
        match self.spill(0)? {
            Some(uncached) if suits_host(&uncached)? => Ok(Some(uncached)),
            _ => self.page(cached),
        }
    }

    /// Lends as few layers as will do, if the cards keep `cached` experts of each. Else it lends all, and they keep
    /// as many as they can.
    fn spill(&self, cached: usize) -> Result<Option<Split>> {
        let all = self.layers;
        let (split, spare) = if self.fill(all, cached, false)?.1 >= 0 {
            let kept = most(all, |kept| Ok(self.fill(all - kept, cached, false)?.1))?;
            self.fill(all - kept.unwrap_or(0), cached, false)?
        } else {
            let cached = most(cached, |cached| Ok(self.fill(all, cached, false)?.1))?;
            self.fill(all, cached.unwrap_or(0), cached.is_none())?
        };
        Ok((spare >= 0).then_some(split))
    }

    /// Gives each card in turn as many layers as it has room for, when the model's last `lent` are lent. The host
    /// gets any that are left, if it `takes_layers`, and else the last card. Also returns the last one's spare bytes.
    fn fill(&self, lent: usize, cached: usize, takes_layers: bool) -> Result<(Split, i128)> {
        let split = |on_cards: &[usize]| {
            let mut layers = on_cards.to_vec();
            let left = self.layers - on_cards.iter().sum::<usize>();
            layers.resize(self.cards, 0);
            layers.push(left);
            let lent = lent.saturating_sub(left);
            Split {
                layers,
                lent,
                cached_experts: if lent > 0 { cached } else { 0 },
                experts_in_memory: None,
            }
        };
        let (mut counts, mut left, mut last_spare) = (Vec::new(), self.layers, 0);
        for card in 0..self.cards {
            let spare = |count| (self.spare)(&split(&[&counts[..], &[count]].concat()), card);
            let takes_rest = card + 1 == self.cards && !takes_layers;
            let count = if takes_rest { left } else { most(left, spare)?.unwrap_or(0) };
            last_spare = spare(count)?;
            if last_spare < 0 {
                break;
            }
            counts.push(count);
            left -= count;
        }
        Ok((split(&counts), last_spare))
    }

    /// Keeps as many of each layer's experts in the host's memory as fit.
    fn page(&self, split: Split) -> Result<Option<Split>> {
        let Some(most_more) = self.experts.checked_sub(2) else { return Ok(None) };
        let with = |more| Split { experts_in_memory: Some(1 + more), ..split.clone() };
        Ok(most(most_more, |more| (self.spare)(&with(more), self.cards))?.map(with))
    }
}

/// The largest number up to `limit` that leaves any bytes `spare`. They fall about evenly as it grows.
fn most(limit: usize, spare: impl Fn(usize) -> Result<i128>) -> Result<Option<usize>> {
    let mut high = (limit, spare(limit)?);
    let mut low = if high.1 >= 0 { high } else { (0, spare(0)?) };
    while low.1 >= 0 && low.0 + 1 < high.0 {
        let gap = high.0 - low.0;
        let guess = low.0 + ((low.1 * gap as i128 / (low.1 - high.1)) as usize).clamp(1, gap - 1);
        let found = (guess, spare(guess)?);
        *(if found.1 >= 0 { &mut low } else { &mut high }) = found;
    }
    Ok((low.1 >= 0).then_some(low.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A layer takes 1, its feed-forward 8 more, and the first device 3 besides. The last of `rooms` is the host's.
    fn best(rooms: &[usize], experts: usize) -> Option<Split> {
        let cards = rooms.len() - 1;
        let spare = |split: &Split, device: usize| {
            let lent_from = split.layers_of(cards).start - split.lent;
            let own = split.layers_of(device);
            let held = match own.clone().filter(|&layer| layer < lent_from).count() {
                _ if device == cards => {
                    (own.len() + split.lent) * split.experts_in_memory.unwrap_or(8)
                }
                whole => 8 * whole + (own.len() - whole) * split.cached_experts,
            };
            Ok(rooms[device] as i128 - (own.len() + held + 3 * usize::from(device == 0)) as i128)
        };
        Search { layers: 10, experts, cards, spare }.best(true).unwrap()
    }

    #[test]
    fn the_host_gets_as_little_as_will_do_and_feed_forwards_first() {
        for (rooms, experts, layers, [lent, cached_experts], experts_in_memory) in [
            (&[93, 0][..], 0, &[10, 0][..], [0, 0], None),
            (&[92, 99], 0, &[10, 0], [1, 0], None),
            (&[13, 99], 0, &[10, 0], [10, 0], None),
            (&[9, 99], 0, &[6, 4], [6, 0], None),
            (&[3, 99], 0, &[0, 10], [0, 0], None),
            (&[39, 0, 60, 0], 0, &[4, 0, 6, 0], [0, 0], None),
            (&[7, 2, 99], 0, &[4, 2, 4], [6, 0], None),
            (&[85, 99], 8, &[10, 0], [2, 4], None),
            (&[53, 99], 8, &[10, 0], [10, 4], None),
            (&[40, 99], 8, &[10, 0], [10, 2], None),
            (&[30, 43, 99], 8, &[3, 7, 0], [5, 4], None),
            // The host has no room for what the card also holds, and then none for the rest.
            (&[53, 40], 8, &[10, 0], [5, 0], None),
            (&[53, 39], 8, &[10, 0], [10, 4], Some(3)),
            (&[60], 8, &[10], [0, 0], Some(4)),
        ] {
            let expected =
                Split { layers: layers.to_vec(), lent, cached_experts, experts_in_memory };
            assert_eq!(best(rooms, experts), Some(expected), "{rooms:?}");
        }
        for (rooms, experts) in [(&[2, 99, 99][..], 0), (&[13, 79], 0), (&[92], 0), (&[22], 8)] {
            assert_eq!(best(rooms, experts), None, "{rooms:?}");
        }
    }

    #[test]
    fn the_most_is_found_however_unevenly_room_runs_out() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut spares = Vec::from_iter((0..rng.usize(1..40)).map(|_| rng.i128(-9..9).pow(3)));
            spares.sort_by(|one, other| other.cmp(one));
            let found = most(spares.len() - 1, |index| Ok(spares[index])).unwrap();
            assert_eq!(found, spares.iter().rposition(|&spare| spare >= 0), "{spares:?}");
        }
    }
}
