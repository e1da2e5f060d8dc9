//! A mixture of experts: rows are routed, grouped by expert, multiplied and mixed again.

use blockdraft_backend::{BackendError, Mixture, Result, Routing, Stack};
use blockdraft_parallel::{Isa, ThreadPool, vectorize};
use blockdraft_quant::{Matmul, Stacked};

use crate::Cpu;
use crate::buffer::Buffer;
use crate::light::sigmoid;

/// Values that are worth a task of their own to mix.
const VALUES_PER_TASK: usize = 1 << 12;

/// Hears the experts of each row of a mixture in turn, best first.
pub(crate) type Watcher = Box<dyn FnMut(&[usize]) + Send>;

/// What mixtures share.
#[derive(Default)]
pub(crate) struct Scratch {
    /// A row for each choice, in the order of the experts.
    results: Buffer,
    pub(crate) watcher: Option<Watcher>,
}

/// One of the experts that a row goes through.
#[derive(Clone, Copy)]
struct Choice {
    expert: usize,
    weight: f32,
    /// Its row in the scratch.
    place: usize,
}

/// A row's choices, best first.
fn choose(scores: &[f32], routing: Routing) -> impl Iterator<Item = Choice> {
    let scores = &scores[..routing.experts];
    let mut best: Vec<usize> = Vec::with_capacity(routing.chosen + 1);
    for (expert, &score) in scores.iter().enumerate() {
        // Few get past the last place, and one that ties stays behind.
        if best.len() < routing.chosen || score > scores[best[routing.chosen - 1]] {
            let passed = best.iter().rev().take_while(|&&other| score > scores[other]).count();
            best.insert(best.len() - passed, expert);
            best.truncate(routing.chosen);
        }
    }
    let top = scores[best[0]];
    let share = move |expert: usize| (scores[expert] - top).exp();
    let total: f32 = match routing.renormalises {
        true => best.iter().copied().map(share).sum(),
        false => (0..routing.experts).map(share).sum(),
    };
    best.into_iter().map(move |expert| Choice { expert, weight: share(expert) / total, place: 0 })
}

fn stacked(stack: &Stack<Cpu>) -> Stacked<'_> {
    Stacked { packed: &stack.matrix, scales: &stack.scales }
}

pub(crate) fn add(
    (isa, pool, matmul): (Isa, &ThreadPool, &mut Matmul),
    Scratch { results, watcher }: &mut Scratch,
    sum: &mut Buffer,
    Mixture { experts, x, scores, shared, .. }: Mixture<'_, Cpu>,
) -> Result<()> {
    let (routing, hidden) = (experts.routing, x.columns());
    assert_eq!((sum.rows(), sum.columns()), (x.rows(), hidden), "the sum's shape");
    let mut choices =
        Vec::from_iter((0..x.rows()).flat_map(|row| choose(scores.row(row), routing)));
    if let Some(watcher) = watcher {
        watcher(&Vec::from_iter(choices.iter().map(|choice| choice.expert)));
    }
    let mut order = Vec::from_iter(0..choices.len());
    order.sort_by_key(|&index| choices[index].expert);
    order.iter().enumerate().for_each(|(place, &index)| choices[index].place = place);
    let products = order.iter().map(|&index| (choices[index].expert, index / routing.chosen));
    let stacks = [&experts.gate, &experts.up, &experts.down].map(stacked);
    let (inputs, out) =
        ((x.values(), &Vec::from_iter(products)[..]), results.reshape(order.len(), hidden));
    matmul.multiply_experts(pool, inputs, stacks, out).map_err(BackendError::Weights)?;

    let rows = VALUES_PER_TASK.div_ceil(hidden);
    pool.for_each_chunk(sum.values_mut(), rows * hidden, |task, sums| {
        let mut mixed = vec![0.0; hidden];
        for (row, sum) in (task * rows..).zip(sums.chunks_mut(hidden)) {
            let routed = choices[row * routing.chosen..][..routing.chosen].iter();
            let routed = routed.map(|choice| (choice.weight, results.row(choice.place)));
            let gate = || sigmoid(scores.row(row)[routing.experts]);
            for (weight, result) in routed.chain(shared.map(|own| (gate(), own.row(row)))) {
                vectorize!(isa, |_| for (mixed, value) in mixed.iter_mut().zip(result) {
                    *mixed += weight * value;
                });
            }
            sum.iter_mut().zip(&mut mixed).for_each(|(sum, mixed)| *sum += std::mem::take(mixed));
        }
    });
    Ok(())
}
