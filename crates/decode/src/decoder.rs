//! A loaded model.

use std::sync::Arc;

use blockdraft_backend::Backend;
use blockdraft_formats::Checkpoint;
use blockdraft_models::ModelConfig;
use blockdraft_text::{ChatTemplate, Tokenizer};
use blockdraft_verify::{Planner, Sampling, Shape, Speculation};

use crate::disk::identity;
use crate::error::Result;
use crate::images::ImageMarkup;
use crate::passes::{OnBackend, Passes};
use crate::scheduler::Disk;
use crate::{CacheDir, Capacity, DrafterSource, Error, Intake, Language, Reply, Request, Setup};

/// A drafter that [`Decoder::load_drafter`] has loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DrafterId(usize);

/// A model on a backend, with its drafters if it has any. It keeps the last request's cache, so that
/// the next runs only what differs, and what it has learned of its drafters and of this machine.
pub struct Decoder {
    pub(crate) passes: Box<dyn Passes>,
    pub(crate) planner: Planner,
    pub(crate) lookup: bool,
    pub(crate) intake: Intake,
    pub(crate) capacity: Capacity,
    pub(crate) disk: Option<Disk>,
    pub(crate) on_prefill: Box<dyn FnMut(usize, usize) + Send>,
    /// What timed passes read, over and over, if it is not empty.
    pub(crate) timed_text: Vec<u32>,
    template: Option<ChatTemplate>,
    sampling: Sampling,
}

impl Decoder {
    /// Loads what `setup` names onto `backend`. The checkpoints are not needed afterwards.
    pub fn load<B: Backend>(backend: B, setup: &Setup<'_>) -> Result<Self> {
        Decoder::load_with(backend, setup, Language::read(setup.target)?)
    }

    /// The same, for a target whose language has been read already.
    pub fn load_with<B: Backend>(
        backend: B,
        setup: &Setup<'_>,
        language: Language,
    ) -> Result<Self> {
        let Language { tokenizer, template, sampling } = language;
        let read_markup = |tower| ImageMarkup::read(tower, setup.target, &tokenizer).map(Arc::new);
        let image_markup = setup.tower.map(read_markup).transpose()?;
        let context = setup.wanted_context()?;
        let passes: Box<dyn Passes> = Box::new(OnBackend::load(backend, setup)?);
        Ok(Decoder {
            planner: passes.new_planner(),
            lookup: setup.lookup,
            intake: Intake { tokenizer, image_markup, config: passes.config().clone(), context },
            capacity: Capacity {
                parallel: setup.places(),
                checkpoints: setup.checkpoints,
                tokens: setup.cache_tokens.unwrap_or(setup.usual_cache_tokens(context)),
            },
            passes,
            disk: None,
            on_prefill: Box::new(|_, _| ()),
            timed_text: Vec::new(),
            template,
            sampling,
        })
    }

    /// Keeps the prefix cache in `folder` too, for this decoder and any later one with the same files,
    /// settings, backend and program. `setup` is what it was loaded with, whose weights `threads` read
    /// once more to identify them. `arithmetic` names the backend, and must differ wherever its
    /// rounding could. See also [`Scheduler::save_cache`](crate::Scheduler::save_cache).
    pub fn keep_on_disk(
        &mut self,
        folder: &CacheDir,
        setup: &Setup<'_>,
        arithmetic: &str,
        threads: usize,
    ) -> Result<()> {
        let identity = identity::of_decoder(setup, arithmetic, threads)?;
        self.disk = Some(Disk::new(folder.clone(), identity, &mut *self.passes));
        Ok(())
    }

    /// The target's dimensions.
    pub fn config(&self) -> &ModelConfig {
        self.passes.config()
    }

