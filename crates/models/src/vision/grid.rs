//! The rows and columns of tokens that an image becomes. A token is `side` pixels square, and `size` is
//! the image's height and width.

/// Of the grids next to the image's own size, the one that best keeps its shape.
pub(super) fn best_shaped(size: [usize; 2], side: usize, most: usize) -> [usize; 2] {
    let exact = size.map(|pixels| pixels as f64 / side as f64);
    let shrink = (most as f64 / (exact[0] * exact[1])).sqrt().min(1.0);
    let ideal = exact.map(|tokens| tokens * shrink);
    let [rows, columns] = ideal.map(|tokens| [tokens.floor() as usize, tokens.ceil() as usize]);
    let distortion = |grid: &[usize; 2]| {
        (grid[0] as f64 / grid[1] as f64 - size[0] as f64 / size[1] as f64).abs()
    };
    let tokens = |grid: &[usize; 2]| grid[0] * grid[1];
    rows.into_iter()
        .flat_map(|rows| columns.map(|columns| [rows, columns]))
        .filter(|grid| (1..=most).contains(&tokens(grid)))
        // Of two that are as good, the larger keeps more detail.
        .min_by(|a, b| distortion(a).total_cmp(&distortion(b)).then(tokens(b).cmp(&tokens(a))))
        .unwrap_or(ideal.map(|tokens| (tokens.round() as usize).clamp(1, most)))
}

/// The nearest grid, unless that has under `least` pixels or over `most`, and is then scaled to that area.
/// transformers may round to more than `most`, which a memory plan has no room for.
pub(super) fn nearest(size: [usize; 2], side: usize, [least, most]: [usize; 2]) -> [usize; 2] {
    let area = |grid: [usize; 2]| grid[0] * grid[1] * side * side;
    let (lengths, pixels) = (size.map(|length| length as f64), (size[0] * size[1]) as f64);
    let mut grid = lengths.map(|length| (length / side as f64).round_ties_even() as usize);
    if area(grid) < least {
        let growth = (least as f64 / pixels).sqrt();
        grid = lengths.map(|length| (length * growth / side as f64).ceil() as usize);
    }
    if area(grid) > most {
        let shrinkage = (pixels / most as f64).sqrt();
        let tokens = |length: f64| (length / shrinkage / side as f64) as usize;
        grid = lengths.map(|length| tokens(length).clamp(1, most / (side * side)));
    }
    grid
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grid_keeps_the_shape_within_the_limit() {
        for (size, most, grid) in [
            ([75, 131], 4096, [3, 5]),
            ([1, 1], 4096, [1, 1]),
            ([500, 500], 4096, [18, 18]),
            ([9000, 9000], 4096, [64, 64]),
            ([3000, 4000], 4096, [55, 73]),
            ([2, 60_000], 16, [1, 16]),
        ] {
            assert_eq!(best_shaped(size, 28, most), grid, "{size:?}");
        }
    }

    #[test]
    fn the_nearest_grid_is_that_of_transformers() {
        for (size, grid) in [
            ([1, 1], [8, 8]),
            ([75, 131], [7, 11]),
            ([480, 640], [15, 20]),
            ([336, 368], [10, 12]),
            ([1080, 1920], [34, 60]),
            ([3000, 4000], [55, 73]),
            ([9000, 9000], [64, 64]),
            ([15, 2900], [1, 112]),
        ] {
            assert_eq!(nearest(size, 32, [1 << 16, 1 << 22]), grid, "{size:?}");
        }
    }

    #[test]
    fn the_nearest_grid_is_never_empty_nor_over_the_limit() {
        let lengths = [1, 15, 17, 100, 333, 4000, 65_535];
        for size in lengths.into_iter().flat_map(|height| lengths.map(|width| [height, width])) {
            for limits @ [_, most] in [[1, 1024], [1 << 16, 1 << 16], [3000, 50_000]] {
                let tokens: usize = nearest(size, 32, limits).iter().product();
                assert!((1..=most / 1024).contains(&tokens), "{size:?}, {limits:?}: {tokens}");
            }
        }
    }
}
