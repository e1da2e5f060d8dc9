//! One request, from its arrival to its last token. All that it needs to resume is here.

use std::sync::Arc;
use std::time::Instant;

use blockdraft_kv::{ImageSpan, PAGE_LEN, PrefixCache, Scope, Text};
use blockdraft_models::Pixels;
use blockdraft_text::chat::ReasoningLimit;
use blockdraft_text::{Grammar, Scout, Tokenizer};
use blockdraft_verify::{Constraint, Guesser, Planner, Sampler, Source, Speculation, Step, Tree};

use super::copying::Copying;
use super::stored::Restore;
use crate::error::Result;
use crate::images::{Grid, Placed};
use crate::passes::Passes;
use crate::writer::Writer;
use crate::{Decoder, Listener, Logprobs, Prepared};

pub(super) struct Job<'a> {
    /// The prompt, and the reply so far.
    pub(super) tokens: Vec<u32>,
    /// Where its images are, and their pixels in the same order.
    pub(super) images: Vec<ImageSpan>,
    pub(super) pixels: Vec<Arc<Pixels>>,
    /// Empty unless the model places images in grids.
    pub(super) grids: Vec<Grid>,
    pub(super) scope: Scope,
    /// The number of its submission, which jobs that were submitted together share.
    pub(super) group: usize,
    /// The embeddings of the images that it is about to read, each with its index.
    pub(super) embedded: Vec<(usize, Vec<f32>)>,
    /// The lengths at which to leave a checkpoint.
    pub(super) marks: Vec<usize>,
    /// Those of them that the request itself gave.
    pub(super) shared_starts: Vec<usize>,
    /// Its number in the caches, while it runs.
    pub(super) sequence: usize,
    pub(super) restore: Restore,
    pub(super) writer: Writer<'a>,
    pub(super) sampler: Sampler,
    /// None until it has its first token.
    pub(super) guesser: Option<Guesser>,
    pub(super) speculation: Speculation,
    pub(super) arrival: Instant,
    pub(super) is_traced: bool,
    copying: Option<Copying>,
    grammar: Option<Grammar>,
    scout: Option<Scouting>,
    reasoning_limit: Option<ReasoningLimit>,
    /// The sampler as it was before a walk that may go past a dictated token.
    sampler_before: Option<Sampler>,
    logprobs: Option<usize>,
}

struct Scouting(Scout);

impl Constraint for Scouting {
    fn forced(&mut self, path: &[u32]) -> Option<u32> {
        self.0.forced(path)
    }

    fn allows(&mut self, path: &[u32], token: u32) -> bool {
        self.0.allows(path, token)
    }
}

impl<'a> Job<'a> {
    pub(super) fn new(
        decoder: &Decoder,
        Prepared { request, images, limit }: Prepared,
        group: usize,
        listener: Box<dyn Listener + 'a>,
    ) -> Result<Self> {
        let speculation = decoder.speculation(&request)?;
        let tokenizer = decoder.tokenizer();
        let end_tokens = if request.ignore_eos { &[] } else { tokenizer.end_tokens() };
        let stream = tokenizer.stream(&request.stops)?;
        let mut marks = request.marks.clone();
        marks.push(request.prompt.len().saturating_sub(request.generation_prompt.max(1)));
        let grids = images.iter().filter_map(|image| image.grid).collect();
        let (images, pixels) =
            images.into_iter().map(|Placed { span, pixels, .. }| (span, pixels)).unzip();
        Ok(Job {
            marks,
            shared_starts: request.marks,
            sampler: Sampler::new(request.sampling, &request.prompt)?.holding_faults(),
            writer: Writer::new(stream, end_tokens.to_vec(), limit, listener),
            tokens: request.prompt,
            images,
            pixels,
            grids,
            scope: request.cache_scope,
            group,
            embedded: Vec::new(),
            sequence: 0,
            restore: Restore::Done,
            guesser: None,
            speculation,
            arrival: Instant::now(),
            is_traced: request.trace,
            copying: None,
            grammar: request.grammar,
            scout: None,
            reasoning_limit: request.reasoning_limit,
            sampler_before: None,
            logprobs: request.logprobs,
        })
    }

