//! The residual, of one stream or of several, with the normed copy that sublayers read.

use blockdraft_backend::{Addend, Backend, Mix, Norm};

use super::Connection;
use super::connection::Gates;
use crate::error::Result;

/// The hidden states of a pass.
pub struct Residual<B: Backend> {
    /// Each row's streams, side by side.
    pub values: B::Buffer,
    streams: usize,
    normed: B::Buffer,
    /// What the sublayer in hand reads.
    input: B::Buffer,
    gates: Gates<B::Buffer>,
}

/// Where a sublayer's output goes.
pub(super) struct Writer<'a, B: Backend> {
    values: &'a mut B::Buffer,
    normed: &'a mut B::Buffer,
    shares: Option<&'a B::Buffer>,
}

impl<B: Backend> Residual<B> {
    /// One with no rows yet.
    pub fn new(streams: usize) -> Self {
        let [values, normed, input] = Default::default();
        Residual { values, streams, normed, input, gates: Gates::default() }
    }

    /// Sets every stream to what `fill` writes.
    pub fn start(
        &mut self,
        b: &mut B,
        fill: impl FnOnce(&mut B, &mut B::Buffer) -> Result<()>,
    ) -> Result<()> {
        if self.streams == 1 {
            return fill(b, &mut self.values);
        }
        fill(b, &mut self.input)?;
        let mut copy = |part| b.copy_columns(&mut self.values, &self.input, part, self.streams);
        Ok((0..self.streams).try_for_each(&mut copy)?)
    }

    /// Norms it for a layer, after its values were set.
    pub fn norm(&mut self, b: &mut B, norm: &Norm<B>) -> Result<()> {
        Ok(match self.streams {
            1 => b.rms_norm(&mut self.normed, &self.values, norm),
            streams => b.norm_streams(&mut self.normed, &self.values, streams, norm),
        }?)
    }

    /// The mean of its streams, which is what drafters are trained on.
    pub fn mean(&mut self, b: &mut B) -> Result<&B::Buffer> {
        if self.streams == 1 {
            return Ok(&self.values);
        }
        b.mix_streams(&mut self.input, &self.values, self.streams, Mix::Mean)?;
        Ok(&self.input)
    }

    /// The one stream that an output head reads, once it is normed by the final norm.
    pub(super) fn output(
        &mut self,
        b: &mut B,
        connection: Option<&Connection<B>>,
    ) -> Result<&B::Buffer> {
        let Some(connection) = connection else { return Ok(&self.normed) };
        connection.mix(b, &mut self.input, &self.normed, &mut self.gates)?;
        Ok(&self.input)
    }

    /// The input of a layer's first or second sublayer, and the place for its output.
    pub(super) fn read(
        &mut self,
        b: &mut B,
        sublayer: usize,
        connections: Option<&[Connection<B>; 2]>,
    ) -> Result<(&B::Buffer, Writer<'_, B>)> {
        let Residual { values, normed, input, gates, .. } = self;
        if let Some(connections) = connections {
            connections[sublayer].mix(b, input, normed, gates)?;
            return Ok((input, Writer { values, normed, shares: Some(&gates.shares) }));
        }
        // Experts still read their input while the next norm is written, so the two take turns.
        let (input, normed) = if sublayer == 0 { (normed, input) } else { (input, normed) };
        Ok((input, Writer { values, normed, shares: None }))
    }
}

impl<B: Backend> Writer<'_, B> {
    /// Adds to the residual, and norms that by `next`.
    pub(super) fn add(
        self,
        b: &mut B,
        addend: Addend<'_, B>,
        next: Option<&Norm<B>>,
    ) -> Result<()> {
        Ok(match (self.shares, next) {
            (None, None) => addend.add_to(b, self.values),
            (None, Some(next)) => b.add_and_norm(self.values, addend, self.normed, next),
            (Some(shares), next) => {
                let next = next.expect("streams are normed as they are added to");
                b.add_to_streams(self.values, (addend, shares), self.normed, next)
            }
        }?)
    }
}
