//! How an MTP head makes its residual from a token and the hidden state before it.

use blockdraft_backend::{Backend, Mix, Norm};
use blockdraft_models::parts::Weights;

use super::names::MtpNames;
use crate::error::Result;

pub(super) struct Join<B: Backend> {
    streams: usize,
    /// Over the token's embedding, and over each stream of the state.
    norms: [Norm<B>; 2],
    /// One that reads the two side by side, or one for each.
    matrices: Vec<B::Matrix>,
    buffers: [B::Buffer; 5],
}

impl<B: Backend> Join<B> {
    pub(super) fn load(
        weights: &mut Weights<'_, B>,
        names: &MtpNames,
        [streams, hidden]: [usize; 2],
        epsilon: f32,
    ) -> Result<Self> {
        let mut norm = |index: usize, len| {
            weights.offset_norm(&names.norms[index], len, epsilon, names.norm_offset)
        };
        let norms = [norm(0, hidden)?, norm(1, streams * hidden)?];
        let shape = [hidden, 2 * hidden / names.join.len()];
        let matrices = names.join.iter().map(|name| Ok(weights.matrix(name, shape)?));
        Ok(Join {
            streams,
            norms,
            matrices: matrices.collect::<Result<_>>()?,
            buffers: Default::default(),
        })
    }

    /// Sets each stream of `out` from the batch's tokens and that stream of `states`.
    pub(super) fn run(
        &mut self,
        b: &mut B,
        out: &mut B::Buffer,
        (table, batch): (&B::Matrix, &B::Batch),
        states: &B::Buffer,
    ) -> Result<()> {
        let [token, normed, stream, joined, result] = &mut self.buffers;
        b.embed(out, table, 1.0, batch)?;
        b.rms_norm(token, out, &self.norms[0])?;
        let start = |b: &mut B, [out, joined]: [&mut B::Buffer; 2], token: &B::Buffer| match &self
            .matrices[..]
        {
            [of_token, _] => b.project(token, &mut [(of_token, out)]),
            _ => b.copy_columns(joined, token, 0, 2),
        };
        let end = |b: &mut B, [out, joined]: [&mut B::Buffer; 2], state: &B::Buffer| {
            if let [_, of_state] = &self.matrices[..] {
                return b.project_add(out, state, of_state);
            }
            b.copy_columns(joined, state, 1, 2)?;
            b.project(joined, &mut [(&self.matrices[0], out)])
        };
        if self.streams == 1 {
            start(b, [out, joined], token)?;
            // A buffer that is never used takes no memory.
            b.rms_norm(token, states, &self.norms[1])?;
            return Ok(end(b, [out, joined], token)?);
        }
        b.norm_streams(normed, states, self.streams, &self.norms[1])?;
        for own in 0..self.streams {
            b.mix_streams(stream, normed, self.streams, Mix::Only(own))?;
            start(b, [result, joined], token)?;
            end(b, [result, joined], stream)?;
            b.copy_columns(out, result, own, self.streams)?;
        }
        Ok(())
    }
}
