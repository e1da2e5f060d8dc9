//! A layer's routed experts, on another device than the rest of it.

use std::sync::Arc;

use blockdraft_backend::{Backend, Experts, Mixture};

use super::site::{Held, Shared};
use crate::error::Result;

pub(crate) trait AwayExperts: Send {
    /// What a [`Mixture`] of these values adds to the residual.
    fn run(&self, x: &[f32], scores: &[f32], shared: Option<&[f32]>) -> Result<Vec<f32>>;
}

pub(super) struct OnSite<B: Backend> {
    pub(super) experts: Experts<B>,
    pub(super) hidden: usize,
    pub(super) site: Arc<Shared<B>>,
}

impl<B: Backend> AwayExperts for OnSite<B> {
    fn run(&self, x: &[f32], scores: &[f32], shared: Option<&[f32]>) -> Result<Vec<f32>> {
        let Held { buffers: [sum, own_x, own_scores, own_shared], backend: b, .. } =
            &mut *self.site.lock();
        b.write(sum, &vec![0.0; x.len()], self.hidden)?;
        b.write(own_x, x, self.hidden)?;
        b.write(own_scores, scores, self.experts.routing.experts + usize::from(shared.is_some()))?;
        shared.map(|values| b.write(own_shared, values, self.hidden)).transpose()?;
        b.add_experts(
            sum,
            Mixture::new(&self.experts, own_x, own_scores, shared.map(|_| &*own_shared)),
        )?;
        Ok(b.read(sum)?)
    }
}
