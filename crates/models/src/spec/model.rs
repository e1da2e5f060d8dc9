//! A whole model: its layers, what surrounds them, and where a file keeps it.

use super::{LayerSpec, Norm, Tower};
use crate::parts::LayerShape;

/// What a target computes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelSpec {
    /// Over each token's embedding. Drafters borrow the table without it.
    pub embedding_norm: Option<Norm>,
    /// Multiplies each token's embedding. Drafters leave that out too.
    pub embedding_scale: f32,
    /// The layers, in order.
    pub layers: Vec<LayerSpec>,
    /// After the last layer.
    pub final_norm: Norm,
    /// The scale and the soft cap of the logits, if there is either.
    pub logit_scaling: Option<(f32, Option<f32>)>,
    /// The layer of its head for multi-token prediction, if the architecture has such heads.
    pub mtp: Option<LayerSpec>,
    pub(crate) shape: LayerShape,
    pub(crate) context: usize,
    pub(crate) tower: Option<Tower>,
    /// What the names of its embedding, layers and final norm start with, in safetensors.
    pub(crate) root: &'static str,
    /// The name of its output head.
    pub(crate) head: &'static str,
    /// The starts of the names of tensors that are loaded apart, if at all, such as a tower's.
    pub(crate) apart: &'static [&'static str],
    /// Whether years of tools have left keys in its `config.json`, which transformers ignores.
    pub(crate) has_stray_keys: bool,
    pub(crate) fingerprinted: Fingerprinted,
}

/// The norms that [`fingerprint`](crate::fingerprint) hashes. Trained drafters record the result, so an
/// architecture must keep its choice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fingerprinted {
    /// Those before each mixer and each feed-forward, and the final one.
    AllNorms,
    /// Those before each mixer.
    MixerNorms,
}

/// A family of block drafters, of which some classes are named after a target's architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DrafterFamily {
    /// DSpark.
    DSpark,
    /// A DFlash in the layout of transformers' assistant models.
    Assistant,
}
