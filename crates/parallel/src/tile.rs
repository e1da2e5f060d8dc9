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
    columns(s, rows, (sums, sum_stride), (x, x_stride), [vectors]);
}

/// The same, with the same bits, for each run of `stride` in `vectors`, cut to `len`. Their sums lie
/// side by side. Where there are registers for it, two runs share each load of `x`.
#[inline(always)]
pub fn accumulate_runs<S: Simd>(
    s: S,
    rows: usize,
    (sums, sum_stride): (&mut [[f32; LANES]], usize),
    x: (&[f32], usize),
    (vectors, stride, len): (&[[f32; LANES]], usize, usize),
) {
    let (runs, mut run) = (vectors.len() / stride, 0);
    while run < runs {
        let (sums, at) = ((&mut sums[run..], sum_stride), |run| &vectors[run * stride..][..len]);
        run += match runs - run {
            2.. if S::REGISTERS > 8 => columns(s, rows, sums, x, [at(run), at(run + 1)]),
            _ => columns(s, rows, sums, x, [at(run)]),
        };
    }
}

#[inline(always)]
fn columns<S: Simd, const N: usize>(
    s: S,
    rows: usize,
    (sums, sum_stride): (&mut [[f32; LANES]], usize),
    (x, x_stride): (&[f32], usize),
    vectors: [&[[f32; LANES]]; N],
) -> usize {
    let mut row = 0;
    while row < rows {
        let sums = (&mut sums[row * sum_stride..], sum_stride);
        let x = (&x[row * x_stride..], x_stride);
        row += match rows - row {
            1 => tile::<S, 1, N>(s, sums, x, vectors),
            2 => tile::<S, 2, N>(s, sums, x, vectors),
            3 => tile::<S, 3, N>(s, sums, x, vectors),
            8.. if S::REGISTERS > 8 => tile::<S, 8, N>(s, sums, x, vectors),
            4 | 5 | 7 | 8 => tile::<S, 4, N>(s, sums, x, vectors),
            _ => tile::<S, 6, N>(s, sums, x, vectors),
        };
    }
    N
}

// Indexing, where every length is the same, lets the compiler drop the bounds checks.
#[allow(clippy::needless_range_loop)]
#[inline(always)]
fn tile<S: Simd, const ROWS: usize, const N: usize>(
    s: S,
    (sums, sum_stride): (&mut [[f32; LANES]], usize),
    (x, x_stride): (&[f32], usize),
    mut vectors: [&[[f32; LANES]]; N],
) -> usize {
    let (len, mut held) = (vectors[0].len(), [[s.splat(0.0); N]; ROWS]);
    let mut inputs = [&x[..len]; ROWS];
    for row in 0..ROWS {
        inputs[row] = &x[row * x_stride..][..len];
        for column in 0..N {
            vectors[column] = &vectors[column][..len];
            held[row][column] = s.load(&sums[row * sum_stride + column]);
        }
    }
    for t in 0..len {
        for row in 0..ROWS {
            let input = s.splat(inputs[row][t]);
            for column in 0..N {
                held[row][column] = input.mul_add(s.load(&vectors[column][t]), held[row][column]);
            }
        }
    }
    for row in 0..ROWS {
        for column in 0..N {
            sums[row * sum_stride + column] = held[row][column].to_array();
        }
    }
    ROWS
}
