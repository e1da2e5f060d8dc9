//! The pages of keys and values, and the operations that write them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use blockdraft_backend::{KvFormat, KvShape, Norm, Result};
use blockdraft_kv::{Move, PAGE_LEN};
use bytemuck::Zeroable;

use crate::Cuda;
use crate::args::*;
use crate::batch::Batch;
use crate::buffer::Buffer;
use crate::device::Device;
use crate::error::unsupported;
use crate::kernels::Kernel;
use crate::memory::{Memory, Purpose};
use crate::ownership::Resident;
use crate::queue::Grid;

const _: () = assert!(PAGE_LEN == PAGE_SLOTS as usize);

pub(crate) const MOST_HEAD_DIM: usize = 256;
/// In all layers together, so that an offset within a page fits in 31 bits.
const MOST_HEADS: usize = 1 << 14;
/// The cache grows by about this much at a time, since an allocation is slow and rounded up.
const SLAB_BYTES: usize = 32 << 20;
const MOST_SLAB_PAGES: usize = 32;

/// Paged keys and values on the card. Its pages stay where they are until it is dropped.
pub struct Kv {
    /// No other cache has ever had it.
    pub(crate) id: u64,
    pub(crate) shape: KvShape,
    first_layer: KvLayer,
    slabs: Vec<Memory>,
    pub(crate) pages: Vec<u64>,
}

impl Resident for Kv {
    fn is_on(&self, device: &Arc<Device>) -> bool {
        // It grows only after this check, so the first slab speaks for all.
        self.slabs.first().is_on(device)
    }
}

impl Kv {
    pub(crate) fn new(shape: KvShape) -> Result<Kv> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let d = shape.head_dim;
        if !d.is_multiple_of(8) || d > MOST_HEAD_DIM {
            return Err(unsupported(format!(
                "heads of size {d}, only multiples of 8 up to {MOST_HEAD_DIM}"
            )));
        }
        if shape.layers.saturating_mul(shape.heads).max(shape.heads) > MOST_HEADS {
            let KvShape { layers, heads, .. } = shape;
            return Err(unsupported(format!("a cache of {layers} layers with {heads} heads")));
        }
        let room = d.next_multiple_of(16);
        let (format, row_bytes) = match shape.format {
            KvFormat::F32 => (KV_F32, 4 * room),
            KvFormat::F16 => (KV_F16, 2 * room),
            KvFormat::Q8_0 => (KV_Q8_0, room),
            KvFormat::Q4_0 => (KV_Q4_0, room / 2),
            other => return Err(unsupported(format!("a cache in {other}"))),
        };
        let first_layer = KvLayer {
            format: format as i32,
            heads: shape.heads as i32,
            head_dim: d as i32,
            row_bytes: row_bytes as i32,
            scale_bytes: (shape.format.head_bytes(d) - row_bytes) as i32,
            first_plane: 0,
        };
        let id = MADE.fetch_add(1, Ordering::Relaxed);
        Ok(Kv { id, shape, first_layer, slabs: Vec::new(), pages: Vec::new() })
    }

    pub(crate) fn page_bytes(&self) -> usize {
        PAGE_LEN * self.shape.slot_bytes()
    }

    fn slab_pages(&self) -> usize {
        (SLAB_BYTES / self.page_bytes()).clamp(1, MOST_SLAB_PAGES)
    }

    pub(crate) fn grow(&mut self, device: &Arc<Device>, pages: usize) -> Result<()> {
        let page_bytes = self.page_bytes();
        while self.pages.len() < pages {
            let count = self.slab_pages();
            let slab = Memory::new(device, count * page_bytes, Purpose::Cache)?;
            self.pages.extend((0..count).map(|page| slab.address() + (page * page_bytes) as u64));
            self.slabs.push(slab);
        }
        Ok(())
    }

    /// A page's slab, and its offset there.
    fn place(&self, page: u32) -> (usize, usize) {
        (page as usize / self.slab_pages(), page as usize % self.slab_pages() * self.page_bytes())
    }

    pub(crate) fn read_page(&self, page: u32) -> Result<Vec<u8>> {
        let (slab, offset) = self.place(page);
        self.slabs[slab].read(offset, self.page_bytes())
    }

    pub(crate) fn write_page(
        &mut self,
        device: &Arc<Device>,
        page: u32,
        bytes: &[u8],
    ) -> Result<()> {
        assert_eq!(bytes.len(), self.page_bytes(), "the size of a page");
        self.grow(device, page as usize + 1)?;
        let (slab, offset) = self.place(page);
        self.slabs[slab].write(offset, bytes)
    }

    pub(crate) fn layer(&self, layer: usize) -> KvLayer {
        assert!(layer < self.shape.layers, "layer {layer} of {}", self.shape.layers);
        KvLayer { first_plane: (2 * layer * self.shape.heads) as i32, ..self.first_layer }
    }

    /// A slot's page, and its place there.
    pub(crate) fn locate(&self, slot: usize) -> (u64, i32) {
        (self.pages[slot / PAGE_LEN], (slot % PAGE_LEN) as i32)
    }
}

