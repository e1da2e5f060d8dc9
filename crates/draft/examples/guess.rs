//! Drafts a chain after a prompt, with a tiny test model and its drafter.

use blockdraft_backend::Reference;
use blockdraft_draft::{Accepted, Anchor};
use blockdraft_formats::Checkpoint;
use blockdraft_models::{Input, LoadOptions, Logits, Model};
use blockdraft_verify::{Sampler, Sampling, Tree};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../testkit/fixtures");

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (b, options) = (&mut Reference, LoadOptions::default());
    let target = Checkpoint::open(format!("{FIXTURES}/llama"))?;
    let checkpoint = Checkpoint::open(format!("{FIXTURES}/drafters/dflash2-speculators"))?;
    let mut drafter = blockdraft_draft::load(b, &checkpoint, &target, options)?;
    let mut model = Model::load(b, &target, options)?;

    let (prompt, anchor) = ([10, 20, 30], 40);
    model.forward(b, &[Input::new(0, &Tree::chain(&prompt), Logits::None)], drafter.taps())?;
    drafter.extend(b, &model.as_target(), &[Accepted::new(0, &prompt, &[0, 1, 2])])?;
    let lattices = drafter.draft(b, &model.as_target(), &[Anchor::new(0, anchor)], 7)?;

    let chain = lattices[0].chain(anchor, 8, &Sampler::new(Sampling::default(), &prompt)?);
    assert_eq!(chain.width(), 8);
    println!("{:?}", chain.tokens());
    Ok(())
}
