//! Generating replies together with the hidden states and likeliest tokens that a drafter learns from.

use std::sync::Arc;

use blockdraft_backend::Backend;
use blockdraft_models::{Input, Logits, Model};
use blockdraft_text::{TextStream, Tokenizer};
use blockdraft_verify::{Sampler, Tree};

use crate::error::Result;
use crate::{Engine, Error, Finish, Intake, Request};

/// A reply, and what the target computed on the way to it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Recording {
    /// The prompt, and then the reply.
    pub tokens: Vec<u32>,
    /// How many of those are the prompt.
    pub prompt_len: usize,
    /// The reply's text.
    pub text: String,
    /// Why it ended.
    pub finish: Finish,
    /// For each token but the last, the hidden states after the tapped layers, side by side.
    pub features: Vec<f32>,
    /// For each token of the reply, the largest of the logits that it was chosen from, best first.
    pub labels: Vec<Vec<(u32, f32)>>,
}

/// What to keep, and how many replies to write at once.
#[derive(Clone, Copy, Debug)]
pub struct RecordOptions<'a> {
    /// Layers of the target, from 0.
    pub taps: &'a [usize],
    /// The number of logits in a label.
    pub labels: usize,
    /// The most sequences in a pass.
    pub batch: usize,
}

/// A target that decodes plainly. Its tokens are those that the engine would give.
pub struct Recorder {
    target: Box<dyn Record>,
    tokenizer: Arc<Tokenizer>,
    context: usize,
}

/// Hides the backend's type from the recorder.
pub(crate) trait Record {
    fn truncate(&mut self, sequence: usize, len: usize) -> usize;
    /// Runs what each slot has not run yet, or as much as a pass holds.
    fn step(&mut self, slots: &mut [Slot], options: RecordOptions<'_>) -> Result<()>;
}

/// One sequence of the batch. Between requests it keeps the last prompt, whose start is often shared.
#[derive(Default)]
pub(crate) struct Slot {
    recording: Recording,
    /// The number of tokens that have been run.
    cached: usize,
    running: Option<Running>,
}

struct Running {
    request: usize,
    sampler: Sampler,
    stream: TextStream,
    most_tokens: usize,
}

impl Engine {
    /// Gives up the drafters, to record training data.
    #[doc(hidden)]
    pub fn into_recorder(self) -> Recorder {
        let Engine { decoder, intake: Intake { tokenizer, context, .. }, .. } = self;
        Recorder { target: decoder.into_record(), tokenizer, context }
    }
}

impl Recorder {
    /// The target's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Answers each request with at least one token. Of a request, it reads the prompt, the sampling,
    /// the token limit and the stop strings.
    pub fn record(
        &mut self,
        requests: &[Request],
        options: RecordOptions<'_>,
    ) -> Result<Vec<Recording>> {
        let mut recordings = vec![Recording::default(); requests.len()];
        let mut slots = Vec::from_iter((0..options.batch.max(1)).map(|_| Slot::default()));
        let mut waiting = requests.iter().enumerate();
        loop {
            let free = slots.iter_mut().enumerate().filter(|(_, slot)| slot.running.is_none());
            for (slot, request) in free.zip(&mut waiting) {
                self.start(slot, request)?;
            }
            if slots.iter().all(|slot| slot.running.is_none()) {
                return Ok(recordings);
            }
            self.target.step(&mut slots, options)?;
            for slot in &mut slots {
                if let Some(request) = slot.write(self.tokenizer.end_tokens()) {
                    recordings[request] = slot.recording.clone();
                }
            }
        }
    }

