//! `delta_net`, `commit_state` and `copy_state`.

use blockdraft_backend::{
    Backend, DeltaNet, KvFormat, KvShape, Layout, Norm, Paged, Reference, StateShape,
};
use blockdraft_verify::Tree;

use crate::values::{assert_close, bits, random_floats};
use crate::{buffer, random_tree};

/// Two layers, in which a row's inputs follow from its token.
struct Layers<B: Backend> {
    shape: StateShape,
    state: B::State,
    /// Only counts the committed positions.
    positions: Paged<B>,
    weights: DeltaNet<B>,
}

impl<B: Backend> Layers<B> {
    fn new(b: &mut B, shape: StateShape) -> Self {
        let decay =
            Vec::from_iter(random_floats(1, 2 * shape.value_heads).iter().map(|x| -0.1 * x.abs()));
        let vectors = [
            random_floats(2, shape.taps * shape.channels()),
            decay,
            random_floats(3, shape.value_dim),
        ];
        let [convolution, decay, gain] = vectors.map(|values| b.vector(&values).unwrap());
        let positions = Paged::new(b, KvShape::new(1, 1, 16, KvFormat::F16)).unwrap();
        Layers {
            shape,
            state: b.state(shape).unwrap(),
            positions,
            weights: DeltaNet::new(convolution, decay, Norm::new(gain, 1e-3)),
        }
    }

    /// The second layer's output for a tree of each of some sequences, which may be kept.
    fn pass(&mut self, b: &mut B, trees: &[(usize, &Tree, bool)]) -> Vec<f32> {
        let (mut layout, mut batch, mut out) =
            (Layout::new(), Default::default(), Default::default());
        for &(sequence, tree, is_kept) in trees {
            self.positions.place(&mut layout, sequence, tree.clone());
            if is_kept {
                layout.keep_last();
            }
        }
        self.positions.prepare(b, &mut batch, &layout).unwrap();
        b.prepare_state(&mut self.state, &layout).unwrap();
        let heads = self.shape.value_heads;
        for layer in 0..2 {
            let inputs = [
                (0, self.shape.channels()),
                (1, heads * self.shape.value_dim),
                (2, heads),
                (3, heads),
            ]
            .map(|(part, columns)| {
                let tokens = trees.iter().flat_map(|(_, tree, _)| tree.tokens());
                let rows = tokens.flat_map(|&token| {
                    random_floats(u64::from(token) * 8 + 4 * layer + part, columns)
                });
                buffer(b, &Vec::from_iter(rows.map(|x| 3.0 * x)), columns)
            });
            b.delta_net(
                &mut out,
                inputs.each_ref(),
                &self.weights,
                &mut self.state,
                layer as usize,
                &batch,
            )
            .unwrap();
        }
        for &(sequence, tree, _) in trees.iter().filter(|(.., is_kept)| *is_kept) {
            self.positions.commit(b, sequence, &Vec::from_iter(0..tree.width())).unwrap();
        }
        b.read(&out).unwrap()
    }
}

/// A tree beside another sequence's prompt, a commit, and one more token.
fn run<B: Backend>(b: &mut B, shape: StateShape, context: &[u32], tree: &Tree) -> Vec<f32> {
    let (mut layers, columns, last) =
        (Layers::new(b, shape), shape.value_heads * shape.value_dim, tree.width() - 1);
    layers.pass(b, &[(0, &Tree::chain(context), true)]);
    let mut outputs = layers.pass(b, &[(1, &Tree::chain(&[1, 2]), true), (0, tree, false)]);
    let mut path = Vec::from_iter(std::iter::successors(Some(last), |&node| tree.parent(node)));
    path.reverse();
    b.commit_state(&mut layers.state, 0, &path).unwrap();
    layers.positions.commit(b, 0, &path).unwrap();
    b.copy_state(&mut layers.state, 0, 2).unwrap();
    layers.positions.fork(0, 2);
    outputs.extend(layers.pass(b, &[(0, &Tree::new(7), true)]));
    let copy = layers.pass(b, &[(2, &Tree::new(7), false)]);
    assert!(bits(&outputs).ends_with(&bits(&copy)), "{shape:?}, a copy");

    // The same tokens as one chain, in a sequence that had other tokens before.
    layers.positions.truncate(1, 0);
    let tokens =
        context.iter().copied().chain(path.iter().map(|&node| tree.tokens()[node])).chain([7]);
    let plain = layers.pass(b, &[(1, &Tree::chain(&Vec::from_iter(tokens)), true)]);
    let rows = path
        .iter()
        .copied()
        .chain([tree.width()])
        .flat_map(|node| &outputs[(2 + node) * columns..][..columns]);
    assert!(
        bits(&Vec::from_iter(rows.copied())) == bits(&plain[context.len() * columns..]),
        "{shape:?}, {path:?}"
    );
    outputs
}

pub(crate) fn agrees<B: Backend>(b: &mut B) {
    let mut rng = fastrand::Rng::with_seed(9);
    // The fixture's heads, and those of the 27B model, after a text too long for a backend's narrow path.
    for (keys, values, taps, context) in
        [([2, 16], [6, 16], 4, 1), ([2, 128], [4, 128], 4, 47), ([1, 40], [1, 32], 2, 5)]
    {
        let mut shape = StateShape::new(keys, values, taps);
        (shape.layers, shape.takes_turns) = (2, context > 10);
        let (context, tree) = (Vec::from_iter(100..100 + context), random_tree(&mut rng, 14, 99));
        assert_close(
            &run(b, shape, &context, &tree),
            &run(&mut Reference, shape, &context, &tree),
            1e-4,
            format_args!("{shape:?}"),
        );
    }
}
