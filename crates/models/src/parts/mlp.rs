//! The gated MLP. Like attention, it stops short of its output matrix.

use blockdraft_backend::Backend;

use super::{LayerNames, Scratch, Weights};
use crate::error::Result;

/// The weights of a gated feed-forward.
pub struct Mlp<B: Backend> {
    gate: B::Matrix,
    up: B::Matrix,
    /// What the result of [`expand`](Self::expand) goes through.
    pub down: B::Matrix,
}

impl<B: Backend> Mlp<B> {
    /// Loads one that widens rows of `hidden` values to `width`.
    pub fn load(
        weights: &mut Weights<'_, B>,
        names: &LayerNames,
        hidden: usize,
        width: usize,
    ) -> Result<Self> {
        Self::load_named(weights, |kind| Self::name(names, kind), hidden, width)
    }

    /// The tensor of a layer's `gate`, `up` or `down`.
    pub(super) fn name(names: &LayerNames, kind: &str) -> String {
        names.weight(&format!("mlp.{kind}_proj"), &format!("ffn_{kind}"))
    }

    /// [`load`](Self::load), where `name` gives the tensors for `gate`, `up` and `down`.
    pub(super) fn load_named(
        weights: &mut Weights<'_, B>,
        name: impl Fn(&str) -> String,
        hidden: usize,
        width: usize,
    ) -> Result<Self> {
        Ok(Mlp {
            gate: weights.matrix(&name("gate"), [width, hidden])?,
            up: weights.matrix(&name("up"), [width, hidden])?,
            down: weights.addend(&name("down"), [hidden, width])?,
        })
    }

    /// The input to `down`.
    pub fn expand<'s>(
        &self,
        b: &mut B,
        x: &B::Buffer,
        s: &'s mut Scratch<B::Buffer>,
    ) -> Result<&'s B::Buffer> {
        b.project_gated(&mut s.expanded, x, &self.gate, &self.up)?;
        Ok(&s.expanded)
    }
}
