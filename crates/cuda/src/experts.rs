//! The launches of cuda/experts.cu, and the matmuls between them.

use blockdraft_backend::{Experts, Mixture, Result, Stack};

use crate::Cuda;
use crate::args::*;
use crate::buffer::Buffer;
use crate::error::unsupported;
use crate::kernels::Kernel;
use crate::lent::Lent;
use crate::matmul::{Batches, Mode};
use crate::memory::Memory;
use crate::pack::TILE;
use crate::queue::Grid;

/// A lane of a warp holds each of a row's experts.
const MOST_CHOSEN: usize = 32;
/// Each takes a word of shared memory.
const MOST_EXPERTS: usize = 16_384;

/// Memory whose contents last only for one mixture.
#[derive(Default)]
pub(crate) struct Scratch {
    choices: Memory,
    batches: Memory,
    /// Each batch's inputs, and later its results.
    dealt: Buffer,
    expanded: Buffer,
}

/// The rows of a batch, and the most batches that any routes can fill. A batch holds a little more than
/// an expert's share, so that most experts are read once.
fn batches_for(choices: usize, experts: usize) -> (usize, usize) {
    let rows = (2 * choices / experts).next_power_of_two().clamp(GROUP_ROWS as usize, 32);
    (rows, (choices + choices.min(experts) * (rows - 1)) / rows)
}

impl Cuda {
    /// Sets `sum` to a mixture, or adds that to it, and then starts the norm `next` unless that is null.
    pub(crate) fn launch_experts(
        &mut self,
        (sum, adds): (&mut Buffer, bool),
        mixture: Mixture<'_, Self>,
        next: NormStart,
    ) -> Result<()> {
        let Mixture { experts, x, scores, shared, .. } = mixture;
        self.assert_owns(&[sum, x, scores, &shared, &experts.gate, &experts.up, &experts.down]);
        let (count, chosen) = (experts.routing.experts, experts.routing.chosen);
        if chosen > MOST_CHOSEN || count > MOST_EXPERTS {
            return Err(unsupported(format!("{chosen} of {count} experts")));
        }
        let (width, hidden) = (experts.down.matrix.inputs, x.columns);
        let outputs = [&experts.gate, &experts.up, &experts.down].map(|own| own.matrix.outputs);
        assert_eq!(outputs, [width, width, hidden].map(|own| count * own), "the stacks' rows");
        assert_eq!(
            [experts.gate.matrix.inputs, experts.up.matrix.inputs],
            [hidden; 2],
            "their columns"
        );
        assert!((1..=count).contains(&chosen), "{chosen} of {count} experts");
        assert!(width.is_multiple_of(TILE) && hidden.is_multiple_of(TILE), "whole tiles");
        assert_eq!(scores.shape(), (x.rows, count + usize::from(shared.is_some())), "the scores");
        assert!(shared.into_iter().chain([&*sum]).all(|own| own.shape() == x.shape()), "results");

        let mut scratch = std::mem::take(&mut self.scratch.experts);
        let (routing, batches) = self.route(&mut scratch, experts, scores)?;
        let mut multiply = |cuda: &mut Cuda, homes| {
            cuda.multiply_batches(&mut scratch, (experts, x), routing, Batches { homes, ..batches })
        };
        let [homes, lent] = match Lent::of(experts) {
            Some(lent) => self.share_with_host(lent, (x, routing), multiply)?,
            None => multiply(self, [0; 2]).map(|()| [0; 2])?,
        };
        let results = scratch.dealt.view().values;
        self.scratch.experts = scratch;
        let shared = shared.map_or(0, Buffer::address);
        let args = MixArgs {
            routing,
            sum: sum.modify(),
            results,
            shared,
            homes,
            lent,
            next,
            adds: adds.into(),
            unused: 0,
        };
        self.queue.launch(Kernel::new("experts", "mix_rows"), Grid::over_rows(x.rows, hidden), args)
    }

