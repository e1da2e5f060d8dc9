//! The launches of cuda/streams.cu.

use blockdraft_backend::{Addend, Backend, KvFormat, Mix, NGramGate, Norm, Result};

use crate::Cuda;
use crate::args::*;
use crate::batch::Batch;
use crate::buffer::Buffer;
use crate::cache::Kv;
use crate::error::unsupported;
use crate::kernels::Kernel;
use crate::queue::Grid;

/// The channels in each of the streams of `x`.
fn stream_len(x: &Buffer, streams: usize) -> Result<usize> {
    assert!(x.columns.is_multiple_of(streams), "{} values in {streams} streams", x.columns);
    match x.columns / streams {
        len if len.is_multiple_of(4) => Ok(len),
        len => Err(unsupported(format!("streams of {len} values, only multiples of 4"))),
    }
}

impl Cuda {
    /// With `added`, a branch and its weights, it first changes `x`.
    pub(crate) fn launch_stream_norms(
        &mut self,
        out: &mut Buffer,
        (x, streams): (&Buffer, usize),
        added: Option<[&Buffer; 2]>,
        norm: &Norm<Self>,
    ) -> Result<()> {
        let len = stream_len(x, streams)?;
        let shapes = [(x.rows, len), (x.rows, streams)];
        assert!(added.is_none_or(|own| own.map(Buffer::shape) == shapes), "a branch for each row");
        let [branch, weights] = added.map_or([0; 2], |own| own.map(Buffer::address));
        // A block rounds one stream, so a run of 32 cannot span two.
        let reshape =
            if len.is_multiple_of(32) { Buffer::reshape_rounded } else { Buffer::reshape };
        let args = StreamsArgs {
            out: reshape(out, &self.queue.device, x.rows, x.columns)?,
            x: x.address(),
            branch,
            weights,
            gain: norm.gain.address(x.columns),
            epsilon: norm.epsilon,
            unused: 0,
        };
        let grid = Grid::new([x.rows, streams], ROW_THREADS as usize);
        self.queue.launch(Kernel::new("streams", "norm_streams"), grid, args)
    }

    pub(crate) fn launch_stream_sums(
        &mut self,
        sum: &mut Buffer,
        (addend, weights): (Addend<'_, Self>, &Buffer),
        out: &mut Buffer,
        norm: &Norm<Self>,
    ) -> Result<()> {
        let mut branch = std::mem::take(&mut self.scratch.branch);
        match addend {
            Addend::Rows(x) => self.copy_columns(&mut branch, x, 0, 1)?,
            Addend::Product(x, matrix) => self.project(x, &mut [(matrix, &mut branch)])?,
            Addend::Normed(x, norm) => self.rms_norm(&mut branch, x, norm)?,
            Addend::Experts(mixture) => self.run_experts(&mut branch, mixture)?,
        }
        sum.modify();
        self.launch_stream_norms(out, (sum, weights.columns), Some([&branch, weights]), norm)?;
        self.scratch.branch = branch;
        Ok(())
    }

    pub(crate) fn launch_stream_mix(
        &mut self,
        out: &mut Buffer,
        (x, streams): (&Buffer, usize),
        mix: Mix<'_, Self>,
    ) -> Result<()> {
        let len = stream_len(x, streams)?;
        let (gates, mixed) = match mix {
            Mix::Mean => (None, 0..streams),
            Mix::Gated(gates) => (Some(gates), 0..streams),
            Mix::Only(stream) => (None, stream..stream.saturating_add(1)),
        };
        self.assert_owns(&[&gates]);
        assert!(gates.is_none_or(|gates| gates.shape() == x.shape()), "a gate for each value");
        assert!(mixed.start < streams, "stream {} of {streams}", mixed.start);
        let args = MixStreamsArgs {
            out: out.reshape_rounded(&self.queue.device, x.rows, len)?,
            x: x.address(),
            gates: gates.map_or(0, Buffer::address),
            streams: streams as i32,
            first: mixed.start as i32,
            end: mixed.end as i32,
            unused: 0,
        };
        self.queue.launch(Kernel::new("streams", "mix_streams"), Grid::over_rows(x.rows, len), args)
    }

    pub(crate) fn launch_ngrams(
        &mut self,
        sum: &mut Buffer,
        [keys, values]: [&Buffer; 2],
        NGramGate { norms, convolution, dilation, .. }: &NGramGate<Self>,
        (trail, layer): (&Kv, usize),
        batch: &Batch,
    ) -> Result<()> {
        let (rows, columns) = sum.shape();
        let (streams, taps) = (columns / values.columns, convolution.len / columns);
        batch.assert_prepared_for(trail);
        assert_eq!(values.shape(), (batch.rows, stream_len(sum, streams)?), "a value for each row");
        assert!(rows == batch.rows && keys.shape() == sum.shape(), "a key for each stream");
        assert_eq!(trail.shape.trail_columns, Some(columns), "a trail of the streams");
        if trail.shape.format != KvFormat::F32 || *dilation > 1 << 20 {
            let format = trail.shape.format;
            return Err(unsupported(format!("n-grams in {format} with taps {dilation} apart")));
        }
        let args = NGramArgs {
            tables: batch.tables,
            trail: trail.layer(layer),
            x: sum.modify().values,
            keys: keys.address(),
            values: values.address(),
            gains: norms.each_ref().map(|norm| norm.gain.address(columns)),
            convolution: convolution.address(taps * columns),
            epsilons: norms.each_ref().map(|norm| norm.epsilon),
            columns: columns as i32,
            taps: taps as i32,
            dilation: *dilation as i32,
        };
        let by_stream = Grid::new([rows, streams], ROW_THREADS as usize);
        self.queue.launch(Kernel::new("streams", "gate_ngrams"), by_stream, args)?;
        let by_column = Grid::over_rows(rows, columns);
        self.queue.launch(Kernel::new("streams", "convolve_ngrams"), by_column, args)
    }
}
