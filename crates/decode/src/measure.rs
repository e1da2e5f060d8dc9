//! Measuring a model's accuracy and the cost of its passes.

use std::time::{Duration, Instant};

use blockdraft_backend::Profile;
use blockdraft_draft::Anchor;
use blockdraft_kv::Text;
use blockdraft_models::Logits;
use blockdraft_verify::{SamplingError, Tree};

use crate::decoder::check_width;
use crate::error::Result;
use crate::logprobs::log_probabilities;
use crate::passes::{ALONE, Chunk, Passes};
use crate::{Decoder, Error};

/// Rows of logits that are held at once while scoring.
const SCORED_ROWS: usize = 32;

/// How well a model predicts a text.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Perplexity {
    /// The exponential of the mean negative log-likelihood.
    pub value: f64,
    /// The tokens that were scored.
    pub tokens: usize,
    /// The mean Kullback-Leibler divergence of its predictions from a reference's, in nats.
    pub divergence: Option<f64>,
    /// The share of positions at which the two have the same likeliest token.
    pub same_top: Option<f64>,
}

/// Something to time, with its number of rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pass {
    /// One target pass with logits for every row.
    Verify(usize),
    /// The same over a tree: a chain of half the rows, with twigs of two nodes along it.
    Tree(usize),
    /// The same over a chain for each of several sequences, which share their context.
    Batch {
        /// The sequences, up to as many as the engine runs at once.
        sequences: usize,
        /// The rows of each.
        rows: usize,
    },
    /// Taking in a prompt, with logits for its last row.
    Prefill(usize),
    /// Drafting for a verify pass of this width, with the whole output head.
    Draft(usize),
}

impl Decoder {
    /// Cuts `tokens` into pieces as long as the context, and scores each piece's tokens after its
    /// first `unscored`, which is at least 1.
    pub fn perplexity(&mut self, tokens: &[u32], unscored: usize) -> Result<Perplexity> {
        self.score(None, tokens, unscored)
    }

    /// The same, and how far it is from `reference`: the same model in a finer format, say.
    pub fn perplexity_against(
        &mut self,
        reference: &mut Decoder,
        tokens: &[u32],
        unscored: usize,
    ) -> Result<Perplexity> {
        match (self.config().vocab, reference.config().vocab) {
            (model, reference) if model != reference => {
                Err(Error::OtherVocabulary { model, reference })
            }
            _ => self.score(Some(&mut *reference.passes), tokens, unscored),
        }
    }

