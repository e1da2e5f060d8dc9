//! The float multiply-accumulate tile under attention and unquantized matmul.

use crate::{Floats, LANES, Simd};

/// For each `row < rows`: `sums[row * sum_stride] += Σ_t x[row * x_stride + t] * vectors[t]`.
///
/// Each lane is one chain of fused multiply-adds in the order of `t`. So a row's bits depend
/// neither on the other rows, nor on how a long sum is cut into calls, nor on terms whose `x` is 0.
#[inline(always)]
pub fn accumulate<S: Simd>(
    s: S,
    rows: usize,
    (sums, sum_stride): (&mut [[f32; LANES]], usize),
    (x, x_stride): (&[f32], usize),
    vectors: &[[f32; LANES]],
) {
    let mut row = 0;
    while row < rows {
        let sums = (&mut sums[row * sum_stride..], sum_stride);
        let x = (&x[row * x_stride..], x_stride);
        row += match rows - row {
            1 => tile::<S, 1>(s, sums, x, vectors),
            2 => tile::<S, 2>(s, sums, x, vectors),
            3 => tile::<S, 3>(s, sums, x, vectors),
            8.. if S::REGISTERS > 8 => tile::<S, 8>(s, sums, x, vectors),
            4 | 5 | 7 | 8 => tile::<S, 4>(s, sums, x, vectors),
            _ => tile::<S, 6>(s, sums, x, vectors),
        };
    }
}

#[inline(always)]
fn tile<S: Simd, const ROWS: usize>(
    s: S,
    (sums, sum_stride): (&mut [[f32; LANES]], usize),
    (x, x_stride): (&[f32], usize),
    vectors: &[[f32; LANES]],
) -> usize {
    let mut held = [s.splat(0.0); ROWS];
    let mut inputs = [&x[..vectors.len()]; ROWS];
    for row in 0..ROWS {
        held[row] = s.load(&sums[row * sum_stride]);
        inputs[row] = &x[row * x_stride..][..vectors.len()];
    }
    // Indexing, where every length is `vectors.len()`, lets the compiler drop the bounds checks.
    #[allow(clippy::needless_range_loop)]
    for t in 0..vectors.len() {
        let vector = s.load(&vectors[t]);
        for row in 0..ROWS {
            held[row] = s.splat(inputs[row][t]).mul_add(vector, held[row]);
        }
    }
    for row in 0..ROWS {
        sums[row * sum_stride] = held[row].to_array();
    }
    ROWS
}
