//! Attention for a tree whose two branches cannot see each other.

use blockdraft_backend::{Backend, KvFormat, KvShape, Layout, Mask, Paged, Result};
use blockdraft_cpu::{Cpu, Isa};
use blockdraft_verify::Tree;

fn main() -> Result<()> {
    let mut cpu = Cpu::new(Isa::best(), 2)?;
    let mut cache = Paged::new(&mut cpu, KvShape::new(1, 1, 16, KvFormat::F16))?;
    let mut tree = Tree::chain(&[0, 1]);
    tree.push(0, 2);
    let (mut layout, mut batch) = (Layout::new(), Default::default());
    cache.place(&mut layout, 0, tree);
    cpu.prepare(&mut batch, &layout, &mut cache.storage)?;

    // With equal keys, each node gets the mean of its own value and the root's.
    let [mut zeros, mut values, mut out] = Default::default();
    cpu.write(&mut zeros, &[0.0; 3 * 16], 16)?;
    cpu.write(&mut values, [[0.0; 16], [2.0; 16], [8.0; 16]].as_flattened(), 16)?;
    cpu.store_kv(&mut cache.storage, 0, [&zeros, &values], &batch)?;
    cpu.attend(&mut out, (&zeros, None), &cache.storage, 0, Mask::TREE, &batch)?;

    let means: Vec<f32> = cpu.read(&out)?.into_iter().step_by(16).collect();
    assert_eq!(means, [0.0, 1.0, 4.0]);
    println!("{means:?}");
    Ok(())
}
