//! The largest few of many values.

use blockdraft_parallel::{Floats, Isa, LANES, Simd, vectorize};

/// The `k` largest values with their indices, best first, ties to the lower index. NaN and minus
/// infinity are never chosen, so there may be fewer.
pub fn top_k(values: &[f32], k: usize) -> Vec<(u32, f32)> {
    let mut best = Vec::new();
    if k > 0 {
        vectorize!(Isa::best(), |s| collect(s, values, k, &mut best));
    }
    keep_best(&mut best, k);
    best
}

/// Gathers a superset of the answer, raising the bar whenever `2k` have been found.
#[inline(always)]
fn collect<S: Simd>(s: S, values: &[f32], k: usize, found: &mut Vec<(u32, f32)>) {
    let mut bar = f32::NEG_INFINITY;
    let (vectors, tail) = values.as_chunks::<LANES>();
    let tail = padded(tail);
    for (index, vector) in vectors.iter().chain([&tail]).enumerate() {
        let above = s.load(vector).greater(s.splat(bar));
        if above != 0 {
            found.extend(lanes(above).map(|lane| ((index * LANES + lane) as u32, vector[lane])));
            if found.len() / 2 >= k {
                keep_best(found, k);
                bar = found[k - 1].1;
            }
        }
    }
}

fn keep_best(found: &mut Vec<(u32, f32)>, k: usize) {
    // Adding 0 makes the two zeros equal.
    found.sort_unstable_by(|a, b| (b.1 + 0.0).total_cmp(&(a.1 + 0.0)).then(a.0.cmp(&b.0)));
    found.truncate(k);
}

/// Fills out a vector with minus infinity.
pub(crate) fn padded(values: &[f32]) -> [f32; LANES] {
    let mut vector = [f32::NEG_INFINITY; LANES];
    vector[..values.len()].copy_from_slice(values);
    vector
}

/// The lanes whose bits are set, lowest first.
pub(crate) fn lanes(mut mask: u16) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(lane)
    })
}
