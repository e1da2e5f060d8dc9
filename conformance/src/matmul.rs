//! `project`, `project_head`, `project_add` and `project_gated`.

use blockdraft_backend::{Backend, Reference};
use blockdraft_quant::{Encoded, Format, MatrixSource};
use blockdraft_verify::Shortlist;

use crate::values::{assert_close, bits, random_floats};
use crate::{buffer, random_buffer};

/// Encoding is slow, above all on an emulator, so the blocks past this many weights are drawn from those before.
const DISTINCT_WEIGHTS: usize = 1 << 14;

/// One that leaves its inputs' size about as it is.
pub(crate) fn random_matrix(seed: u64, format: Format, outputs: usize, inputs: usize) -> Encoded {
    // NVFP4 comes with a scale for the whole matrix.
    let scale = if format == Format::NVFP4 { 0.003 } else { 1.0 };
    let (len, block_bytes) = (outputs * inputs, format.block_bytes());
    let weights = random_floats(seed, len.min(DISTINCT_WEIGHTS)).into_iter();
    let weights = Vec::from_iter(weights.map(|weight| weight / (inputs as f32).sqrt() / scale));
    let mut bytes = vec![0; format.bytes_for(weights.len())];
    format.encode(&weights, &mut bytes);
    let (mut rng, blocks) = (fastrand::Rng::with_seed(seed), bytes.len() / block_bytes);
    while bytes.len() < format.bytes_for(len) {
        let start = rng.usize(..blocks) * block_bytes;
        bytes.extend_from_within(start..start + block_bytes);
    }
    Encoded::new(format, bytes, inputs).with_scale(scale)
}

/// Two matrices of one shape; the second is in another format, as files mix them.
fn matrices(format: Format, outputs: usize, inputs: usize) -> [Encoded; 2] {
    let other = if format == Format::Q8_0 { Format::Q4_1 } else { Format::Q8_0 };
    let other = if inputs.is_multiple_of(32) { other } else { format };
    [(format, 1), (other, 2)].map(|(format, seed)| random_matrix(seed, format, outputs, inputs))
}

/// For each set of rows, the results of the first matrix, the second, the sum and the gate.
fn run<B: Backend>(b: &mut B, sources: &[Encoded; 2], batches: &[&[f32]]) -> Vec<[Vec<f32>; 4]> {
    let [first, second] = sources.each_ref().map(|source| b.matrix(source).unwrap());
    let [mut one, mut two, mut sum, mut gated] = Default::default();
    let run_batch = |rows: &&[f32]| {
        let x = buffer(b, rows, sources[0].shape().1);
        b.project(&x, &mut [(&first, &mut one), (&second, &mut two), (&first, &mut sum)]).unwrap();
        b.project_add(&mut sum, &x, &first).unwrap();
        b.project_gated(&mut gated, &x, &first, &second).unwrap();
        [&one, &two, &sum, &gated].map(|y| b.read(y).unwrap())
    };
    batches.iter().map(run_batch).collect()
}

pub(crate) fn agrees<B: Backend>(b: &mut B) {
    for &format in Format::ALL {
        // Ragged outputs, the shortest row, a row that is no multiple of a tile, and the rows of the
        // 27B and 30B models.
        let ragged = if format.is_float() { 77 } else { 3 * format.block_len() };
        for (outputs, inputs, rows) in [
            (1, format.block_len(), 1),
            (75, ragged, 35),
            (17, 5120, 2),
            (8, 6656, 9),
            (19, 17_408, 3),
            (3, 19_968, 1),
        ] {
            let (sources, x) = (matrices(format, outputs, inputs), random_floats(3, rows * inputs));
            let (found, expected) =
                (run(b, &sources, &[&x]).remove(0), run(&mut Reference, &sources, &[&x]).remove(0));
            for (part, (found, expected)) in found.iter().zip(&expected).enumerate() {
                // Rounding inputs to 6 or 7 bits moves a result by about 0.004.
                let tolerance = if format.is_float() && part % 2 == 0 { 2e-5 } else { 0.03 };
                assert_close(
                    found,
                    expected,
                    tolerance,
                    format_args!("{format}, {outputs} x {inputs}, result {part}"),
                );
            }
        }
    }
}