    fn score(
        &mut self,
        reference: Option<&mut (dyn Passes + 'static)>,
        tokens: &[u32],
        unscored: usize,
    ) -> Result<Perplexity> {
        self.config().check_tokens(tokens)?;
        let unscored = unscored.max(1);
        let mut models = Vec::from_iter([&mut *self.passes].into_iter().chain(reference));
        let mut loss = 0.0;
        let mut divergence = 0.0;
        let mut agreed = 0.0;
        let mut scored = 0;
        for piece in
            tokens.chunks(self.intake.context.max(1)).filter(|piece| piece.len() > unscored)
        {
            for passes in &mut models {
                passes.truncate(ALONE, 0);
                passes.append(ALONE, &piece[..unscored - 1], Logits::None)?;
            }
            let inputs = piece[unscored - 1..piece.len() - 1].chunks(SCORED_ROWS).map(Tree::chain);
            for (chain, next) in inputs.zip(piece[unscored..].chunks(SCORED_ROWS)) {
                let position = models[0].committed(ALONE).len() as u32;
                let chunk = [Chunk { sequence: ALONE, chain, logits: Logits::All }];
                let logits = models
                    .iter_mut()
                    .map(|passes| read_with_logits(*passes, &chunk))
                    .collect::<Result<Vec<_>>>()?;
                for (row, &next) in next.iter().enumerate() {
                    let rows =
                        Vec::from_iter(logits.iter().map(|logits| log_probabilities(&logits[row])));
                    loss -= rows[0][next as usize];
                    if let [own, theirs] = &rows[..] {
                        divergence +=
                            theirs.iter().zip(own).map(|(p, q)| p.exp() * (p - q)).sum::<f64>();
                        agreed += f64::from(likeliest(own) == likeliest(theirs));
                    }
                }
                if (loss + divergence).is_nan() {
                    return Err(SamplingError::NotFinite { position }.into());
                }
                scored += next.len();
            }
        }
        if scored == 0 {
            return Err(Error::NothingToScore {
                tokens: tokens.len(),
                unscored,
                context: self.intake.context,
            });
        }
        let [divergence, same_top] =
            [divergence, agreed].map(|sum| (models.len() == 2).then_some(sum / scored as f64));
        Ok(Perplexity { value: (loss / scored as f64).exp(), tokens: scored, divergence, same_top })
    }

    /// Times one pass after `depth` tokens of context, which are kept for the next call.
    pub fn time(&mut self, pass: Pass, depth: usize) -> Result<Duration> {
        self.time_with(pass, depth, false)
    }

    /// The same pass's time in each kind of operation.
    pub fn profile(&mut self, pass: Pass, depth: usize) -> Result<Profile> {
        let timed = self.time_with(pass, depth, true);
        timed.and(self.passes.finish_profile())
    }

    /// Has timed passes read `text`, repeated if it is short. Otherwise they read unrelated tokens, which
    /// reach more of a mixture's experts. Nothing else's time depends on the tokens.
    pub fn time_on(&mut self, text: &str) -> Result<()> {
        let tokens = self.tokenizer().encode(text);
        if tokens.is_empty() {
            return Err(Error::EmptyPrompt);
        }
        self.config().check_tokens(&tokens)?;
        self.timed_text = tokens;
        Ok(())
    }

    fn time_with(&mut self, pass: Pass, depth: usize, profile: bool) -> Result<Duration> {
        let rows = match pass {
            Pass::Draft(width) if self.passes.draft_depth().is_none() => {
                return Err(Error::NoDrafter { width });
            }
            Pass::Verify(width) | Pass::Tree(width) | Pass::Draft(width) => check_width(width)?,
            Pass::Batch { rows, .. } => check_width(rows)?,
            Pass::Prefill(0) => return Err(Error::EmptyPrompt),
            Pass::Prefill(tokens) => tokens,
        };
        self.intake.room_after(depth.saturating_add(rows))?;
        let unrelated = (0..).map(|i: usize| ((i * 7919 + 13) % self.config().vocab) as u32);
        let tokens = self.timed_text.iter().copied().cycle().chain(unrelated);
        let tokens = Vec::from_iter(tokens.take(depth + rows));
        let (context, rows) = tokens.split_at(depth);
        let passes = &mut *self.passes;
        // Rows have the same bits in any pass, so those of an earlier call will do.
        let held = passes.text(ALONE);
        let shared = held.shared_len(Text { scope: held.scope, tokens: context, images: &[] });
        passes.truncate(ALONE, shared);
        let cached = passes.committed(ALONE).len();
        passes.append(ALONE, &context[cached..], Logits::None)?;
        let sequences = match pass {
            Pass::Batch { sequences, .. } => {
                Vec::from_iter(0..sequences.clamp(1, self.capacity.parallel))
            }
            _ => vec![ALONE],
        };
        for &other in &sequences[1..] {
            passes.fork(ALONE, other)?;
        }
        passes.finish()?;

        if profile {
            passes.start_profile();
        }
        let started = Instant::now();
        match pass {
            Pass::Verify(_) | Pass::Batch { .. } => {
                passes.try_tree(&sequences, &Tree::chain(rows))?
            }
            Pass::Tree(_) => passes.try_tree(&sequences, &branched(rows))?,
            Pass::Prefill(_) => passes.append(ALONE, rows, Logits::Last)?,
            Pass::Draft(width) => {
                drop(passes.draft(0, &[Anchor::new(ALONE, rows[0])], width - 1)?)
            }
        }
        let elapsed = started.elapsed();
        sequences[1..].iter().for_each(|&other| passes.truncate(other, 0));
        Ok(elapsed)
    }
}

/// Keeps one chunk, and returns the logits of each of its rows.
fn read_with_logits(passes: &mut dyn Passes, chunk: &[Chunk; 1]) -> Result<Vec<Vec<f32>>> {
    passes.forward_chunks(chunk, |_| Vec::new())?;
    let logits = (0..chunk[0].chain.width()).map(|row| passes.logits_of(row)).collect();
    passes.keep_chunks(chunk)?;
    logits
}

fn branched(tokens: &[u32]) -> Tree {
    let (trunk, twigs) = tokens.split_at(tokens.len().div_ceil(2));
    let mut tree = Tree::chain(trunk);
    for (fork, twig) in twigs.chunks(2).enumerate() {
        twig.iter().fold(fork, |parent, &token| tree.push(parent, token));
    }
    tree
}

fn likeliest(values: &[f64]) -> Option<usize> {
    (0..values.len()).max_by(|&a, &b| values[a].total_cmp(&values[b]))
}
