//! The Gumbel argmax over the tokens that survive top-k, top-p and min-p, without a sort.

use blockdraft_parallel::{Floats, Ints, LANES, Simd, exp};

use crate::Sampling;
use crate::noise::{Noise, gumbel};
use crate::top::{lanes, padded, top_k};

/// Vectors of scores that share one run of the generator.
const GROUP: usize = 4;

/// `best` is the largest logit with its token, and `scores` is scratch.
#[inline(always)]
pub(crate) fn draw<S: Simd>(
    s: S,
    logits: &[f32],
    best: (u32, f32),
    sampling: &Sampling,
    noise: Noise,
    scores: &mut Vec<[f32; LANES]>,
) -> u32 {
    scores.clear();
    scores.resize(logits.len().div_ceil(LANES).next_multiple_of(GROUP), padded(&[]));
    if (1..logits.len()).contains(&sampling.top_k) {
        for (token, logit) in top_k(logits, sampling.top_k) {
            scores.as_flattened_mut()[token as usize] = logit;
        }
    } else {
        scores.as_flattened_mut()[..logits.len()].copy_from_slice(logits);
    }
    for vector in scores.iter_mut() {
        *vector = ((s.load(vector) - s.splat(best.1)) / s.splat(sampling.temperature)).to_array();
    }

    // The winner among a superset of the nucleus is the winner in the nucleus, if it lies there.
    // If not, neither does any token at or below it, and the next round leaves them out.
    let mut floor = libm::logf(sampling.min_p).next_down();
    let nucleus = if sampling.top_p < 1.0 {
        sampling.top_p * mass_above(s, scores, f32::NEG_INFINITY)
    } else {
        0.0
    };
    loop {
        let token = noisy_argmax(s, scores, floor, best.0, noise);
        floor = scores.as_flattened()[token as usize];
        if sampling.top_p >= 1.0 || floor == 0.0 || mass_above(s, scores, floor) < nucleus {
            return token;
        }
    }
}

/// The sum of `exp(score)` over the scores above `floor`.
#[inline(always)]
fn mass_above<S: Simd>(s: S, scores: &[[f32; LANES]], floor: f32) -> f32 {
    let mut mass = s.splat(0.0);
    for vector in scores {
        let mut kept = *vector;
        for score in &mut kept {
            *score = if *score > floor { *score } else { f32::NEG_INFINITY };
        }
        mass = mass + exp(s, s.load(&kept));
    }
    mass.sum()
}

/// The token above `floor` whose score plus noise is largest. `top` has the top score, 0.
#[inline(always)]
fn noisy_argmax<S: Simd>(s: S, scores: &[[f32; LANES]], floor: f32, top: u32, noise: Noise) -> u32 {
    let (mut winner, mut lead) = (top, noise.gumbel(top));
    for (group, vectors) in scores.as_chunks::<GROUP>().0.iter().enumerate() {
        let mut alive = [0; GROUP];
        for (alive, vector) in alive.iter_mut().zip(vectors) {
            *alive = s.load(vector).greater(s.splat(floor));
        }
        if alive == [0; GROUP] {
            continue;
        }
        let first = group * GROUP * LANES;
        let words = noise.words::<{ GROUP * LANES / 4 }>(first as u32);
        let words: [[u32; LANES]; GROUP] = bytemuck::cast(words);
        for i in 0..GROUP {
            // To win, a token's uniform value must be below exp(score - lead). Testing that with a
            // margin for rounding leaves only a handful of tokens to take logarithms for.
            let uniform = (s.load_bytes(bytemuck::cast_ref(&words[i])) >> 8).to_floats();
            let limit = exp(s, s.load(&vectors[i]) - s.splat(lead as f32))
                * s.splat(1.01 * (1 << 24) as f32);
            for lane in lanes(alive[i] & limit.greater(uniform)) {
                let token = (first + i * LANES + lane) as u32;
                let total = f64::from(vectors[i][lane]) + gumbel(words[i][lane]);
                if total > lead || (total == lead && token < winner) {
                    (winner, lead) = (token, total);
                }
            }
        }
    }
    winner
}

#[cfg(test)]
mod tests {
    use blockdraft_parallel::{Isa, vectorize};

    use super::*;

    /// The definition: sort, cut three times, add noise to every survivor.
    fn by_sorting(logits: &[f32], sampling: &Sampling, noise: Noise) -> u32 {
        let mut order: Vec<usize> = (0..logits.len()).collect();
        order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        let largest = logits[order[0]];
        let score = |token: usize| f64::from((logits[token] - largest) / sampling.temperature);
        if sampling.top_k > 0 {
            order.truncate(sampling.top_k);
        }
        let mut room =
            f64::from(sampling.top_p) * order.iter().map(|&t| score(t).exp()).sum::<f64>();
        order.retain(|&token| {
            let inside = room > 0.0;
            room -= score(token).exp();
            inside && score(token).exp() >= f64::from(sampling.min_p)
        });
        let noisy = |token: usize| score(token) + noise.gumbel(token as u32);
        order.into_iter().max_by(|&a, &b| noisy(a).total_cmp(&noisy(b))).unwrap() as u32
    }

    #[test]
    fn every_instruction_set_draws_what_sorting_would() {
        let mut rng = fastrand::Rng::with_seed(1);
        for case in 0..2000 {
            let logits: Vec<f32> = (0..rng.usize(1..300)).map(|_| rng.f32() * 12.0 - 6.0).collect();
            let sampling = Sampling {
                temperature: 0.1 + 2.0 * rng.f32(),
                top_k: [0, rng.usize(1..400)][rng.usize(..2)],
                top_p: [1.0, 0.01 + 0.98 * rng.f32()][rng.usize(..2)],
                min_p: [0.0, 0.3 * rng.f32()][rng.usize(..2)],
                ..Sampling::default()
            };
            let noise =
                Noise { seed: rng.u64(..), choice: rng.u32(..3), position: rng.u32(..9999) };
            let best = top_k(&logits, 1)[0];
            for isa in Isa::available() {
                let drawn =
                    vectorize!(isa, |s| draw(s, &logits, best, &sampling, noise, &mut Vec::new()));
                assert_eq!(
                    drawn,
                    by_sorting(&logits, &sampling, noise),
                    "case {case}, {isa}, {sampling:?}"
                );
            }
        }
    }
}
