//! Time spent in each kind of operation.

use std::collections::BTreeMap;
use std::time::Duration;

/// Calls and time by operation.
#[derive(Clone, Debug, Default)]
pub struct Profile(BTreeMap<&'static str, (usize, Duration)>);

impl Profile {
    /// Records one call.
    pub fn add(&mut self, operation: &'static str, time: Duration) {
        let (calls, total) = self.0.entry(operation).or_default();
        *calls += 1;
        *total += time;
    }

    /// Adds the calls of another.
    pub fn absorb(&mut self, other: Profile) {
        for (operation, (calls, time)) in other.0 {
            let own = self.0.entry(operation).or_default();
            *own = (own.0 + calls, own.1 + time);
        }
    }

    /// Each operation with its calls and total time, slowest first.
    pub fn rows(&self) -> Vec<(&'static str, usize, Duration)> {
        let mut rows: Vec<_> =
            self.0.iter().map(|(&name, &(calls, time))| (name, calls, time)).collect();
        rows.sort_by_key(|row| std::cmp::Reverse(row.2));
        rows
    }
}
