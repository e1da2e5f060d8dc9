//! A target's layer: something that mixes positions and then an MLP, each added to the residual.

use blockdraft_backend::{Backend, Mask, Norm};

use super::{Attention, Mlp, Pass, Recurrent, Scratch};
use crate::error::Result;

pub enum Mixer<B: Backend> {
    Attention(Attention<B>, Mask),
    Recurrent(Recurrent<B>),
}

pub struct Layer<B: Backend> {
    /// Before the mixer, and before the MLP.
    pub norms: [Norm<B>; 2],
    pub mixer: Mixer<B>,
    pub mlp: Mlp<B>,
    /// Over the output of each, in some architectures.
    pub post_norms: Option<[Norm<B>; 2]>,
}

impl<B: Backend> Layer<B> {
    /// Adds this layer's output to the residual `x`. A recurrent layer needs `state`.
    pub fn forward(
        &self,
        b: &mut B,
        x: &mut B::Buffer,
        normed: &mut B::Buffer,
        (pass, state): (&mut Pass<B>, Option<&mut B::State>),
        s: &mut Scratch<B::Buffer>,
    ) -> Result<()> {
        b.rms_norm(normed, x, &self.norms[0])?;
        let (mixed, output) = match &self.mixer {
            Mixer::Attention(attention, mask) => {
                (attention.attend(b, normed, *mask, pass, s)?, &attention.output)
            }
            Mixer::Recurrent(recurrent) => {
                let state = state.expect("a model with recurrent layers has a state");
                (recurrent.mix(b, normed, state, &pass.batch, s)?, &recurrent.output)
            }
        };
        self.add(b, x, (mixed, output), 0, normed)?;
        b.rms_norm(normed, x, &self.norms[1])?;
        let expanded = self.mlp.expand(b, normed, s)?;
        self.add(b, x, (expanded, &self.mlp.down), 1, normed)
    }

    fn add(
        &self,
        b: &mut B,
        x: &mut B::Buffer,
        (y, matrix): (&B::Buffer, &B::Matrix),
        sublayer: usize,
        spare: &mut B::Buffer,
    ) -> Result<()> {
        let Some(norms) = &self.post_norms else { return Ok(b.project_add(x, y, matrix)?) };
        b.project(y, &mut [(matrix, spare)])?;
        Ok(b.add_normed(x, spare, &norms[sublayer])?)
    }
}
