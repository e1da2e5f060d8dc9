//! What stands for `card.rs` in a build without the feature `cuda`.

use blockdraft_decode::{Language, Placed, Setup};

use crate::device::unavailable;
use crate::spread::Budgets;
use crate::{Arrangement, Device, Engine, MemoryPlan, Result};

pub(crate) const DRIVER_BYTES: usize = 0;

pub(crate) enum Card {}

impl Card {
    pub(crate) fn open(device: Device, _: usize) -> Result<Card> {
        Err(unavailable(device))
    }

    pub(crate) fn budget(&self) -> Result<usize> {
        match *self {}
    }
}

pub(crate) fn load(_: Arrangement<'_>, _: Vec<Card>, _: &Language) -> Result<Engine> {
    Err(unavailable(Device::Cuda))
}

pub(crate) fn plan(_: &Setup<'_>, _: usize) -> Result<MemoryPlan> {
    Err(unavailable(Device::Cuda))
}

pub(crate) fn place(_: &Setup<'_>, _: &Budgets, _: usize, _: bool) -> Result<Option<Placed>> {
    Err(unavailable(Device::Cuda))
}
