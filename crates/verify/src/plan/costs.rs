//! How long a pass takes by its size, learned from the passes that run anyway.
//!
//! The logarithm of the time is a level plus a slope for each doubling of the size. The level drifts,
//! as a busy machine's does, so a slow spell is not blamed on the sizes that happened to run in it.

use std::array;
use std::collections::BTreeMap;
use std::f32::consts::LN_2;

use crate::belief::{Belief, dot};

/// The level, and a slope for each doubling up to 512 and beyond.
const TERMS: usize = 10;
/// Variances: of one timing, of the level's drift in a pass, and of a slope's drift and prior.
const NOISE: f32 = 0.06 * 0.06;
const LEVEL_DRIFT: f32 = 0.025 * 0.025;
const SLOPE_DRIFT: f32 = 0.002 * 0.002;
const SLOPE_PRIOR: f32 = 0.15 * 0.15;
/// The logarithm of a speed-up that noise cannot explain.
const FAR_FASTER: f32 = 0.4;

/// Neighbouring slopes move together, so narrow passes say something of wide ones.
fn between_slopes(i: usize, j: usize) -> f32 {
    if i == 0 || j == 0 { 0.0 } else { 0.75_f32.powi(i.abs_diff(j) as i32) }
}

fn terms(size: f32) -> [f32; TERMS] {
    let doublings = size.max(1.0).log2();
    array::from_fn(|term| match term {
        0 => 1.0,
        _ if term == TERMS - 1 => (doublings - (term - 1) as f32).max(0.0),
        _ => (doublings - (term - 1) as f32).clamp(0.0, 1.0),
    })
}

/// Seconds by size.
#[derive(Clone, Copy, Debug)]
pub(super) struct Curve([f32; TERMS]);

impl Curve {
    pub(super) fn seconds(&self, size: f32) -> f32 {
        dot(&self.0, &terms(size)).exp()
    }
}

/// A curve for each doubling of a second quantity, the *load*.
#[derive(Clone, Debug)]
pub(super) struct Costs {
    prior: Belief<TERMS>,
    bands: BTreeMap<u32, Belief<TERMS>>,
    /// The largest size so far. A larger one allocates, so its first time says little.
    largest: usize,
}

impl Costs {
    /// Starts from a straight line, on which `doubling` more of size double the time of size 1.
    pub(super) fn new(doubling: f32) -> Self {
        let line = |doublings: usize| (((1 << doublings) - 1) as f32 / doubling).ln_1p();
        let mean = array::from_fn(|term| if term == 0 { 0.0 } else { line(term) - line(term - 1) });
        let prior = Belief::new(mean, |i, j| {
            100.0 * f32::from(i + j == 0) + SLOPE_PRIOR * between_slopes(i, j)
        });
        Costs { prior, bands: BTreeMap::new(), largest: 0 }
    }

    fn nearest(&self, load: usize) -> Option<&Belief<TERMS>> {
        let own = load.max(1).ilog2();
        Some(self.bands.iter().min_by_key(|(band, _)| band.abs_diff(own))?.1)
    }

    pub(super) fn is_known(&self) -> bool {
        !self.bands.is_empty()
    }

    /// Only its ratios mean anything until a pass has been observed.
    pub(super) fn curve(&self, load: usize) -> Curve {
        let belief = self.nearest(load).unwrap_or(&self.prior);
        let mut terms = belief.mean;
        for term in 1..TERMS {
            // On a straight line no slope is more than twice the one before. Hoping so, as far as
            // the evidence allows, gets larger sizes tried.
            let doubt = belief.variance(&array::from_fn(|i| f32::from(i == term))).sqrt();
            let hope = if term > 1 { 2.0 * terms[term - 1] } else { LN_2 / 2.0 };
            // No batch is slower than its rows one by one.
            terms[term] = terms[term].min(LN_2);
            // More is never free, whatever the noise has made of a slope.
            terms[term] = terms[term].min(hope).max(terms[term] - 1.5 * doubt).max(0.01);
        }
        Curve(terms)
    }

    pub(super) fn observe(&mut self, size: usize, load: usize, seconds: f32) {
        let band = load.max(1).ilog2();
        if !self.bands.contains_key(&band) {
            let mut belief = self.nearest(load).unwrap_or(&self.prior).clone();
            belief.loosen(|i, j| f32::from(i + j == 0) + SLOPE_PRIOR / 4.0 * between_slopes(i, j));
            self.bands.insert(band, belief);
        }
        let (belief, x) = (self.bands.get_mut(&band).expect("it is there now"), terms(size as f32));
        belief.loosen(|i, j| {
            LEVEL_DRIFT * f32::from(i + j == 0) + SLOPE_DRIFT * between_slopes(i, j)
        });
        let error = seconds.max(1e-9).ln() - dot(&belief.mean, &x);
        // No accident makes a pass far too fast, so it was the earlier ones that were held up.
        if -error > FAR_FASTER.max(2.0 * (belief.variance(&x) + NOISE).sqrt()) {
            belief.loosen(|i, j| {
                4.0 * error * error * f32::from(i + j == 0)
                    + SLOPE_PRIOR / 4.0 * between_slopes(i, j)
            });
        }
        // A pass that was interrupted is far too slow, and must count for little.
        let surprise = error.max(0.0).powi(2) / (belief.variance(&x) + NOISE);
        let noise = NOISE * (1.0 + surprise / 2.0) * if size > self.largest { 4.0 } else { 1.0 };
        belief.observe(&x, error, noise);
        self.largest = self.largest.max(size);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_curve_is_learned_through_drift_and_stalls_for_each_load() {
        let (mut costs, mut rng) = (Costs::new(10.0), fastrand::Rng::with_seed(1));
        let truth = |size: usize, load| 1.0 + (size - 1) as f32 / if load > 8 { 3.0 } else { 40.0 };
        for load in [1, 16] {
            for pass in 0..150 {
                let (size, spell) = (1 << rng.usize(..5), 1.0 + 0.3 * (pass as f32 / 20.0).sin());
                let stall = if rng.usize(..20) == 0 { 5.0 } else { 1.0 + 0.1 * rng.f32() };
                costs.observe(size, load, 0.01 * truth(size, load) * spell * stall);
            }
        }
        for (size, load) in [(4, 1), (16, 1), (4, 16), (12, 16)] {
            let curve = costs.curve(load);
            let ratio = curve.seconds(size as f32) / curve.seconds(1.0) / truth(size, load);
            assert!((0.93..1.07).contains(&ratio), "size {size}, load {load}: {ratio}");
        }
    }
}
