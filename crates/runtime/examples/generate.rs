//! Speculative and plain decoding of a tiny test model give the same tokens.

use blockdraft_runtime::{Checkpoint, Engine, Error, Request};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../testkit/fixtures");

fn main() -> Result<(), Error> {
    let target = Checkpoint::open(format!("{FIXTURES}/llama"))?;
    let drafter = Checkpoint::open(format!("{FIXTURES}/drafters/dflash2-speculators"))?;
    let mut plain = Engine::builder(&target).build()?;
    let mut speculative = Engine::builder(&target).drafter(&drafter).build()?;

    let mut request = Request::new(plain.tokenizer().encode("Once upon a time"));
    request.max_tokens = Some(20);
    request.sampling.temperature = 0.8;
    let reply = speculative.generate(&request)?;
    assert_eq!(reply.tokens, plain.generate(&request)?.tokens);
    println!("{:?} at τ {:.2}", reply.text, reply.tau());
    Ok(())
}
