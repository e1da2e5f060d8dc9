//! The windows of a grid of patches, and what the host works out for the patches of each.

use super::config::Design;
use super::{Patches, VisionConfig};

/// The patches in a window of a tower whose attention has no windows of its own.
const RUN: usize = 1024;

/// Patches that go through a layer together.
pub(super) struct Window {
    grid: [usize; 2],
    /// Each patch's row and column in the grid, in the order of its rows in a buffer.
    places: Vec<(usize, usize)>,
}

impl Window {
    /// Squares the size of the position table, cut short at the edges of `grid`. For a global tower,
    /// runs in raster order.
    pub(super) fn cover(grid @ [rows, columns]: [usize; 2], config: &VisionConfig) -> Vec<Window> {
        let spans = |len: usize, step| (0..len).step_by(step).map(move |at| at..len.min(at + step));
        let mut windows = Vec::new();
        match config.design {
            Design::Windowed(_) => {
                for down in spans(rows, config.table_side) {
                    for across in spans(columns, config.table_side) {
                        let places = down.clone().flat_map(|y| across.clone().map(move |x| (y, x)));
                        windows.push(Window { grid, places: places.collect() });
                    }
                }
            }
            Design::Global => {
                for run in spans(rows * columns, RUN) {
                    let places = run.map(|patch| (patch / columns, patch % columns));
                    windows.push(Window { grid, places: places.collect() });
                }
            }
        }
        windows
    }

    pub(super) fn len(&self) -> usize {
        self.places.len()
    }

    pub(super) fn pixels(&self, patches: &Patches) -> Vec<f32> {
        self.places.iter().flat_map(|&(y, x)| patches.at(y, x)).copied().collect()
    }

    /// Cosines and then sines. Half the pairs turn by one of a patch's coordinates, and half by the other.
    pub(super) fn angles(&self, config: &VisionConfig) -> Vec<f32> {
        let pairs = config.width / config.heads / 4;
        let frequency = |pair| f64::from(config.theta).powf(-(pair as f64) / pairs as f64);
        let frequencies = Vec::from_iter((0..pairs).map(frequency));
        let mut values = Vec::with_capacity(self.len() * 4 * pairs);
        for &(y, x) in &self.places {
            let coordinates = match config.design {
                Design::Windowed(_) => [x + 1, y + 1],
                Design::Global => [y, x],
            };
            for wave in [f64::cos, f64::sin] {
                for at in coordinates {
                    values.extend(frequencies.iter().map(|turn| wave(at as f64 * turn) as f32));
                }
            }
        }
        values
    }

    /// Bilinear samples of the position table, which is zero beyond its edges.
    pub(super) fn positions(&self, table: &[f32], config: &VisionConfig) -> Vec<f32> {
        let (&VisionConfig { width, table_side: side, .. }, [rows, columns]) = (config, self.grid);
        let neighbours = |index: usize, count: usize| {
            let at = match config.design {
                // The edges of the image and the table meet, or the centres of their corners do.
                Design::Windowed(_) => (index as f64 + 0.5) * side as f64 / count as f64 - 0.5,
                Design::Global => (index * (side - 1)) as f64 / (count - 1).max(1) as f64,
            };
            let pair = [at.floor(), at.floor() + 1.0].into_iter();
            pair.filter(|entry| (0.0..side as f64).contains(entry))
                .map(move |entry| (entry as usize, 1.0 - (entry - at).abs() as f32))
        };
        let (down, across) = match &config.design {
            Design::Windowed(own) if own.exchanges_sides => (columns, rows),
            _ => (rows, columns),
        };
        let mut values = vec![0.0; self.len() * width];
        for ((y, x), sum) in self.places.iter().zip(values.chunks_mut(width)) {
            let patch = y * columns + x;
            for (row, row_weight) in neighbours(patch / across, down) {
                for (column, column_weight) in neighbours(patch % across, across) {
                    let entry = &table[(row * side + column) * width..][..width];
                    let weight = row_weight * column_weight;
                    sum.iter_mut().zip(entry).for_each(|(sum, value)| *sum += weight * value);
                }
            }
        }
        values
    }

    /// Moves each patch's row of `states` into its token's row. Channels are outermost there for a
    /// windowed tower, and patches for a global one.
    pub(super) fn merge_into(&self, merged: &mut [f32], states: &[f32], config: &VisionConfig) {
        let (&VisionConfig { width, merge, .. }, area) = (config, config.merge.pow(2));
        let (patch_step, channel_step) = match config.design {
            Design::Windowed(_) => (1, area),
            Design::Global => (width, 1),
        };
        for ((y, x), state) in self.places.iter().zip(states.chunks(width)) {
            let token = y / merge * (self.grid[1] / merge) + x / merge;
            let first = token * area * width + (y % merge * merge + x % merge) * patch_step;
            let slots = merged[first..].iter_mut().step_by(channel_step);
            slots.zip(state).for_each(|(slot, &value)| *slot = value);
        }
    }
}
