//! The files that people have: fixtures, rewritten as other publishers write them, or damaged.

mod architectures;
mod damage;
mod experts;
mod keys;
mod ollama;
mod quantized;
mod rewrite;
mod streams;
mod tower;

use blockdraft_backend::{Backend, KvFormat, Reference};
use blockdraft_formats::Checkpoint;
use blockdraft_models::{Input, LoadOptions, Logits, Model, ModelError, Quantization};
use blockdraft_testkit::Tensors;
use blockdraft_verify::Tree;

fn options(quantization: Quantization) -> LoadOptions {
    let mut options = LoadOptions::default();
    (options.quantization, options.kv) = (quantization, KvFormat::F32);
    options
}

fn load(
    checkpoint: &Checkpoint,
    quantization: Quantization,
) -> Result<Model<Reference>, ModelError> {
    Model::load(&mut Reference, checkpoint, options(quantization))
}

/// For the prompt of the Llama fixture, which suits the others too.
fn logits(checkpoint: &Checkpoint, quantization: Quantization) -> Vec<f32> {
    let mut model = load(checkpoint, quantization).unwrap();
    let prompt = Tree::chain(&Tensors::golden("llama").ids("input_ids"));
    let logits = model.forward(&mut Reference, &[Input::new(0, &prompt, Logits::All)], &[]);
    Reference.read(logits.unwrap()).unwrap()
}

fn exact_logits(checkpoint: &Checkpoint) -> Vec<f32> {
    logits(checkpoint, Quantization::None)
}