/// The largest codes against the largest inputs, in the patterns that fill a narrow sum.
pub(crate) fn cannot_overflow<B: Backend>(b: &mut B) {
    let patterns: [fn(usize) -> f32; 8] = [
        |i| f32::from(i % 4 < 2),
        |i| -f32::from(i % 4 == 3),
        |i| if i % 2 == 0 { 1.0 } else { -1.0 },
        |_| 1.0,
        |_| -1.0,
        |i| f32::from(i % 2 == 0),
        |i| f32::from(i % 16 < 2),
        |i| if i % 32 < 16 { 1.0 } else { -1.0 },
    ];
    let rows: Vec<f32> = patterns.iter().flat_map(|&pattern| (0..256).map(pattern)).collect();
    // One value of the other sign in each 16 puts the rest at the far end of a format's range.
    let weights: Vec<f32> =
        rows.iter().enumerate().map(|(i, &w)| if i % 16 == 15 { -1.01 * w } else { w }).collect();
    for &format in Format::ALL {
        let sources = [(); 2].map(|()| Encoded::from_floats(format, &weights, 256));
        // An overflow would be off by hundreds. Rounding an input of 1 is off by at most 1 part in 60.
        assert_close(
            &run(b, &sources, &[&rows])[0][0],
            &run(&mut Reference, &sources, &[&rows])[0][0],
            256.0 / 60.0,
            format,
        );
    }
}

pub(crate) fn is_width_invariant<B: Backend>(b: &mut B) {
    let (outputs, inputs, widths) = (40, 768, [2, 3, 8, 9, 16, 17, 32, 33, 70]);
    let x = random_floats(4, 70 * inputs);
    for &format in Format::ALL {
        let sources = matrices(format, outputs, inputs);
        let alone = run(b, &sources, &Vec::from_iter(x.chunks(inputs)));
        for (width, together) in
            widths.iter().zip(run(b, &sources, &widths.map(|width| &x[..width * inputs])))
        {
            for (part, together) in together.iter().enumerate() {
                let expected: Vec<f32> =
                    alone[..*width].iter().flat_map(|row| row[part].clone()).collect();
                assert_eq!(
                    bits(together),
                    bits(&expected),
                    "{format}, width {width}, result {part}"
                );
            }
        }
    }
}

pub(crate) fn shortlists_agree<B: Backend>(b: &mut B) {
    let (vocab, inputs) = (1101, 256);
    for format in [Format::BF16, Format::Q8_0, Format::Q6_K, Format::NVFP4] {
        let head = b.matrix(&matrices(format, vocab, inputs)[0]).unwrap();
        let [mut whole, mut some] = Default::default();
        for (rows, first, others) in [(1, 1, &[][..]), (7, 75, &[75, 400, 1100]), (15, 128, &[700])]
        {
            let (x, list) =
                (random_buffer(b, 5, rows, inputs), Shortlist::new(first, others.to_vec()));
            b.project_head(&mut whole, &x, &head, None).unwrap();
            b.project_head(&mut some, &x, &head, Some(&list)).unwrap();
            let [expected, mut found] = [&whole, &some].map(|logits| b.read(logits).unwrap());
            for (index, logit) in found.iter_mut().enumerate() {
                let is_listed = index % vocab < first || others.contains(&((index % vocab) as u32));
                if !is_listed && *logit == f32::NEG_INFINITY {
                    *logit = expected[index];
                }
            }
            // A listed token may be scored without rounding the inputs.
            assert_close(&found, &expected, 0.03, format_args!("{format}, {list:?}"));
            b.scale_logits(&mut some, 0.5, Some(30.0)).unwrap();
            assert!(
                b.read(&some).unwrap().iter().all(|logit| logit.abs() <= 30.0),
                "capped logits"
            );
        }
    }
}
