//! A mixture of experts. It stops short of adding their results to the residual.

use blockdraft_backend::{self as backend, Backend, Mixture};
use blockdraft_formats::Zeros;

use super::{LayerNames, Mlp, Scratch, Weights};
use crate::error::Result;
use crate::spec;

/// The weights of one layer's mixture.
pub(super) struct Experts<B: Backend> {
    /// With a last row for the shared expert's gate. A rounding here would change which experts run.
    router: B::Matrix,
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
        let spec::Experts { routing, width, shared_width, output_scale, names: own } = *spec;
        let count = routing.experts;
        let mut rows = vec![(names.tensor(own.router, "ffn_gate_inp.weight"), count)];
        let shared_gate = names.weight("mlp.shared_expert_gate", "ffn_gate_inp_shexp");
        rows.extend(shared_width.map(|_| (shared_gate, 1)));
        // First, since it confirms the count.
        let router = weights.unrounded(&rows, hidden)?;

        let stack = |long: &str, kind: &str| {
            Some(names.tensor(long, &format!("ffn_{kind}_exps.weight")))
                .filter(|name| weights.has(name))
        };
        let fused = stack(own.gate_up, "gate_up");
        let found =
            [("gate", fused.clone()), ("up", fused.clone()), ("down", stack(own.down, "down"))];
        let [gates, ups, downs] = found.map(|(kind, found)| {
            let name = |expert| {
                names.weight(
                    &format!("mlp.experts.{expert}.{kind}_proj"),
                    &format!("ffn_{kind}_exps"),
                )
            };
            let found = found.or_else(|| stack(&format!("mlp.experts.{kind}_proj"), kind));
            found.map_or_else(|| (0..count).map(name).collect(), |stack| vec![stack])
        });
        let first_up = if fused.is_some() { width } else { 0 };
        let inputs = (count, [first_up + width, hidden]);
        let stacks = [
            weights.stack(&gates, inputs, (0..width, 1.0), Zeros::Few)?,
            weights.stack(&ups, inputs, (first_up..first_up + width, 1.0), Zeros::Few)?,
            weights.stack(
                &downs,
                (count, [hidden, width]),
                (0..hidden, output_scale),
                Zeros::All,
            )?,
        ];

        assert!(shared_width.is_none() || output_scale == 1.0, "a shared expert has no scale");
        let name = |kind: &str| {
            names.weight(&format!("mlp.shared_expert.{kind}_proj"), &format!("ffn_{kind}_shexp"))
        };
        let shared = shared_width.map(|width| Mlp::load_named(weights, name, hidden, width));
        Ok(Experts {
            router,
            routed: backend::Experts::new(routing, stacks),
            shared: shared.transpose()?,
        })
    }

    /// Scores the experts for each row of `x`, and runs the shared one.
    pub(super) fn prepare<'a>(
        &'a self,
        b: &mut B,
        x: &'a B::Buffer,
        s: &'a mut Scratch<B::Buffer>,
    ) -> Result<Mixture<'a, B>> {
        b.project(x, &mut [(&self.router, &mut s.scores)])?;
        if let Some(shared) = &self.shared {
            shared.expand(b, x, s)?;
            b.project(&s.expanded, &mut [(&shared.down, &mut s.branch)])?;
        }
        Ok(Mixture::new(&self.routed, x, &s.scores, self.shared.as_ref().map(|_| &s.branch)))
    }
}
