//! Memory for what a pass reads in bulk: packed weights, and cached keys and values.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use memmap2::MmapRaw;

const SMALLEST_MAP: usize = 64 << 20;
const LARGEST_MAP: usize = 2 << 30;
const CACHE_LINE: usize = 64;

/// Lays matrices end to end in large mappings, so that even small ones lie in huge pages and a
/// pass reads memory in order. Pages cost nothing until they are written, and a mapping is freed
/// with the last matrix in it.
#[derive(Default)]
pub struct Arena {
    map: Option<Arc<MmapRaw>>,
    used: usize,
}

impl Arena {
    /// An arena that holds no memory yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// `len` zeroed bytes that start on a cache line.
    pub fn allocate(&mut self, len: usize) -> std::io::Result<Region> {
        let map = match &self.map {
            Some(map) if self.used.checked_add(len).is_some_and(|end| end <= map.len()) => {
                Arc::clone(map)
            }
            full => {
                // Each mapping may waste part of a huge page, so a large model gets few of them.
                let doubled = full.as_ref().map_or(SMALLEST_MAP, |map| 2 * map.len());
                let map = blockdraft_system::map_zeros(doubled.min(LARGEST_MAP).max(len))?;
                self.used = 0;
                Arc::clone(self.map.insert(Arc::new(map.into())))
            }
        };
        let start = self.used;
        self.used = (start + len).next_multiple_of(CACHE_LINE);
        Ok(Region { map, start, len })
    }
}

/// Bytes of a mapping that no other region covers.
pub struct Region {
    map: Arc<MmapRaw>,
    start: usize,
    len: usize,
}

impl Deref for Region {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is inside the mapping, which `map` keeps alive, and is this region's alone.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().add(self.start), self.len) }
    }
}

impl DerefMut for Region {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` excludes other borrows of this region.
        unsafe { std::slice::from_raw_parts_mut(self.map.as_mut_ptr().add(self.start), self.len) }
    }
}