    pub(super) fn text(&self) -> Text<'_> {
        Text { scope: self.scope, tokens: &self.tokens, images: &self.images }
    }

    /// What a cache could hold of it. The last token must run, to give logits.
    pub(super) fn context(&self) -> Text<'_> {
        self.text().start(self.tokens.len() - 1)
    }

    /// Leaves a checkpoint of what it has read.
    pub(super) fn save(&self, cache: &mut PrefixCache, passes: &mut dyn Passes) -> Result<()> {
        cache.save(passes, self.sequence)?;
        self.keep_marked(cache, passes);
        Ok(())
    }

    pub(super) fn keep_marked(&self, cache: &mut PrefixCache, passes: &dyn Passes) {
        cache.keep_marked(passes, self.text(), &self.shared_starts);
    }

    /// The tokens that it must still read before it can take part in steps.
    pub(super) fn unread(&self, passes: &dyn Passes) -> usize {
        let anchors = usize::from(self.guesser.is_some());
        self.tokens.len() - anchors - passes.committed(self.sequence).len()
    }

    /// The first image that is neither read nor embedded.
    pub(super) fn next_image(&self, passes: &dyn Passes) -> Option<usize> {
        let read = passes.committed(self.sequence).len();
        let is_embedded = |index| self.embedded.iter().any(|&(own, _)| own == index);
        (0..self.images.len())
            .find(|&index| self.images[index].positions.end > read && !is_embedded(index))
    }

    /// The unread tokens before that image.
    pub(super) fn readable(&self, passes: &dyn Passes) -> usize {
        let read = passes.committed(self.sequence).len();
        let before = |index: usize| self.images[index].positions.start.saturating_sub(read);
        self.next_image(passes).map_or(self.unread(passes), before)
    }

    /// The pages that it may hold by its next step.
    pub(super) fn pages(&self) -> usize {
        let rows = self.speculation.width.unwrap_or(Planner::MOST_ROWS);
        (self.tokens.len() + rows).div_ceil(PAGE_LEN)
    }

    /// Gets ready for steps, once it has its first token.
    pub(super) fn start_guessing(&mut self, planner: &Planner, tokenizer: &Tokenizer) {
        let guesser = planner.guesser(&self.tokens, self.sampler.sampling(), self.speculation);
        let guesser = self.guesser.insert(guesser.with_room(self.writer.room()));
        if self.speculation.width == Some(1) || self.writer.has_ended() {
            return;
        }
        self.scout = self.grammar.as_ref().map(|grammar| Scouting(grammar.scout()));
        if self.speculation.lookup {
            self.copying = Some(Copying::begin(&self.tokens, tokenizer, guesser));
        }
    }

    /// Keeps its next guesses within its grammar, if it has one.
    pub(super) fn constrain_guesses(&mut self) {
        if let Some((guesser, scout)) = self.guesser.as_mut().zip(self.scout.as_mut()) {
            guesser.constrain(scout);
        }
    }

    /// Shows its guesser the last `len` tokens.
    pub(super) fn advance_guesses(&mut self, len: usize) {
        let chosen = &self.tokens[self.tokens.len() - len..];
        self.guesser.iter_mut().for_each(|guesser| guesser.advance(chosen));
        self.scout.iter_mut().for_each(|scout| scout.0.advance(chosen));
    }

    /// Lets the lookup copy into a JSON string, if the reply has begun one.
    pub(super) fn notice_escapes(&mut self, tokenizer: &Tokenizer) {
        if let Some((copying, guesser)) = self.copying.take().zip(self.guesser.as_mut()) {
            self.copying = copying.follow(&self.writer.reply.text, tokenizer, guesser);
        }
    }

    pub(super) fn is_constrained(&self) -> bool {
        self.grammar.is_some()
    }

    /// Writes tokens down `tree`, whose logits start at `first_row`, until the reply leaves it or ends.
    /// Returns the nodes that it reached. `walked` is the backend's walk, which knows no grammar.
    pub(super) fn follow(
        &mut self,
        passes: &mut dyn Passes,
        (tree, sources): (&Tree, &[Source]),
        first_row: usize,
        walked: &[Step],
    ) -> Result<Vec<usize>> {
        let mut path = Vec::new();
        let mut next = Some(0);
        let mut before = self.sampler_before.take();
        while let Some(node) = next.take().filter(|_| !self.writer.has_ended()) {
            let logits = match self.is_constrained() || self.logprobs.is_some() {
                true => passes.logits_of(first_row + node)?,
                false => Vec::new(),
            };
            let dictated = self.reasoning_limit.as_ref().and_then(ReasoningLimit::dictated);
            let chosen = match (&mut self.grammar, dictated) {
                (Some(grammar), _) => {
                    sample_within(grammar, &mut self.sampler, logits.clone(), dictated)
                }
                (None, Some(token)) => {
                    self.sampler = before.take().expect("a walk near the limit keeps a copy");
                    let kept = &self.tokens[self.tokens.len() - path.len()..];
                    kept.iter().chain([&token]).for_each(|&own| self.sampler.advance(own));
                    Ok(token)
                }
                (None, None) => walked.get(path.len()).map(|step| step.token).ok_or_else(|| {
                    self.sampler.take_fault().expect("only a fault cuts a walk short").into()
                }),
            };
            path.push(node);
            match chosen {
                Ok(token) => {
                    let logprobs = self.logprobs.map(|top| Logprobs::new(&logits, token, top));
                    // The backend's walk knows nothing of a dictated token.
                    next = tree.child(node, token).filter(|_| dictated.is_none());
                    next.inspect(|child| self.writer.listener.on_guess(sources[child - 1]));
                    self.writer.push(token, logprobs);
                    self.tokens.push(token);
                    self.reasoning_limit.iter_mut().for_each(|limit| limit.push(token));
                }
                Err(error) => self.writer.fail(error),
            }
        }
        Ok(path)
    }
}

