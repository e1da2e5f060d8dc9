//! What a stage remembers of its sequences: a cache for each size of window, recurrent state, and the past
//! of its n-grams.

use blockdraft_backend::{Backend, KvFormat, Layout, Paged, Part, StateShape};
use blockdraft_kv::StateSlots;

use crate::error::Result;
use crate::ngrams::History;
use crate::parts::{Index, LayerShape, Pass};
use crate::spec::{LayerSpec, Mixer};
use crate::{Input, Logits};

/// Where a layer keeps what it remembers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Store {
    Cache { window: Option<usize> },
    State(StateShape),
}

impl Store {
    pub(crate) fn of(layer: &LayerSpec) -> Store {
        match layer.mixer {
            Mixer::Attention(attention) => Store::Cache { window: attention.window },
            Mixer::DeltaNet(shape) => Store::State(shape),
        }
    }

    /// How many of `layers` use it.
    pub(crate) fn count_in(self, layers: &[LayerSpec]) -> usize {
        layers.iter().filter(|layer| Store::of(layer) == self).count()
    }
}

struct State<B: Backend> {
    storage: B::State,
    shape: StateShape,
    slots: StateSlots,
}

pub(crate) struct Memory<B: Backend> {
    /// Every stage has this one, since its pages are how an engine counts a sequence's length.
    pub(crate) full: Pass<B>,
    windowed: Vec<Pass<B>>,
    state: Option<State<B>>,
    pub(crate) history: Option<History<B>>,
}

impl<B: Backend> Memory<B> {
    pub(crate) fn new(
        b: &mut B,
        (shape, layers): (&LayerShape, &[LayerSpec]),
        format: KvFormat,
        index: Option<Index<B>>,
    ) -> Result<Self> {
        let new_pass = |b: &mut B, window| {
            let count = Store::Cache { window }.count_in(layers);
            Pass::new(b, shape.kv_shape(count.max(1), format), window)
        };
        let ngrams = Vec::from_iter(layers.iter().filter_map(|layer| layer.ngrams));
        let columns = layers.first().map_or(1, LayerSpec::stream_count) * shape.hidden;
        let history = ngrams.first().map(|own| History::new(b, own, ngrams.len(), columns));
        let mut memory = Memory {
            history: history.transpose()?,
            full: new_pass(b, None)?.with_index(index),
            windowed: Vec::new(),
            state: None,
        };
        for (index, store) in layers.iter().map(Store::of).enumerate() {
            match store {
                _ if store.count_in(&layers[..index]) > 0 => {}
                Store::Cache { window: None } => {}
                Store::Cache { window } => memory.windowed.push(new_pass(b, window)?),
                Store::State(mut shape) => {
                    assert!(memory.state.is_none(), "recurrent layers must share one shape");
                    shape.layers = store.count_in(layers);
                    let storage = b.state(shape)?;
                    memory.state = Some(State { storage, shape, slots: StateSlots::new() });
                }
            }
        }
        Ok(memory)
    }

    /// The rows of this pass as a layer of that store sees them, and the recurrent state.
    pub(crate) fn for_layer(&mut self, store: Store) -> (&mut Pass<B>, Option<&mut B::State>) {
        let is_own = |pass: &&mut Pass<B>| store == Store::Cache { window: pass.cache.window() };
        let pass = self.windowed.iter_mut().find(is_own).unwrap_or(&mut self.full);
        (pass, self.state.as_mut().map(|state| &mut state.storage))
    }

    fn caches(&mut self) -> impl Iterator<Item = &mut Paged<B>> {
        let history = self.history.as_mut().map(|history| &mut history.pass);
        self.windowed.iter_mut().chain(history).chain([&mut self.full]).flat_map(Pass::caches)
    }

    /// Makes room for the inputs everywhere, and returns their layout in the full cache.
    pub(crate) fn begin(&mut self, b: &mut B, inputs: &[Input<'_>]) -> Result<Layout> {
        for pass in &mut self.windowed {
            begin_pass(b, pass, inputs)?;
        }
        let layout = begin_pass(b, &mut self.full, inputs)?;
        self.history.iter_mut().try_for_each(|history| history.begin(b, &layout))?;
        if let Some(State { storage, slots, .. }) = &mut self.state {
            inputs.iter().for_each(|input| slots.begin(input.sequence, input.is_kept));
            b.prepare_state(storage, &layout)?;
        }
        Ok(layout)
    }

    pub(crate) fn commit(&mut self, b: &mut B, sequence: usize, path: &[usize]) -> Result<()> {
        self.caches().try_for_each(|cache| cache.commit(b, sequence, path))?;
        self.history.iter_mut().for_each(|history| history.commit(sequence, path));
        if let Some(State { storage, slots, .. }) = &mut self.state
            && slots.commit(sequence, path)
        {
            b.commit_state(storage, sequence, path)?;
        }
        Ok(())
    }

    pub(crate) fn can_go_back(&self, sequence: usize, len: usize) -> bool {
        let committed = self.full.cache.len(sequence);
        self.state.iter().all(|state| state.slots.can_go_back(sequence, len, committed))
            && self.windowed.iter().all(|pass| pass.cache.can_go_back(sequence, len))
    }

    pub(crate) fn truncate(&mut self, sequence: usize, len: usize) -> usize {
        let mut len = if self.can_go_back(sequence, len) { len } else { 0 };
        if let Some(state) = &mut self.state {
            len = state.slots.truncate(sequence, len, self.full.cache.len(sequence));
        }
        self.caches().fold(len, |len, cache| cache.truncate(sequence, len))
    }

    pub(crate) fn fork(&mut self, b: &mut B, from: usize, to: usize) -> Result<()> {
        assert!(from != to, "sequence {to} cannot be forked into itself");
        self.truncate(to, 0);
        if let Some(state) = self.state.as_mut().filter(|_| self.full.cache.len(from) > 0) {
            b.copy_state(&mut state.storage, from, to)?;
        }
        self.caches().for_each(|cache| cache.fork(from, to));
        self.history.iter_mut().for_each(|history| history.fork(from, to));
        Ok(())
    }

    pub(crate) fn parts(&mut self) -> Vec<Part<'_, B>> {
        let passes = self.windowed.iter_mut().chain([&mut self.full]);
        passes
            .flat_map(Pass::caches)
            .map(|cache| Part::Pages { cache, lag: 0 })
            .chain(self.state.as_mut().map(|state| Part::State(&mut state.storage, state.shape)))
            .chain(self.history.iter_mut().flat_map(History::parts))
            .collect()
    }

    pub(crate) fn cache_bytes(&self) -> usize {
        let history = self.history.as_ref().map(|history| &history.pass);
        self.windowed.iter().chain(history).chain([&self.full]).map(Pass::bytes).sum()
    }
}

fn begin_pass<B: Backend>(b: &mut B, pass: &mut Pass<B>, inputs: &[Input<'_>]) -> Result<Layout> {
    let mut layout = Layout::new();
    for &Input { sequence, tree, logits, is_kept, images, .. } in inputs {
        let first = pass.cache.place(&mut layout, sequence, tree.clone());
        layout.set_images(images);
        let end = first + tree.width();
        layout.pick(match logits {
            Logits::None => end..end,
            Logits::Last => end - 1..end,
            Logits::All => first..end,
        });
        if is_kept {
            layout.keep_last();
        }
    }
    pass.begin(b, &layout)?;
    Ok(layout)
}