/// Queries, keys or values, with the norm of their heads.
pub(crate) type HeadsOf<'a> = Option<(&'a Buffer, Option<&'a Norm<Cuda>>)>;

impl Cuda {
    /// Normalises and turns the first two `parts`, and stores the last two if there is a `target`.
    pub(crate) fn launch_heads(
        &mut self,
        parts: [HeadsOf<'_>; 3],
        head_dim: usize,
        angles: Option<&Buffer>,
        target: Option<(&Kv, usize, &Batch)>,
    ) -> Result<()> {
        if head_dim > MOST_HEAD_DIM {
            return Err(unsupported(format!("heads of size {head_dim}")));
        }
        let rows = parts.iter().flatten().map(|(x, _)| x.rows).max().unwrap_or(0);
        let mut args = HeadsArgs::zeroed();
        args.parts = parts.map(|part| {
            part.map_or(HeadsPart::zeroed(), |(x, norm)| {
                assert!(
                    x.rows == rows && x.columns.is_multiple_of(head_dim),
                    "heads of {head_dim}"
                );
                HeadsPart {
                    x: x.address(),
                    gain: norm.map_or(0, |norm| norm.gain.address(head_dim)),
                    epsilon: norm.map_or(0.0, |norm| norm.epsilon),
                    heads: (x.columns / head_dim) as i32,
                }
            })
        });
        args.kv.head_dim = head_dim as i32;
        if let Some(angles) = angles {
            assert!(angles.rows == rows && angles.columns <= head_dim, "angles for each row");
            (args.angles, args.pairs) = (angles.address(), angles.columns as i32 / 2);
        }
        if let Some((kv, layer, batch)) = target {
            batch.assert_prepared_for(kv);
            (args.kv, args.rows) = (kv.layer(layer), batch.tables.rows);
            let fits = args.parts[1..].iter().all(|part| part.heads == args.kv.heads);
            assert!(
                fits && rows == batch.rows && head_dim == kv.shape.head_dim,
                "keys and values for each row"
            );
        }
        let heads = args.parts.iter().map(|part| part.heads as usize).sum();
        self.queue.launch(Kernel::new("kv", "rope_and_store"), Grid::new([rows, heads], 32), args)
    }

    pub(crate) fn launch_moves(&mut self, kv: &Kv, moves: &[Move]) -> Result<()> {
        if moves.is_empty() {
            return Ok(());
        }
        let located = moves.iter().map(|copy| {
            let ((from_page, from_slot), (to_page, to_slot)) =
                (kv.locate(copy.from), kv.locate(copy.to));
            SlotMove { from_page, to_page, from_slot, to_slot }
        });
        let table: Vec<_> = located.chain([SlotMove::zeroed()]).collect();
        let [moves] =
            self.queue.upload(&mut self.scratch.tables, [bytemuck::cast_slice(&table)])?;
        let grid = Grid::new([2 * kv.shape.layers * kv.shape.heads, 1], ROW_THREADS as usize);
        self.queue.launch(
            Kernel::new("kv", "move_slots"),
            grid,
            MoveArgs { moves, kv: kv.layer(0) },
        )
    }
}
