//! Checks the CUDA backend on a card, and then times it. It carries its fixtures and makes its own
//! weights, so it needs only a driver. Build it with `cargo xtask gpu-check`.

mod checks;
mod kernels;
mod peer;
mod placements;
mod steps;

use std::path::PathBuf;

use anyhow::Result;
use blockdraft_cuda::Cuda;
use blockdraft_runtime::{Device, KvFormat};
use blockdraft_testkit::{Mix, RealModel, Sizes};
use clap::{Parser, ValueEnum};

use crate::peer::Peer;

/// The archive that build.rs packs, with its even bytes before its odd ones.
fn fixtures() -> std::io::Result<Vec<u8>> {
    let bytes = zstd::decode_all(&include_bytes!(concat!(env!("OUT_DIR"), "/fixtures.zst"))[..])?;
    let (even, odd) = bytes.split_at(bytes.len() / 2);
    Ok(even.iter().zip(odd).flat_map(|(&even, &odd)| [even, odd]).collect())
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// The conformance suite, and speculative against plain tokens.
    Checks,
    /// Each format's matmul alone, at the sizes of a 27B model.
    Matmul,
    /// One layer's attention, over 65,536 tokens in each format.
    Attention,
    /// Whole passes of the real architectures and their drafters.
    Steps,
    /// The same architectures in less of the card than they need, with the rest on the host.
    Placements,
}

#[derive(Parser)]
#[command(name = "gpu-check")]
struct Args {
    /// The parts to run, separated by commas.
    #[arg(
        long,
        value_enum,
        value_delimiter = ',',
        default_value = "checks,matmul,attention,steps,placements"
    )]
    only: Vec<Part>,
    /// The rows to time.
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "1,8,16,32", value_parser = clap::value_parser!(u16).range(1..=512))]
    widths: Vec<u16>,
    /// The tokens of context to time steps after, shortest first.
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "512,32768,131072")]
    depths: Vec<usize>,
    /// The architectures to time steps of.
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "qwen3.8-27b,glimmer-30b,qwen3.5-35b-a3b,qwen4-35b-a3b"
    )]
    models: Vec<RealModel>,
    /// The formats of the model's matrices, or mixes as in published files: q4_k_m and ud-q4_k_m.
    #[arg(long, value_delimiter = ',', default_value = "q4_k_m")]
    format: Vec<Mix>,
    /// The GiB of the card that placements may use.
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "8,12,16")]
    caps: Vec<usize>,
    /// The format of its cache.
    #[arg(long, default_value_t)]
    kv: KvFormat,
    /// Time llama.cpp on the same files. FILE is the archive from `cargo xtask gpu-check --peer`, which
    /// needs CMake and the CUDA toolkit here, or the program that an earlier run built beside it.
    #[arg(long, value_name = "FILE")]
    peer: Option<PathBuf>,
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
    /// The tokens of a timed prompt.
    prompt_rows: usize,
    /// The bytes per second that the card can read.
    bandwidth: f64,
}

impl Setting {
    fn sizes(&self, model: RealModel) -> Sizes {
        self.shrunk.unwrap_or(model.sizes())
    }

    fn open_card(&self) -> Result<Cuda> {
        #[cfg(feature = "emulated")]
        if self.device == Device::CudaEmulated {
            return Ok(Cuda::emulated()?);
        }
        Ok(Cuda::new()?)
    }

    fn percent_of_bandwidth(&self, bytes: usize, seconds: f64) -> f64 {
        100.0 * bytes as f64 / seconds / self.bandwidth
    }

    /// The runs that build graphs, and do not count.
    fn warm_up(&self) -> usize {
        (self.repeats - 1).min(3)
    }

