//! Paged keys and values, laid out for the attention kernel.
//!
//! A page holds a *plane* of keys and one of values for each head of each layer. A plane is vectors
//! of 16 elements. A key vector is one channel of 16 slots, in the order `[slots / 16][channels]`.
//! A value vector is 16 channels of one slot, in the order `[channels / 16][slots]`. Quantized
//! elements are followed by half-precision scales, `[channels / 32][slots]`. In Q4_0 each pair of
//! vectors shares 16 bytes, the first in the low nibbles.
//!
//! A trail's pages are `[layers][slots][columns]` instead.

use std::cell::Cell;
use std::ops::Range;

use blockdraft_backend::{BackendError, KvFormat, KvShape, Result};
use blockdraft_kv::{Move, PAGE_LEN};
use blockdraft_parallel::{Floats, Ints, LANES, Simd, prefetch};
use blockdraft_quant::{Arena, Format, Region};
use half::f16;

/// Channels that share a scale.
const GROUP: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Keys,
    Values,
}

pub struct Kv {
    /// With heads padded to whole vectors by zeros.
    pub(crate) shape: KvShape,
    /// The channels of a head before that.
    pub(crate) channels: usize,
    pages: Vec<Region>,
    /// A plane is about a small page of memory, so with those each would cost a miss of the TLB.
    arena: Arena,
}

impl Kv {
    pub(crate) fn new(mut shape: KvShape) -> Result<Kv> {
        let channels = shape.head_dim;
        if !channels.is_multiple_of(8) {
            let what = format!("heads of size {channels}, which is not a multiple of 8");
            return Err(BackendError::Unsupported { backend: "cpu", what });
        }
        shape.head_dim = channels.next_multiple_of(LANES);
        Ok(Kv { shape, channels, pages: Vec::new(), arena: Arena::new() })
    }

    pub(crate) fn grow(&mut self, pages: usize) -> Result<()> {
        let bytes = PAGE_LEN * self.shape.slot_bytes();
        while self.pages.len() < pages {
            let page = self.arena.allocate(bytes).map_err(|_| BackendError::Memory {
                purpose: "the KV cache",
                cause: format!(
                    "the system refused more after {} positions",
                    self.pages.len() * PAGE_LEN
                ),
            });
            self.pages.push(page?);
        }
        Ok(())
    }

    /// Rounds one row's keys, or values, for all of a layer's heads into a slot.
    #[inline(always)]
    pub(crate) fn store<S: Simd>(
        &mut self,
        s: S,
        layer: usize,
        side: Side,
        slot: usize,
        row: &[f32],
    ) {
        let KvShape { heads, head_dim, format, .. } = self.shape;
        assert_eq!(row.len(), heads * self.channels, "a row of keys or values");
        for (head, values) in row.chunks_exact(self.channels).enumerate() {
            let range = self.plane_range(layer * heads + head, side);
            let plane = &mut self.pages[slot / PAGE_LEN][range];
            for (group, mut values) in values.chunks(GROUP).enumerate() {
                let mut padded = [0.0; GROUP];
                if !values.len().is_multiple_of(LANES) {
                    padded[..values.len()].copy_from_slice(values);
                    values = &padded[..values.len().next_multiple_of(LANES)];
                }
                if format == KvFormat::Q4_0 {
                    store_nibbles(plane, (head_dim, side, slot), group, values);
                    continue;
                }
                let (vectors, mut inverse) = (values.as_chunks::<LANES>().0, 0.0);
                if format == KvFormat::Q8_0 {
                    let mut largest = s.splat(0.0);
                    for vector in vectors {
                        largest = largest.max(s.load(vector)).max(s.splat(0.0) - s.load(vector));
                    }
                    let scale = largest.largest() / 127.0;
                    inverse = if scale >= f32::MIN_POSITIVE { 1.0 / scale } else { 0.0 };
                    let bytes = f16::from_f32(scale).min(f16::MAX).to_le_bytes();
                    plane[scale_offset(PAGE_LEN * head_dim, group, slot)..][..2]
                        .copy_from_slice(&bytes);
                }
                for (index, vector) in vectors.iter().enumerate() {
                    let (x, place) = (
                        s.load(vector),
                        place(head_dim, side, slot, group * GROUP + index * LANES),
                    );
                    let limit = f16::MAX.to_f32_const();
                    match format {
                        KvFormat::Q8_0 => {
                            scatter::<1>(plane, place, &(x * s.splat(inverse)).round().to_i8())
                        }
                        KvFormat::F16 => scatter::<2>(
                            plane,
                            place,
                            &s.splat(limit).min(s.splat(-limit).max(x)).to_f16(),
                        ),
                        _ => scatter::<4>(plane, place, bytemuck::cast_slice(vector)),
                    }
                }
            }
        }
    }

