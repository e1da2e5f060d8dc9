//! Checks the CUDA backend on a card, and then times it. It carries its fixtures and makes its own
//! weights, so it needs only a driver. Build it with `cargo xtask gpu-check`.

mod checks;
mod kernels;
mod steps;

use anyhow::Result;
use blockdraft_cuda::Cuda;
use blockdraft_runtime::{Device, Format, KvFormat};
use blockdraft_testkit::{RealModel, Sizes};
use clap::{Parser, ValueEnum};

static FIXTURES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/fixtures.tar.zst"));

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// The conformance suite, and speculative against plain tokens.
    Checks,
    /// Each kernel alone, at the sizes of a 27B model.
    Kernels,
    /// Whole passes of the real architectures and their drafters.
    Steps,
}

#[derive(Parser)]
#[command(name = "gpu-check")]
struct Args {
    /// The parts to run, separated by commas.
    #[arg(long, value_enum, value_delimiter = ',', default_value = "checks,kernels,steps")]
    only: Vec<Part>,
    /// The rows to time.
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "1,2,4,8,12,16,24,32", value_parser = clap::value_parser!(u8).range(1..))]
    widths: Vec<u8>,
    /// The tokens of context to time steps after.
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "512,8192")]
    depths: Vec<usize>,
    /// The architectures to time steps of.
    #[arg(long, value_delimiter = ',', default_value = "qwen3.8-27b,glimmer-30b")]
    models: Vec<RealModel>,
    /// The format of the model's matrices.
    #[arg(long, default_value = "q4_k")]
    format: Format,
    /// The format of its cache.
    #[arg(long, default_value_t)]
    kv: KvFormat,
    /// Use the emulator and tiny sizes, which tests this program.
    #[cfg(feature = "emulated")]
    #[arg(long)]
    emulated: bool,
}

/// What the parts share.
struct Setting {
    device: Device,
    /// Stands in for the real models' sizes.
    shrunk: Option<Sizes>,
    widths: Vec<usize>,
    /// Bytes that are many times the card's cache.
    beyond_cache: usize,
    /// Runs of which the median counts.
    repeats: usize,
    /// The bytes per second that the card can read.
    bandwidth: f64,
}

impl Setting {
    fn sizes(&self, model: RealModel) -> Sizes {
        self.shrunk.unwrap_or(model.sizes())
    }

    fn percent_of_bandwidth(&self, bytes: usize, seconds: f64) -> f64 {
        100.0 * bytes as f64 / seconds / self.bandwidth
    }

    /// The median of what `run` returns, after it has had time to build its graphs.
    fn median(&self, mut run: impl FnMut() -> Result<f64>) -> Result<f64> {
        let warm_up = (self.repeats - 1).min(3);
        let mut times = (0..warm_up + self.repeats)
            .map(|_| run())
            .collect::<Result<Vec<_>>>()?
            .split_off(warm_up);
        times.sort_by(f64::total_cmp);
        Ok(times[times.len() / 2])
    }

    fn print_header(&self, first: &str) {
        println!(
            "\n| {first} |{}",
            String::from_iter(self.widths.iter().map(|width| format!(" {width} |")))
        );
        println!("|---|{}", "---|".repeat(self.widths.len()));
    }

    /// Prints a row with a cell for each width.
    fn print_row(&self, name: &str, cell: impl FnMut(usize) -> Result<String>) -> Result<()> {
        let cells = self.widths.iter().copied().map(cell).collect::<Result<Vec<_>>>()?;
        println!("| {name} | {} |", cells.join(" | "));
        Ok(())
    }
}

fn open(args: &Args) -> Result<(Cuda, Setting)> {
    let widths = args.widths.iter().map(|&width| width.into()).collect();
    let setting = Setting {
        device: Device::Cuda,
        shrunk: None,
        widths,
        beyond_cache: 1 << 30,
        repeats: 15,
        bandwidth: 0.0,
    };
    #[cfg(feature = "emulated")]
    if args.emulated {
        let tiny = Setting {
            device: Device::CudaEmulated,
            shrunk: Some(Sizes::TINY),
            beyond_cache: 1 << 14,
            repeats: 1,
            ..setting
        };
        return Ok((Cuda::emulated()?, tiny));
    }
    Ok((Cuda::new()?, setting))
}

fn run(args: &Args) -> Result<()> {
    let (mut cuda, mut setting) = open(args)?;
    let folder = tempfile::tempdir()?;
    tar::Archive::new(zstd::Decoder::new(FIXTURES)?).unpack(&folder)?;
    blockdraft_testkit::use_fixtures_in(folder.path());
    setting.bandwidth = cuda.measure_bandwidth(setting.beyond_cache)?;
    println!(
        "{}, {} MiB, reads {:.0} GB/s",
        cuda.name(),
        cuda.memory()?.1 >> 20,
        setting.bandwidth / 1e9
    );

    // Times are printed even after a failed check, since a card is seldom at hand.
    let checked = if args.only.contains(&Part::Checks) {
        checks::run(&mut cuda, setting.device)
    } else {
        Ok(())
    };
    if args.only.contains(&Part::Kernels) {
        kernels::time(&mut cuda, &setting)?;
    }
    drop(cuda);
    if args.only.contains(&Part::Steps) {
        args.models
            .iter()
            .try_for_each(|&model| steps::time(args, &setting, model, folder.path()))?;
    }
    checked
}

fn main() -> Result<()> {
    run(&Args::parse())
}

#[cfg(all(test, feature = "emulated"))]
#[test]
#[ignore = "takes minutes"]
fn every_part_passes_on_the_emulated_card() {
    run(&Args::parse_from(["gpu-check", "--emulated", "--widths", "1,9", "--depths", "20"]))
        .unwrap();
}
