//! What the engine asks of a drafter.

use blockdraft_backend::Backend;
use blockdraft_formats::Checkpoint;
use blockdraft_models::{LoadOptions, ModelConfig, Target};
use blockdraft_verify::Lattice;

use crate::error::Result;
use crate::{DFlash2, vocabulary};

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
}

impl<'a> Accepted<'a> {
    /// A record from its fields.
    pub fn new(sequence: usize, tokens: &'a [u32], rows: &'a [usize]) -> Self {
        assert_eq!(tokens.len(), rows.len(), "a row for each token");
        Accepted { sequence, tokens, rows }
    }
}

/// The token that the target has chosen for a sequence, and has not run yet.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Anchor {
    /// The sequence's number.
    pub sequence: usize,
    /// The token.
    pub token: u32,
}

impl Anchor {
    /// An anchor from its fields.
    pub fn new(sequence: usize, token: u32) -> Self {
        Anchor { sequence, token }
    }
}

/// Follows the target's sequences, and proposes how they go on. It sees only committed tokens, so a
/// rejected draft leaves no trace in it.
pub trait Drafter<B: Backend>: Send {
    /// The target's layers whose hidden states it reads.
    fn taps(&self) -> &[usize];
    /// The most positions that it can draft.
    fn depth(&self) -> usize;
    /// Takes in what the target's last pass committed.
    fn extend(
        &mut self,
        b: &mut B,
        target: &Target<'_, B>,
        accepted: &[Accepted<'_>],
    ) -> Result<()>;
    /// Keeps at most the first `len` positions of a sequence.
    fn truncate(&mut self, sequence: usize, len: usize);
    /// A lattice of at most `depth` positions after each anchor.
    fn draft(
        &mut self,
        b: &mut B,
        target: &Target<'_, B>,
        anchors: &[Anchor],
        depth: usize,
    ) -> Result<Vec<Lattice>>;
}

/// Loads the drafter in `checkpoint`, and refuses one that was not made for `target`.
pub fn load<B: Backend>(
    b: &mut B,
    checkpoint: &Checkpoint,
    target: &Checkpoint,
    options: LoadOptions,
) -> Result<Box<dyn Drafter<B>>> {
    let drafter = DFlash2::load(b, checkpoint, &ModelConfig::read(target)?, options)?;
    vocabulary::check(checkpoint, target)?;
    Ok(Box::new(drafter))
}
