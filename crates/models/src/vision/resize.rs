//! Decoded images, and their resampling.

use std::f64::consts::PI;

/// A resampling kernel, with Pillow's number for it.
#[derive(Clone, Copy, Debug)]
pub(super) enum Filter {
    Lanczos = 1,
    Bicubic = 3,
}

impl Filter {
    /// The distance beyond which it has no weight.
    fn reach(self) -> f64 {
        match self {
            Filter::Lanczos => 3.0,
            Filter::Bicubic => 2.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) };
        match (self, distance.abs()) {
            (Filter::Lanczos, x) => sinc(x) * sinc(x / self.reach()),
            // The Catmull-Rom spline.
            (Filter::Bicubic, x @ ..1.0) => 1.0 + x * x * (1.5 * x - 2.5),
            (Filter::Bicubic, x) => -0.5 * (x - 1.0) * (x - 2.0).powi(2),
        }
    }
}

/// An image in 8-bit RGB.
#[derive(Clone, PartialEq, Eq)]
pub struct Pixels {
    /// Height and width.
    pub(super) size: [usize; 2],
    rgb: Vec<u8>,
}

impl Pixels {
    /// Takes rows of `width` pixels, top first. `None` unless there are whole rows, and at least one.
    pub fn new(rgb: Vec<u8>, width: usize) -> Option<Pixels> {
        let row = width.checked_mul(3)?;
        let is_whole = !rgb.is_empty() && rgb.len().is_multiple_of(row);
        is_whole.then(|| Pixels { size: [rgb.len() / row, width], rgb })
    }

    pub(super) fn at(&self, y: usize, x: usize) -> &[u8] {
        &self.rgb[3 * (y * self.size[1] + x)..][..3]
    }

    /// Across first, and rounded to 8 bits after each direction, as the model's own processor does.
    pub(super) fn resized(&self, size @ [height, width]: [usize; 2], filter: Filter) -> Pixels {
        let stretched = resample(&self.rgb, 3, self.size[1], width, filter);
        Pixels { size, rgb: resample(&stretched, 3 * width, self.size[0], height, filter) }
    }
}

/// Resamples each run of `from` items to `to` items. An item is `item_len` levels.
fn resample(levels: &[u8], item_len: usize, from: usize, to: usize, filter: Filter) -> Vec<u8> {
    let taps = Vec::from_iter((0..to).map(|index| taps(index, from, to, filter)));
    let (mut out, mut sums) = (Vec::with_capacity(levels.len() / from * to), vec![0.0; item_len]);
    for run in levels.chunks(from * item_len) {
        for (first, weights) in &taps {
            sums.fill(0.0_f32);
            for (item, weight) in run[first * item_len..].chunks(item_len).zip(weights) {
                sums.iter_mut().zip(item).for_each(|(sum, &x)| *sum += weight * f32::from(x));
            }
            out.extend(sums.iter().map(|sum| (sum + 0.5) as u8));
        }
    }
    out
}

/// The first input that output `index` reads, and the weights from there on.
fn taps(index: usize, from: usize, to: usize, filter: Filter) -> (usize, Vec<f32>) {
    let step = from as f64 / to as f64;
    // Shrinking widens the kernel, so that fine detail averages out and does not alias.
    let (centre, spread) = ((index as f64 + 0.5) * step, step.max(1.0));
    let [first, end] = [-filter.reach(), filter.reach()]
        .map(|reach| ((centre + reach * spread).round() as usize).min(from));
    let distances = (first..end).map(|input| (input as f64 + 0.5 - centre) / spread);
    let weights = Vec::from_iter(distances.map(|distance| filter.weight(distance)));
    let total: f64 = weights.iter().sum();
    (first, weights.iter().map(|weight| (weight / total) as f32).collect())
}

#[cfg(test)]
mod tests {
    use super::{Filter, Pixels};

    #[test]
    fn shrinking_averages_fine_stripes() {
        let stripes = (0..300 * 300).flat_map(|at| [if at % 2 == 0 { 0 } else { 200 }; 3]);
        let image = Pixels::new(stripes.collect(), 300).unwrap();
        for filter in [Filter::Lanczos, Filter::Bicubic] {
            let small = image.resized([28, 28], filter).rgb;
            assert!(small.iter().all(|level| level.abs_diff(100) <= 5), "{filter:?}: {small:?}");
        }
    }
}