    /// The median of what `run` returns, after those.
    fn median(&self, mut run: impl FnMut() -> Result<f64>) -> Result<f64> {
        let times = (0..self.warm_up() + self.repeats).map(|_| run());
        Ok(median(times.collect::<Result<Vec<_>>>()?.split_off(self.warm_up())))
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

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn open(args: &Args) -> Result<(Cuda, Setting)> {
    let widths = args.widths.iter().map(|&width| width.into()).collect();
    let setting = Setting {
        device: Device::Cuda,
        shrunk: None,
        widths,
        beyond_cache: 1 << 30,
        repeats: 15,
        prompt_rows: 2048,
        bandwidth: 0.0,
    };
    #[cfg(feature = "emulated")]
    if args.emulated {
        let tiny = Setting {
            device: Device::CudaEmulated,
            shrunk: Some(Sizes::TINY),
            beyond_cache: 1 << 14,
            repeats: 1,
            prompt_rows: 32,
            ..setting
        };
        return Ok((tiny.open_card()?, tiny));
    }
    Ok((setting.open_card()?, setting))
}

fn run(args: &Args) -> Result<()> {
    let (mut cuda, mut setting) = open(args)?;
    let folder = tempfile::tempdir()?;
    tar::Archive::new(&fixtures()?[..]).unpack(&folder)?;
    blockdraft_testkit::use_fixtures_in(folder.path());
    blockdraft_conformance::use_fixtures_in(folder.path());
    setting.bandwidth = cuda.measure_bandwidth(setting.beyond_cache)?;
    println!(
        "{}, {} MiB, reads {:.0} GB/s",
        cuda.name(),
        cuda.memory()?.1 >> 20,
        setting.bandwidth / 1e9
    );

    // The peer builds during the checks, and no time is taken until the cores are free again.
    let with_cuda = setting.device == Device::Cuda;
    let building =
        args.peer.clone().map(|path| std::thread::spawn(move || Peer::prepare(&path, with_cuda)));
    // Times are printed even after a failure, since a card is seldom at hand.
    let checked = if args.only.contains(&Part::Checks) {
        checks::run(&mut cuda, setting.device)
    } else {
        Ok(())
    };
    let peer = building.map(|thread| thread.join().expect("a build does not panic")).transpose();
    if args.only.contains(&Part::Matmul) {
        kernels::time_matmul(&mut cuda, &setting)?;
    }
    if args.only.contains(&Part::Attention) {
        kernels::time_attention(&mut cuda, &setting)?;
    }
    drop(cuda);
    let built = peer.as_ref().ok().and_then(Option::as_ref);
    let [has_steps, has_placements] =
        [Part::Steps, Part::Placements].map(|own| args.only.contains(&own));
    for &model in args.models.iter().filter(|_| has_steps || has_placements) {
        for &mix in &args.format {
            let (target, path) =
                (model.target(setting.sizes(model), mix), folder.path().join("target.gguf"));
            let pass_bytes = target.pass_bytes();
            target.write(&path)?;
            if has_steps {
                steps::time(args, &setting, (model, mix, pass_bytes), built, &path)?;
            }
            if has_placements {
                placements::time(args, &setting, model, built, &path)?;
            }
        }
    }
    checked.and(peer.map(drop))
}

fn main() -> Result<()> {
    run(&Args::parse())
}

#[cfg(all(test, feature = "emulated"))]
#[test]
fn a_pass_of_qwens_64_layers_has_under_420_launches() {
    use blockdraft_runtime::{Checkpoint, Engine, Format, Pass};

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("target.gguf");
    let [few, more] = [4, 8].map(|layers| {
        RealModel::Qwen
            .target(Sizes { layers, ..Sizes::TINY }, Format::Q4_K.into())
            .write(&path)
            .unwrap();
        let target = Checkpoint::open(&path).unwrap();
        let mut engine =
            Engine::builder(&target).device(Device::CudaEmulated).context(64).build().unwrap();
        let rows = engine.profile(Pass::Verify(2), 1).unwrap().rows();
        rows.iter().map(|row| row.1 as u64).sum::<u64>()
    });
    let launches = few + 15 * (more - few);
    assert!(launches < 420, "{launches}");
}

#[cfg(all(test, feature = "emulated"))]
#[test]
#[ignore = "takes minutes"]
fn every_part_passes_on_the_emulated_card() {
    run(&Args::parse_from(["gpu-check", "--emulated", "--widths", "1,9", "--depths", "20"]))
        .unwrap();
}