    /// Rounds a row into a trail.
    #[inline(always)]
    pub(crate) fn store_row(&mut self, layer: usize, slot: usize, row: &[f32]) {
        assert_eq!(Some(row.len()), self.shape.trail_columns, "a row of a trail");
        let range = self.row_range(layer, slot);
        let stored = &mut self.pages[slot / PAGE_LEN][range];
        if self.shape.format == KvFormat::F32 {
            return stored[..size_of_val(row)].copy_from_slice(bytemuck::cast_slice(row));
        }
        for (stored, &value) in stored.as_chunks_mut().0.iter_mut().zip(row) {
            *stored = f16::from_f32(value).clamp(f16::MIN, f16::MAX).to_le_bytes();
        }
    }

    /// Widens a row of a trail, and the padding that makes it whole vectors.
    #[inline(always)]
    pub(crate) fn load_row<S: Simd>(
        &self,
        s: S,
        layer: usize,
        slot: usize,
        out: &mut [[f32; LANES]],
    ) {
        let stored = &self.pages[slot / PAGE_LEN][self.row_range(layer, slot)];
        if self.shape.format == KvFormat::F32 {
            let out = bytemuck::cast_slice_mut(out);
            return out.copy_from_slice(&stored[..out.len()]);
        }
        for (out, halves) in out.iter_mut().zip(stored.as_chunks().0) {
            *out = s.load_f16(halves).to_array();
        }
    }

    #[inline(always)]
    fn row_range(&self, layer: usize, slot: usize) -> Range<usize> {
        let len = self.shape.slot_bytes() / self.shape.layers;
        let start = (layer * PAGE_LEN + slot % PAGE_LEN) * len;
        start..start + len
    }

    /// The bytes of one plane. `head` counts through the layers.
    pub(crate) fn plane(&self, page: u32, head: usize, side: Side) -> &[u8] {
        &self.pages[page as usize][self.plane_range(head, side)]
    }

    /// Widens a plane's vectors into `out`, while fetching the plane that will be needed `next`.
    #[inline(always)]
    pub(crate) fn decode<S: Simd>(
        &self,
        s: S,
        side: Side,
        plane: &[u8],
        next: &[u8],
        out: &mut [[f32; LANES]],
    ) {
        let head_dim = self.shape.head_dim;
        match self.shape.format {
            format @ (KvFormat::Q8_0 | KvFormat::Q4_0) => {
                let halvings = usize::from(format == KvFormat::Q4_0);
                let (bytes, scales) = plane.split_at((PAGE_LEN * head_dim) >> halvings);
                let (vectors, scales) =
                    (bytes.as_chunks::<LANES>().0, scales.as_chunks::<{ 2 * LANES }>().0);
                for (index, out) in out.iter_mut().enumerate().take(2 * head_dim) {
                    prefetch(&next[0], (index >> halvings) * LANES);
                    let mut codes = vectors[index >> halvings];
                    if format == KvFormat::Q4_0 {
                        codes.iter_mut().for_each(|code| {
                            *code = (*code >> (index % 2 * 4) & 15).wrapping_sub(8)
                        });
                    }
                    let scale = if side == Side::Keys {
                        let tile = usize::from(index >= head_dim);
                        s.load_f16(&scales[(index - tile * head_dim) / GROUP * 2 + tile])
                    } else {
                        let at = scale_offset(bytes.len(), index / PAGE_LEN * LANES / GROUP, index);
                        s.load_f16(&bytemuck::cast([[plane[at], plane[at + 1]]; LANES]))
                    };
                    *out = (s.load_i8(&codes) * scale).to_array();
                }
            }
            KvFormat::F16 => {
                for (index, (out, halves)) in out.iter_mut().zip(plane.as_chunks().0).enumerate() {
                    prefetch(&next[0], index * 2 * LANES);
                    *out = s.load_f16(halves).to_array();
                }
            }
            _ => bytemuck::cast_slice_mut(out).copy_from_slice(plane),
        }
    }

    pub(crate) fn read_page(&self, page: u32) -> Vec<u8> {
        self.pages[page as usize].to_vec()
    }

    pub(crate) fn write_page(&mut self, page: u32, bytes: &[u8]) -> Result<()> {
        self.grow(page as usize + 1)?;
        self.pages[page as usize].copy_from_slice(bytes);
        Ok(())
    }

    pub(crate) fn copy_page(&mut self, pages: [u32; 2]) {
        let pages = self.pages.get_disjoint_mut(pages.map(|page| page as usize));
        let [from, to] = pages.expect("two pages that the cache holds");
        to.copy_from_slice(from);
    }

