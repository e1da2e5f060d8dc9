//! Which of two drafters gives more tokens per second, at each length of context.

use std::collections::BTreeMap;

use super::costs::{band_of, nearest};

/// The contests that a band remembers.
const MEMORY: f32 = 48.0;
/// A band has this many before they are rationed.
const FIRST_CONTESTS: f32 = 10.0;
/// What is taken over from a neighbouring band counts as at most this many.
const INHERITED: f32 = 2.0;
/// The standard deviation of one contest's result, as a share of a step's tokens.
const NOISE: f32 = 0.3;
/// A draft that seems to take longer than this many passes was interrupted.
const MOST_TIME_SHARE: f32 = 8.0;

/// Means over a band's contests: each drafter's tokens, each one's time as a share of a pass's, and
/// last the number of contests.
pub(crate) type Standing = [f32; 5];

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Standings(pub(crate) BTreeMap<u32, Standing>);

impl Standings {
    /// The same, with no more weight than new contests soon outweigh.
    pub(super) fn restored(&self) -> Standings {
        let sound = |own: &Standing| {
            let [a, b, shares @ .., contests] = *own;
            let [a, b] = [a, b].map(|tokens| tokens.clamp(1.0, 64.0));
            let [c, d] = shares.map(|share| share.clamp(0.0, MOST_TIME_SHARE));
            [a, b, c, d, contests.clamp(0.0, FIRST_CONTESTS)]
        };
        Standings(self.0.iter().map(|(&band, own)| (band, sound(own))).collect())
    }

    fn at(&self, load: usize) -> Standing {
        let band = band_of(load);
        self.0.get(&band).copied().unwrap_or_else(|| {
            let mut near = nearest(&self.0, band).copied().unwrap_or([1.0, 1.0, 0.0, 0.0, 0.0]);
            near[4] = near[4].min(INHERITED);
            near
        })
    }

    /// The logarithm of the second's speed over the first's, in standard errors.
    fn lead(&self, load: usize) -> f32 {
        let [first, second, first_share, second_share, contests] = self.at(load);
        (second / first * (1.0 + first_share) / (1.0 + second_share)).ln() * contests.sqrt() / NOISE
    }

    /// The drafter to use. It stays `present` while the two are level, as far as the noise shows.
    pub(super) fn leader(&self, load: usize, present: usize) -> usize {
        let lead = self.lead(load);
        if lead.abs() > 1.0 { usize::from(lead > 0.0) } else { present }
    }

    /// Whether there have been too few contests to tell.
    pub(super) fn is_open(&self, load: usize) -> bool {
        let contests = self.at(load)[4];
        contests <= INHERITED || (contests < FIRST_CONTESTS && self.lead(load).abs() < 3.0)
    }

    /// What a drafter's run takes, as a share of a pass.
    pub(super) fn time_share(&self, load: usize, drafter: usize) -> f32 {
        self.at(load)[2 + drafter]
    }

    pub(super) fn record(&mut self, load: usize, tokens: [f32; 2], time_shares: [f32; 2]) {
        let mut standing = self.at(load);
        let weight = (standing[4] + 1.0).min(MEMORY);
        let samples = tokens.into_iter().chain(time_shares.map(|share| share.min(MOST_TIME_SHARE)));
        standing
            .iter_mut()
            .zip(samples)
            .for_each(|(mean, sample)| *mean += (sample - *mean) / weight);
        standing[4] = weight;
        self.0.insert(band_of(load), standing);
    }
}
