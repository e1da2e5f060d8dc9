//! What the engine asks of a drafter.

use blockdraft_backend::{Backend, ImageSpan, Part};
use blockdraft_formats::Checkpoint;
use blockdraft_models::{LoadOptions, ModelConfig, Target};
use blockdraft_verify::{Lattice, Sampler, Shortlist};

use crate::error::Result;
use crate::model::ModelDrafter;
use crate::mtp::{self, Mtp};
use crate::{BlockDrafter, block, vocabulary};

/// Tokens that the target has just committed to a sequence.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Accepted<'a> {
    /// The sequence's number.
    pub sequence: usize,
    /// The tokens; at least one.
    pub tokens: &'a [u32],
    /// Each one's row in the target's features.
    pub rows: &'a [usize],
    /// The images that the target was told of.
    pub images: &'a [ImageSpan],
}

impl<'a> Accepted<'a> {
    /// A record from its fields.
    pub fn new(sequence: usize, tokens: &'a [u32], rows: &'a [usize]) -> Self {
        assert_eq!(tokens.len(), rows.len(), "a row for each token");
        Accepted { sequence, tokens, rows, images: &[] }
    }

    /// The same, for a sequence with images.
    pub fn with_images(self, images: &'a [ImageSpan]) -> Self {
        Accepted { images, ..self }
    }
}

/// The token that the target has chosen for a sequence, and has not run yet.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Anchor<'a> {
    /// The sequence's number.
    pub sequence: usize,
    /// The token.
    pub token: u32,
    /// The target's sampler, for a drafter that must choose each token before it can draft the next.
    pub sampler: Option<&'a Sampler>,
    /// The tokens that are worth scoring, if not all are.
    pub shortlist: Option<&'a Shortlist>,
    /// The images that the target was told of.
    pub images: &'a [ImageSpan],
}

impl<'a> Anchor<'a> {
    /// An anchor whose drafts are chosen greedily.
    pub fn new(sequence: usize, token: u32) -> Self {
        Anchor { sequence, token, sampler: None, shortlist: None, images: &[] }
    }

    /// The same, for a sequence with images.
    pub fn with_images(self, images: &'a [ImageSpan]) -> Self {
        Anchor { images, ..self }
    }

    /// The same, with drafts chosen by the noise that `sampler` will use.
    pub fn with_sampler(self, sampler: &'a Sampler) -> Self {
        Anchor { sampler: Some(sampler), ..self }
    }

    /// The same, with drafts that may leave out other tokens.
    pub fn with_shortlist(self, shortlist: Option<&'a Shortlist>) -> Self {
        Anchor { shortlist, ..self }
    }
}

/// Follows the target's sequences, and proposes how they go on. It sees only committed tokens, so a
/// rejected draft leaves no trace in it.
pub trait Drafter<B: Backend>: Send {
    /// The target's layers whose hidden states it reads.
    fn taps(&self) -> &[usize];
    /// The most positions that it can draft.
    fn depth(&self) -> usize;
    /// Whether one pass drafts them all, so that a deeper draft costs little more.
    fn is_one_pass(&self) -> bool {
        false
    }
    /// Takes in what the target's last pass committed.
    fn extend(
        &mut self,
        b: &mut B,
        target: &Target<'_, B>,
        accepted: &[Accepted<'_>],
    ) -> Result<()>;
    /// Keeps at most the first `len` positions of a sequence, and returns how many it kept.
    fn truncate(&mut self, sequence: usize, len: usize) -> usize;
    /// Whether [`truncate`](Self::truncate) could go back to `len` positions.
    fn can_go_back(&self, sequence: usize, len: usize) -> bool;
    /// Makes sequence `to` a copy of `from`.
    fn fork(&mut self, b: &mut B, from: usize, to: usize) -> Result<()>;
    /// Asks it to hold on to this many of the latest positions, even outside its window.
    fn retain(&mut self, _positions: usize) {}
    /// How many of the latest positions it holds on to, if it frees older ones.
    fn retained(&self) -> Option<usize> {
        None
    }
    /// Takes in any of a sequence's tokens that it has put off, so that its parts hold them all.
    fn settle(&mut self, _b: &mut B, _sequence: usize) -> Result<()> {
        Ok(())
    }
    /// All that it remembers of a settled sequence, for copying that out or in.
    fn parts(&mut self, sequence: usize) -> Vec<Part<'_, B>>;
    /// Hears that those have been laid out for `len` tokens.
    fn laid_out(&mut self, _sequence: usize, _len: usize) {}
    /// A lattice of at most `depth` positions after each anchor.
    fn draft(
        &mut self,
        b: &mut B,
        target: &Target<'_, B>,
        anchors: &[Anchor<'_>],
        depth: usize,
    ) -> Result<Vec<Lattice>>;
}

/// Loads the drafter in `checkpoint`, of whatever kind, and refuses one that does not fit `target`. A
/// whole model drafts as a model, even if it has an MTP head.
pub fn load<B: Backend>(
    b: &mut B,
    checkpoint: &Checkpoint,
    target: &Checkpoint,
    options: LoadOptions,
) -> Result<Box<dyn Drafter<B>>> {
    let config = ModelConfig::read(target)?;
    let has_layers = checkpoint.tensors().any(|tensor| {
        tensor.name().starts_with("blk.0.") || tensor.name().contains("model.layers.0.")
    });
    let drafter: Box<dyn Drafter<B>> = if ModelConfig::is_block_drafter(checkpoint) {
        Box::new(BlockDrafter::load(b, checkpoint, &config, options)?)
    } else if has_mtp(checkpoint) && !has_layers {
        Box::new(Mtp::load(b, checkpoint, &config, options)?)
    } else {
        Box::new(ModelDrafter::load(b, checkpoint, &config, options)?)
    };
    vocabulary::check(checkpoint, target)?;
    Ok(drafter)
}

/// Loads the MTP head that is built into `target`.
pub fn load_mtp<B: Backend>(
    b: &mut B,
    target: &Checkpoint,
    options: LoadOptions,
) -> Result<Box<dyn Drafter<B>>> {
    Ok(Box::new(Mtp::load(b, target, &ModelConfig::read(target)?, options)?))
}

/// Whether a checkpoint holds an MTP head.
pub fn has_mtp(checkpoint: &Checkpoint) -> bool {
    mtp::is_in(checkpoint)
}

/// Whether `checkpoint` is a block drafter whose settings fit `target`. It reads no weights.
pub fn fits(checkpoint: &Checkpoint, target: &Checkpoint) -> bool {
    ModelConfig::is_block_drafter(checkpoint)
        && ModelConfig::read(target).is_ok_and(|config| block::fits(checkpoint, &config))
        && vocabulary::check(checkpoint, target).is_ok()
}
