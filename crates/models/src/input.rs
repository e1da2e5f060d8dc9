//! What a caller gives a pass.

use blockdraft_backend::ImageSpan;
use blockdraft_verify::{Shortlist, Tree};

/// Which of a tree's nodes need logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Logits {
    /// None, as in the middle of a prompt.
    None,
    /// The last node.
    Last,
    /// Every node.
    All,
}

/// One sequence's part in a pass.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    pub(crate) sequence: usize,
    pub(crate) tree: &'a Tree,
    pub(crate) logits: Logits,
    pub(crate) is_kept: bool,
    pub(crate) images: &'a [ImageSpan],
    pub(crate) embeddings: &'a [(usize, &'a [f32])],
    pub(crate) shortlist: Option<&'a Shortlist>,
}

impl<'a> Input<'a> {
    /// Runs `tree` after what is committed of a sequence. The caller numbers sequences from 0.
    pub fn new(sequence: usize, tree: &'a Tree, logits: Logits) -> Self {
        Input {
            sequence,
            tree,
            logits,
            is_kept: false,
            images: &[],
            embeddings: &[],
            shortlist: None,
        }
    }

    /// The number of rows.
    pub fn width(&self) -> usize {
        self.tree.width()
    }

    /// Promises that the tree is a chain which will be committed whole, as a prompt is. Recurrent
    /// layers then need no notes of it.
    pub fn kept(self) -> Self {
        Input { is_kept: true, ..self }
    }

    /// Lets a pass of this input alone leave out the logits of other tokens, as a drafter may.
    pub fn with_shortlist(self, shortlist: Option<&'a Shortlist>) -> Self {
        Input { shortlist, ..self }
    }

    /// Gives runs of nodes these rows, such as an image's, in place of their tokens' embeddings. Each
    /// run comes with its first node. The rows enter the first layer as they are.
    pub fn with_embeddings(self, embeddings: &'a [(usize, &'a [f32])]) -> Self {
        Input { embeddings, ..self }
    }

    /// Says where the whole sequence has images, for a model that places their tokens in a grid. They
    /// shift all that follows, so every later pass of the sequence needs them too.
    pub fn with_images(self, images: &'a [ImageSpan]) -> Self {
        Input { images, ..self }
    }
}
