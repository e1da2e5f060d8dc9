//! A stage on another device than its model's home.

use std::ops::Range;
use std::sync::Arc;

use blockdraft_backend::{self as backend, Backend, Extent, Part, Pieces};

use super::site::Shared;
use crate::Input;
use crate::error::Result;
use crate::stage::Stage;

/// Hidden states on the host, each with the layer that they follow.
type Tapped = Vec<(usize, Vec<f32>)>;

/// Its methods are those of a [`Model`](crate::Model).
pub(crate) trait AwayStage: Send {
    /// Changes the values of the `residual`, and returns the states after the layers in `tapped`.
    fn forward(
        &mut self,
        inputs: &[Input<'_>],
        residual: &mut Vec<f32>,
        tapped: &[usize],
    ) -> Result<Tapped>;
    fn commit(&mut self, sequence: usize, path: &[usize]) -> Result<()>;
    fn can_go_back(&self, sequence: usize, len: usize) -> bool;
    fn truncate(&mut self, sequence: usize, len: usize) -> usize;
    fn fork(&mut self, from: usize, to: usize) -> Result<()>;
    fn parts(&mut self) -> Vec<Box<dyn Pieces + '_>>;
    fn cache_bytes(&self) -> usize;
}

pub(super) struct OnSite<B: Backend> {
    pub(super) stage: Stage<B>,
    pub(super) site: Arc<Shared<B>>,
}

impl<B: Backend> AwayStage for OnSite<B> {
    fn forward(
        &mut self,
        inputs: &[Input<'_>],
        residual: &mut Vec<f32>,
        tapped: &[usize],
    ) -> Result<Tapped> {
        let (b, stage) = (&mut self.site.lock().backend, &mut self.stage);
        let rows: usize = inputs.iter().map(Input::width).sum();
        // First, since on a card it waits for whatever is queued.
        b.write(&mut stage.residual.values, residual, residual.len() / rows)?;
        stage.begin(b, inputs)?;
        let mut taps = Vec::new();
        stage.run(b, tapped, |b, states, layer| {
            taps.push((layer, b.read(states)?));
            Ok(())
        })?;
        *residual = b.read(&stage.residual.values)?;
        Ok(taps)
    }

    fn commit(&mut self, sequence: usize, path: &[usize]) -> Result<()> {
        self.stage.memory.commit(&mut self.site.lock().backend, sequence, path)
    }

    fn can_go_back(&self, sequence: usize, len: usize) -> bool {
        self.stage.memory.can_go_back(sequence, len)
    }

    fn truncate(&mut self, sequence: usize, len: usize) -> usize {
        self.stage.memory.truncate(sequence, len)
    }

    fn fork(&mut self, from: usize, to: usize) -> Result<()> {
        self.stage.memory.fork(&mut self.site.lock().backend, from, to)
    }

    fn parts(&mut self) -> Vec<Box<dyn Pieces + '_>> {
        let parts = self.stage.memory.parts().into_iter();
        parts.map(|part| Box::new(PartOnSite { part, site: &self.site }) as _).collect()
    }

    fn cache_bytes(&self) -> usize {
        self.stage.memory.cache_bytes()
    }
}

struct PartOnSite<'a, B: Backend> {
    part: Part<'a, B>,
    site: &'a Shared<B>,
}

impl<B: Backend> Pieces for PartOnSite<'_, B> {
    fn extent(&self) -> Extent {
        self.part.extent()
    }

    fn read(&mut self, sequence: usize, piece: usize) -> backend::Result<Option<Vec<u8>>> {
        self.part.read(&mut self.site.lock().backend, sequence, piece)
    }

    fn lay_out(&mut self, sequence: usize, len: usize) -> Range<usize> {
        self.part.lay_out(sequence, len)
    }

    fn write(&mut self, sequence: usize, piece: usize, bytes: &[u8]) -> backend::Result<()> {
        self.part.write(&mut self.site.lock().backend, sequence, piece, bytes)
    }
}
