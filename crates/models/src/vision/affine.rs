//! A tower's norms and matrices, each of which has a bias.

use blockdraft_backend::{Activation, Backend, Norm};

use super::VisionConfig;
use crate::error::Result;
use crate::parts::Weights;

pub(super) struct LayerNorm<B: Backend> {
    norm: Norm<B>,
    bias: B::Vector,
}

impl<B: Backend> LayerNorm<B> {
    pub(super) fn load(
        weights: &mut Weights<'_, B>,
        stem: &str,
        config: &VisionConfig,
    ) -> Result<Self> {
        Ok(LayerNorm {
            norm: weights.norm(&format!("{stem}.weight"), config.width, config.epsilon)?,
            bias: weights.vector(&format!("{stem}.bias"), &[config.width])?,
        })
    }

    pub(super) fn apply(&self, b: &mut B, out: &mut B::Buffer, x: &B::Buffer) -> Result<()> {
        Ok(b.layer_norm(out, x, &self.norm, &self.bias)?)
    }
}

pub(super) struct Linear<B: Backend> {
    matrix: B::Matrix,
    bias: B::Vector,
}

impl<B: Backend> Linear<B> {
    pub(super) fn load(
        weights: &mut Weights<'_, B>,
        stem: &str,
        shape: [usize; 2],
    ) -> Result<Self> {
        Linear::rows(weights, stem, shape, shape[0], &|row| row)
    }

    /// `outputs` rows of a matrix of `shape`. `place` says where the file keeps each.
    pub(super) fn rows(
        weights: &mut Weights<'_, B>,
        stem: &str,
        shape: [usize; 2],
        outputs: usize,
        place: &(dyn Fn(usize) -> usize + Sync),
    ) -> Result<Self> {
        let matrix = weights.rows(&format!("{stem}.weight"), shape, outputs, place)?;
        let stored = weights.floats(&format!("{stem}.bias"), &shape[..1])?;
        let bias = Vec::from_iter((0..outputs).map(|output| stored[place(output)]));
        Ok(Linear { matrix, bias: weights.backend.vector(&bias)? })
    }

    pub(super) fn without_bias(
        weights: &mut Weights<'_, B>,
        stem: &str,
        shape: [usize; 2],
    ) -> Result<Self> {
        let matrix = weights.matrix(&format!("{stem}.weight"), shape)?;
        Ok(Linear { matrix, bias: weights.backend.vector(&vec![0.0; shape[0]])? })
    }

    pub(super) fn apply(
        &self,
        b: &mut B,
        out: &mut B::Buffer,
        x: &B::Buffer,
        activation: Activation,
    ) -> Result<()> {
        b.project(x, &mut [(&self.matrix, out)])?;
        Ok(b.add_bias(out, &self.bias, activation)?)
    }

    pub(super) fn add_to(&self, b: &mut B, sum: &mut B::Buffer, x: &B::Buffer) -> Result<()> {
        b.project_add(sum, x, &self.matrix)?;
        Ok(b.add_bias(sum, &self.bias, Activation::Identity)?)
    }
}
