//! The decoding loop.

use std::ops::ControlFlow;
use std::time::Instant;

use blockdraft_formats::Checkpoint;
use blockdraft_models::ModelConfig;
use blockdraft_text::{ChatTemplate, Tokenizer};
use blockdraft_verify::{Sampler, Sampling, Tree};

use crate::decoder::Decode;
use crate::error::Result;
use crate::image_prompt::ImageMarkup;
use crate::reply::Writer;
use crate::{Device, EngineBuilder, Error, Reply, Request, Shape, StepRecord};

/// The fastest chain in the measurements of docs/benchmarks.md.
const DEFAULT_WIDTH: usize = 3;

/// A loaded model, with its drafter if it has one. It serves one request at a time, and keeps that
/// request's cache so that the next runs only what differs.
pub struct Engine {
    pub(crate) decoder: Box<dyn Decode>,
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

    /// The shape and the most rows of a request's verify passes. A chain cannot be longer than the
    /// drafter's block.
    pub fn speculation(&self, request: &Request) -> Result<(Shape, usize)> {
        let (shape, depth) = (request.shape.unwrap_or(Shape::Chain), self.decoder.draft_depth());
        let width =
            check_width(request.width.unwrap_or(if depth.is_some() { DEFAULT_WIDTH } else { 1 }))?;
        match depth {
            None if width > 1 => Err(Error::NoDrafter { width }),
            Some(depth) if shape == Shape::Chain => Ok((shape, width.min(depth + 1))),
            _ => Ok((shape, width)),
        }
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
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Reply> {
        let (prompt, images) = self.place_images(request)?;
        let (prompt, (shape, width)) = (&prompt[..], self.speculation(request)?);
        let (_, context) = prompt.split_last().ok_or(Error::EmptyPrompt)?;
        self.config().check_tokens(prompt)?;
        let limit = self.room_after(prompt.len())?.min(request.max_tokens.unwrap_or(usize::MAX));
        let end_tokens = if request.ignore_eos { &[] } else { self.tokenizer.end_tokens() };
        let mut writer =
            Writer::new(self.tokenizer.stream(&request.stops)?, end_tokens, limit, &mut on_text);
        let mut sampler = Sampler::new(request.sampling.clone(), prompt)?;
        if writer.finished() {
            return Ok(writer.into_reply());
        }

        let (decoder, started) = (&mut *self.decoder, Instant::now());
        let launched = decoder.kernel_launches();
        let fresh = &prompt[decoder.rewind_and_show(context, &images)?..];
        let (mut first, mut done) = (None, 0);
        for chunk in fresh.chunks(decoder.prefill_rows()) {
            (self.on_prefill)(done, fresh.len());
            done += chunk.len();
            first = decoder.prefill(chunk, (done == fresh.len()).then_some(&mut sampler))?;
        }
        (self.on_prefill)(done, done);
        (writer.reply.prefilled, writer.reply.prefill_time) = (fresh.len(), started.elapsed());
        writer.extend(first);

        let started = Instant::now();
        while !writer.finished() {
            let (anchor, drafting) =
                (writer.reply.tokens[writer.reply.tokens.len() - 1], Instant::now());
            let tree = match shape {
                _ if width == 1 => Tree::new(anchor),
                Shape::Chain => {
                    decoder.draft(anchor, width - 1, &sampler)?.chain(anchor, width, &sampler)
                }
                Shape::Tree => {
                    decoder.draft(anchor, width - 1, &sampler)?.tree(anchor, width, &sampler)
                }
            };
            let verifying = Instant::now();
            // A lone anchor is sure to be committed, which saves recurrent layers a second walk.
            let (path, tokens): (Vec<_>, Vec<_>) = match tree.width() {
                1 => (vec![0], vec![decoder.sample_last(&tree, &mut sampler)?]),
                _ => decoder
                    .verify(&tree, &mut sampler)?
                    .iter()
                    .map(|step| (step.node, step.token))
                    .unzip(),
            };
            writer.reply.verify_time += verifying.elapsed();

            let taken = writer.extend(tokens);
            let committing = Instant::now();
            decoder.commit(&tree, &path[..taken])?;
            let reply = &mut writer.reply;
            if decoder.draft_depth().is_some() {
                // Nearly all of a commit is the drafter taking in the new rows.
                reply.draft_time += verifying - drafting + committing.elapsed();
            }
            reply.steps += 1;
            reply.rows += tree.width();
            reply.trace.extend(request.trace.then(|| StepRecord { tree, accepted: taken - 1 }));
        }
        writer.reply.decode_time = started.elapsed();
        writer.reply.kernel_launches = decoder.kernel_launches() - launched;
        Ok(writer.into_reply())
    }

    pub(crate) fn room_after(&self, tokens: usize) -> Result<usize> {
        self.context.checked_sub(tokens).ok_or(Error::ContextFull { tokens, context: self.context })
    }
}

pub(crate) fn check_width(width: usize) -> Result<usize> {
    let most = Request::MAX_WIDTH;
    if (1..=most).contains(&width) { Ok(width) } else { Err(Error::Width { width, most }) }
}
