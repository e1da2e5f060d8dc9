//! A layer written once for every backend, and run on the reference.

use blockdraft_backend::{Backend, Norm, Reference, Result};
use blockdraft_quant::{Encoded, Format};

fn norm_and_sum<B: Backend>(b: &mut B, row: &[f32; 2]) -> Result<Vec<f32>> {
    let norm = Norm::new(b.vector(&[1.0, 2.0])?, 0.0);
    let ones = b.matrix(&Encoded::from_floats(Format::F16, &[1.0, 1.0], 2))?;
    let [mut x, mut normed, mut sum] = Default::default();
    b.write(&mut x, row, 2)?;
    b.rms_norm(&mut normed, &x, &norm)?;
    b.project(&normed, &mut [(&ones, &mut sum)])?;
    b.read(&sum)
}

fn main() -> Result<()> {
    let sum = norm_and_sum(&mut Reference, &[4.0, 4.0])?;
    assert_eq!(sum, [3.0]);
    println!("{sum:?}");
    Ok(())
}
