//! A decoder on the device that was chosen for it.

use std::ops::{Deref, DerefMut};

use crate::{Checkpoint, Decoder, Device, EngineBuilder, MemoryPlan, Result, Saving, Share};

/// A loaded model, with its drafters if it has any. It is a [`Decoder`], which chats, generates and
/// measures, together with what loading decided.
pub struct Engine {
    pub(crate) decoder: Decoder,
    pub(crate) device: Device,
    pub(crate) description: String,
    pub(crate) shares: Vec<Share>,
    pub(crate) savings: Vec<Saving>,
}

impl Engine {
    /// Starts to load `target`.
    pub fn builder(target: &Checkpoint) -> EngineBuilder<'_> {
        EngineBuilder::new(target)
    }

    /// What it runs on first, which is never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.device
    }

    /// The same in words, with the reason if a card was passed over.
    pub fn device_description(&self) -> &str {
        &self.description
    }

    /// The plan that its first device was loaded by, which counted all of its [`capacity`](Decoder::capacity).
    pub fn memory_plan(&self) -> &MemoryPlan {
        &self.shares[0].plan
    }

    /// What each of its devices holds. Its tokens may depend on who has which layers.
    pub fn placement(&self) -> &[Share] {
        &self.shares
    }

    /// What was optional, and was given up so that the model runs on its device.
    pub fn savings(&self) -> &[Saving] {
        &self.savings
    }

    /// On a card, takes now all the memory that a full cache will need, so that another program cannot
    /// make a later request fail. Without this, memory is taken as the context grows.
    pub fn claim_memory(&mut self) -> Result<()> {
        let planned = self.shares.iter().map(|own| own.plan.backend_bytes(self.capacity().tokens));
        self.decoder.claim(&Vec::from_iter(planned))
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // A failure costs only a cold start.
        let _ = self.decoder.planner().save();
    }
}

impl Deref for Engine {
    type Target = Decoder;

    fn deref(&self) -> &Decoder {
        &self.decoder
    }
}

impl DerefMut for Engine {
    fn deref_mut(&mut self) -> &mut Decoder {
        &mut self.decoder
    }
}
