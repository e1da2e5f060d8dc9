//! What each device holds of a model and its drafters.

use std::fmt;

use crate::MemoryPlan;

/// One device's part.
#[derive(Clone, Debug, Default)]
pub struct Share {
    /// The card's number, or None for the host.
    pub card: Option<usize>,
    /// The target's layers that it runs.
    pub layers: usize,
    /// The further layers whose routed experts it runs.
    pub expert_layers: usize,
    /// The bytes that it may use.
    pub budget: usize,
    /// Those that it would.
    pub plan: MemoryPlan,
}

impl Share {
    /// Such as `cuda:0` or `cpu`.
    pub fn name(&self) -> String {
        self.card.map_or_else(|| "cpu".to_owned(), |card| format!("cuda:{card}"))
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layers = |count| format!("{count} layer{}", if count == 1 { "" } else { "s" });
        let own = match (self.layers, self.expert_layers) {
            (own, 0) => layers(own),
            (0, others) => format!("the experts of {}", layers(others)),
            (own, others) => format!("{} and the experts of {others} more", layers(own)),
        };
        write!(f, "{} has {own}", self.name())
    }
}
