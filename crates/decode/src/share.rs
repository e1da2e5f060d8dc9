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
    /// The further layers whose routed experts it holds, or in a dense model their feed-forwards.
    pub lent_layers: usize,
    /// The routed experts of a layer, unless one device has the whole model.
    pub experts: usize,
    /// How many of those it keeps in memory, if it reads the others from the file as they are needed.
    pub experts_in_memory: Option<usize>,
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
        let lent = if self.experts > 0 { "experts" } else { "feed-forwards" };
        let own = match (self.layers, self.lent_layers) {
            (own, 0) => layers(own),
            (0, others) => format!("the {lent} of {}", layers(others)),
            (own, others) => format!("{} and the {lent} of {others} more", layers(own)),
        };
        write!(f, "{} has {own}", self.name())?;
        self.experts_in_memory.map_or(Ok(()), |kept| {
            let all = self.experts;
            write!(f, ", and reads from the file all but {kept} of each one's {all} experts")
        })
    }
}
