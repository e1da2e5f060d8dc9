//! `add_experts`.

use blockdraft_backend::{Addend, Backend, Experts, Mixture, Norm, Reference, Routing, Stack};
use blockdraft_quant::Format;

use crate::buffer;
use crate::matmul::random_matrix;
use crate::values::{assert_close, assert_rows_alike, random_floats};

#[derive(Clone, Copy, Debug)]
struct Case {
    /// Of the gate, and of the other two.
    formats: [Format; 2],
    hidden: usize,
    width: usize,
    routing: Routing,
    has_shared: bool,
}

impl Case {
    /// Scores have few values, so that most rows have a tie for their last place.
    fn scores(self, row: usize) -> Vec<f32> {
        let columns = self.routing.experts + usize::from(self.has_shared);
        random_floats(row as u64, columns).iter().map(|x| (2.5 * x).round() / 2.0).collect()
    }

    /// For each run of rows: the residual after the mixture, and then after a second one whose input is
    /// the norm of the first's result.
    fn run<B: Backend>(self, b: &mut B, runs: &[std::ops::Range<usize>]) -> Vec<[Vec<f32>; 2]> {
        let Case { formats: [gate, other], hidden, width, routing, .. } = self;
        let shapes = [(gate, width, hidden), (other, width, hidden), (other, hidden, width)];
        let mut seeds = 1..;
        let stacks = shapes.map(|(format, outputs, inputs)| {
            let seed = seeds.next().unwrap();
            let matrix = random_matrix(seed, format, routing.experts * outputs, inputs);
            let scales =
                Vec::from_iter(random_floats(seed, routing.experts).iter().map(|x| 2.0 + x));
            Stack::new(b.matrix(&matrix).unwrap(), b.vector(&scales).unwrap())
        });
        let experts = Experts::new(routing, stacks);
        let norm = Norm::new(b.vector(&random_floats(4, hidden)).unwrap(), 1e-5);
        let run = |rows: &std::ops::Range<usize>| {
            let [x, mut sum, shared] = [1000, 2000, 3000].map(|seed| {
                let values = rows.clone().flat_map(|row| random_floats(seed + row as u64, hidden));
                buffer(b, &Vec::from_iter(values), hidden)
            });
            let scores = Vec::from_iter(rows.clone().flat_map(|row| self.scores(row)));
            let scores = buffer(b, &scores, scores.len() / rows.len());
            let (shared, mut normed) = (self.has_shared.then_some(&shared), Default::default());
            let first = Addend::Experts(Mixture::new(&experts, &x, &scores, shared));
            b.add_and_norm(&mut sum, first, &mut normed, &norm).unwrap();
            let once = b.read(&sum).unwrap();
            b.add_experts(&mut sum, Mixture::new(&experts, &normed, &scores, shared)).unwrap();
            [once, b.read(&sum).unwrap()]
        };
        runs.iter().map(run).collect()
    }
}

pub(crate) fn agree<B: Backend>(b: &mut B) {
    for (index, &format) in Format::ALL.iter().enumerate() {
        let size = format.block_len().max(32);
        let routing = Routing::new(3, 2, index % 2 == 0);
        let case = Case {
            formats: [format; 2],
            hidden: size,
            width: size,
            routing,
            has_shared: index % 3 == 0,
        };
        let runs = [0..1, 1..3];
        for (found, expected) in case.run(b, &runs).iter().zip(case.run(&mut Reference, &runs)) {
            // Inputs are rounded twice, to 6 or 7 bits. Another expert would be off by about 1.
            let tolerance = if format.is_float() { 1e-4 } else { 0.08 };
            assert_close(&found.concat(), &expected.concat(), tolerance, format_args!("{case:?}"));
        }
    }
}

pub(crate) fn are_width_invariant<B: Backend>(b: &mut B) {
    for (formats, [hidden, width], routing, rows) in [
        // Each expert gets more rows than one batch holds.
        ([Format::Q8_0; 2], [96, 32], Routing::new(3, 2, true), 110),
        ([Format::Q4_1, Format::Q5_0], [64, 96], Routing::new(70, 10, false), 35),
        ([Format::BF16; 2], [48, 16], Routing::new(8, 3, true), 20),
    ] {
        let case = Case { formats, hidden, width, routing, has_shared: rows < 100 };
        let alone = Vec::from_iter((0..rows).step_by(7).map(|row| row..row + 1));
        let runs = [&alone[..], &[0..2, 0..9, 3..rows]].concat();
        let found = case.run(b, &runs);
        assert_rows_alike(&runs, &found, format_args!("{case:?}"));
        let expected = case.run(&mut Reference, &runs[runs.len() - 1..]).remove(0).concat();
        assert_close(&found[runs.len() - 1].concat(), &expected, 0.08, format_args!("{case:?}"));
    }
}
