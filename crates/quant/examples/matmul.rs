//! Quantizes a matrix and multiplies two rows by it.

use blockdraft_parallel::{Isa, ThreadPool};
use blockdraft_quant::{Arena, Encoded, Format, Matmul, Packed};

fn main() -> std::io::Result<()> {
    let pool = ThreadPool::new(2)?;
    // Three outputs of 64 inputs each, quantized to 4 bits.
    let weights: Vec<f32> = [0.5, -1.0, 2.0].iter().flat_map(|&w| [w; 64]).collect();
    let source = Encoded::from_floats(Format::Q4_0, &weights, 64);
    let matrix = Packed::new(&source, &mut Arena::new(), &pool)?;

    let x = [1.0; 2 * 64];
    let mut y = [0.0; 2 * 3];
    Matmul::new(Isa::best()).multiply(&pool, &x, &mut [(&matrix, &mut y)]);
    assert_eq!(y.map(f32::round), [32.0, -64.0, 128.0, 32.0, -64.0, 128.0]);
    println!("{y:?}");
    Ok(())
}