    /// Chooses each row's experts, and its places in their batches.
    fn route(
        &mut self,
        scratch: &mut Scratch,
        experts: &Experts<Self>,
        scores: &Buffer,
    ) -> Result<(Routing, Batches)> {
        let (device, count, chosen) =
            (&self.queue.device, experts.routing.experts, experts.routing.chosen);
        let choices = scores.rows * chosen;
        let (batch_rows, batch_count) = batches_for(choices, count);
        scratch.dealt.reshape_rounded(
            device,
            batch_count * batch_rows,
            experts.gate.matrix.inputs,
        )?;
        let table = scratch.batches.reserve(device, batch_count * size_of::<ExpertBatch>())?;
        let routing = Routing {
            scores: scores.address(),
            choices: scratch.choices.reserve(device, choices * size_of::<Choice>())?,
            rows: scores.rows as i32,
            score_columns: scores.columns as i32,
            experts: count as i32,
            chosen: chosen as i32,
        };
        let args = RouteArgs {
            routing,
            batches: table,
            batch_count: batch_count as i32,
            batch_rows: batch_rows as i32,
            renormalises: experts.routing.renormalises.into(),
            unused: 0,
        };
        let grid =
            Grid::new([scores.rows.min(1), 1], (32 * scores.rows).min(ROUTE_THREADS as usize));
        let grid = Grid { shared_bytes: 4 * count, ..grid };
        self.queue.launch(Kernel::new("experts", "route_rows"), grid, args)?;
        Ok((routing, Batches { table, rows: batch_rows, chosen, scales: [0; 2], homes: [0; 2] }))
    }

    /// Copies each row to the places of its choices, and finishes its norm.
    pub(crate) fn deal(&mut self, out: Rows, x: &Buffer, routing: Routing) -> Result<()> {
        let args = DealArgs { routing, out, x: x.view().values, norm: x.norm_end() };
        let grid = Grid::over_rows(x.rows * routing.chosen as usize, x.columns);
        self.queue.launch(Kernel::new("experts", "deal_rows"), grid, args)
    }

    /// Takes each batch through its expert, and leaves the results in `dealt`.
    fn multiply_batches(
        &mut self,
        Scratch { dealt, expanded, .. }: &mut Scratch,
        (Experts { gate, up, down, .. }, x): (&Experts<Self>, &Buffer),
        routing: Routing,
        batches: Batches,
    ) -> Result<()> {
        self.deal(dealt.view(), x, routing)?;
        let ((rows, hidden), width) = (dealt.shape(), down.matrix.inputs);
        let scaled = |stacks: [&Stack<Self>; 2]| {
            let scales = stacks.map(|stack| stack.scales.address(routing.experts as usize));
            Some(Batches { scales, ..batches })
        };
        let out = expanded.reshape_rounded(&self.queue.device, rows, width)?;
        if gate.matrix.shares_kernel_with(&up.matrix) {
            let both = [gate, up].map(|stack| (&stack.matrix, 0, width));
            self.multiply(dealt, &both, Mode::Gate(out), scaled([gate, up]))?;
        } else {
            let [mut gates, mut ups] = std::mem::take(&mut self.scratch.pair);
            for (stack, buffer) in [(gate, &mut gates), (up, &mut ups)] {
                let to = buffer.reshape(&self.queue.device, rows, width)?.values;
                self.multiply(dealt, &[(&stack.matrix, to, width)], Mode::Set, scaled([stack; 2]))?;
            }
            let args = GateArgs { out, gate: gates.address(), up: ups.address() };
            self.launch_rows("gate_rows", (rows, width), args)?;
            self.scratch.pair = [gates, ups];
        }
        let results = dealt.modify().values;
        self.multiply(expanded, &[(&down.matrix, results, hidden)], Mode::Set, scaled([down; 2]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_routes_fit_the_batches() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (experts, choices) = (rng.usize(1..300), rng.usize(1..5000));
            let (rows, room) = batches_for(choices, experts);
            let (mut counts, popular) = (vec![0_usize; experts], rng.usize(1..=experts));
            (0..choices).for_each(|_| counts[rng.usize(..popular)] += 1);
            let needed: usize = counts.iter().map(|count| count.div_ceil(rows)).sum();
            assert!(needed <= room && room <= choices, "{choices} choices of {experts} experts");
        }
    }
}
