//! Experts that are *lent* to the host: it holds them all, and runs those that the card has no room for.
//!
//! The card routes the rows and mixes the results as ever, and both sides give an expert the same bits, so who
//! runs which changes nothing but the time.

mod pass;
mod relay;

use std::sync::{Arc, Mutex};

use blockdraft_backend::{BackendError, ExpertCache, Experts, Result, Routing, StackSource};
use blockdraft_quant::{Arena, Packed, Stacked};
use cudarc::driver::sys;

pub(crate) use self::pass::Host;
use self::relay::Relay;
use crate::Cuda;
use crate::device::Device;
use crate::memory::{Memory, Purpose};
use crate::ownership::Resident;
use crate::pack::TILE;

/// One layer's.
pub(crate) struct Lent {
    device: Arc<Device>,
    /// The gate, up and down stacks, with their scales. A dry run has none.
    stacks: Vec<(Packed, Vec<f32>)>,
    host_bytes: usize,
    /// None if a card would give them other bits, so that they stay on the host.
    movable: Option<Movable>,
}

struct Movable {
    cache: Mutex<ExpertCache>,
    /// A room has an expert's three matrices in turn.
    slots: Memory,
    relays: Vec<Relay>,
}

impl Resident for Lent {
    fn is_on(&self, device: &Arc<Device>) -> bool {
        Arc::ptr_eq(&self.device, device)
    }
}

impl Lent {
    /// None if the card holds them whole.
    pub(crate) fn of(experts: &Experts<Cuda>) -> Option<&Lent> {
        let stacks = [&experts.gate, &experts.up, &experts.down];
        let parts = stacks.map(|stack| stack.matrix.lent.as_ref());
        let found = parts.map(|part| part.map(|(lent, stack)| (Arc::as_ptr(lent), *stack)));
        let expected = [0, 1, 2].map(|stack| found[0].map(|(lent, _)| (lent, stack)));
        assert_eq!(found, expected, "stacks that were lent together stay together");
        parts[0].map(|(lent, _)| &**lent)
    }

    /// Where a stack's matrix starts in a room. That of the one after the last is a room's size.
    pub(crate) fn offset_of(&self, stack: usize) -> usize {
        let relays = self.movable.iter().flat_map(|movable| &movable.relays);
        relays.take(stack).map(Relay::matrix_bytes).sum()
    }

    fn stacked(&self, stack: usize) -> Stacked<'_> {
        let (packed, scales) = &self.stacks[stack];
        Stacked { packed, scales }
    }

    /// The memory that the card copies from, as far as that stays the same.
    fn lasting_bytes(&self) -> impl Iterator<Item = &[u8]> {
        let stacks = self.stacks.iter().map(|(packed, _)| packed);
        let lasting = stacks.filter(|packed| self.movable.is_some() && !packed.is_paged());
        lasting.map(|packed| packed.panels(0..packed.shape().0 / TILE))
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.device.usage().host -= self.host_bytes;
        if self.device.is_dry() || self.device.bind().is_err() {
            return;
        }
        // After a failure, copies may still be reading the stacks.
        let _ = self.device.synchronize();
        for bytes in self.lasting_bytes() {
            // SAFETY: the memory is still mapped. The call fails harmlessly if it could not be pinned.
            let _ = unsafe { sys::cuMemHostUnregister(bytes.as_ptr().cast_mut().cast()) };
        }
    }
}

impl Cuda {
    /// The card gets `slots` of the experts, and the host's memory as many as are `in_memory`.
    pub(crate) fn lend(
        &mut self,
        routing: Routing,
        sources: [StackSource; 3],
        (slots, in_memory): (usize, Option<usize>),
    ) -> Result<Experts<Self>> {
        let (device, count) = (self.queue.device.clone(), routing.experts);
        let (slots, kept) = (slots.min(count), in_memory.map_or(count, |kept| kept.min(count)));
        let (mut stacks, mut host_bytes) = (Vec::new(), 0);
        for StackSource { rows, scales, .. } in &sources {
            let (outputs, inputs) = rows.shape();
            assert!(outputs.is_multiple_of(count * TILE), "whole tiles");
            host_bytes += outputs / count * kept * rows.format().packed_bytes_for(inputs);
            if !device.is_dry() {
                // Each has a mapping of its own, since no page can be pinned twice.
                let packed =
                    Packed::stack(rows.clone(), [kept, count], &mut Arena::new(), &self.pool);
                stacks.push((packed.map_err(BackendError::no_room_for_weights)?, scales.clone()));
            }
        }
        let mut experts =
            Experts::load(self, routing, sources, |cuda, rows| cuda.describe_matrix(&*rows))?;
        let matrices = [&mut experts.gate.matrix, &mut experts.up.matrix, &mut experts.down.matrix];

        let mut movable = None;
        if matrices.iter().all(|matrix| matrix.packing.format.is_portable()) {
            let relays = matrices.iter().map(|matrix| Relay::new(&device, matrix, count));
            let relays = relays.collect::<Result<Vec<_>>>()?;
            let room_bytes: usize = relays.iter().map(Relay::matrix_bytes).sum();
            let cache = ExpertCache::new(slots, count);
            self.host.reserve(&device, count, cache.rooms()[1].max(1) * room_bytes)?;
            let slots = Memory::new(&device, slots * room_bytes, Purpose::Experts)?;
            movable = Some(Movable { cache: cache.into(), slots, relays });
        }
        device.usage().host += host_bytes;
        let lent = Arc::new(Lent { device, stacks, host_bytes, movable });
        for bytes in lent.lasting_bytes() {
            // SAFETY: the memory stays mapped until `drop` has unpinned it. Copies work without this too, but
            // hold up the host.
            let _ = unsafe {
                sys::cuMemHostRegister_v2(bytes.as_ptr().cast_mut().cast(), bytes.len(), 0)
            };
        }
        for (stack, matrix) in matrices.into_iter().enumerate() {
            matrix.lent = Some((lent.clone(), stack));
        }
        self.fetch(&lent, &Vec::from_iter((0..slots).map(|slot| (slot, slot))))?;
        self.queue.finish()?;
        Ok(experts)
    }
}
