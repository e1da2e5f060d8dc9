//! Plain greedy decoding of a tiny test model, on the reference backend.

use blockdraft_backend::{Backend, Reference};
use blockdraft_formats::Checkpoint;
use blockdraft_models::{Input, LoadOptions, Logits, Model};
use blockdraft_verify::{Tree, top_k};

const TINY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../testkit/fixtures/llama");

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let b = &mut Reference;
    let mut model = Model::load(b, &Checkpoint::open(TINY)?, LoadOptions::default())?;
    let mut tree = Tree::chain(&[10, 20, 30]);
    for _ in 0..4 {
        let logits = model.forward(b, &[Input::new(0, &tree, Logits::Last)], &[])?;
        let (token, _) = top_k(&b.read(logits)?, 1)[0];
        model.commit(b, 0, &Vec::from_iter(0..tree.width()))?;
        println!("{token}");
        tree = Tree::new(token);
    }
    Ok(())
}
