//! A loaded model, and starting requests on it.

use std::ops::ControlFlow;
use std::time::Instant;

use blockdraft_formats::Checkpoint;
use blockdraft_models::ModelConfig;
use blockdraft_text::{ChatTemplate, Tokenizer};
use blockdraft_verify::{Planner, Sampler, Sampling, Speculation};

use crate::decoder::{ALONE, Decode, Source};
use crate::error::Result;
use crate::image_prompt::ImageMarkup;
use crate::reply::{OnText, Writer};
use crate::step::Running;
use crate::{Device, EngineBuilder, Error, Reply, Request, Shape};

/// A drafter that [`Engine::load_drafter`] has loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DrafterId(usize);

/// A loaded model, with its drafters if it has any. It keeps the last request's cache, so that the
/// next runs only what differs, and what it has learned of its drafters and of this machine.
pub struct Engine {
    pub(crate) decoder: Box<dyn Decode>,
    pub(crate) planner: Planner,
    pub(crate) lookup: bool,
    pub(crate) tokenizer: Tokenizer,
    pub(crate) template: Option<ChatTemplate>,
    pub(crate) image_markup: Option<ImageMarkup>,
    pub(crate) sampling: Sampling,
    pub(crate) device: Device,
    pub(crate) description: String,
    pub(crate) context: usize,
    pub(crate) on_prefill: Box<dyn FnMut(usize, usize) + Send>,
}

