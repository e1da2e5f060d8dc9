//! Every instruction set against plain Rust.

use blockdraft_parallel::{Isa, ThreadPool};
use blockdraft_quant::{Arena, Encoded, Format, Matmul, Packed};

fn random_floats(seed: u64, len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| 2.0 * rng.f32() - 1.0).collect()
}

#[test]
fn portable_products_and_decoded_rows_have_the_scalar_bits() {
    let (pool, mut arena, outputs, inputs) = (ThreadPool::new(1).unwrap(), Arena::new(), 19, 512);
    for &format in Format::ALL {
        let source = Encoded::from_floats(format, &random_floats(1, outputs * inputs), inputs);
        let matrix = Packed::new(&source, &mut arena, &pool).unwrap();
        for rows in [1, 2, 3, 8, 19] {
            let x = random_floats(2, rows * inputs);
            let results = |isa| {
                let (mut y, mut decoded) = (vec![0.0; rows * outputs], vec![0.0; inputs]);
                Matmul::portable(isa).multiply(&pool, &x, &mut [(&matrix, &mut y)]);
                matrix.decode_row(isa, rows - 1, &mut decoded);
                Vec::from_iter(y.into_iter().chain(decoded).map(f32::to_bits))
            };
            let expected = results(Isa::SCALAR);
            for isa in Isa::available().skip(1) {
                assert!(results(isa) == expected, "{format}, {rows} rows, {isa}");
            }
        }
    }
}
