//! Making values, and comparing them.

use std::collections::HashMap;
use std::fmt::Display;
use std::ops::Range;

/// Seeded values from -1 to 1.
pub(crate) fn random_floats(seed: u64, len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| 2.0 * rng.f32() - 1.0).collect()
}

pub(crate) fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// Asserts that a row has the same bits in every run of rows that holds it. Each run has `N` results.
#[track_caller]
pub(crate) fn assert_rows_alike<const N: usize>(
    runs: &[Range<usize>],
    results: &[[Vec<f32>; N]],
    case: impl Display,
) {
    let mut seen = HashMap::new();
    for (run, results) in runs.iter().zip(results) {
        for (part, values) in results.iter().enumerate() {
            for (row, own) in run.clone().zip(values.chunks(values.len() / run.len()).map(bits)) {
                let first = seen.entry((row, part)).or_insert_with(|| own.clone());
                assert!(*first == own, "{case}: row {row} of result {part} differs in {run:?}");
            }
        }
    }
}

#[track_caller]
pub(crate) fn assert_close(found: &[f32], expected: &[f32], tolerance: f32, case: impl Display) {
    assert_eq!(found.len(), expected.len(), "{case}: lengths");
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        let is_close = (found - expected).abs() <= tolerance;
        assert!(is_close, "{case}: value {index} is {found}, not {expected} ± {tolerance}");
    }
}
