//! Sums squares on every core, with the best instruction set that this CPU has.

use blockdraft_parallel::{Floats, Isa, LANES, Simd, ThreadPool, vectorize};

// Kernels must inline, or they are compiled without the instruction set's features.
#[inline(always)]
fn sum_of_squares<S: Simd>(s: S, values: &[[f32; LANES]]) -> f32 {
    let mut sum = s.splat(0.0);
    for lanes in values {
        sum = s.load(lanes).mul_add(s.load(lanes), sum);
    }
    sum.sum()
}

fn main() -> std::io::Result<()> {
    let isa = Isa::best();
    let rows = vec![[[2.0; LANES]; 4]; 8];
    let mut sums = [0.0; 8];
    ThreadPool::new(2)?.for_each_chunk(&mut sums, 1, |row, sum| {
        sum[0] = vectorize!(isa, |s| sum_of_squares(s, &rows[row]));
    });
    assert_eq!(sums, [256.0; 8]);
    println!("{isa}: {sums:?}");
    Ok(())
}
