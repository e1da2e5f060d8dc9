//! The operations that are neither matmul nor attention.

use blockdraft_backend::{Backend, Convolution, Norm, Reference, Rotation, Selector};
use blockdraft_quant::{Encoded, Format};
use blockdraft_verify::{Lattice, Sampler, Sampling, Step, Tree};

use crate::values::{assert_close, random_floats};
use crate::{batch, buffer, random_buffer, random_tree};

fn row_operations<B: Backend>(b: &mut B, columns: usize) -> Vec<(String, Vec<f32>)> {
    let (trees, rows) = ([Tree::chain(&[3, 0, 36, 17, 3]), Tree::chain(&[20, 1])], 7);
    let (batch, x) = (batch(b, &trees, &[6, 0, 0, 4]), random_buffer(b, 7, rows, columns));
    let (mut results, [mut out, mut angles]) = (Vec::new(), Default::default());
    let mut record = |b: &mut B, name: &str, out: &B::Buffer| {
        results.push((name.to_owned(), b.read(out).unwrap()))
    };

    for &format in Format::ALL.iter().filter(|format| columns.is_multiple_of(format.block_len())) {
        let table = b
            .matrix(&Encoded::from_floats(format, &random_floats(8, 37 * columns), columns))
            .unwrap();
        b.embed(&mut out, &table, 1.5, &batch).unwrap();
        record(b, &format!("embed {format}"), &out);
    }
    b.pick_rows(&mut out, &x, &batch).unwrap();
    record(b, "pick_rows", &out);
    assert_eq!(b.read_row(&out, 3).unwrap(), b.read(&out).unwrap()[3 * columns..]);
    let other = random_buffer(b, 9, rows, columns);
    b.copy_columns(&mut out, &x, 1, 2).unwrap();
    b.copy_columns(&mut out, &other, 0, 2).unwrap();
    record(b, "copy_columns", &out);
    let norm = Norm::new(b.vector(&random_floats(10, columns)).unwrap(), 0.01);
    b.rms_norm(&mut out, &x, &norm).unwrap();
    record(b, "rms_norm", &out);
    b.add_normed(&mut out, &other, &norm).unwrap();
    record(b, "add_normed", &out);
    b.add_rows(&mut out, &x).unwrap();
    record(b, "add_rows", &out);

    let head_dim = columns / 4;
    let head_norm = Norm::new(b.vector(&random_floats(11, head_dim)).unwrap(), 0.01);
    for (pairs, norm) in [(head_dim / 2, None), (head_dim / 4, Some(&head_norm))] {
        let frequencies = Vec::from_iter(random_floats(12, pairs).into_iter().map(f64::from));
        let rotation = Rotation::new(b, &frequencies, 1.1).unwrap().with_image_pairs([2, 1]);
        b.rope_angles(&mut angles, &rotation, &batch).unwrap();
        b.norm_rope(&mut out, head_dim, norm, Some(&angles)).unwrap();
        record(b, "norm_rope", &out);
    }

    b.norm_rope(&mut out, head_dim, Some(&head_norm), None).unwrap();
    record(b, "norm_rope without angles", &out);
    let best = b.candidates(&x, 5).unwrap().concat();
    let best =
        buffer(b, &Vec::from_iter(best.iter().flat_map(|&(id, logit)| [id as f32, logit])), 10);
    record(b, "candidates", &best);

    let (base, offsets) = (
        b.vector(&random_floats(13, 2 * 3 * columns)).unwrap(),
        random_buffer(b, 14, rows, 2 * 3 * 4),
    );
    b.convolve(&mut out, &x, &Convolution::before(&base, &offsets), &batch).unwrap();
    b.convolve(&mut out, &other, &Convolution::after(&base, &offsets), &batch).unwrap();
    record(b, "convolve", &out);
    for cap in [None, Some(2.0)] {
        b.scale_logits(&mut out, 0.7, cap).unwrap();
        record(b, "scale_logits", &out);
    }
    results
}

pub(crate) fn agree<B: Backend>(b: &mut B) {
    for columns in [72, 512] {
        for ((name, found), (_, expected)) in
            row_operations(b, columns).into_iter().zip(row_operations(&mut Reference, columns))
        {
            assert_close(&found, &expected, 1e-5, format_args!("{name}, {columns} columns"));
        }
    }
}

