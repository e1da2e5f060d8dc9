//! A Kalman filter over the weights of a linear model.

/// Weights, and how unsure they are.
#[derive(Clone, Debug)]
pub(crate) struct Belief<const N: usize> {
    pub(crate) mean: [f32; N],
    covariance: [[f32; N]; N],
}

pub(crate) fn dot<const N: usize>(a: &[f32; N], b: &[f32; N]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl<const N: usize> Belief<N> {
    pub(crate) fn new(mean: [f32; N], covariance: impl Fn(usize, usize) -> f32) -> Self {
        let mut belief = Belief { mean, covariance: [[0.0; N]; N] };
        belief.loosen(covariance);
        belief
    }

    /// Adds to the covariance, as the truth may have moved.
    pub(crate) fn loosen(&mut self, added: impl Fn(usize, usize) -> f32) {
        for (i, row) in self.covariance.iter_mut().enumerate() {
            row.iter_mut().enumerate().for_each(|(j, entry)| *entry += added(i, j));
        }
    }

    /// The variance of the weights' product with `x`.
    pub(crate) fn variance(&self, x: &[f32; N]) -> f32 {
        dot(&self.covariance.each_ref().map(|row| dot(row, x)), x).max(0.0)
    }

    /// Takes in that the weights' product with `x` was too low by `error`, give or take a noise of
    /// variance `noise`.
    pub(crate) fn observe(&mut self, x: &[f32; N], error: f32, noise: f32) {
        let spread = self.covariance.each_ref().map(|row| dot(row, x));
        let total = dot(&spread, x).max(0.0) + noise;
        if !(error / total).is_finite() {
            return;
        }
        for (mean, spread) in self.mean.iter_mut().zip(spread) {
            *mean += spread * error / total;
        }
        self.loosen(|i, j| -spread[i] * spread[j] / total);
    }
}
