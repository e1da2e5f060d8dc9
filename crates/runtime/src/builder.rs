//! The settings of an engine.

use std::path::Path;

use blockdraft_backend::KvFormat;
use blockdraft_cpu::{Cpu, Isa};
use blockdraft_decode::{DrafterSource, Setup};
use blockdraft_formats::Checkpoint;
use blockdraft_models::Quantization;

use crate::{CacheDir, Device, Result};

/// The settings of an [`Engine`](crate::Engine) that are fixed when it loads.
#[must_use]
#[derive(Clone, Copy)]
pub struct EngineBuilder<'a> {
    pub(crate) setup: Setup<'a>,
    pub(crate) is_speculation_optional: bool,
    pub(crate) is_vision_optional: bool,
    pub(crate) cache_dir: Option<&'a CacheDir>,
    pub(crate) planner_dir: Option<&'a Path>,
    pub(crate) isa: Isa,
    pub(crate) device: Device,
    pub(crate) cards: &'a [usize],
    pub(crate) memory: Option<usize>,
    threads: Option<usize>,
}

impl<'a> EngineBuilder<'a> {
    pub(crate) fn new(target: &'a Checkpoint) -> Self {
        EngineBuilder {
            setup: Setup::new(target),
            is_speculation_optional: false,
            is_vision_optional: false,
            cache_dir: None,
            planner_dir: None,
            isa: Isa::best(),
            device: Device::Auto,
            cards: &[],
            memory: None,
            threads: None,
        }
    }

    /// Speculates with this drafter. Building fails if it does not fit the target.
    pub fn drafter(mut self, drafter: &'a Checkpoint) -> Self {
        self.setup.drafter = Some(DrafterSource::Checkpoint(drafter));
        self
    }

    /// Speculates with the target's own MTP head. Building fails if it has none.
    pub fn mtp(mut self) -> Self {
        self.setup.drafter = Some(DrafterSource::Mtp);
        self
    }

    /// Loads a second drafter, or with None the target's MTP head. The planner compares the two as it
    /// goes, and at each length of context uses the faster. Building fails if it does not fit the target.
    pub fn rival(mut self, drafter: Option<&'a Checkpoint>) -> Self {
        self.setup.rival = Some(drafter.map_or(DrafterSource::Mtp, DrafterSource::Checkpoint));
        self
    }

    /// Also guesses from the prompt and the reply so far, which needs no weights and suits any model.
    pub fn lookup(mut self) -> Self {
        self.setup.lookup = true;
        self
    }

    /// Drops the drafters and the MTP head, but not the lookup.
    pub fn without_drafter(mut self) -> Self {
        (self.setup.drafter, self.setup.rival) = (None, None);
        self
    }

    /// Lets loading shrink or drop the drafter and the lookup, where the model runs on its device
    /// only so and has no [`rival`](Self::rival). [`Engine::savings`](crate::Engine::savings) tells what it did.
    pub fn optional_speculation(self) -> Self {
        EngineBuilder { is_speculation_optional: true, ..self }
    }

    /// Loads a vision tower, so that requests can have images. `tower` is the target itself if that is
    /// safetensors, or else its mmproj file. Building fails if it does not fit the target.
    pub fn vision(mut self, tower: &'a Checkpoint) -> Self {
        self.setup.tower = Some(tower);
        self
    }

    /// Lets loading drop the vision tower, where the model fits its device only so.
    pub fn optional_vision(self) -> Self {
        EngineBuilder { is_vision_optional: true, ..self }
    }

    /// Drops the vision tower.
    pub fn without_vision(mut self) -> Self {
        self.setup.tower = None;
        self
    }

    /// What to do with float weights, the drafter's too.
    pub fn quantization(mut self, quantization: Quantization) -> Self {
        self.setup.options.quantization = quantization;
        self
    }

    /// The format of the caches. The default is f16.
    pub fn kv(mut self, format: KvFormat) -> Self {
        self.setup.options.kv = format;
        self
    }

    /// The most tokens in a prompt and its reply together. The default is the trained length, or
    /// what fits. It takes no memory until it is used.
    pub fn context(mut self, tokens: usize) -> Self {
        self.setup.context = Some(tokens);
        self
    }

    /// The requests that a [`Scheduler`](crate::Scheduler) runs at once. The default is 1.
    pub fn parallel(mut self, requests: usize) -> Self {
        self.setup.parallel = requests.max(1);
        self
    }

    /// The texts that the prefix cache keeps, besides the last in each of those places. The default is none.
    pub fn checkpoints(mut self, texts: usize) -> Self {
        self.setup.checkpoints = texts;
        self
    }

    /// The tokens in the KV cache, of all requests and checkpoints together, which also limits the
    /// context. The default is a context for each, up to 8, or what fits: on the CPU, half of that.
    pub fn cache_tokens(mut self, tokens: usize) -> Self {
        self.setup.cache_tokens = Some(tokens);
        self
    }

    /// Keeps the prefix cache on disk too, for this engine and any later one with the same files,
    /// settings, device and program. Building then reads the weights once more, to identify them. A
    /// recurrent or windowed model needs [`checkpoints`](Self::checkpoints) to store more than the ends
    /// of its replies. See also [`Scheduler::save_cache`](crate::Scheduler::save_cache).
    pub fn cache_dir(self, folder: &'a CacheDir) -> Self {
        EngineBuilder { cache_dir: Some(folder), ..self }
    }

    /// Starts from what the last engine with the same weights, settings and device learned about their
    /// speed, and keeps that in `folder` when it is dropped. No token depends on it. The program uses
    /// [`LearnedFile::default_folder`](crate::LearnedFile::default_folder).
    pub fn remember_in(self, folder: &'a Path) -> Self {
        EngineBuilder { planner_dir: Some(folder), ..self }
    }

    /// Where to run. The default is [`Device::Auto`].
    pub fn device(self, device: Device) -> Self {
        EngineBuilder { device, ..self }
    }

    /// The cards of [`Device::Cuda`] to use, by their numbers from 0. The first gets the first layers, the
    /// output head and the drafters. Panics if one is named twice.
    pub fn cards(self, cards: &'a [usize]) -> Self {
        assert!((1..cards.len()).all(|at| !cards[..at].contains(&cards[at])), "cards {cards:?}");
        EngineBuilder { cards, ..self }
    }

    /// The most bytes that it may use of each card, the driver's included, or with [`Device::Cpu`] of the
    /// host. The default is what is free.
    pub fn memory(self, bytes: usize) -> Self {
        EngineBuilder { memory: Some(bytes), ..self }
    }

    /// The default is one thread for each physical core. It starts no more than the system can run at
    /// once, since the others would only wait for those.
    pub fn threads(self, threads: usize) -> Self {
        EngineBuilder { threads: Some(threads.max(1)), ..self }
    }

    /// The CPU kernels' instruction set. The default is the fastest.
    pub fn isa(self, isa: Isa) -> Self {
        EngineBuilder { isa, ..self }
    }

    /// The context that was set, or else the trained length.
    pub fn wanted_context(&self) -> Result<usize> {
        self.setup.wanted_context()
    }

    pub(crate) fn thread_count(&self) -> usize {
        let most = std::thread::available_parallelism().map_or(usize::MAX, usize::from);
        self.threads.map_or_else(Cpu::default_threads, |threads| threads.min(most))
    }
}