/// The grammar sees only tokens that are kept, so a rejected draft needs no rolling back. A token that
/// it forbids cannot be dictated.
fn sample_within(
    grammar: &mut Grammar,
    sampler: &mut Sampler,
    mut logits: Vec<f32>,
    dictated: Option<u32>,
) -> Result<u32> {
    grammar.mask(&mut logits)?;
    let is_allowed = |&token: &u32| logits.get(token as usize).is_some_and(|own| own.is_finite());
    let dictated = dictated.filter(is_allowed).inspect(|&token| sampler.advance(token));
    let token = dictated.map_or_else(|| sampler.sample(&logits), Ok)?;
    grammar.advance(token)?;
    Ok(token)
}

/// The backend's walk of each job's tree. A constrained job's own sampler is left for `follow`.
pub(super) fn walk(
    passes: &mut dyn Passes,
    jobs: &mut [&mut Job<'_>],
    trees: &[&Tree],
) -> Result<Vec<Vec<Step>>> {
    for (job, tree) in jobs.iter_mut().zip(trees) {
        let is_near = job.reasoning_limit.as_ref().is_some_and(|own| own.is_within(tree.width()));
        job.sampler_before = (is_near && !job.is_constrained()).then(|| job.sampler.clone());
    }
    let mut stand_ins = vec![Sampler::new(Default::default(), &[])?.holding_faults(); jobs.len()];
    let samplers = jobs
        .iter_mut()
        .zip(&mut stand_ins)
        .map(|(job, stand_in)| if job.is_constrained() { stand_in } else { &mut job.sampler });
    passes.walk(&mut Vec::from_iter(trees.iter().copied().zip(samplers)))
}
