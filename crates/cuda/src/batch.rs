//! A pass's rows, as tables on the card.

use std::sync::Arc;

use blockdraft_backend::{Layout, Result};
use bytemuck::{Zeroable, cast_slice};

use crate::args::{RowInfo, SegmentInfo, Tables};
use crate::cache::Kv;
use crate::device::Device;
use crate::error::unsupported;
use crate::ownership::{AddressTables, Resident};
use crate::queue::Queue;

/// A pass of more rows is run before the next is queued.
const MOST_QUEUED_ROWS: usize = 64;
/// Kernels add a window to a position in 32 bits.
const MOST_POSITIONS: usize = 1 << 29;

/// The tables of one pass.
pub struct Batch {
    pub(crate) store: AddressTables,
    layout: Layout,
    /// The id of the cache whose pages the tables point into.
    cache: Option<u64>,
    pub(crate) tables: Tables,
    pub(crate) rows: usize,
    pub(crate) segments: Vec<SegmentInfo>,
    /// The address and number of the picked rows, and a bound on them.
    pub(crate) picks: (u64, usize),
    pub(crate) picks_below: usize,
    pub(crate) tokens_below: usize,
}

impl Default for Batch {
    fn default() -> Self {
        Batch {
            store: AddressTables::default(),
            layout: Layout::new(),
            cache: None,
            tables: Tables::zeroed(),
            rows: 0,
            segments: Vec::new(),
            picks: (0, 0),
            picks_below: 0,
            tokens_below: 0,
        }
    }
}

impl Resident for Batch {
    fn is_on(&self, device: &Arc<Device>) -> bool {
        self.store.memory.is_on(device)
    }
}

impl AsRef<Layout> for Batch {
    fn as_ref(&self) -> &Layout {
        &self.layout
    }
}

impl Batch {
    /// The borrow of `kv` then proves that the pages in the tables are still allocated.
    #[track_caller]
    pub(crate) fn assert_prepared_for(&self, kv: &Kv) {
        assert!(
            self.cache.is_none_or(|id| id == kv.id),
            "the batch was prepared for another cache"
        );
    }

    pub(crate) fn set(&mut self, queue: &mut Queue, layout: &Layout, kv: &Kv) -> Result<()> {
        if self.rows > MOST_QUEUED_ROWS {
            // Each chunk of a prompt runs alone, so that the queue stays short and repeats.
            queue.finish()?;
        }
        // It stays empty if anything below fails, so that it never mixes two passes.
        *self = Batch { store: std::mem::take(&mut self.store), ..Batch::default() };
        let mut rows = Vec::with_capacity(layout.rows());
        let mut segments = Vec::new();
        let mut lists = Vec::new();
        for (index, segment) in layout.segments().iter().enumerate() {
            let tree = &segment.tree;
            let width = tree.width();
            if segment.committed + width > MOST_POSITIONS {
                return Err(unsupported(format!("more than {MOST_POSITIONS} positions")));
            }
            let is_chain = tree.depth(width - 1) == width - 1;
            for (node, &token) in tree.tokens().iter().enumerate() {
                let lineage = lists.len();
                if !is_chain {
                    lists.extend(segment.lineage(node).map(|node| node as u64));
                    lists[lineage..].reverse();
                }
                let (page, slot) = kv.locate(segment.slot(segment.committed + node));
                let coordinates = segment.coordinates(node).map(|n| n as i32);
                let [position, node, segment, lineage] =
                    [segment.position(node), node, index, lineage].map(|n| n as i32);
                rows.push(RowInfo {
                    token,
                    position,
                    node,
                    segment,
                    lineage,
                    slot,
                    page,
                    coordinates,
                    unused: 0,
                });
            }
            segments.push(SegmentInfo {
                first_row: segment.first_row as i32,
                width: width as i32,
                committed: segment.committed as i32,
                first_page: lists.len() as i32,
                is_chain: is_chain.into(),
                unused: 0,
            });
            lists.extend(segment.pages.iter().map(|&page| kv.pages[page as usize]));
        }

        let picks: Vec<i32> = layout.picks().iter().map(|&row| row as i32).collect();
        let parts =
            [cast_slice(&rows), cast_slice(&segments), cast_slice(&picks), cast_slice(&lists)];
        let [rows_at, segments_at, picks_at, lists_at] =
            queue.upload_addresses(&mut self.store, parts)?;
        self.tables = Tables { rows: rows_at, segments: segments_at, lists: lists_at };
        self.layout = layout.clone();
        self.cache = Some(kv.id);
        self.rows = rows.len();
        self.segments = segments;
        self.picks = (picks_at, picks.len());
        self.picks_below = layout.picks().iter().max().map_or(0, |row| row.saturating_add(1));
        self.tokens_below = rows.iter().map(|row| row.token as usize + 1).max().unwrap_or(0);
        Ok(())
    }
}
