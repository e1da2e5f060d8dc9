//! How long a pass takes by its size, learned from the passes that run anyway.
//!
//! The logarithm of the time is a *level* plus a *slope* for each doubling of the size. A slope of 0
//! means that the doubling is free, and one of ln 2 that it doubles the time. The level drifts, as a
//! busy machine's does, so a slow spell is not blamed on the sizes that happened to run in it.

use std::array;
use std::collections::BTreeMap;
use std::f32::consts::LN_2;

use crate::belief::{Belief, dot};

/// One for each doubling up to 256, and one for all beyond.
const SLOPES: usize = 9;
/// A curve's weights are its level and then its slopes.
const TERMS: usize = 1 + SLOPES;
const LEVEL: usize = 0;

/// The variance of one timing.
const NOISE: f32 = 0.06 * 0.06;
/// A size that is the largest so far allocates, so its time has this many times the variance.
const FIRST_USE_NOISE: f32 = 4.0;
/// The logarithm of a speed-up that noise cannot explain.
const FAR_FASTER: f32 = 0.4;

/// The variance of a slope before any pass.
const SLOPE_VARIANCE: f32 = 0.15 * 0.15;
/// Neighbouring slopes move together, so narrow passes say something of wide ones.
const NEIGHBOUR_CORRELATION: f32 = 0.75;
/// More is never free, whatever the noise has made of a slope.
const LEAST_SLOPE: f32 = 0.01;
/// No batch is slower than its rows one by one.
const MOST_SLOPE: f32 = LN_2;
/// How many standard deviations below its estimate a slope may be hoped to be.
const MOST_HOPE: f32 = 1.5;
/// How far a restored slope may be from its starting value. Steeper ones could keep every row out
/// of the passes, and then nothing would correct them.
const MOST_RESTORED_SHIFT: f32 = 0.15;

/// The standard deviation, of its logarithm, within which a ratio of two times counts as measured.
const KNOWN_SHARE: f32 = 0.12;

/// Variances to add to a curve, when the truth may have moved.
#[derive(Clone, Copy)]
struct Doubt {
    level: f32,
    slopes: f32,
}

impl Doubt {
    const AT_FIRST: Self = Doubt { level: 100.0, slopes: SLOPE_VARIANCE };
    const AT_A_NEW_LOAD: Self = Doubt { level: 1.0, slopes: SLOPE_VARIANCE / 4.0 };
    const WITH_EACH_PASS: Self = Doubt { level: 0.025 * 0.025, slopes: 0.002 * 0.002 };

    fn after_a_jump(error: f32) -> Self {
        Doubt { level: 4.0 * error * error, slopes: SLOPE_VARIANCE / 4.0 }
    }

    fn covariance(self) -> impl Fn(usize, usize) -> f32 {
        move |i, j| match (i, j) {
            (LEVEL, LEVEL) => self.level,
            (LEVEL, _) | (_, LEVEL) => 0.0,
            _ => self.slopes * NEIGHBOUR_CORRELATION.powi(i.abs_diff(j) as i32),
        }
    }
}

