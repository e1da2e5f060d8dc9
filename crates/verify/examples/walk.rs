//! Checks a tree of guesses against a target's logits.

use blockdraft_verify::{Sampler, Sampling, SamplingError, Tree, walk};

fn main() -> Result<(), SamplingError> {
    // After the anchor 0, guess either 1, or 2 and then 0.
    let mut tree = Tree::new(0);
    tree.push(0, 1);
    let second = tree.push(0, 2);
    tree.push(second, 0);

    // The target's logits over three tokens, one row per node.
    let logits = [[0.0, 1.0, 5.0], [9.0, 0.0, 0.0], [4.0, 1.0, 0.0], [0.0, 3.0, 1.0]];
    let mut sampler = Sampler::new(Sampling::default(), &[0])?;
    let steps = walk(&tree, logits.as_flattened(), &mut sampler)?;

    let tokens: Vec<u32> = steps.iter().map(|step| step.token).collect();
    assert_eq!(tokens, [2, 0, 1]);
    println!("one pass gave {tokens:?}");
    Ok(())
}
