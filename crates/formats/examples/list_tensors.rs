//! Lists the tensors of the checkpoint named on the command line, or of a tiny test model.

use blockdraft_formats::{Checkpoint, FormatError};

const TINY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../testkit/fixtures/llama/model.gguf");

fn main() -> Result<(), FormatError> {
    let checkpoint = Checkpoint::open(std::env::args().nth(1).as_deref().unwrap_or(TINY))?;
    for tensor in checkpoint.tensors() {
        println!("{} {} {:?}", tensor.name(), tensor.type_name(), tensor.shape());
    }
    Ok(())
}
