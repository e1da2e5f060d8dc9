//! What to generate.

use blockdraft_verify::{Sampling, Shape};

use crate::Image;

/// A prompt, and how to continue it. `width` and `shape` change only the speed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// The prompt's tokens.
    pub prompt: Vec<u32>,
    /// The prompt's images, in order. Its patch tokens mark their places, as
    /// [`Engine::expand_images`](crate::Engine::expand_images) describes.
    pub images: Vec<Image>,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// The most tokens to generate. The context also limits them.
    pub max_tokens: Option<usize>,
    /// Strings that end the reply, and are left out of its text.
    pub stops: Vec<String>,
    /// Whether to carry on past an end token.
    pub ignore_eos: bool,
    /// Rows per verify pass, the anchor included. 1 is plain decoding. `None` lets the planner choose.
    pub width: Option<usize>,
    /// The shape of a draft. `None` is a tree.
    pub shape: Option<Shape>,
    /// Whether to fill [`Reply::trace`](crate::Reply::trace).
    pub trace: bool,
}

impl Request {
    /// The widest verify pass.
    pub const MAX_WIDTH: usize = 512;

    /// A greedy request that runs to an end token.
    pub fn new(prompt: Vec<u32>) -> Self {
        let sampling = Sampling::default();
        Request {
            prompt,
            images: Vec::new(),
            sampling,
            max_tokens: None,
            stops: Vec::new(),
            ignore_eos: false,
            width: None,
            shape: None,
            trace: false,
        }
    }
}