pub(crate) fn lattices_agree<B: Backend>(b: &mut B) {
    fn run<B: Backend>(b: &mut B, format: Format, vocab: usize, top_k: usize) -> Vec<Lattice> {
        let rank = format.block_len().max(32);
        let [before, after] = [15, 16].map(|seed| {
            b.matrix(&Encoded::from_floats(format, &random_floats(seed, vocab * rank), rank))
                .unwrap()
        });
        // Coarse logits, so that there are ties.
        let logits = buffer(
            b,
            &Vec::from_iter(
                random_floats(17, 6 * vocab).iter().map(|x| (x * 200.0).round() / 50.0),
            ),
            vocab,
        );
        let projected = random_buffer(b, 18, 6, rank);
        b.lattices(&logits, &projected, &Selector::new(before, after, top_k), &[11, 2]).unwrap()
    }
    for (format, vocab, top_k) in
        [(Format::BF16, 20, 16), (Format::Q8_0, 9001, 16), (Format::Q6_K, 300, 5)]
    {
        for (found, expected) in
            run(b, format, vocab, top_k).iter().zip(run(&mut Reference, format, vocab, top_k))
        {
            assert_eq!(found.depth(), 3);
            for position in 0..3 {
                assert_eq!(found.candidates(position), expected.candidates(position), "{format}");
                for previous in 0..if position == 0 { 1 } else { top_k } {
                    assert_close(
                        found.scores(position, previous),
                        expected.scores(position, previous),
                        1e-4,
                        format,
                    );
                }
            }
        }
    }
}

pub(crate) fn walks_agree<B: Backend>(b: &mut B) {
    fn run<B: Backend>(b: &mut B, seed: u64) -> Vec<Vec<Step>> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (vocab, trees) = (
            [5, 333, 5003][seed as usize % 3],
            [9, 4].map(|width| random_tree(&mut rng, width, 3)),
        );
        // The trees' tokens are the likeliest, so that walks go deep.
        let logits = random_floats(seed, 13 * vocab)
            .into_iter()
            .enumerate()
            .map(|(i, x)| x + if i % vocab < 3 { (vocab as f32).ln() } else { 0.0 });
        let logits = buffer(b, &Vec::from_iter(logits), vocab);
        let mut samplers = [0, 1].map(|choice| {
            let mut sampling = Sampling::default();
            let mut sometimes = |off: f32, on: f32| if rng.bool() { on } else { off };
            (sampling.seed, sampling.choice, sampling.temperature) =
                (seed << 30, choice, sometimes(0.7, 1.3) * sometimes(0.0, 1.0).max(choice as f32));
            (sampling.top_k, sampling.top_p, sampling.min_p) =
                (sometimes(0.0, 40.0) as usize, sometimes(1.0, 0.85), sometimes(0.0, 0.002));
            (sampling.repetition_penalty, sampling.presence_penalty) =
                (sometimes(1.0, 1.1), sometimes(0.0, 0.3));
            (sampling.frequency_penalty, sampling.logit_bias) = (
                sometimes(0.0, 0.2),
                vec![(1, sometimes(0.0, 0.5)), (4, sometimes(0.0, f32::NEG_INFINITY))],
            );
            Sampler::new(sampling, &[2, 3]).unwrap()
        });
        // The second round starts from what the first left in the samplers.
        let mut round =
            || b.walk(&logits, &mut Vec::from_iter(trees.iter().zip(&mut samplers))).unwrap();
        [round(), round()].concat()
    }
    for seed in 0..30 {
        assert_eq!(run(b, seed), run(&mut Reference, seed), "seed {seed}");
    }
    let mut sampler = Sampler::new(Sampling::default(), &[]).unwrap();
    let broken = buffer(b, &[0.0, f32::NAN, 1.0], 3);
    let error = b.walk(&broken, &mut [(&Tree::new(0), &mut sampler)]).expect_err("a NaN logit");
    assert!(error.to_string().contains("not finite"), "{error}");
}
