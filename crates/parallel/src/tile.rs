//! The float multiply-accumulate tile under attention and unquantized matmul.

use crate::{Floats, LANES, Simd, prefetch};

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
    columns(s, rows, (sums, sum_stride), (x, x_stride), [vectors], 0);
}

/// The same, with the same bits, for each run of `stride` in `vectors`, cut to `len`. Their sums lie
/// side by side. Where there are registers for it, two runs share each load of `x`.
#[inline(always)]
pub fn accumulate_runs<S: Simd>(
    s: S,
    rows: usize,
    sums: (&mut [[f32; LANES]], usize),
    x: (&[f32], usize),
    vectors: (&[[f32; LANES]], usize, usize),
) {
    runs(s, rows, sums, x, vectors, 0);
}

/// The same for vectors in half precision, which few rows read faster than a widened copy. As it reads
/// each, it fetches its like in `next`.
#[inline(always)]
pub fn accumulate_halves<S: Simd>(
    s: S,
    rows: usize,
    sums: (&mut [[f32; LANES]], usize),
    x: (&[f32], usize),
    vectors: (&[[u8; 2 * LANES]], usize, usize),
    next: &[u8],
) {
    runs(s, rows, sums, x, vectors, next.as_ptr().addr().wrapping_sub(vectors.0.as_ptr().addr()));
}

trait Vector {
    /// One that comes from memory also fetches what lies `ahead` bytes on.
    fn load<S: Simd>(&self, s: S, ahead: usize) -> S::F32;
}

impl Vector for [f32; LANES] {
    #[inline(always)]
    fn load<S: Simd>(&self, s: S, _: usize) -> S::F32 {
        s.load(self)
    }
}

impl Vector for [u8; 2 * LANES] {
    #[inline(always)]
    fn load<S: Simd>(&self, s: S, ahead: usize) -> S::F32 {
        prefetch(self, ahead);
        s.load_f16(self)
    }
}

#[inline(always)]
fn runs<S: Simd, V: Vector>(
    s: S,
    rows: usize,
    (sums, sum_stride): (&mut [[f32; LANES]], usize),
    x: (&[f32], usize),
    (vectors, stride, len): (&[V], usize, usize),
    ahead: usize,
) {
    let (runs, mut run) = (vectors.len() / stride, 0);
    while run < runs {
        let (sums, at) = ((&mut sums[run..], sum_stride), |run| &vectors[run * stride..][..len]);
        run += match runs - run {
            2.. if S::REGISTERS > 8 => columns(s, rows, sums, x, [at(run), at(run + 1)], ahead),
            // One row alone would wait for each multiply-add before the next.
            2.. if rows == 1 => 2 * tile::<S, V, 1, 2>(s, sums, x, [at(run), at(run + 1)], ahead),
            _ => columns(s, rows, sums, x, [at(run)], ahead),
        };
    }
}

#[inline(always)]
fn columns<S: Simd, V: Vector, const N: usize>(
    s: S,
    rows: usize,
    (sums, sum_stride): (&mut [[f32; LANES]], usize),
    (x, x_stride): (&[f32], usize),
    vectors: [&[V]; N],
    ahead: usize,
) -> usize {
    let mut row = 0;
    while row < rows {
        let sums = (&mut sums[row * sum_stride..], sum_stride);
        let x = (&x[row * x_stride..], x_stride);
        row += match rows - row {
            1 => tile::<S, V, 1, N>(s, sums, x, vectors, ahead),
            2 => tile::<S, V, 2, N>(s, sums, x, vectors, ahead),
            3 => tile::<S, V, 3, N>(s, sums, x, vectors, ahead),
            8.. if S::REGISTERS > 8 => tile::<S, V, 8, N>(s, sums, x, vectors, ahead),
            4 | 5 | 7 | 8 => tile::<S, V, 4, N>(s, sums, x, vectors, ahead),
            _ => tile::<S, V, 6, N>(s, sums, x, vectors, ahead),
        };
    }
    N
}

// Indexing, where every length is the same, lets the compiler drop the bounds checks.
#[allow(clippy::needless_range_loop)]
#[inline(always)]
fn tile<S: Simd, V: Vector, const ROWS: usize, const N: usize>(
    s: S,
    (sums, sum_stride): (&mut [[f32; LANES]], usize),
    (x, x_stride): (&[f32], usize),
    mut vectors: [&[V]; N],
    ahead: usize,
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
        let mut loaded = [s.splat(0.0); N];
        for column in 0..N {
            loaded[column] = vectors[column][t].load(s, ahead);
        }
        for row in 0..ROWS {
            let input = s.splat(inputs[row][t]);
            for column in 0..N {
                held[row][column] = input.mul_add(loaded[column], held[row][column]);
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
