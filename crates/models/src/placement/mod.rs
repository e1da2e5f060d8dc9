//! A model on several devices.
//!
//! The backend that a [`Model`](crate::Model) is given is its *home*, and has the embedding, the first
//! layers, the output head and the drafters. Each further device is a [`Site`], which owns its backend.
//! Rows go from one to the next through the host.

mod experts;
mod site;
mod stage;

use std::ops::Range;

pub(crate) use self::experts::AwayExperts;
pub use self::site::Site;
pub(crate) use self::site::{Holder, Source};
pub(crate) use self::stage::AwayStage;

/// How a model's layers are dealt to some devices, of which the first is its home.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Split {
    /// How many each device has, in the order of the layers. It may have none.
    pub layers: Vec<usize>,
    /// So many of the layers before the last device's own have their routed experts there too.
    pub lent_experts: usize,
}

impl Split {
    /// The layers of a device.
    pub fn layers_of(&self, device: usize) -> Range<usize> {
        let first = self.layers[..device].iter().sum();
        first..first + self.layers[device]
    }

    /// Whether a device has anything to do.
    pub fn uses(&self, device: usize) -> bool {
        let has_experts = device + 1 == self.layers.len() && self.lent_experts > 0;
        device == 0 || self.layers[device] > 0 || has_experts
    }
}

/// A split, with the devices that it names. The default leaves a whole model at home.
#[derive(Clone, Default)]
pub struct Placement {
    /// Those that it uses, each with its layers.
    sites: Vec<(Site, Range<usize>)>,
    /// The layers whose experts are on the last of them.
    lent_experts: Range<usize>,
}

impl Placement {
    /// `open` gives each device after the first that the split uses, by its number there.
    pub fn new<E>(
        split: &Split,
        mut open: impl FnMut(usize) -> Result<Site, E>,
    ) -> Result<Self, E> {
        let used = (1..split.layers.len()).filter(|&device| split.uses(device));
        let sites = used.map(|device| Ok((open(device)?, split.layers_of(device))));
        let end = split.layers_of(split.layers.len() - 1).start;
        Ok(Placement {
            sites: sites.collect::<Result<_, E>>()?,
            lent_experts: end.saturating_sub(split.lent_experts)..end,
        })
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

    /// Where a layer's routed experts are, unless they are with the rest of it.
    pub(crate) fn site_of_experts(&self, layer: usize) -> Option<Site> {
        self.sites().last().filter(|_| self.lent_experts.contains(&layer)).cloned()
    }
}
