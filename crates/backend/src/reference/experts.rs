//! Routing rows to experts, and mixing their results.

use super::Buffer;
use super::math::{sigmoid, silu};
use crate::{Result, Routing};

/// A row's experts, best first, each with its weight.
fn choose(scores: &[f32], routing: Routing) -> Vec<(usize, f32)> {
    let mut ranked = Vec::from_iter(0..routing.experts);
    // The sort is stable, and adding 0 makes the two zeros equal.
    ranked.sort_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)));
    let share = |&expert: &usize| f64::from(scores[expert] - scores[ranked[0]]).exp();
    let counted = if routing.renormalises { routing.chosen } else { routing.experts };
    let total: f64 = ranked[..counted].iter().map(share).sum();
    ranked[..routing.chosen].iter().map(|own| (*own, (share(own) / total) as f32)).collect()
}

/// Adds the mixture to `sum`. `multiply` takes a row through one expert's gate (0), up (1) or down (2) matrix.
pub(crate) fn add(
    sum: &mut Buffer,
    [x, scores]: [&Buffer; 2],
    shared: Option<&Buffer>,
    routing: Routing,
    mut multiply: impl FnMut(usize, usize, &[f32]) -> Result<Vec<f32>>,
) -> Result<()> {
    assert_eq!(sum.shape(), x.shape(), "the sum's shape");
    for (row, sum) in sum.rows.iter_mut().enumerate() {
        let (x, scores) = (&x.rows[row], &scores.rows[row]);
        let mut mixed = vec![0.0; sum.len()];
        let mut add = |weight: f32, result: &[f32]| {
            mixed.iter_mut().zip(result).for_each(|(mixed, value)| *mixed += weight * value);
        };
        for (expert, weight) in choose(scores, routing) {
            let (gates, ups) = (multiply(0, expert, x)?, multiply(1, expert, x)?);
            let expanded = Vec::from_iter(gates.iter().zip(ups).map(|(&gate, up)| silu(gate) * up));
            add(weight, &multiply(2, expert, &expanded)?);
        }
        if let Some(shared) = shared {
            add(sigmoid(scores[routing.experts]), &shared.rows[row]);
        }
        sum.iter_mut().zip(mixed).for_each(|(sum, mixed)| *sum += mixed);
    }
    Ok(())
}
