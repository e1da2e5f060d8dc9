//! Experts that the emulated card shares with the host.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use blockdraft_backend::{
    Addend, Backend, Experts, Mixture, Norm, Residence, Routing, StackSource,
};
use blockdraft_cuda::Cuda;
use blockdraft_parallel::Isa;
use blockdraft_quant::{Encoded, Format, MatrixSource, SourceError};
use blockdraft_testkit::{assert_refused, random_floats};

const EXPERTS: usize = 6;

/// A stack whose rows can go missing.
struct Fallible(Encoded, Arc<AtomicBool>);

impl MatrixSource for Fallible {
    fn format(&self) -> Format {
        self.0.format()
    }

    fn shape(&self) -> (usize, usize) {
        self.0.shape()
    }

    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) {
        if !self.1.load(Relaxed) {
            self.0.read(rows, bytes);
        }
    }

    fn check(&self) -> Result<(), SourceError> {
        if self.1.load(Relaxed) { Err("the file is gone".into()) } else { Ok(()) }
    }
}

struct Layer {
    stacks: [Arc<Fallible>; 3],
    hidden: usize,
}

impl Layer {
    fn new(formats: [Format; 3], [hidden, width]: [usize; 2]) -> Layer {
        let is_gone = Arc::new(AtomicBool::new(false));
        let stacks = [0, 1, 2].map(|own| {
            let (outputs, inputs) = if own == 2 { (hidden, width) } else { (width, hidden) };
            // Quantizing is slow, so rows come again. Their number is odd, so no two experts are alike.
            let few =
                Encoded::from_floats(formats[own], &random_floats(own as u64, 7 * inputs), inputs);
            let row_bytes = formats[own].bytes_for(inputs);
            let mut bytes = vec![0; EXPERTS * outputs * row_bytes];
            for (row, bytes) in bytes.chunks_mut(row_bytes).enumerate() {
                few.read(row % 7..row % 7 + 1, bytes);
            }
            Arc::new(Fallible(Encoded::new(formats[own], bytes, inputs), is_gone.clone()))
        });
        Layer { stacks, hidden }
    }

    fn load(
        &self,
        cuda: &mut Cuda,
        on_card: Option<usize>,
        in_memory: Option<usize>,
    ) -> Experts<Cuda> {
        let scales = Vec::from_iter(random_floats(9, EXPERTS).iter().map(|own| 0.4 + own / 8.0));
        let sources =
            self.stacks.each_ref().map(|rows| StackSource::new(rows.clone(), scales.clone()));
        cuda.experts(Routing::new(EXPERTS, 3, false), sources, Residence { on_card, in_memory })
            .unwrap()
    }

    /// The bits of a residual, whose norm the experts have to finish, after their results are added.
    fn run(
        &self,
        cuda: &mut Cuda,
        experts: &Experts<Cuda>,
        rows: usize,
    ) -> blockdraft_backend::Result<Vec<u32>> {
        let [mut sum, mut scores, mut shared, mut normed] = Default::default();
        for (seed, (out, columns)) in
            [(&mut sum, self.hidden), (&mut scores, EXPERTS + 1), (&mut shared, self.hidden)]
                .into_iter()
                .enumerate()
        {
            cuda.write(out, &random_floats((10 * rows + seed) as u64, rows * columns), columns)?;
        }
        let norm = Norm::new(cuda.vector(&random_floats(4, self.hidden))?, 1e-5);
        cuda.add_and_norm(&mut sum, Addend::Rows(&shared), &mut normed, &norm)?;
        cuda.add_experts(&mut sum, Mixture::new(experts, &normed, &scores, Some(&shared)))?;
        let values = cuda.read(&sum)?;
        assert!(values.iter().all(|value| value.is_finite()));
        Ok(values.into_iter().map(f32::to_bits).collect())
    }
}

