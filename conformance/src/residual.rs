//! `add_and_norm`, with the projections that read its result.

use std::ops::Range;

use blockdraft_backend::{Addend, Backend, Norm, Reference};
use blockdraft_quant::Format;

use crate::buffer;
use crate::matmul::random_matrix;
use crate::values::{assert_close, assert_rows_alike, random_floats};

/// For each run of rows: the residual, a gated projection of its norm, and a projection of its next norm.
fn run<B: Backend>(
    b: &mut B,
    format: Format,
    [hidden, inputs]: [usize; 2],
    runs: &[Range<usize>],
) -> Vec<[Vec<f32>; 3]> {
    let [down, gate, up] =
        [(1, hidden, inputs), (2, 72, hidden), (3, 72, hidden)].map(|(seed, outputs, inputs)| {
            b.matrix(&random_matrix(seed, format, outputs, inputs)).unwrap()
        });
    let [first, second] =
        [4, 5].map(|seed| Norm::new(b.vector(&random_floats(seed, hidden)).unwrap(), 1e-2));
    let [mut normed, mut gated, mut projected] = Default::default();
    let run = |rows: &Range<usize>| {
        // Rows differ in size, so that one with another's scale shows.
        let [x, mut sum, branch] =
            [(0, inputs), (1000, hidden), (2000, hidden)].map(|(seed, len)| {
                let values = rows.clone().flat_map(|row| {
                    let size = 0.3 + (row % 5) as f32 / 4.0;
                    random_floats(seed + row as u64, len).into_iter().map(move |x| size * x)
                });
                buffer(b, &Vec::from_iter(values), len)
            });
        b.add_and_norm(&mut sum, Addend::Product(&x, &down), &mut normed, &first).unwrap();
        b.project_gated(&mut gated, &normed, &gate, &up).unwrap();
        b.add_and_norm(&mut sum, Addend::Normed(&branch, &first), &mut normed, &second).unwrap();
        b.project(&normed, &mut [(&up, &mut projected)]).unwrap();
        [&sum, &gated, &projected].map(|y| b.read(y).unwrap())
    };
    runs.iter().map(run).collect()
}

pub(crate) fn norms_follow_additions<B: Backend>(b: &mut B) {
    for (format, sizes, rows) in [
        (Format::Q8_0, [96, 64], 35),
        (Format::Q4_0, [5152, 32], 9),
        (Format::F16, [288, 77], 20),
        (Format::F32, [77, 40], 9),
        // A backend may have a kernel of its own for so many rows.
        (Format::Q4_K, [256, 1280], 131),
        (Format::Q5_K, [256, 256], 131),
        (Format::Q6_K, [256, 512], 131),
        (Format::IQ4_XS, [256, 256], 131),
    ] {
        let runs = [0..rows, 0..1, 2..7, rows - 9..rows];
        let (found, case) = (run(b, format, sizes, &runs), format!("{format}, {sizes:?}"));
        assert_rows_alike(&runs, &found, &case);
        let expected = run(&mut Reference, format, sizes, &runs[..1]).remove(0);
        let tolerance = if format.is_float() { 2e-5 } else { 0.03 };
        assert_close(&found[0].concat(), &expected.concat(), tolerance, case);
    }
}
