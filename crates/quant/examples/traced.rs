//! Multiplies by two matrices between marks, for `cargo xtask bench cycles` to trace.
//!
//!     traced ISA FORMAT ROWS INPUTS OUTPUTS OUTPUTS

use blockdraft_parallel::ThreadPool;
use blockdraft_quant::{Arena, Encoded, Format, Matmul, Packed};

#[inline(never)]
// SAFETY: nothing else has this name.
#[unsafe(no_mangle)]
extern "C" fn trace_mark() {
    std::hint::black_box(1);
}

fn main() {
    let args = Vec::from_iter(std::env::args().skip(1));
    let (mut matmul, format) =
        (Matmul::new(args[0].parse().unwrap()), args[1].parse::<Format>().unwrap());
    let [rows, inputs, few, more] = [2, 3, 4, 5].map(|at| args[at].parse::<usize>().unwrap());
    let (pool, mut arena, x) =
        (ThreadPool::new(1).unwrap(), Arena::new(), vec![1.0; rows * inputs]);
    // No branch depends on a weight.
    let mut cases = [few, more].map(|outputs| {
        let source = Encoded::new(format, vec![0; outputs * format.bytes_for(inputs)], inputs);
        (Packed::new(&source, &mut arena, &pool).unwrap(), vec![0.0; rows * outputs])
    });
    let mut multiply = |(matrix, y): &mut (Packed, Vec<f32>)| {
        matmul.multiply(&pool, &x, &mut [(matrix, y)]);
        trace_mark();
    };
    // The first call allocates, and comes before the first mark.
    for case in [1, 0, 1] {
        multiply(&mut cases[case]);
    }
}
