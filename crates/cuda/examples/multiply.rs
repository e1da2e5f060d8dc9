//! Multiplies by a quantized matrix on the card, if there is one.

use blockdraft_backend::Backend;
use blockdraft_cuda::Cuda;
use blockdraft_quant::{Encoded, Format};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut cuda = match Cuda::new() {
        Ok(cuda) => cuda,
        Err(reason) => {
            println!("nothing to run on: {reason}");
            return Ok(());
        }
    };
    let matrix = cuda.matrix(&Encoded::from_floats(Format::Q8_0, &[0.5; 2 * 32], 32))?;
    let (mut x, mut y) = Default::default();
    cuda.write(&mut x, &[1.0; 32], 32)?;
    cuda.project(&x, &mut [(&matrix, &mut y)])?;
    let product = cuda.read(&y)?;
    println!("{} gives {product:?}", cuda.name());
    Ok(())
}
