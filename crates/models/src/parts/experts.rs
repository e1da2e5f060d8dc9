//! A mixture of experts. It stops short of adding their results to the residual.

use blockdraft_backend::{self as backend, Backend, Mixture, Routing};

use super::stacks::Stored;
use super::{LayerNames, Mlp, Scratch, Weights};
use crate::error::Result;
use crate::spec;

/// The weights of one layer's mixture.
pub(super) struct Experts<B: Backend> {
    /// With a last row for the shared expert's gate. A rounding here would change which experts run.
    /// A plain feed-forward has none.
    router: Option<B::Matrix>,
    routed: backend::Experts<B>,
    shared: Option<Mlp<B>>,
}

impl<B: Backend> Experts<B> {
    pub(super) fn load(
        weights: &mut Weights<'_, B>,
        names: &LayerNames,
        hidden: usize,
        spec: &spec::Experts,
    ) -> Result<Self> {
        let spec::Experts { routing, width, shared_width, output_scale, names: own, .. } = *spec;
        let mut rows = vec![(names.tensor(own.router, "ffn_gate_inp.weight"), routing.experts)];
        let shared_gate = names.weight("mlp.shared_expert_gate", "ffn_gate_inp_shexp");
        rows.extend(shared_width.map(|_| (shared_gate, 1)));
        // First, since it confirms the count.
        let router = Some(weights.unrounded(&rows, hidden)?);

        let stack = |long: &str, kind: &str| {
            Some(names.tensor(long, &format!("ffn_{kind}_exps.weight")))
                .filter(|name| weights.has(name))
        };
        let fused = stack(own.gate_up, "gate_up");
        let found =
            [("gate", fused.clone()), ("up", fused.clone()), ("down", stack(own.down, "down"))];
        let tensors = found.map(|(kind, found)| {
            let name = |expert| {
                names.weight(
                    &format!("mlp.experts.{expert}.{kind}_proj"),
                    &format!("ffn_{kind}_exps"),
                )
            };
            let found = found.or_else(|| stack(&format!("mlp.experts.{kind}_proj"), kind));
            found.map_or_else(|| (0..routing.experts).map(name).collect(), |stack| vec![stack])
        });
        let first_up = if fused.is_some() { width } else { 0 };
        let routed =
            weights.experts(routing, stored(tensors, [hidden, width], first_up, output_scale))?;

        assert!(shared_width.is_none() || output_scale == 1.0, "a shared expert has no scale");
        let name = |kind: &str| {
            names.weight(&format!("mlp.shared_expert.{kind}_proj"), &format!("ffn_{kind}_shexp"))
        };
        let shared = shared_width.map(|width| Mlp::load_named(weights, name, hidden, width));
        Ok(Experts { router, routed, shared: shared.transpose()? })
    }

    /// Whether a plain feed-forward of these sizes is to be loaded as the next.
    pub(super) fn takes_plain(weights: &Weights<'_, B>, sizes: [usize; 2]) -> bool {
        let is_whole_tiles =
            sizes.iter().all(|size| size.is_multiple_of(backend::Experts::<B>::SIZE_STEP));
        weights.residence.on_card.is_some() && is_whole_tiles
    }

    /// A plain feed-forward as a mixture of one expert, which a card can leave to the host.
    pub(super) fn load_plain(
        weights: &mut Weights<'_, B>,
        names: &LayerNames,
        [hidden, width]: [usize; 2],
    ) -> Result<Self> {
        let tensors = ["gate", "up", "down"].map(|kind| vec![Mlp::<B>::name(names, kind)]);
        weights.residence.on_card = Some(0);
        let routed =
            weights.experts(Routing::new(1, 1, true), stored(tensors, [hidden, width], 0, 1.0))?;
        Ok(Experts { router: None, routed, shared: None })
    }

    /// Scores the experts for each row of `x`, and runs the shared one. It also gives back a spare buffer.
    pub(super) fn prepare<'a>(
        &'a self,
        b: &mut B,
        x: &'a B::Buffer,
        s: &'a mut Scratch<B::Buffer>,
    ) -> Result<(Mixture<'a, B>, &'a mut B::Buffer)> {
        let [rows, _] = b.shape_of(x);
        match &self.router {
            Some(router) => b.project(x, &mut [(router, &mut s.scores)])?,
            None if b.shape_of(&s.zeros)[0] == rows => {}
            None => b.write(&mut s.zeros, &vec![0.0; rows], 1)?,
        }
        if let Some(shared) = &self.shared {
            shared.expand(b, x, s)?;
            b.project(&s.expanded, &mut [(&shared.down, &mut s.branch)])?;
        }
        let shared = self.shared.as_ref().map(|_| &s.branch);
        let scores = if self.router.is_some() { &s.scores } else { &s.zeros };
        Ok((Mixture::new(&self.routed, x, scores, shared), &mut s.expanded))
    }
}

/// The rows of an up matrix start at `first_up`, in a tensor that has the gate's before them.
fn stored(
    [gates, ups, downs]: [Vec<String>; 3],
    [hidden, width]: [usize; 2],
    first_up: usize,
    scale: f32,
) -> [Stored; 3] {
    let shape = [first_up + width, hidden];
    [
        Stored { names: gates, shape, kept: 0..width, scale: 1.0 },
        Stored { names: ups, shape, kept: first_up..first_up + width, scale: 1.0 },
        Stored { names: downs, shape: [hidden, width], kept: 0..hidden, scale },
    ]
}
