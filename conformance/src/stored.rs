//! Pages and recurrent state, copied to the host and back.

use blockdraft_backend::{Backend, KvFormat};
use blockdraft_models::{Input, Logits, Model, Quantization};
use blockdraft_verify::Tree;

use crate::fixtures::runs_on;
use crate::models::{open, options};
use crate::values::bits;

/// Commits `tokens`, and returns the bits of the logits after them.
fn read<B: Backend>(b: &mut B, model: &mut Model<B>, sequence: usize, tokens: &[u32]) -> Vec<u32> {
    let chain = Tree::chain(tokens);
    let logits = model.forward(b, &[Input::new(sequence, &chain, Logits::Last)], &[]).unwrap();
    let logits = bits(&b.read(logits).unwrap());
    // On a card this is still queued when the bytes are asked for.
    model.commit(b, sequence, &Vec::from_iter(0..tokens.len())).unwrap();
    logits
}

/// The copy is another sequence, in other pages, of a model that has never had a pass.
pub(crate) fn sequences_go_on<B: Backend>(b: &mut B) {
    let mut rng = fastrand::Rng::with_seed(3);
    for (name, kv, len) in [
        ("llama", KvFormat::Q4_0, 33),
        ("qwen35", KvFormat::F16, 6),
        ("qwen4moe", KvFormat::F16, 34),
        ("glimmer", KvFormat::Q8_0, 64),
    ] {
        if !runs_on(b, name) {
            continue;
        }
        let [mut original, mut copy] =
            [(); 2].map(|()| Model::load(b, &open(name), options(Quantization::Auto, kv)).unwrap());
        let tokens = Vec::from_iter((0..len + 2).map(|_| rng.u32(..512)));
        read(b, &mut original, 0, &[1]);
        read(b, &mut original, 1, &tokens[..len]);
        for (mut from, mut to) in original.parts().into_iter().zip(copy.parts()) {
            let pieces = to.lay_out(2, len);
            assert_eq!(pieces, from.extent().pieces(len), "{name}");
            for piece in pieces {
                let bytes =
                    from.read(b, 1, piece).unwrap().expect("a piece that is needed is held");
                to.write(b, 2, piece, &bytes).unwrap();
            }
        }
        let expected = read(b, &mut original, 1, &tokens[len..]);
        assert!(
            read(b, &mut copy, 2, &tokens[len..]) == expected,
            "{name}, {kv}: the logits differ"
        );
    }
}