/// The kernels that `work` runs.
fn kernels(cuda: &mut Cuda, work: impl FnOnce(&mut Cuda)) -> Vec<&'static str> {
    cuda.start_profile();
    work(cuda);
    cuda.finish_profile().unwrap().rows().iter().map(|row| row.0).collect()
}

#[test]
fn an_expert_has_the_same_bits_on_the_card_on_any_host_and_after_a_move() {
    for &format in Format::ALL.iter().filter(|format| format.is_portable()) {
        // Rows have two steps, of which the last is short where the format allows.
        let layer = Layer::new([format; 3], [256 + format.block_len(), format.block_len()]);
        let mut cuda = Cuda::emulated().unwrap();
        let [whole, moved] = [None, Some(EXPERTS)].map(|slots| {
            let experts = layer.load(&mut cuda, slots, None);
            layer.run(&mut cuda, &experts, 2).unwrap()
        });
        assert!(moved == whole, "{format}, after a move");
        for isa in Isa::available() {
            let mut cuda = Cuda::emulated().unwrap().with_host(isa, 2).unwrap();
            let experts = layer.load(&mut cuda, Some(0), None);
            let ran = kernels(&mut cuda, |cuda| {
                assert!(layer.run(cuda, &experts, 2).unwrap() == whole, "{format}, {isa}")
            });
            assert!(!ran.iter().any(|name| name.ends_with("_8")), "{ran:?}");
        }
    }
}

#[test]
fn no_cache_and_no_width_changes_a_bit() {
    use Format::*;
    for formats in [[Q4_1, Q4_1, Q8_0], [Q8_0, Q5_1, IQ4_NL]] {
        let (layer, mut cuda) = (Layer::new(formats, [64, 96]), Cuda::emulated().unwrap());
        let (whole, widths) = (layer.load(&mut cuda, None, None), [1, 70, 3, 9, 20, 70, 1, 1]);
        let expected = widths.map(|rows| layer.run(&mut cuda, &whole, rows).unwrap());
        for (slots, in_memory) in [(0, None), (2, None), (5, None), (0, Some(1)), (3, Some(2))] {
            let experts = layer.load(&mut cuda, Some(slots), in_memory);
            let pass = |cuda: &mut Cuda| {
                let found = widths.map(|rows| layer.run(cuda, &experts, rows).unwrap());
                assert!(found == expected, "{formats:?}, {slots}, {in_memory:?}");
            };
            assert!(kernels(&mut cuda, pass).contains(&"relay_records"));
            pass(&mut cuda);
        }
    }
}

#[test]
fn experts_that_a_card_would_round_otherwise_stay_on_the_host() {
    for format in [Format::BF16, Format::Q2_K] {
        let (layer, mut cuda) = (Layer::new([format; 3], [256, 256]), Cuda::emulated().unwrap());
        let experts = layer.load(&mut cuda, Some(3), None);
        let ran = kernels(&mut cuda, |cuda| drop(layer.run(cuda, &experts, 40).unwrap()));
        assert!(!ran.iter().any(|name| name.starts_with("matmul")), "{ran:?}");
        assert_eq!(cuda.usage().unwrap().experts, 0);
    }
}

#[test]
fn a_failed_read_leaves_no_wrong_expert_behind() {
    let (layer, mut cuda) = (Layer::new([Format::Q4_0; 3], [64, 32]), Cuda::emulated().unwrap());
    let [whole, paged] = [None, Some(2)].map(|room| layer.load(&mut cuda, room, room));
    for rows in [70, 1, 9] {
        let expected = layer.run(&mut cuda, &whole, rows).unwrap();
        layer.stacks[0].1.store(true, Relaxed);
        assert_refused(layer.run(&mut cuda, &paged, 60), &["the file is gone"]);
        layer.stacks[0].1.store(false, Relaxed);
        assert!(layer.run(&mut cuda, &paged, rows).unwrap() == expected, "{rows}");
    }
}
