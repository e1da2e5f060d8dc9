//! A target's layer: something that mixes positions and then a feed-forward, each added to the residual.

use blockdraft_backend::{Addend, Backend, Norm};

use super::experts::Experts;
use super::{Attention, LayerNames, LayerShape, Mlp, Pass, Positions, Recurrent, Scratch, Weights};
use crate::error::Result;
use crate::spec::{self, LayerSpec};

/// The weights with which positions see each other.
#[non_exhaustive]
pub enum Mixer<B: Backend> {
    /// For [`spec::Mixer::Attention`].
    Attention(Attention<B>),
    /// For [`spec::Mixer::DeltaNet`].
    Recurrent(Recurrent<B>),
}

enum FeedForward<B: Backend> {
    Gated(Mlp<B>),
    Experts(Experts<B>),
}

/// The weights of one layer.
pub struct Layer<B: Backend> {
    /// Before the mixer, and before the feed-forward.
    pub norms: [Norm<B>; 2],
    /// The mixer.
    pub mixer: Mixer<B>,
    feed_forward: FeedForward<B>,
    /// Over the output of each.
    post_norms: Option<[Norm<B>; 2]>,
}

impl<B: Backend> Layer<B> {
    /// Loads the layer that `spec` describes, as the `index`th of those that share its cache or state.
    pub fn load(
        weights: &mut Weights<'_, B>,
        positions: &mut Positions<B>,
        names: &LayerNames,
        shape: &LayerShape,
        spec: &LayerSpec,
        index: usize,
    ) -> Result<Self> {
        let mut load_norms = |norms| weights.norms(names, norms, shape.hidden);
        let norms = load_norms(spec.norms.before)?;
        let post_norms = spec.norms.after.map(load_norms).transpose()?;
        let mixer = match &spec.mixer {
            spec::Mixer::Attention(own) => {
                Mixer::Attention(Attention::load(weights, positions, names, shape, own, index)?)
            }
            spec::Mixer::DeltaNet(state) => {
                Mixer::Recurrent(Recurrent::load(weights, names, shape, state, index)?)
            }
        };
        let feed_forward = match &spec.feed_forward {
            spec::FeedForward::Gated { width } => {
                FeedForward::Gated(Mlp::load(weights, names, shape.hidden, *width)?)
            }
            spec::FeedForward::Experts(own) => {
                assert!(post_norms.is_none(), "no norm can follow experts");
                FeedForward::Experts(Experts::load(weights, names, shape.hidden, own)?)
            }
        };
        Ok(Layer { norms, mixer, feed_forward, post_norms })
    }

    /// Adds this layer's output to the residual `x`. `normed[0]` must hold `x` under the layer's first
    /// norm, and is left with the new `x` under `next`, for the next layer. Panics if it is recurrent
    /// and has no `state`.
    pub fn forward(
        &self,
        b: &mut B,
        (x, [normed, between]): (&mut B::Buffer, &mut [B::Buffer; 2]),
        next: Option<&Norm<B>>,
        (pass, state): (&mut Pass<B>, Option<&mut B::State>),
        positions: &Positions<B>,
        s: &mut Scratch<B::Buffer>,
    ) -> Result<()> {
        let output = match &self.mixer {
            Mixer::Attention(attention) => {
                attention.attend(b, normed, pass, positions, s)?;
                &attention.output
            }
            Mixer::Recurrent(recurrent) => {
                let state = state.expect("a model with recurrent layers has a state");
                recurrent.mix(b, normed, state, &pass.batch, s)?;
                &recurrent.output
            }
        };
        let mixed = self.addend(b, (&s.mixed, output), 0, &mut s.branch)?;
        b.add_and_norm(x, mixed, between, &self.norms[1])?;
        let fed = match &self.feed_forward {
            FeedForward::Gated(mlp) => {
                mlp.expand(b, between, s)?;
                self.addend(b, (&s.expanded, &mlp.down), 1, &mut s.branch)?
            }
            FeedForward::Experts(experts) => Addend::Experts(experts.prepare(b, between, s)?),
        };
        Ok(match next {
            Some(next) => b.add_and_norm(x, fed, normed, next),
            None => fed.add_to(b, x),
        }?)
    }

    fn addend<'a>(
        &'a self,
        b: &mut B,
        (y, matrix): (&'a B::Buffer, &'a B::Matrix),
        sublayer: usize,
        spare: &'a mut B::Buffer,
    ) -> Result<Addend<'a, B>> {
        let Some(norms) = &self.post_norms else { return Ok(Addend::Product(y, matrix)) };
        b.project(y, &mut [(matrix, &mut *spare)])?;
        Ok(Addend::Normed(spare, &norms[sublayer]))
    }
}
