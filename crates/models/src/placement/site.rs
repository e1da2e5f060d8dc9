//! A device besides a model's home, with its backend's type hidden.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use blockdraft_backend::{Backend, Profile, Usage};
use blockdraft_formats::Checkpoint;

use super::{AwayStage, stage};
use crate::Quantization;
use crate::error::Result;
use crate::parts::{Ledger, Weights};
use crate::stage::{Stage, StageSpec};

/// A backend that holds some of a model. Clones share it.
#[derive(Clone)]
pub struct Site(pub(crate) Arc<dyn Holder>);

/// Where weights come from, and what to do with them.
pub(crate) type Source<'a> = (&'a Checkpoint, Quantization);

pub(crate) trait Holder: Send + Sync {
    fn stage(
        self: Arc<Self>,
        from: Source<'_>,
        spec: StageSpec<'_>,
    ) -> Result<(Box<dyn AwayStage>, Ledger)>;
    fn row_bytes(&self) -> usize;
    fn row_step(&self) -> usize;
    fn usage(&self) -> Option<Usage>;
    fn kernel_launches(&self) -> u64;
    fn claim(&self, bytes: usize) -> Result<()>;
    fn finish(&self) -> Result<()>;
    fn start_profile(&self);
    fn finish_profile(&self) -> Result<Profile>;
}

pub(super) struct Shared<B: Backend>(Mutex<Held<B>>);

pub(super) struct Held<B: Backend> {
    pub(super) backend: B,
    row_bytes: usize,
}

impl Site {
    /// One that holds nothing yet.
    pub fn new<B: Backend>(backend: B) -> Site {
        Site(Arc::new(Shared(Mutex::new(Held { backend, row_bytes: 0 }))))
    }

    /// See [`Backend::usage`].
    pub fn usage(&self) -> Option<Usage> {
        self.0.usage()
    }

    /// See [`Backend::kernel_launches`].
    pub fn kernel_launches(&self) -> u64 {
        self.0.kernel_launches()
    }

    /// See [`Backend::claim`].
    pub fn claim(&self, bytes: usize) -> Result<()> {
        self.0.claim(bytes)
    }

    /// See [`Backend::finish`].
    pub fn finish(&self) -> Result<()> {
        self.0.finish()
    }

    /// See [`Backend::start_profile`].
    pub fn start_profile(&self) {
        self.0.start_profile();
    }

    /// See [`Backend::finish_profile`].
    pub fn finish_profile(&self) -> Result<Profile> {
        self.0.finish_profile()
    }

    /// The bytes of its matrices that a pass of one row reads.
    pub fn row_bytes(&self) -> usize {
        self.0.row_bytes()
    }

    /// Its [`Backend::ROW_STEP`].
    pub fn row_step(&self) -> usize {
        self.0.row_step()
    }
}

impl<B: Backend> Shared<B> {
    /// One engine uses it at a time, so nothing waits here.
    pub(super) fn lock(&self) -> MutexGuard<'_, Held<B>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<B: Backend> Holder for Shared<B> {
    fn stage(
        self: Arc<Self>,
        (checkpoint, quantization): Source<'_>,
        spec: StageSpec<'_>,
    ) -> Result<(Box<dyn AwayStage>, Ledger)> {
        let held = &mut *self.lock();
        let mut weights = Weights::new(&mut held.backend, checkpoint, quantization);
        let stage = Stage::load(&mut weights, spec)?;
        held.row_bytes += weights.row_bytes();
        Ok((Box::new(stage::OnSite { stage, site: self.clone() }), weights.into_ledger()))
    }

    fn row_bytes(&self) -> usize {
        self.lock().row_bytes
    }

    fn row_step(&self) -> usize {
        B::ROW_STEP
    }

    fn usage(&self) -> Option<Usage> {
        self.lock().backend.usage()
    }

    fn kernel_launches(&self) -> u64 {
        self.lock().backend.kernel_launches()
    }

    fn claim(&self, bytes: usize) -> Result<()> {
        Ok(self.lock().backend.claim(bytes)?)
    }

    fn finish(&self) -> Result<()> {
        Ok(self.lock().backend.finish()?)
    }

    fn start_profile(&self) {
        self.lock().backend.start_profile();
    }

    fn finish_profile(&self) -> Result<Profile> {
        Ok(self.lock().backend.finish_profile()?)
    }
}
