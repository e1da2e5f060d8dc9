//! The arguments of sparse attention.
//!
//! Positions form *groups* of a few. An indexer keeps one key for each whole group, and a row attends
//! only to the groups whose keys score best, and to the group that it has not finished.

use std::ops::Range;

/// How much a row of sparse attention sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sparsity {
    /// The positions in a group.
    pub group_len: usize,
    /// The most whole groups that a row sees.
    pub most_groups: usize,
}

impl Sparsity {
    /// From its fields, each of which is at least 1.
    pub fn new(group_len: usize, most_groups: usize) -> Self {
        assert!(group_len.min(most_groups) > 0, "{most_groups} groups of {group_len}");
        Sparsity { group_len, most_groups }
    }

    /// The groups that are whole at `position`.
    pub fn whole_groups(self, position: usize) -> usize {
        (position + 1) / self.group_len
    }

    /// The positions of a group.
    pub fn positions(self, group: usize) -> Range<usize> {
        group * self.group_len..(group + 1) * self.group_len
    }

    /// The part of a row of [`choose_groups`](crate::Backend::choose_groups) that is in use.
    pub fn chosen(self, row: &[f32], position: usize) -> &[f32] {
        &row[..self.whole_groups(position).min(self.most_groups)]
    }
}
