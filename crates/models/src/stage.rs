//! A run of a model's layers on one backend, with all that they remember.

use std::ops::Range;

use blockdraft_backend::{Backend, KvFormat};

use crate::Input;
use crate::error::Result;
use crate::memory::{Memory, Store};
use crate::ngrams::NGrams;
use crate::parts::{Index, Layer, Names, Positions, Residual, Scratch, Weights};
use crate::placement::Placement;
use crate::spec::ModelSpec;

pub(crate) struct Stage<B: Backend> {
    /// The number of its first layer in the model.
    first: usize,
    layers: Vec<(Layer<B>, Store)>,
    /// Each with the layer that it comes before.
    ngrams: Vec<(usize, NGrams<B>)>,
    positions: Positions<B>,
    pub(crate) memory: Memory<B>,
    pub(crate) residual: Residual<B>,
    scratch: Scratch<B::Buffer>,
}

/// Which of a model's layers to load, and how.
#[derive(Clone)]
pub(crate) struct StageSpec<'a> {
    pub(crate) model: &'a ModelSpec,
    pub(crate) layers: Range<usize>,
    pub(crate) kv: KvFormat,
    pub(crate) placement: &'a Placement,
}

impl<B: Backend> Stage<B> {
    pub(crate) fn load(weights: &mut Weights<'_, B>, spec: StageSpec<'_>) -> Result<Self> {
        let StageSpec { model, kv, placement, .. } = spec;
        let (first, own) = (spec.layers.start, &model.layers[spec.layers]);
        let (checkpoint, streams) = (weights.checkpoint(), model.layers[0].stream_count());
        let (mut layers, mut ngrams, mut positions) =
            (Vec::new(), Vec::new(), Positions::default());
        for (index, layer) in own.iter().enumerate() {
            let names = Names::of(checkpoint).layer(model.root, first + index);
            let store = Store::of(layer);
            let in_store = store.count_in(&own[..index]);
            weights.residence = placement.residence_of(first + index);
            let loaded =
                Layer::load(weights, &mut positions, &names, &model.shape, layer, in_store)?;
            layers.push((loaded, store));
            if let Some(spec) = &layer.ngrams {
                let sizes = (streams, model.shape.hidden);
                ngrams.push((index, NGrams::load(weights, &names, sizes, spec, ngrams.len())?));
            }
        }
        let attentions = Vec::from_iter(own.iter().filter_map(|layer| layer.mixer.attention()));
        let index = attentions.first().map(|own| Index::load(weights, own, attentions.len(), kv));
        let index = index.transpose()?.flatten();
        Ok(Stage {
            first,
            layers,
            ngrams,
            positions,
            memory: Memory::new(weights.backend, (&model.shape, own), kv, index)?,
            residual: Residual::new(streams),
            scratch: Scratch::default(),
        })
    }

    /// Makes room for the inputs' trees, and works out what their positions decide.
    pub(crate) fn begin(&mut self, b: &mut B, inputs: &[Input<'_>]) -> Result<()> {
        let layout = self.memory.begin(b, inputs)?;
        self.positions.begin(b, &layout, &self.memory.full.batch)?;
        let history = self.memory.history.as_ref();
        let mut all = self.ngrams.iter_mut().zip(history.into_iter().cycle());
        all.try_for_each(|((_, ngrams), history)| ngrams.fetch(b, history))
    }

    /// Runs its layers on the residual. `tap` gets the hidden states after each layer in `tapped`.
    pub(crate) fn run(
        &mut self,
        b: &mut B,
        tapped: &[usize],
        mut tap: impl FnMut(&mut B, &B::Buffer, usize) -> Result<()>,
    ) -> Result<()> {
        let residual = &mut self.residual;
        for (index, (layer, store)) in self.layers.iter().enumerate() {
            let ngrams = self.ngrams.iter_mut().find(|(before, _)| *before == index);
            let is_normed = index > 0 && ngrams.is_none();
            if let Some(((_, ngrams), history)) = ngrams.zip(self.memory.history.as_mut()) {
                ngrams.add_to(b, &mut residual.values, history)?;
            }
            if !is_normed {
                residual.norm(b, &layer.norms[0])?;
            }
            let memory = self.memory.for_layer(*store);
            let next = self.layers.get(index + 1).map(|(next, _)| &next.norms[0]);
            layer.forward(b, residual, next, memory, &self.positions, &mut self.scratch)?;
            if tapped.contains(&(self.first + index)) {
                let states = residual.mean(b)?;
                tap(b, states, self.first + index)?;
            }
        }
        Ok(())
    }
}