impl Engine {
    /// Starts to load `target`.
    pub fn builder(target: &Checkpoint) -> EngineBuilder<'_> {
        EngineBuilder::new(target)
    }

    /// The target's dimensions.
    pub fn config(&self) -> &ModelConfig {
        self.decoder.config()
    }

    /// The target's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The target's chat template, if it has one.
    pub fn template(&self) -> Option<&ChatTemplate> {
        self.template.as_ref()
    }

    /// The sampling that the model's files recommend, else greedy.
    pub fn recommended_sampling(&self) -> &Sampling {
        &self.sampling
    }

    /// What it runs on, which is never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.device
    }

    /// The same in words, with the reason if a card was passed over.
    pub fn device_description(&self) -> &str {
        &self.description
    }

    /// The most tokens in a prompt and its reply together.
    pub fn context(&self) -> usize {
        self.context
    }

    /// Calls `report` as a prompt is read, with the tokens that are done and those to do in all.
    pub fn on_prefill(&mut self, report: impl FnMut(usize, usize) + Send + 'static) {
        self.on_prefill = Box::new(report);
    }

    /// The bytes of the target's matrices in each format, most first.
    pub fn weight_bytes(&self) -> &[(&'static str, usize)] {
        self.decoder.weight_bytes()
    }

    /// The bytes that the target's cache has grown to.
    pub fn cache_bytes(&self) -> usize {
        self.decoder.cache_bytes()
    }

    /// Loads a further drafter for [`use_drafters`](Self::use_drafters): `drafter`, or else the MTP head
    /// of `target`, which is this engine's own checkpoint. The engine's context leaves no room for it.
    pub fn load_drafter(
        &mut self,
        target: &Checkpoint,
        drafter: Option<&Checkpoint>,
    ) -> Result<DrafterId> {
        self.decoder
            .add_drafter(drafter.map_or(Source::Mtp, Source::Checkpoint), target)
            .map(DrafterId)
    }

    /// Speculates with these from now on. It forgets its cache and all that it has learned, so that
    /// drafters can be compared fairly.
    pub fn use_drafters(&mut self, neural: Option<DrafterId>, lookup: bool) {
        self.decoder.use_drafter(neural.map(|id| id.0));
        (self.planner, self.lookup) = (self.decoder.planner(), lookup);
    }

    pub(crate) fn speculates(&self) -> bool {
        self.lookup || self.decoder.draft_depth().is_some()
    }

    /// How a request would speculate. Without lookup, a chain cannot be longer than the drafter's block.
    pub fn speculation(&self, request: &Request) -> Result<Speculation> {
        let mut speculation = Speculation::default();
        speculation.shape = request.shape.unwrap_or_default();
        speculation.width =
            match (request.width.map(check_width).transpose()?, self.decoder.draft_depth()) {
                (width, _) if self.lookup => width,
                (Some(width @ 2..), None) => return Err(Error::NoDrafter { width }),
                (_, None) => Some(1),
                (Some(width), Some(depth)) if speculation.shape == Shape::Chain => {
                    Some(width.min(depth + 1))
                }
                (width, _) => width,
            };
        speculation.lookup = self.lookup && speculation.width != Some(1);
        Ok(speculation)
    }

    /// Generates a whole reply.
    pub fn generate(&mut self, request: &Request) -> Result<Reply> {
        self.stream(request, |_| ControlFlow::Continue(()))
    }

    /// Generates a reply, passing its text to `on_text` as it grows, in pieces that may be empty.
    /// Breaking cancels the reply.
    pub fn stream(
        &mut self,
        request: &Request,
        on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Reply> {
        let mut reply = Reply::default();
        let running = self.start(ALONE, request, Box::new(on_text))?;
        self.decode(Vec::from_iter(running), std::slice::from_mut(&mut reply))?;
        Ok(reply)
    }

    /// Generates replies together: after the prompts are read in turn, one draft and one pass serve
    /// them all. Each has the tokens that it would have alone, and a cache of its own, for which the
    /// engine's context leaves no room.
    pub fn generate_batch(&mut self, requests: &[Request]) -> Result<Vec<Reply>> {
        let mut replies = vec![Reply::default(); requests.len()];
        let start = |(sequence, request)| {
            self.start(sequence, request, Box::new(|_| ControlFlow::Continue(())))
        };
        let running = requests.iter().enumerate().map(start).collect::<Result<Vec<_>>>();
        let decoded = running
            .and_then(|running| self.decode(running.into_iter().flatten().collect(), &mut replies));
        (1..requests.len()).for_each(|sequence| self.decoder.truncate(sequence, 0));
        decoded.map(|()| replies)
    }

    /// Reads the prompt and samples the first token. Returns None if the reply has room for none.
    fn start<'a>(
        &mut self,
        sequence: usize,
        request: &Request,
        on_text: OnText<'a>,
    ) -> Result<Option<Running<'a>>> {
        let ((mut prompt, images), speculation) =
            (self.place_images(request)?, self.speculation(request)?);
        let (_, context) = prompt.split_last().ok_or(Error::EmptyPrompt)?;
        self.config().check_tokens(&prompt)?;
        let limit = self.room_after(prompt.len())?.min(request.max_tokens.unwrap_or(usize::MAX));
        let end_tokens = if request.ignore_eos { &[] } else { self.tokenizer.end_tokens() };
        let mut writer = Writer::new(
            self.tokenizer.stream(&request.stops)?,
            end_tokens.to_vec(),
            limit,
            on_text,
        );
        let mut sampler = Sampler::new(request.sampling.clone(), &prompt)?;
        if limit == 0 {
            return Ok(None);
        }

        let (decoder, started) = (&mut *self.decoder, Instant::now());
        let launched = decoder.kernel_launches();
        let fresh = &prompt[decoder.rewind_and_show(sequence, context, &images)?..];
        let (mut first, mut done) = (None, 0);
        for chunk in fresh.chunks(decoder.prefill_rows()) {
            (self.on_prefill)(done, fresh.len());
            done += chunk.len();
            first =
                decoder.prefill(sequence, chunk, (done == fresh.len()).then_some(&mut sampler))?;
        }
        (self.on_prefill)(done, done);
        (writer.reply.prefilled, writer.reply.prefill_time) = (fresh.len(), started.elapsed());
        writer.reply.kernel_launches = decoder.kernel_launches() - launched;
        writer.extend(first);

        let indexing = Instant::now();
        prompt.extend(first);
        let guesser =
            self.planner.guesser(&prompt, &request.sampling, speculation).with_room(limit - 1);
        writer.reply.decode_time = indexing.elapsed();
        Ok(Some(Running { sequence, writer, sampler, guesser, is_traced: request.trace }))
    }

    pub(crate) fn room_after(&self, tokens: usize) -> Result<usize> {
        self.context.checked_sub(tokens).ok_or(Error::ContextFull { tokens, context: self.context })
    }
}

pub(crate) fn check_width(width: usize) -> Result<usize> {
    let most = Request::MAX_WIDTH;
    if (1..=most).contains(&width) { Ok(width) } else { Err(Error::Width { width, most }) }
}
