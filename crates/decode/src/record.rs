//! Generating replies together with the hidden states and likeliest tokens that a drafter learns from.

use crate::error::Result;
use crate::passes::Passes;
use crate::scheduler::{Observer, Rows};
use crate::{Decoder, Error, Finish, Request, Scheduler};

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

/// Follows the scheduler's passes. Each recording's tokens are those that have been run so far.
struct Recorder {
    recordings: Vec<Recording>,
    /// The values in one token's features.
    row_len: usize,
    labels: usize,
}

impl Decoder {
    /// Answers each request with at least one token, by plain decoding. Of a request, it reads the
    /// prompt, the sampling, the token limit and the stop strings. It empties the cache.
    pub fn record(
        &mut self,
        requests: &[Request],
        options: RecordOptions<'_>,
    ) -> Result<Vec<Recording>> {
        let layers = self.config().layers;
        if options.taps.iter().any(|&tap| tap >= layers) {
            return Err(Error::Taps { taps: options.taps.to_vec(), layers });
        }
        let plain = requests.iter().map(|request| self.plain(request));
        let plain = plain.collect::<Result<Vec<_>>>()?;
        let mut recorder = Recorder {
            recordings: vec![Recording::default(); requests.len()],
            row_len: options.taps.len() * self.config().hidden,
            labels: options.labels,
        };

        // A cache from before, in memory or on disk, has no features to go with it.
        let disk = self.disk.take();
        let drafters = self.passes.use_drafters(Vec::new());
        self.passes.tap(options.taps);
        let replies = Scheduler::for_batch(self, options.batch.max(1))
            .observed_by(&mut recorder)
            .answer(&plain);
        self.passes.tap(&[]);
        self.passes.use_drafters(drafters);
        self.disk = disk;

        for ((own, request), reply) in recorder.recordings.iter_mut().zip(requests).zip(replies?) {
            own.tokens = [&request.prompt[..], &reply.tokens].concat();
            own.prompt_len = request.prompt.len();
            own.text = reply.text;
            own.finish = reply.finish;
        }
        Ok(recorder.recordings)
    }

    fn plain(&self, request: &Request) -> Result<Request> {
        self.intake.room_after(request.prompt.len() + 1)?;
        Ok(Request {
            sampling: request.sampling.clone(),
            max_tokens: request.max_tokens.map(|most| most.max(1)),
            stops: request.stops.clone(),
            width: Some(1),
            ..Request::new(request.prompt.clone())
        })
    }
}

impl Recorder {
    /// The features of a start that the prefix cache had, from the request that ran it.
    fn features_of(&self, start: &[u32]) -> Vec<f32> {
        let source = self.recordings.iter().find(|own| own.tokens.starts_with(start));
        source.expect("the cache was empty at first").features[..start.len() * self.row_len]
            .to_vec()
    }
}

impl Observer for Recorder {
    fn after_forward(&mut self, passes: &mut dyn Passes, parts: &[Rows<'_>]) -> Result<()> {
        if self.labels > 0 && parts.iter().any(|part| part.yields_token) {
            let yielding = parts.iter().filter(|part| part.yields_token);
            for (part, label) in yielding.zip(passes.likeliest(self.labels)?) {
                self.recordings[part.submission].labels.push(label);
            }
        }
        let features = if self.row_len > 0 { passes.features()? } else { Vec::new() };
        let mut rest = &features[..];
        for part in parts {
            if self.recordings[part.submission].tokens.len() < part.before.len() {
                let features = self.features_of(part.before);
                self.recordings[part.submission].features = features;
                self.recordings[part.submission].tokens = part.before.to_vec();
            }
            let recording = &mut self.recordings[part.submission];
            let (own, later) = rest.split_at(part.tokens.len() * self.row_len);
            recording.features.extend(own);
            recording.tokens.extend(part.tokens);
            rest = later;
        }
        Ok(())
    }
}
