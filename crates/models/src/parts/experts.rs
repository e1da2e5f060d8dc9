//! A mixture of experts. It stops short of adding their results to the residual.

use blockdraft_backend::{self as backend, Addend, Backend, Mixture};
use blockdraft_formats::Zeros;

use super::{LayerNames, Mlp, Scratch, Weights};
use crate::error::Result;
use crate::placement::AwayExperts;
use crate::spec;

/// The weights of one layer's mixture.
pub(super) struct Experts<B: Backend> {
    /// With a last row for the shared expert's gate. A rounding here would change which experts run.
    router: B::Matrix,
    routed: Routed<B>,
    shared: Option<Mlp<B>>,
}

enum Routed<B: Backend> {
    Here(backend::Experts<B>),
    Away(Box<dyn AwayExperts>),
}

impl<B: Backend> Experts<B> {
    pub(super) fn load(
        weights: &mut Weights<'_, B>,
        names: &LayerNames,
        hidden: usize,
        spec: &spec::Experts,
    ) -> Result<Self> {
        let spec::Experts { routing, shared_width, output_scale, names: own, .. } = *spec;
        let mut rows = vec![(names.tensor(own.router, "ffn_gate_inp.weight"), routing.experts)];
        let shared_gate = names.weight("mlp.shared_expert_gate", "ffn_gate_inp_shexp");
        rows.extend(shared_width.map(|_| (shared_gate, 1)));
        // First, since it confirms the count.
        let router = weights.unrounded(&rows, hidden)?;

        let routed = match weights.experts_site() {
            None => Routed::Here(load_routed(weights, names, hidden, spec)?),
            Some(site) => Routed::Away(
                weights.on_site(&site, |site, from| site.experts(from, names, (hidden, spec)))?,
            ),
        };

        assert!(shared_width.is_none() || output_scale == 1.0, "a shared expert has no scale");
        let name = |kind: &str| {
            names.weight(&format!("mlp.shared_expert.{kind}_proj"), &format!("ffn_{kind}_shexp"))
        };
        let shared = shared_width.map(|width| Mlp::load_named(weights, name, hidden, width));
        Ok(Experts { router, routed, shared: shared.transpose()? })
    }

    /// Whether its input has to be read back to the host.
    pub(super) fn is_away(&self) -> bool {
        matches!(self.routed, Routed::Away(_))
    }

    /// Scores the experts for each row of `x`, and runs the shared one, and any that are away.
    pub(super) fn prepare<'a>(
        &'a self,
        b: &mut B,
        x: &'a B::Buffer,
        s: &'a mut Scratch<B::Buffer>,
    ) -> Result<Addend<'a, B>> {
        b.project(x, &mut [(&self.router, &mut s.scores)])?;
        if let Some(shared) = &self.shared {
            shared.expand(b, x, s)?;
            b.project(&s.expanded, &mut [(&shared.down, &mut s.branch)])?;
        }
        let has_shared = self.shared.is_some();
        Ok(match &self.routed {
            Routed::Here(routed) => {
                Addend::Experts(Mixture::new(routed, x, &s.scores, has_shared.then_some(&s.branch)))
            }
            Routed::Away(routed) => {
                let shared = has_shared.then(|| b.read(&s.branch)).transpose()?;
                let results = routed.run(&b.read(x)?, &b.read(&s.scores)?, shared.as_deref())?;
                let [_, hidden] = b.shape_of(x);
                b.write(&mut s.branch, &results, hidden)?;
                Addend::Rows(&s.branch)
            }
        })
    }
}

/// The stacks of a mixture's routed experts.
pub(crate) fn load_routed<B: Backend>(
    weights: &mut Weights<'_, B>,
    names: &LayerNames,
    hidden: usize,
    &spec::Experts { routing, width, output_scale, names: own, .. }: &spec::Experts,
) -> Result<backend::Experts<B>> {
    let count = routing.experts;
    let stack = |long: &str, kind: &str| {
        Some(names.tensor(long, &format!("ffn_{kind}_exps.weight")))
            .filter(|name| weights.has(name))
    };
    let fused = stack(own.gate_up, "gate_up");
    let found = [("gate", fused.clone()), ("up", fused.clone()), ("down", stack(own.down, "down"))];
    let [gates, ups, downs] = found.map(|(kind, found)| {
        let name = |expert| {
            names.weight(&format!("mlp.experts.{expert}.{kind}_proj"), &format!("ffn_{kind}_exps"))
        };
        let found = found.or_else(|| stack(&format!("mlp.experts.{kind}_proj"), kind));
        found.map_or_else(|| (0..count).map(name).collect(), |stack| vec![stack])
    });
    let first_up = if fused.is_some() { width } else { 0 };
    let inputs = (count, [first_up + width, hidden]);
    let stacks = weights.seldom_read([routing.chosen, count], |weights| {
        Ok([
            weights.stack(&gates, inputs, (0..width, 1.0), Zeros::Few)?,
            weights.stack(&ups, inputs, (first_up..first_up + width, 1.0), Zeros::Few)?,
            weights.stack(
                &downs,
                (count, [hidden, width]),
                (0..hidden, output_scale),
                Zeros::All,
            )?,
        ])
    })?;
    Ok(backend::Experts::new(routing, stacks))
}
