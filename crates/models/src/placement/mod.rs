//! A model on several devices.
//!
//! The backend that a [`Model`](crate::Model) is given is its *home*, and has the embedding, the first
//! layers, the output head and the drafters. Each further device is a [`Site`], which owns its backend.
//! Rows go from one to the next through the host.

mod site;
mod stage;

use std::ops::Range;

use blockdraft_backend::Residence;

pub use self::site::Site;
pub(crate) use self::site::{Holder, Source};
pub(crate) use self::stage::AwayStage;

/// How a model's layers are dealt to some devices, of which the first is its home.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Split {
    /// How many each device has, in the order of the layers. It may have none.
    pub layers: Vec<usize>,
    /// So many of the layers before the last device's own *lend* it their routed experts, or a dense
    /// layer its feed-forward. That device is then the host.
    pub lent: usize,
    /// The experts of each of those that its card has room for all the same.
    pub cached_experts: usize,
    /// The experts of each layer that the host's memory has room for, unless that is all.
    pub experts_in_memory: Option<usize>,
}

impl Split {
    /// The layers of a device.
    pub fn layers_of(&self, device: usize) -> Range<usize> {
        let first = self.layers[..device].iter().sum();
        first..first + self.layers[device]
    }

    /// Whether a device has anything to do.
    pub fn uses(&self, device: usize) -> bool {
        device == 0 || self.layers[device] > 0 || (device + 1 == self.layers.len() && self.lent > 0)
    }
}

/// A split, with the devices that it names. The default leaves a whole model at home.
#[derive(Clone, Default)]
pub struct Placement {
    /// Those that it uses, each with its layers.
    sites: Vec<(Site, Range<usize>)>,
    lent: Range<usize>,
    /// That of those layers.
    residence: Residence,
}

impl Placement {
    /// Panics unless there is one of `sites` for each device after the first that the split uses.
    pub fn new(split: &Split, sites: Vec<Site>) -> Self {
        let used = Vec::from_iter((1..split.layers.len()).filter(|&device| split.uses(device)));
        assert_eq!(sites.len(), used.len(), "the sites of {split:?}");
        let end = split.layers_of(split.layers.len() - 1).start;
        Placement {
            sites: sites
                .into_iter()
                .zip(used)
                .map(|(site, own)| (site, split.layers_of(own)))
                .collect(),
            lent: end.saturating_sub(split.lent)..end,
            residence: Residence {
                on_card: Some(split.cached_experts),
                in_memory: split.experts_in_memory,
            },
        }
    }

    /// The devices besides the home, in order.
    pub fn sites(&self) -> impl Iterator<Item = &Site> {
        self.sites.iter().map(|(site, _)| site)
    }

    /// The layers that stay at home, of a model that has `layers`. Panics if the split was for another.
    pub(crate) fn home_layers(&self, layers: usize) -> Range<usize> {
        assert!(
            self.sites.last().is_none_or(|(_, own)| own.end == layers),
            "a split of {layers} layers"
        );
        0..self.sites.first().map_or(layers, |(_, own)| own.start)
    }

    /// The sites that have layers of their own.
    pub(crate) fn stages(&self) -> impl Iterator<Item = (&Site, Range<usize>)> {
        self.sites.iter().filter(|(_, own)| !own.is_empty()).map(|(site, own)| (site, own.clone()))
    }

    /// The room for a layer's experts.
    pub(crate) fn residence_of(&self, layer: usize) -> Residence {
        let on_card = self.residence.on_card.filter(|_| self.lent.contains(&layer));
        Residence { on_card, ..self.residence }
    }
}