/// How much each weight counts at `size`: the level wholly, and a slope as far as its doubling is done.
fn terms(size: f32) -> [f32; TERMS] {
    let doublings = size.max(1.0).log2();
    array::from_fn(|term| match term {
        LEVEL => 1.0,
        SLOPES => (doublings - (term - 1) as f32).max(0.0),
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

/// Loads within a factor of two share a *band*.
type Bands = BTreeMap<u32, Belief<TERMS>>;

/// The slopes of each band's curve.
pub(crate) type Slopes = BTreeMap<u32, [f32; SLOPES]>;

pub(super) fn band_of(load: usize) -> u32 {
    load.max(1).ilog2()
}

pub(super) fn nearest<T>(bands: &BTreeMap<u32, T>, wanted: u32) -> Option<&T> {
    bands.iter().min_by_key(|(band, _)| band.abs_diff(wanted)).map(|(_, own)| own)
}

/// A curve for each doubling of a second quantity, the *load*.
#[derive(Clone, Debug)]
pub(super) struct Costs {
    start: Belief<TERMS>,
    /// Curves from an earlier run, which have slopes but no level.
    restored: Bands,
    timed: Bands,
    largest_size: usize,
}

impl Costs {
    /// Starts from a straight line, on which a size of `1 + to_double` takes twice as long as one of 1.
    pub(super) fn new(to_double: f32) -> Self {
        Self::starting_from(|size| (size - 1.0) / to_double)
    }

    /// Starts from a guess at what a size adds to the time of a size of 1, as a share of that.
    pub(super) fn starting_from(added: impl Fn(f32) -> f32) -> Self {
        let log_time = |doublings: usize| added((1 << doublings) as f32).ln_1p();
        let weights = array::from_fn(|term| match term {
            LEVEL => 0.0,
            _ => log_time(term) - log_time(term - 1),
        });
        let start = Belief::new(weights, Doubt::AT_FIRST.covariance());
        Costs { start, restored: Bands::new(), timed: Bands::new(), largest_size: 0 }
    }

    /// Levels are left out: they tell how busy the machine was, and one pass finds them again.
    pub(super) fn slopes(&self) -> Slopes {
        let slopes = |belief: &Belief<TERMS>| array::from_fn(|slope| belief.mean[1 + slope]);
        // Of two curves for one band, the later is kept.
        let bands = self.restored.iter().chain(&self.timed);
        bands.map(|(&band, belief)| (band, slopes(belief))).collect()
    }

    /// Starts again, from these slopes.
    pub(super) fn restore(&mut self, slopes: &Slopes) {
        self.timed.clear();
        self.restored.clear();
        for (&band, slopes) in slopes {
            let mut weights = self.start.mean;
            weights[1..].copy_from_slice(slopes);
            self.restored.insert(band, self.start.moved_to(&weights, MOST_RESTORED_SHIFT));
        }
    }

    fn best_belief(&self, band: u32) -> &Belief<TERMS> {
        nearest(&self.timed, band).or_else(|| nearest(&self.restored, band)).unwrap_or(&self.start)
    }

    pub(super) fn has_been_timed(&self) -> bool {
        !self.timed.is_empty()
    }

    /// The curve to plan by. Only its ratios mean anything until a pass has been timed.
    ///
    /// A size that looks too dear is never tried, and so never found to be cheap. So a slope that
    /// is steeper than a straight line's is lowered, as far as the doubt about it allows.
    pub(super) fn curve(&self, load: usize) -> Curve {
        let belief = self.best_belief(band_of(load));
        let mut weights = belief.mean;
        for term in 1..TERMS {
            let estimate = weights[term].min(MOST_SLOPE);
            // On a straight line, no slope is more than twice the one before.
            let straight = if term == 1 { MOST_SLOPE / 2.0 } else { 2.0 * weights[term - 1] };
            let deviation = belief.variance(&array::from_fn(|i| f32::from(i == term))).sqrt();
            let lowest_plausible = estimate - MOST_HOPE * deviation;
            weights[term] = estimate.min(straight).max(lowest_plausible).max(LEAST_SLOPE);
        }
        Curve(weights)
    }

    /// The time of a size of 1 over that of `size`, unless the passes so far leave that in doubt.
    pub(super) fn share_of_smallest(&self, size: f32, load: usize) -> Option<f32> {
        let (belief, mut added) = (self.best_belief(band_of(load)), terms(size));
        added[LEVEL] = 0.0;
        let share = (-dot(&belief.mean, &added)).exp().clamp(size.recip(), 1.0);
        (belief.variance(&added) <= KNOWN_SHARE.powi(2)).then_some(share)
    }

    pub(super) fn observe(&mut self, size: usize, load: usize, seconds: f32) {
        let band = band_of(load);
        if !self.timed.contains_key(&band) {
            let mut belief = self.best_belief(band).clone();
            belief.loosen(Doubt::AT_A_NEW_LOAD.covariance());
            self.timed.insert(band, belief);
        }
        let belief = self.timed.get_mut(&band).expect("it is there now");
        belief.loosen(Doubt::WITH_EACH_PASS.covariance());

        let terms = terms(size as f32);
        let error = seconds.max(1e-9).ln() - dot(&belief.mean, &terms);
        // No accident makes a pass far too fast, so it was the earlier ones that were held up.
        let usual_error = (belief.variance(&terms) + NOISE).sqrt();
        if -error > FAR_FASTER.max(2.0 * usual_error) {
            belief.loosen(Doubt::after_a_jump(error).covariance());
        }
        // A pass that was interrupted is far too slow, and must count for little.
        let surprise = error.max(0.0).powi(2) / (belief.variance(&terms) + NOISE);
        let mut noise = NOISE * (1.0 + surprise / 2.0);
        if size > self.largest_size {
            noise *= FIRST_USE_NOISE;
            self.largest_size = size;
        }
        belief.observe(&terms, error, noise);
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
            let share = costs.share_of_smallest(size as f32, load).unwrap() * truth(size, load);
            assert!((0.93..1.07).contains(&share), "size {size}, load {load}: {share}");
        }
        let mut one_size = Costs::new(10.0);
        (0..150).for_each(|_| one_size.observe(8, 1, 0.01));
        assert_eq!(one_size.share_of_smallest(8.0, 1), None);
    }
}
