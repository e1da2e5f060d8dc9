//! A Qwen3 layer with a dynamic convolution before and after each sublayer.

use blockdraft_backend::{Backend, Convolution, Mask, Norm};
use blockdraft_models::parts::{Attention, LayerNames, Mlp, Pass, Scratch, Weights};

use super::config::Config;
use crate::error::Result;

pub(super) struct Layer<B: Backend> {
    mask: Mask,
    around_attention: Convolved<B>,
    pub(super) attention: Attention<B>,
    around_mlp: Convolved<B>,
    mlp: Mlp<B>,
}

/// What surrounds one sublayer.
struct Convolved<B: Backend> {
    norm: Norm<B>,
    base: B::Vector,
    offsets: B::Matrix,
}

#[derive(Default)]
pub(super) struct ConvolutionScratch<Buffer> {
    normed: Buffer,
    offsets: Buffer,
    input: Buffer,
    output: Buffer,
}

impl<B: Backend> Layer<B> {
    pub(super) fn load(
        weights: &mut Weights<'_, B>,
        names: &LayerNames,
        index: usize,
        config: &Config,
    ) -> Result<Self> {
        let ([attention_norm, mlp_norm], shape) = (names.norms(), &config.shape);
        Ok(Layer {
            mask: config.masks[index],
            around_attention: Convolved::load(
                weights,
                names,
                &attention_norm,
                ["attention", "attn"],
                config,
            )?,
            attention: Attention::load(weights, names, index, shape, false)?.with_head_norms(
                weights,
                names,
                shape.epsilon,
            )?,
            around_mlp: Convolved::load(weights, names, &mlp_norm, ["mlp", "ffn"], config)?,
            mlp: Mlp::load(weights, names, shape)?,
        })
    }

    /// Adds this layer's output to the residual `x`.
    pub(super) fn forward(
        &self,
        b: &mut B,
        x: &mut B::Buffer,
        pass: &mut Pass<B>,
        (s, c): &mut (Scratch<B::Buffer>, ConvolutionScratch<B::Buffer>),
    ) -> Result<()> {
        self.around_attention.enter(b, x, &pass.batch, c)?;
        let attended = self.attention.attend(b, &c.input, self.mask, pass, s)?;
        b.project(attended, &mut [(&self.attention.output, &mut c.output)])?;
        self.around_attention.leave(b, x, &pass.batch, c)?;

        self.around_mlp.enter(b, x, &pass.batch, c)?;
        let expanded = self.mlp.expand(b, &c.input, s)?;
        b.project(expanded, &mut [(&self.mlp.down, &mut c.output)])?;
        self.around_mlp.leave(b, x, &pass.batch, c)
    }
}

impl<B: Backend> Convolved<B> {
    fn load(
        weights: &mut Weights<'_, B>,
        names: &LayerNames,
        norm: &str,
        [long, short]: [&str; 2],
        config: &Config,
    ) -> Result<Self> {
        let (hidden, taps) = (config.shape.hidden, config.kernel_taps);
        let base = names.tensor(&format!("{long}_conv.base_kernel"), &format!("{short}_conv_base"));
        let offsets =
            names.weight(&format!("{long}_conv.kernel_projection"), &format!("{short}_conv_proj"));
        Ok(Convolved {
            norm: weights.norm(norm, hidden, config.shape.epsilon)?,
            base: weights.vector(&base, &[2, taps, hidden])?,
            offsets: weights.matrix(&offsets, [2 * taps * config.kernel_groups, hidden])?,
        })
    }

    /// Makes the sublayer's input, and the kernels of both sides.
    fn enter(
        &self,
        b: &mut B,
        x: &B::Buffer,
        batch: &B::Batch,
        c: &mut ConvolutionScratch<B::Buffer>,
    ) -> Result<()> {
        b.rms_norm(&mut c.normed, x, &self.norm)?;
        b.project(&c.normed, &mut [(&self.offsets, &mut c.offsets)])?;
        Ok(b.convolve(
            &mut c.input,
            &c.normed,
            &Convolution::before(&self.base, &c.offsets),
            batch,
        )?)
    }

    /// Adds the sublayer's output to `x`.
    fn leave(
        &self,
        b: &mut B,
        x: &mut B::Buffer,
        batch: &B::Batch,
        c: &ConvolutionScratch<B::Buffer>,
    ) -> Result<()> {
        Ok(b.convolve(x, &c.output, &Convolution::after(&self.base, &c.offsets), batch)?)
    }
}
