//! The ways to need less memory, by giving up what was only optional.

use std::fmt;

use blockdraft_decode::DrafterSource;
use blockdraft_draft::has_mtp;
use blockdraft_quant::Format;

use crate::EngineBuilder;

/// What a drafter's float weights shrink to.
const SHRUNK: Format = Format::Q4_K;

/// Something optional that was given up, so that the model runs on its device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Saving {
    /// The drafter's weights have 4 bits.
    SmallerDrafter,
    /// The model's MTP head drafts in the drafter's place.
    MtpInstead,
    /// Only the lookup drafts, if anything does.
    NoDrafter,
    /// The drafter cannot load there, for this reason.
    UnusableDrafter(String),
    /// The lookup does not draft.
    NoLookup,
    /// Requests cannot have images.
    NoVision,
}

impl fmt::Display for Saving {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self {
            Saving::UnusableDrafter(cause) => return write!(f, "the drafter is left out: {cause}"),
            Saving::SmallerDrafter => &format!("the drafter is quantized to {}", SHRUNK.name()),
            Saving::MtpInstead => "the MTP head takes the drafter's place",
            Saving::NoDrafter => "the drafter is left out",
            Saving::NoLookup => "the lookup is left out",
            Saving::NoVision => "the vision tower is left out",
        };
        write!(f, "{what}, to make room for the model")
    }
}

impl<'a> EngineBuilder<'a> {
    pub(crate) fn may_drop_drafter(&self) -> bool {
        self.is_speculation_optional && self.setup.drafter.is_some() && self.setup.rival.is_none()
    }

    /// Settings that need less, each with what it gives up. Speed is given up before images are.
    pub(crate) fn lighter(self) -> Vec<(Self, Vec<Saving>)> {
        let mut ways = vec![(self, Vec::new())];
        if self.is_speculation_optional {
            ways.extend(self.with_less_speculation());
        }
        if self.is_vision_optional && self.setup.tower.is_some() {
            ways.extend(ways.clone().into_iter().map(|(builder, savings)| {
                (builder.without_vision(), [savings, vec![Saving::NoVision]].concat())
            }));
        }
        ways.split_off(1)
    }

    fn with_less_speculation(mut self) -> Vec<(Self, Vec<Saving>)> {
        let mut ways = Vec::new();
        if self.setup.rival.is_some() {
            return ways;
        }
        if let Some(DrafterSource::Checkpoint(drafter)) = self.setup.drafter {
            self.setup.drafter = Some(DrafterSource::Quantized(drafter, SHRUNK));
            ways.push((self, vec![Saving::SmallerDrafter]));
            if has_mtp(self.setup.target) {
                ways.push((self.mtp(), vec![Saving::MtpInstead]));
            }
        }
        let mut dropped = Vec::new();
        if self.setup.drafter.take().is_some() {
            dropped.push(Saving::NoDrafter);
            ways.push((self, dropped.clone()));
        }
        if std::mem::take(&mut self.setup.lookup) {
            dropped.push(Saving::NoLookup);
            ways.push((self, dropped));
        }
        ways
    }
}
