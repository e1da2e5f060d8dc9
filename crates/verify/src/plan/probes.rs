//! Paying for steps that seem not to be worth it, to see whether they are.

/// The share of the tokens that each kind of probe may lose.
const SHARE_FOR_PROBES: f32 = 0.002;

/// Savings, in tokens, that grow a little with each step.
#[derive(Clone, Copy, Debug)]
pub(super) struct ProbeBudget {
    saved: f32,
    share: f32,
}

impl ProbeBudget {
    pub(super) fn new(saved: f32) -> Self {
        ProbeBudget { saved, share: SHARE_FOR_PROBES }
    }

    pub(super) fn with_share(share: f32) -> Self {
        ProbeBudget { saved: 0.0, share }
    }

    /// Saves a share of a step's `tokens`, and then pays `loss` if it can. A gain needs no savings.
    pub(super) fn pays(&mut self, loss: f32, tokens: f32) -> bool {
        // It holds little more than one probe needs, so that they come singly.
        self.saved = (self.saved + self.share * tokens).min(loss.max(tokens));
        let can_pay = loss <= self.saved;
        if can_pay {
            self.saved -= loss.max(0.0);
        }
        can_pay
    }
}
