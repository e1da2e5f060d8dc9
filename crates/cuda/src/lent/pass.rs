//! A mixture on the card and the host at once.

use std::sync::{Arc, PoisonError};

use blockdraft_backend::{BackendError, Deal, Result};
use blockdraft_parallel::{Isa, ThreadPool};
use blockdraft_quant::Matmul;
use bytemuck::{cast_slice, cast_slice_mut};

use super::{Lent, Movable};
use crate::Cuda;
use crate::args::{Choice, ON_HOST, Routing, Rows};
use crate::buffer::Buffer;
use crate::device::Device;
use crate::memory::{Mapped, Memory, Purpose};
use crate::queue::Queue;

/// What all lent layers share.
pub(crate) struct Host {
    matmul: Matmul,
    /// A pass's choices, its rows, and the result of each choice that the host runs.
    exchange: Option<Mapped>,
    /// The bytes of that and the next, as `Usage::host` has them.
    counted: usize,
    /// The host's results, in the order of their experts.
    results: Vec<f32>,
    /// The rooms that hold an expert for one pass. Homes count from here.
    passing: Memory,
    homes: Memory,
    fetched_homes: Memory,
}

impl Host {
    pub(crate) fn new(isa: Isa) -> Host {
        let (exchange, counted, results, passing, homes, fetched_homes) = Default::default();
        Host {
            matmul: Matmul::portable(isa),
            exchange,
            counted,
            results,
            passing,
            homes,
            fetched_homes,
        }
    }

    pub(crate) fn use_isa(&mut self, isa: Isa) {
        self.matmul = Matmul::portable(isa);
    }

    /// Makes room for a layer of so many `experts`, whose passing rooms take `bytes`. No launch may be queued.
    pub(super) fn reserve(
        &mut self,
        device: &Arc<Device>,
        experts: usize,
        bytes: usize,
    ) -> Result<()> {
        self.fetched_homes.reserve(device, Queue::room_for(size_of::<u64>() * experts))?;
        if bytes > self.passing.len() {
            self.passing = Memory::default();
            device.free_dropped();
            self.passing = Memory::new(device, bytes, Purpose::Experts)?;
        }
        Ok(())
    }

    /// The memory that has a room, and where.
    fn find<'a>(&'a self, lent: &Lent, movable: &'a Movable, room: usize) -> (&'a Memory, usize) {
        let at = room * lent.offset_of(3);
        match at.checked_sub(movable.slots.len()) {
            Some(past) => (&self.passing, past),
            None => (&movable.slots, at),
        }
    }

    fn home_of(&self, lent: &Lent, movable: &Movable, room: usize) -> u64 {
        let (memory, at) = self.find(lent, movable, room);
        (memory.address() + at as u64).wrapping_sub(self.passing.address())
    }

    /// Runs the choices that `order` numbers, which are sorted by expert.
    fn run(
        &mut self,
        (lent, pool): (&Lent, &ThreadPool),
        (routing, hidden): (Routing, usize),
        order: &[usize],
    ) -> Result<()> {
        let (rows, chosen) = (routing.rows as usize, routing.chosen as usize);
        let exchange = self.exchange.as_mut().expect("the rows have been sent").bytes();
        let (choices, values) = exchange.split_at_mut(rows * chosen * size_of::<Choice>());
        let (x, by_choice) = cast_slice_mut::<_, f32>(values).split_at_mut(rows * hidden);
        let choices: &[Choice] = cast_slice(choices);
        let products = order.iter().map(|&index| (choices[index].expert as usize, index / chosen));
        self.results.resize(self.results.len().max(order.len() * hidden), 0.0);
        let results = &mut self.results[..order.len() * hidden];
        let stacks = [0, 1, 2].map(|stack| lent.stacked(stack));
        let inputs = (&*x, &Vec::from_iter(products)[..]);
        self.matmul
            .multiply_experts(pool, inputs, stacks, results)
            .map_err(BackendError::Weights)?;
        for (index, result) in order.iter().zip(results.chunks(hidden)) {
            by_choice[index * hidden..][..hidden].copy_from_slice(result);
        }
        Ok(())
    }
}

