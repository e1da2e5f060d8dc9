//! The operations on a residual of several streams.

use blockdraft_backend::{
    Activation, Addend, Backend, KvFormat, KvShape, Layout, Mix, NGramGate, Norm, Paged, Reference,
};
use blockdraft_quant::{Encoded, Format};
use blockdraft_verify::Tree;

use crate::values::{assert_close, random_floats};
use crate::{random_buffer, random_tree};

/// Streams, and the channels of each: less than a vector, a part of a matmul's step, and the real size.
const SHAPES: [(usize, usize); 4] = [(3, 12), (2, 96), (5, 1056), (4, 2048)];

fn random_norm<B: Backend>(b: &mut B, seed: u64, len: usize) -> Norm<B> {
    Norm::new(b.vector(&random_floats(seed, len)).unwrap(), 0.01)
}

fn random_matrix<B: Backend>(
    b: &mut B,
    format: Format,
    [outputs, inputs]: [usize; 2],
) -> B::Matrix {
    let weights =
        random_floats(1, outputs * inputs).into_iter().map(|x| x / (inputs as f32).sqrt());
    b.matrix(&Encoded::from_floats(format, &Vec::from_iter(weights), inputs)).unwrap()
}

pub(crate) fn agree<B: Backend>(b: &mut B) {
    /// Each result has its name and its tolerance.
    fn run<B: Backend>(
        b: &mut B,
        (streams, len): (usize, usize),
    ) -> Vec<(&'static str, f32, Vec<f32>)> {
        let (rows, wide) = (3, streams * len);
        let [mut x, gates, narrow, shares] = [(2, wide), (3, wide), (4, 32), (5, streams)]
            .map(|(seed, own)| random_buffer(b, seed, rows, own));
        let (norm, matrix) = (random_norm(b, 6, wide), random_matrix(b, Format::F32, [len, 32]));
        let (mut results, [mut out, mut product]) = (Vec::new(), <[B::Buffer; 2]>::default());
        // A backend may have rounded a result for its matmuls as it wrote it.
        let mut record = |b: &mut B, name, out: &B::Buffer| {
            results.push((name, 1e-5, b.read(out).unwrap()));
            let [_, columns] = b.shape_of(out);
            if columns.is_multiple_of(32) {
                let matrix = random_matrix(b, Format::Q8_0, [16, columns]);
                b.project(out, &mut [(&matrix, &mut product)]).unwrap();
                results.push((name, 0.02, b.read(&product).unwrap()));
            }
        };
        b.norm_streams(&mut out, &x, streams, &norm).unwrap();
        record(b, "norm_streams", &out);
        b.add_to_streams(&mut x, (Addend::Product(&narrow, &matrix), &shares), &mut out, &norm)
            .unwrap();
        record(b, "the sum of add_to_streams", &x);
        record(b, "the norm of add_to_streams", &out);
        for mix in [Mix::Mean, Mix::Gated(&gates), Mix::Only(1)] {
            b.mix_streams(&mut out, &x, streams, mix).unwrap();
            record(b, "mix_streams", &out);
        }
        b.add_bias(&mut x, &norm.gain, Activation::Silu).unwrap();
        record(b, "SiLU", &x);
        results
    }
    for shape in SHAPES {
        for ((name, tolerance, found), (.., expected)) in
            run(b, shape).iter().zip(run(&mut Reference, shape))
        {
            assert_close(found, &expected, *tolerance, format_args!("{name}, {shape:?}"));
        }
    }
}

/// A chain, a tree beside another sequence, and a node after a path of that tree.
pub(crate) fn ngrams_agree<B: Backend>(b: &mut B) {
    fn run<B: Backend>(b: &mut B, (streams, len): (usize, usize)) -> Vec<f32> {
        let wide = streams * len;
        let norms = [7, 8, 9].map(|seed| random_norm(b, seed, wide));
        let gate = NGramGate::new(norms, b.vector(&random_floats(10, 3 * wide)).unwrap(), 2);
        let trail = Paged::new(b, KvShape::trail(2, wide, KvFormat::F32)).unwrap();
        let (mut trail, mut batch, mut results) =
            (trail.with_window(Some(5)), Default::default(), Vec::new());
        let tree = random_tree(&mut fastrand::Rng::with_seed(11), 9, 999);
        let passes =
            [vec![Tree::chain(&[0; 29])], vec![tree, Tree::chain(&[0; 3])], vec![Tree::new(0)]];
        for (seed, trees) in (12..).zip(passes) {
            let mut layout = Layout::new();
            for (sequence, tree) in trees.iter().enumerate() {
                trail.place(&mut layout, sequence, tree.clone());
            }
            trail.prepare(b, &mut batch, &layout).unwrap();
            let [mut x, keys, values] = [(0, wide), (10, wide), (20, len)]
                .map(|(part, columns)| random_buffer(b, seed + part, layout.rows(), columns));
            b.add_ngrams(&mut x, [&keys, &values], &gate, (&mut trail.storage, 1), &batch).unwrap();
            results.extend(b.read(&x).unwrap());
            let mut path = Vec::from_iter(layout.segments()[0].lineage(trees[0].width() - 1));
            path.reverse();
            trail.commit(b, 0, &path).unwrap();
        }
        results
    }
    for &shape in &SHAPES[..3] {
        // A root magnifies the rounding of a score near zero.
        assert_close(&run(b, shape), &run(&mut Reference, shape), 1e-4, format_args!("{shape:?}"));
    }
}