    /// The target's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.intake.tokenizer
    }

    /// The target's chat template, if it has one.
    pub fn template(&self) -> Option<&ChatTemplate> {
        self.template.as_ref()
    }

    /// The sampling that the model's files recommend, else greedy.
    pub fn recommended_sampling(&self) -> &Sampling {
        &self.sampling
    }

    /// The most tokens in a prompt and its reply together.
    pub fn context(&self) -> usize {
        self.intake.context
    }

    /// What its [`Scheduler`](crate::Scheduler) may hold.
    pub fn capacity(&self) -> Capacity {
        self.capacity
    }

    /// What chooses its trees, and holds what it has learned.
    pub fn planner(&self) -> &Planner {
        &self.planner
    }

    /// The same, to tell it what an earlier one learned.
    pub fn planner_mut(&mut self) -> &mut Planner {
        &mut self.planner
    }

    /// Has each of its devices take its `bytes` in all now, where it would take them as the context grows.
    pub fn claim(&mut self, bytes: &[usize]) -> Result<()> {
        let Some((&home, away)) = bytes.split_first() else { return Ok(()) };
        self.passes.claim(home)?;
        Ok(self
            .passes
            .placement()
            .sites()
            .zip(away)
            .try_for_each(|(site, &own)| site.claim(own))?)
    }

    /// What prepares requests for its scheduler.
    pub fn intake(&self) -> &Intake {
        &self.intake
    }

    /// Calls `report` as a prompt is read, with the tokens that are done and those to do in all.
    pub fn on_prefill(&mut self, report: impl FnMut(usize, usize) + Send + 'static) {
        self.on_prefill = Box::new(report);
    }

    /// The bytes of the target's matrices in each format, most first.
    pub fn weight_bytes(&self) -> &[(&'static str, usize)] {
        self.passes.weight_bytes()
    }

    /// The bytes that the target's cache has grown to.
    pub fn cache_bytes(&self) -> usize {
        self.passes.cache_bytes()
    }

    /// Loads a further drafter for [`use_drafters`](Self::use_drafters): `drafter`, or else the MTP head
    /// of `target`, which is its own target. No memory plan leaves room for it.
    pub fn load_drafter(
        &mut self,
        target: &Checkpoint,
        drafter: Option<&Checkpoint>,
    ) -> Result<DrafterId> {
        let source = drafter.map_or(DrafterSource::Mtp, DrafterSource::Checkpoint);
        self.passes.add_drafter(source, target).map(DrafterId)
    }

    /// Speculates with these from now on. It forgets its cache and all that it has learned, so that
    /// drafters can be compared fairly, and stops keeping its cache on disk.
    pub fn use_drafters(&mut self, neural: Option<DrafterId>, lookup: bool) {
        self.use_rivals([neural, None], lookup);
    }

    /// The same with up to two drafters, between which the planner chooses by the length of the context.
    pub fn use_rivals(&mut self, neural: [Option<DrafterId>; 2], lookup: bool) {
        self.disk = None;
        self.passes.use_drafters(neural.into_iter().flatten().map(|id| id.0).collect());
        self.planner = self.passes.new_planner();
        self.lookup = lookup;
    }

    pub(crate) fn speculates(&self) -> bool {
        self.lookup || self.passes.draft_depth().is_some()
    }

    /// About how many times as fast as plain decoding its last reply was, if that ran alone. It compares the time
    /// that the steps took with what the planner has measured of plain ones, and is None if that is too little.
    pub fn gain_of(&self, reply: &Reply) -> Option<f64> {
        let tokens = reply.cached + reply.prefilled + reply.tokens.len() / 2;
        let share = self.planner.plain_share(reply.mean_width() as f32, tokens)?;
        let step_ms = reply.draft_ms() + reply.verify_ms();
        (step_ms > 0.0).then(|| reply.tau() * f64::from(share) * reply.verify_ms() / step_ms)
    }

    /// How a request would speculate. Without lookup, a chain cannot be longer than the drafter's block.
    pub fn speculation(&self, request: &Request) -> Result<Speculation> {
        let asked = request.width.map(check_width).transpose()?;
        let mut speculation = Speculation::default();
        speculation.shape = request.shape.unwrap_or_default();
        speculation.width = match (asked, self.passes.draft_depth()) {
            _ if self.lookup => asked,
            (Some(width @ 2..), None) => return Err(Error::NoDrafter { width }),
            (_, None) => Some(1),
            (Some(width), Some(depth)) if speculation.shape == Shape::Chain => {
                Some(width.min(depth + 1))
            }
            _ => asked,
        };
        speculation.lookup = self.lookup && speculation.width != Some(1);
        Ok(speculation)
    }

    /// A request's prompt as the model will see it. The model has a token for the start of an image,
    /// one for each of its patches, and one for its end. A lone patch token marks the place of the next
    /// image, and is written out as all of those. A place that is written out already stays as it is.
    /// For Qwen, as its templates write it, the lone token may have its start and its end already.
    pub fn expand_images(&self, request: &Request) -> Result<Vec<u32>> {
        self.intake.expand_images(request)
    }
}

pub(crate) fn check_width(width: usize) -> Result<usize> {
    let most = Request::MAX_WIDTH;
    if (1..=most).contains(&width) { Ok(width) } else { Err(Error::Width { width, most }) }
}