impl Cuda {
    /// Runs rows that have been routed. `multiply` queues the card's part, for the `homes` of its batches.
    /// Returns the addresses of the experts' homes and of the host's results.
    pub(crate) fn share_with_host(
        &mut self,
        lent: &Lent,
        (x, routing): (&Buffer, Routing),
        multiply: impl FnOnce(&mut Cuda, [u64; 2]) -> Result<()>,
    ) -> Result<[u64; 2]> {
        let (experts, results) = self.send_to_host(x, routing)?;
        let mut order = Vec::from_iter(0..experts.len());
        order.sort_by_key(|&index| experts[index]);
        let runs = order.chunk_by(|&one, &next| experts[one] == experts[next]);
        let uses = Vec::from_iter(runs.map(|run| (experts[run[0]], run.len())));

        let mut homes = vec![u64::from(ON_HOST); routing.experts as usize];
        let (mut cache, mut deal) = (None, Deal::default());
        if let Some(movable) = &lent.movable {
            let books = cache.insert(movable.cache.lock().unwrap_or_else(PoisonError::into_inner));
            deal = books.deal(&uses, x.rows);
            for &(expert, room) in &deal.on_card {
                homes[expert] = self.host.home_of(lent, movable, room);
            }
        }
        order.retain(|&index| homes[experts[index]] == u64::from(ON_HOST));
        let is_dry = self.queue.device.is_dry();
        let run = || {
            self.fetch(lent, &deal.fetched)?;
            let [table] = self.queue.upload(&mut self.host.homes, [cast_slice(&homes)])?;
            // A plan counts the scratch for any routes.
            if !deal.on_card.is_empty() || (is_dry && lent.movable.is_some()) {
                multiply(self, [table, self.host.passing.address()])?;
            }
            if !is_dry {
                let on_host = || self.host.run((lent, &self.pool), (routing, x.columns), &order);
                self.queue.finish_beside(on_host)??;
            }
            Ok([table, results])
        };
        run().inspect_err(|_| cache.iter_mut().for_each(|books| books.clear()))
    }

    /// Returns the expert of each choice, and the address for the host's results.
    fn send_to_host(&mut self, x: &Buffer, routing: Routing) -> Result<(Vec<usize>, u64)> {
        let choices = x.rows * routing.chosen as usize;
        let [choice_bytes, x_bytes, result_bytes] =
            [choices * size_of::<Choice>(), 4 * x.rows * x.columns, 4 * choices * x.columns];
        let (bytes, host) = (choice_bytes + x_bytes + result_bytes, &mut self.host);
        if host.exchange.as_mut().is_none_or(|own| own.bytes().len() < bytes) {
            self.queue.finish()?;
            host.exchange = Some(Mapped::new(&self.queue.device, bytes)?);
            let counted = std::mem::replace(&mut host.counted, bytes + result_bytes);
            self.queue.device.usage().host += host.counted.saturating_sub(counted);
        }
        let start = host.exchange.as_ref().map_or(0, Mapped::address);
        let values = start + choice_bytes as u64;
        let out = Rows { values, rounded: 0, ..x.view() };
        self.deal(out, x, Routing { choices: 0, chosen: 1, ..routing })?;
        self.queue.copy(routing.choices, start, choice_bytes)?;
        self.queue.finish()?;
        let sent = self
            .host
            .exchange
            .iter_mut()
            .flat_map(|own| cast_slice::<_, Choice>(&own.bytes()[..choice_bytes]));
        Ok((sent.map(|choice| choice.expert as usize).collect(), values + x_bytes as u64))
    }

    /// Copies experts to their rooms, and queues their change of layout. No launch may be queued.
    pub(super) fn fetch(&mut self, lent: &Lent, fetched: &[(usize, usize)]) -> Result<()> {
        let Some(movable) = &lent.movable else { return Ok(()) };
        if fetched.is_empty() || self.queue.device.is_dry() {
            return Ok(());
        }
        let homes =
            Vec::from_iter(fetched.iter().map(|own| self.host.home_of(lent, movable, own.1)));
        let [table] = self.queue.upload(&mut self.host.fetched_homes, [cast_slice(&homes)])?;
        for (stack, relay) in movable.relays.iter().enumerate() {
            let (stacked, offset) = (lent.stacked(stack), lent.offset_of(stack));
            for &(expert, room) in fetched {
                let (memory, at) = self.host.find(lent, movable, room);
                let copy = |panels: &[u8]| -> Result<()> {
                    // SAFETY: a paged stack's copy ends here. Any other stays as it is until `Lent::drop` has waited.
                    unsafe {
                        memory.start_writing(
                            (at + offset, relay.tile_bytes),
                            (panels, relay.panel_bytes),
                        )
                    }?;
                    if stacked.packed.is_paged() {
                        self.queue.device.synchronize()?;
                    }
                    Ok(())
                };
                stacked.with_panels(&self.pool, expert, copy).map_err(BackendError::Weights)??;
            }
            relay.launch(
                &mut self.queue,
                self.host.passing.address() + offset as u64,
                (table, fetched.len()),
            )?;
        }
        self.queue.cut();
        Ok(())
    }
}
