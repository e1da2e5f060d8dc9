//! An image as the tower reads it: stretched to whole tokens, normalised, and cut into patches.

use super::config::Design;
use super::{Pixels, VisionConfig};

/// An image that is ready for a [`VisionTower`](crate::VisionTower).
#[derive(Clone, Debug)]
pub struct Patches {
    /// Rows and columns of patches.
    pub(super) grid: [usize; 2],
    values: Vec<f32>,
}

impl Patches {
    /// A grid of `[rows, columns]` patches in raster order, each `[channel, y, x]`. Panics unless
    /// there are equally many values for each.
    pub fn new(grid: [usize; 2], values: Vec<f32>) -> Patches {
        let is_whole = !values.is_empty() && values.len().is_multiple_of(grid[0] * grid[1]);
        assert!(is_whole, "{} values for a grid of {grid:?}", values.len());
        Patches { grid, values }
    }

    /// The values, patch by patch.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    pub(super) fn at(&self, y: usize, x: usize) -> &[f32] {
        let len = self.values.len() / (self.grid[0] * self.grid[1]);
        &self.values[(y * self.grid[1] + x) * len..][..len]
    }
}

impl VisionConfig {
    /// The rows and columns of tokens that an image becomes.
    pub fn grid(&self, image: &Pixels) -> [usize; 2] {
        self.processor.grid(image.size, self.patch * self.merge)
    }

    /// The number of tokens that an image becomes.
    pub fn tokens(&self, image: &Pixels) -> usize {
        self.grid(image).iter().product()
    }

    /// Prepares an image of any size.
    pub fn patches(&self, image: &Pixels) -> Patches {
        let (grid, side) = (self.grid(image).map(|tokens| tokens * self.merge), self.patch);
        let image = image.resized(grid.map(|patches| patches * side), self.processor.filter);
        let mut values = Vec::with_capacity(grid[0] * grid[1] * self.patch_len());
        for patch in 0..grid[0] * grid[1] {
            let (top, left) = (patch / grid[1] * side, patch % grid[1] * side);
            for channel in 0..3 {
                values.extend((0..side * side).map(|at| {
                    self.processor
                        .value(image.at(top + at / side, left + at % side)[channel], channel)
                }));
            }
        }
        Patches::new(grid, values)
    }

    pub(super) fn largest_blank(&self) -> Patches {
        let most = self.processor.most_tokens;
        let rows = match self.design {
            Design::Windowed(_) => most.isqrt(),
            // Only the number of its patches decides its windows.
            Design::Global => 1,
        };
        let grid = [rows, most / rows].map(|tokens| tokens * self.merge);
        Patches::new(grid, vec![0.0; grid[0] * grid[1] * self.patch_len()])
    }
}