    fn start(
        &mut self,
        (sequence, slot): (usize, &mut Slot),
        (index, request): (usize, &Request),
    ) -> Result<()> {
        let (prompt, context) = (&request.prompt, self.context);
        let (_, before_last) = prompt.split_last().ok_or(Error::EmptyPrompt)?;
        if prompt.len() >= context {
            return Err(Error::ContextFull { tokens: prompt.len() + 1, context });
        }
        let Recording { tokens, mut features, .. } = std::mem::take(&mut slot.recording);
        let shared = tokens[..slot.cached].iter().zip(before_last).take_while(|(a, b)| a == b);
        let row_len = features.len().checked_div(slot.cached).unwrap_or(0);
        slot.cached = self.target.truncate(sequence, shared.count());
        features.truncate(slot.cached * row_len);
        slot.recording = Recording {
            tokens: prompt.clone(),
            prompt_len: prompt.len(),
            features,
            ..Recording::default()
        };
        slot.running = Some(Running {
            request: index,
            sampler: Sampler::new(request.sampling.clone(), prompt)?,
            stream: self.tokenizer.stream(&request.stops)?,
            most_tokens: prompt.len()
                + request.max_tokens.unwrap_or(context).min(context - prompt.len()),
        });
        Ok(())
    }
}

impl Slot {
    /// Adds the text of the token that the last step chose. Returns the request, if that ends it.
    fn write(&mut self, end_tokens: &[u32]) -> Option<usize> {
        let (running, recording) = (self.running.as_mut()?, &mut self.recording);
        if self.cached < recording.prompt_len {
            return None;
        }
        let token = recording.tokens[self.cached];
        let is_end = end_tokens.contains(&token);
        if !is_end {
            recording.text += &running.stream.push(token);
        }
        if is_end || running.stream.stopped() {
            recording.finish = Finish::Stop;
        } else if recording.tokens.len() < running.most_tokens {
            return None;
        }
        let Running { request, stream, .. } = self.running.take()?;
        recording.text += &stream.finish();
        Some(request)
    }
}

impl<B: Backend> Record for (Model<B>, B) {
    fn truncate(&mut self, sequence: usize, len: usize) -> usize {
        self.0.truncate(sequence, len)
    }

    fn step(&mut self, slots: &mut [Slot], options: RecordOptions<'_>) -> Result<()> {
        let (model, backend) = self;
        // Every sequence gets a row, and prompts share the rest.
        let (mut parts, mut spare_rows) = (Vec::new(), B::PREFILL_ROWS);
        for (sequence, slot) in slots.iter_mut().enumerate().filter(|(_, s)| s.running.is_some()) {
            let pending = &slot.recording.tokens[slot.cached..];
            let rows = pending.len().min(1 + spare_rows);
            spare_rows -= rows - 1;
            let logits = if rows == pending.len() { Logits::Last } else { Logits::None };
            parts.push((sequence, Tree::chain(&pending[..rows]), logits, slot));
        }
        let inputs = parts
            .iter()
            .map(|(sequence, chain, logits, _)| Input::new(*sequence, chain, *logits).kept());
        let logits = model.forward(backend, &Vec::from_iter(inputs), options.taps)?;

        let (mut roots, mut samplers, mut recordings) = (Vec::new(), Vec::new(), Vec::new());
        for (_, chain, _, slot) in parts.iter_mut().filter(|part| part.2 == Logits::Last) {
            roots.push(Tree::new(chain.tokens()[chain.width() - 1]));
            samplers.extend(slot.running.as_mut().map(|running| &mut running.sampler));
            recordings.push(&mut slot.recording);
        }
        if !roots.is_empty() {
            if options.labels > 0 {
                let labels = backend.candidates(logits, options.labels)?;
                recordings.iter_mut().zip(labels).for_each(|(own, label)| own.labels.push(label));
            }
            let walks = backend.walk(logits, &mut Vec::from_iter(roots.iter().zip(samplers)))?;
            recordings.iter_mut().zip(walks).for_each(|(own, walk)| own.tokens.push(walk[0].token));
        }

        let row_len = options.taps.len() * model.config().hidden;
        let features =
            if row_len > 0 { backend.read(model.as_target().features)? } else { Vec::new() };
        let mut features = &features[..];
        for (sequence, chain, _, slot) in parts {
            let own;
            (own, features) = features.split_at(chain.width() * row_len);
            slot.recording.features.extend(own);
            slot.cached += chain.width();
            model.commit(backend, sequence, &Vec::from_iter(0..chain.width()))?;
        }
        Ok(())
    }
}
