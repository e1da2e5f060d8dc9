//! How much memory a decoder takes, at any context.

use blockdraft_backend::Usage;

/// The bytes of the weights of each part of a decoder.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct WeightBytes {
    pub(crate) target: usize,
    pub(crate) drafter: usize,
    /// Those of the target that a pass of one row reads.
    pub(crate) row: usize,
    /// Those that the host reads in such a pass, in place of a card.
    pub(crate) lent_row: usize,
}

/// Memory that no backend counts: the driver's on a card, or the program's own on the CPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct Overhead {
    /// What [`MemoryPlan::parts`] calls it.
    pub name: &'static str,
    /// Its size.
    pub bytes: usize,
}

/// The memory that a decoder takes on one device, as a [`Rehearsal`](crate::Rehearsal) found it. The
/// default has no parts, and stands for a backend that was not rehearsed.
#[derive(Clone, Debug, Default)]
pub struct MemoryPlan {
    pub(crate) weights: WeightBytes,
    pub(crate) vision: usize,
    pub(crate) overhead: Overhead,
    /// What is held once the context has reached each length.
    pub(crate) usage: Vec<(usize, Usage)>,
}

impl MemoryPlan {
    /// The bytes that each position adds, past the end of the rehearsal.
    fn slope(&self) -> f64 {
        let (start, before) = self.usage[self.usage.len() / 2];
        let (end, after) = self.usage[self.usage.len() - 1];
        (after.cache - before.cache) as f64 / (end - start).max(1) as f64
    }

    /// Each part's name and bytes, with this many tokens in the cache, of all requests together.
    pub fn parts(&self, context: usize) -> Vec<(&'static str, usize)> {
        let reached = self.usage.partition_point(|&(len, _)| len < context);
        let Some(&(len, usage)) = self.usage.get(reached).or(self.usage.last()) else {
            return Vec::new();
        };
        vec![
            ("weights", self.weights.target),
            ("drafter", self.weights.drafter),
            ("expert_cache", usage.experts),
            ("vision", self.vision),
            ("kv", usage.cache + (self.slope() * context.saturating_sub(len) as f64) as usize),
            ("recurrent_state", usage.state),
            ("scratch", usage.scratch),
            (self.overhead.name, self.overhead.bytes + usage.rounding),
        ]
    }

    /// The bytes of the target's weights and the drafters'.
    pub fn weight_bytes(&self) -> usize {
        self.weights.target + self.weights.drafter
    }

    /// Those of the target's that each token of plain decoding reads.
    pub fn bytes_per_token(&self) -> usize {
        self.weights.row
    }

    /// The sum of the [`parts`](Self::parts).
    pub fn total_bytes(&self, context: usize) -> usize {
        self.parts(context).iter().map(|&(_, bytes)| bytes).sum()
    }

    /// The same without the [`Overhead`]: what the backend itself takes.
    pub fn backend_bytes(&self, context: usize) -> usize {
        self.total_bytes(context) - self.overhead.bytes
    }

    /// The longest context that fits in `budget` bytes, or 0 if none does.
    pub fn max_context(&self, budget: usize) -> usize {
        let mut fits = 0;
        let mut too_long = i32::MAX as usize + 1;
        while fits + 1 < too_long {
            let middle = fits.midpoint(too_long);
            if self.total_bytes(middle) <= budget {
                fits = middle;
            } else {
                too_long = middle;
            }
        }
        fits
    }
}
