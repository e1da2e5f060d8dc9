//! A target's layer: something that mixes positions and then a feed-forward, each added to the residual.

use blockdraft_backend::{Addend, Backend, Norm};

use super::experts::Experts;
use super::{
    Attention, Connection, LayerNames, LayerShape, Mlp, Pass, Positions, Recurrent, Residual,
    Scratch, Weights,
};
use crate::error::Result;
use crate::spec::{self, LayerSpec};

/// The weights with which positions see each other.
enum Mixer<B: Backend> {
    Attention(Attention<B>),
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
    mixer: Mixer<B>,
    feed_forward: FeedForward<B>,
    /// Over the output of each.
    post_norms: Option<[Norm<B>; 2]>,
    /// To each, if the residual has several streams.
    connections: Option<[Connection<B>; 2]>,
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
        let mut load_norms = |norms, len| weights.norms(names, norms, len);
        let norms = load_norms(spec.norms.before, spec.stream_count() * shape.hidden)?;
        let post_norms = spec.norms.after.map(|own| load_norms(own, shape.hidden)).transpose()?;
        let load_connections = |streams| -> Result<_> {
            let [first, second] = spec::Streams::IN_LAYER.map(|stem| {
                Connection::load(weights, (names, stem), (streams, shape.hidden), true)
            });
            Ok([first?, second?])
        };
        let connections = spec.streams.map(load_connections).transpose()?;
        let mixer = match &spec.mixer {
            spec::Mixer::Attention(own) => {
                Mixer::Attention(Attention::load(weights, positions, names, shape, own, index)?)
            }
            spec::Mixer::DeltaNet(state) => {
                Mixer::Recurrent(Recurrent::load(weights, names, shape, state, index)?)
            }
        };
        let feed_forward = match &spec.feed_forward {
            &spec::FeedForward::Gated { width }
                if Experts::takes_plain(weights, [shape.hidden, width]) =>
            {
                FeedForward::Experts(Experts::load_plain(weights, names, [shape.hidden, width])?)
            }
            spec::FeedForward::Gated { width } => {
                FeedForward::Gated(Mlp::load(weights, names, shape.hidden, *width)?)
            }
            spec::FeedForward::Experts(own) => {
                FeedForward::Experts(Experts::load(weights, names, shape.hidden, own)?)
            }
        };
        Ok(Layer { norms, mixer, feed_forward, post_norms, connections })
    }

    /// Adds this layer's output to the residual. That must be normed for this layer, and is left normed by
    /// `next`, for the next one. Panics if it is recurrent and has no `state`.
    pub fn forward(
        &self,
        b: &mut B,
        residual: &mut Residual<B>,
        next: Option<&Norm<B>>,
        (pass, state): (&mut Pass<B>, Option<&mut B::State>),
        positions: &Positions<B>,
        s: &mut Scratch<B::Buffer>,
    ) -> Result<()> {
        let (x, writer) = residual.read(b, 0, self.connections.as_ref())?;
        let output = match &self.mixer {
            Mixer::Attention(attention) => {
                attention.attend(b, x, pass, positions, s)?;
                &attention.output
            }
            Mixer::Recurrent(recurrent) => {
                let state = state.expect("a model with recurrent layers has a state");
                recurrent.mix(b, x, state, &pass.batch, s)?;
                &recurrent.output
            }
        };
        let mixed = self.addend(b, (&s.mixed, output), 0, &mut s.branch)?;
        writer.add(b, mixed, Some(&self.norms[1]))?;

        let (x, writer) = residual.read(b, 1, self.connections.as_ref())?;
        let fed = match &self.feed_forward {
            FeedForward::Gated(mlp) => {
                mlp.expand(b, x, s)?;
                self.addend(b, (&s.expanded, &mlp.down), 1, &mut s.branch)?
            }
            FeedForward::Experts(experts) => match (experts.prepare(b, x, s)?, &self.post_norms) {
                ((mixture, _), None) => Addend::Experts(mixture),
                ((mixture, spare), Some(norms)) => {
                    b.run_experts(spare, mixture)?;
                    Addend::Normed(spare, &norms[1])
                }
            },
        };
        // Streams are always normed as they are added to, so they get some norm even if none will be read.
        writer.add(b, fed, next.or(self.connections.as_ref().map(|_| &self.norms[1])))
    }

    /// Only caches the keys and values of a residual that is normed for this layer, if it has attention.
    pub fn remember(
        &self,
        b: &mut B,
        residual: &mut Residual<B>,
        pass: &mut Pass<B>,
        positions: &Positions<B>,
        s: &mut Scratch<B::Buffer>,
    ) -> Result<()> {
        let Mixer::Attention(attention) = &self.mixer else { return Ok(()) };
        let (x, _) = residual.read(b, 0, self.connections.as_ref())?;
        attention.remember(b, x, pass, positions, s)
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
