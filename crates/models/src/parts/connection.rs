//! A hyper-connection: how a sublayer reads from a residual of several streams, and writes back to it.

use blockdraft_backend::{Activation, Backend, Mix};
use blockdraft_formats::Zeros;

use super::source::Rows;
use super::{LayerNames, Weights};
use crate::error::Result;
use crate::spec::{Name, Streams};

/// The weights that gate the normed streams into one.
pub struct Connection<B: Backend> {
    streams: usize,
    down: B::Matrix,
    /// All zeros, since backends have activations only after a bias.
    bias: B::Vector,
    up: B::Matrix,
    /// Gives each stream's share of the sublayer's output. The one after the last layer has none.
    inject: Option<B::Matrix>,
}

/// Buffers that connections reuse.
#[derive(Default)]
pub(super) struct Gates<Buffer> {
    narrow: Buffer,
    wide: Buffer,
    /// The weights for [`Backend::add_to_streams`].
    pub(super) shares: Buffer,
}

impl<B: Backend> Connection<B> {
    /// Loads the one whose tensors' names start with `stem`. It `feeds_back` if a sublayer follows it.
    pub fn load(
        weights: &mut Weights<'_, B>,
        (names, stem): (&LayerNames, Name),
        (Streams { count, rank }, hidden): (Streams, usize),
        feeds_back: bool,
    ) -> Result<Self> {
        let name = |long: &str, short: &str| {
            names.weight(&format!("{}.{long}", stem.0), &format!("{}_{short}", stem.1))
        };
        // A GGUF may stack the two that read the streams.
        let (wide, stacked) = (count * hidden, name("down_inject", "down_inject"));
        let mut load = |own: String, first: usize, outputs: usize| {
            let (name, first, len) = match weights.has(&stacked) {
                true => (&stacked, first, rank + count),
                false => (&own, 0, outputs),
            };
            let rows = Rows { outputs, place: &|row| first + row, scale: 1.0 / count as f32 };
            weights.load(name, [len, wide], Zeros::All, rows)
        };
        let down = load(name("input_mix_weight_down", "down"), 0, rank)?;
        let inject = feeds_back.then(|| load(name("block_inject_weight", "inject"), rank, count));
        Ok(Connection {
            streams: count,
            down,
            inject: inject.transpose()?,
            bias: weights.backend.vector(&vec![0.0; rank])?,
            up: weights.addend(&name("input_mix_weight_up", "up"), [wide, rank])?,
        })
    }

    /// Sets `out` to one stream, from the `normed` ones.
    pub(super) fn mix(
        &self,
        b: &mut B,
        out: &mut B::Buffer,
        normed: &B::Buffer,
        Gates { narrow, wide, shares }: &mut Gates<B::Buffer>,
    ) -> Result<()> {
        let inject = self.inject.as_ref().map(|matrix| (matrix, shares));
        b.project(
            normed,
            &mut Vec::from_iter([(&self.down, &mut *narrow)].into_iter().chain(inject)),
        )?;
        b.add_bias(narrow, &self.bias, Activation::Silu)?;
        b.project(narrow, &mut [(&self.up, wide)])?;
        Ok(b.mix_streams(out, normed, self.streams, Mix::Gated(wide))?)
    }
}
