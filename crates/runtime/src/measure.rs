//! Measuring a model's accuracy and the cost of its passes.

use std::time::{Duration, Instant};

use blockdraft_backend::Profile;
use blockdraft_verify::{Sampler, Sampling, SamplingError, Tree};

use crate::engine::check_width;
use crate::error::Result;
use crate::{Engine, Error};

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
}

/// Something to time, with its number of rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pass {
    /// One target pass with logits for every row.
    Verify(usize),
    /// Taking in a prompt, with logits for its last row.
    Prefill(usize),
    /// Drafting for a verify pass of this width.
    Draft(usize),
}

impl Engine {
    /// Cuts `tokens` into pieces as long as the context, and scores each piece's tokens after its
    /// first `unscored`, which is at least 1.
    pub fn perplexity(&mut self, tokens: &[u32], unscored: usize) -> Result<Perplexity> {
        self.config().check_tokens(tokens)?;
        let (unscored, vocab, decoder) = (unscored.max(1), self.config().vocab, &mut *self.decoder);
        let (mut loss, mut scored) = (0.0, 0);
        for piece in tokens.chunks(self.context.max(1)).filter(|piece| piece.len() > unscored) {
            decoder.truncate(0);
            decoder.prefill(&piece[..unscored - 1], None)?;
            let inputs = piece[unscored - 1..piece.len() - 1].chunks(SCORED_ROWS).map(Tree::chain);
            for (chain, next) in inputs.zip(piece[unscored..].chunks(SCORED_ROWS)) {
                loss += decoder
                    .logits(&chain)?
                    .chunks(vocab)
                    .zip(next)
                    .map(|(logits, &next)| surprise(logits, next))
                    .sum::<f64>();
                if loss.is_nan() {
                    return Err(SamplingError::NotFinite {
                        position: decoder.committed().len() as u32,
                    }
                    .into());
                }
                decoder.commit(&chain, &Vec::from_iter(0..chain.width()))?;
                scored += next.len();
            }
        }
        if scored == 0 {
            return Err(Error::NothingToScore {
                tokens: tokens.len(),
                unscored,
                context: self.context,
            });
        }
        Ok(Perplexity { value: (loss / scored as f64).exp(), tokens: scored })
    }

    /// Times one pass after `depth` tokens of context, which are kept for the next call.
    pub fn time(&mut self, pass: Pass, depth: usize) -> Result<Duration> {
        self.time_with(pass, depth, false)
    }

    /// The same pass's time in each kind of operation.
    pub fn profile(&mut self, pass: Pass, depth: usize) -> Result<Profile> {
        let timed = self.time_with(pass, depth, true);
        timed.and(self.decoder.finish_profile())
    }

    fn time_with(&mut self, pass: Pass, depth: usize, profile: bool) -> Result<Duration> {
        let rows = match pass {
            Pass::Draft(width) if self.decoder.draft_depth().is_none() => {
                return Err(Error::NoDrafter { width });
            }
            Pass::Verify(width) | Pass::Draft(width) => check_width(width)?,
            Pass::Prefill(0) => return Err(Error::EmptyPrompt),
            Pass::Prefill(tokens) => tokens,
        };
        self.room_after(depth.saturating_add(rows))?;
        // No kernel's time depends on which tokens it gets.
        let tokens: Vec<u32> =
            (0..depth + rows).map(|i| ((i * 7919 + 13) % self.config().vocab) as u32).collect();
        let (context, rows) = tokens.split_at(depth);
        let decoder = &mut *self.decoder;
        let cached = decoder.rewind_to(context);
        decoder.prefill(&context[cached..], None)?;
        let mut sampler = Sampler::new(Sampling::default(), &[])?;

        if profile {
            decoder.start_profile();
        }
        let started = Instant::now();
        match pass {
            Pass::Verify(_) => drop(decoder.verify(&Tree::chain(rows), &mut sampler)?),
            Pass::Prefill(_) => drop(decoder.prefill(rows, Some(&mut sampler))?),
            Pass::Draft(width) => drop(decoder.draft(rows[0], width - 1, &sampler)?),
        }
        Ok(started.elapsed())
    }
}

/// The negative log-probability of `token`.
fn surprise(logits: &[f32], token: u32) -> f64 {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
    total.ln() + f64::from(largest - logits[token as usize])
}