    pub(crate) fn copy_slot(&mut self, Move { from, to }: Move) {
        let KvShape { layers, heads, head_dim, format, .. } = self.shape;
        if self.shape.trail_columns.is_some() {
            return (0..layers).for_each(|layer| {
                let [source, target] = [from, to].map(|slot| self.row_range(layer, slot));
                let row = self.pages[from / PAGE_LEN][source].to_vec();
                self.pages[to / PAGE_LEN][target].copy_from_slice(&row);
            });
        }
        let is_quantized = matches!(format, KvFormat::Q8_0 | KvFormat::Q4_0);
        let scales = if is_quantized { head_dim.div_ceil(GROUP) } else { 0 };
        let row_bytes = format.head_bytes(head_dim) - 2 * scales;
        let plane_bytes = PAGE_LEN * format.head_bytes(head_dim);
        // Cells, since one page may hold both slots.
        let pages = [from, to].map(|slot| slot / PAGE_LEN);
        let [source, target] = match self.pages.get_disjoint_mut(pages) {
            Ok(two) => two.map(|page| cells(page)),
            Err(_) => [cells(&mut self.pages[pages[0]]); 2],
        };
        let planes = source.chunks(plane_bytes).zip(target.chunks(plane_bytes));
        for (index, (source, target)) in planes.take(2 * layers * heads).enumerate() {
            let side = if index % 2 == Side::Keys as usize { Side::Keys } else { Side::Values };
            for channel in (0..head_dim).step_by(LANES) {
                let [(from, step), (to, _)] =
                    [from, to].map(|own| place(head_dim, side, own, channel));
                let places = (0..LANES).map(|lane| (from + lane * step, to + lane * step));
                match row_bytes / head_dim {
                    0 => places.for_each(|(from, to)| {
                        let ((from, down), (to, up)) = (nibble(from), nibble(to));
                        let code = source[from].get() >> down & 15;
                        target[to].update(|byte| byte & !(15 << up) | code << up);
                    }),
                    1 => places.for_each(|(from, to)| copy::<1>(source, from, target, to)),
                    2 => places.for_each(|(from, to)| copy::<2>(source, from, target, to)),
                    _ => places.for_each(|(from, to)| copy::<4>(source, from, target, to)),
                }
            }
            for group in 0..scales {
                let [from, to] =
                    [from, to].map(|own| scale_offset(PAGE_LEN * row_bytes, group, own));
                copy::<2>(source, from / 2, target, to / 2);
            }
        }
    }

    #[inline(always)]
    fn plane_range(&self, head: usize, side: Side) -> Range<usize> {
        let len = PAGE_LEN * self.shape.format.head_bytes(self.shape.head_dim);
        let start = (2 * head + side as usize) * len;
        start..start + len
    }
}

fn cells(page: &mut [u8]) -> &[Cell<u8>] {
    Cell::from_mut(page).as_slice_of_cells()
}

/// Copies an element of `SIZE` bytes, by its index.
#[inline(always)]
fn copy<const SIZE: usize>(source: &[Cell<u8>], from: usize, target: &[Cell<u8>], to: usize) {
    let bytes = source.as_chunks::<SIZE>().0[from].each_ref().map(Cell::get);
    target.as_chunks::<SIZE>().0[to].iter().zip(bytes).for_each(|(cell, byte)| cell.set(byte));
}

/// The index in its plane of a slot's channel, and the step to the next of its 16 channels.
#[inline(always)]
fn place(head_dim: usize, side: Side, slot: usize, channel: usize) -> (usize, usize) {
    let slot = slot % PAGE_LEN;
    match side {
        Side::Keys => ((slot / LANES * head_dim + channel) * LANES + slot % LANES, LANES),
        Side::Values => ((channel / LANES * PAGE_LEN + slot) * LANES + channel % LANES, 1),
    }
}

#[inline(always)]
fn scale_offset(element_bytes: usize, group: usize, slot: usize) -> usize {
    element_bytes + 2 * (group * PAGE_LEN + slot % PAGE_LEN)
}

/// The byte and the shift of an element in Q4_0.
fn nibble(element: usize) -> (usize, usize) {
    (element / (2 * LANES) * LANES + element % LANES, element / LANES % 2 * 4)
}

fn set_nibble(plane: &mut [u8], element: usize, code: u8) {
    let (byte, shift) = nibble(element);
    plane[byte] = plane[byte] & !(15 << shift) | (code & 15) << shift;
}

fn store_nibbles(
    plane: &mut [u8],
    (head_dim, side, slot): (usize, Side, usize),
    group: usize,
    values: &[f32],
) {
    let (mut padded, mut block) = ([0.0; GROUP], [0; 18]);
    padded[..values.len()].copy_from_slice(values);
    Format::Q4_0.encode(&padded, &mut block);
    plane[scale_offset(PAGE_LEN * head_dim / 2, group, slot)..][..2].copy_from_slice(&block[..2]);
    for i in 0..values.len() {
        set_nibble(
            plane,
            place(head_dim, side, slot, group * GROUP + i).0,
            block[2 + i % 16] >> (i / 16 * 4),
        );
    }
}

#[inline(always)]
fn scatter<const SIZE: usize>(plane: &mut [u8], (first, step): (usize, usize), elements: &[u8]) {
    let (plane, elements) = (&mut plane.as_chunks_mut::<SIZE>().0[first..], elements.as_chunks().0);
    if step == 1 {
        plane[..LANES].copy_from_slice(elements);
    } else {
        (0..LANES).for_each(|lane| plane[lane * LANES] = elements[lane]);
    }
}
