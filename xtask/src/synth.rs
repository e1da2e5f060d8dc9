//! `cargo xtask synth`

use std::path::PathBuf;

use anyhow::{Context, Result};
use blockdraft_testkit::{Mix, RealModel, Sizes, Synthetic};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// qwen3.8-27b, glimmer-30b, qwen3.5-35b-a3b or qwen4-35b-a3b.
    model: RealModel,
    /// The file to write. It must not exist.
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Write the model's DFlash2 drafter in its place.
    #[arg(long)]
    drafter: bool,
    /// Write Muse Glimmer's vision tower in its place.
    #[arg(long, conflicts_with = "drafter")]
    mmproj: bool,
    /// The format of the matrices, or a mix as in published files: q4_k_m or ud-q4_k_m.
    #[arg(long, default_value = "q4_k")]
    format: Mix,
    /// Fewer layers than the real model's, for timing on a CPU.
    #[arg(long, value_name = "N", conflicts_with = "mmproj", value_parser = clap::value_parser!(u16).range(4..))]
    layers: Option<u16>,
    /// Fewer tokens, likewise.
    #[arg(long, value_name = "N", conflicts_with = "mmproj", value_parser = clap::value_parser!(u16).range(512..))]
    vocab: Option<u16>,
}

pub(crate) fn run(
    &Args { model, ref out, drafter, mmproj, format, layers, vocab }: &Args,
) -> Result<()> {
    anyhow::ensure!(!out.exists(), "{} exists already", out.display());
    anyhow::ensure!(
        !mmproj || model == RealModel::Glimmer,
        "{} has no vision tower here",
        model.name()
    );
    let real = model.sizes();
    let sizes = Sizes {
        layers: layers.map_or(real.layers, usize::from),
        vocab: vocab.map_or(real.vocab, usize::from),
        ..real
    };
    let file = if mmproj {
        Synthetic::glimmer_tower(format)
    } else if drafter {
        model.drafter(sizes, format)
    } else {
        model.target(sizes, format)
    };
    file.write(out).with_context(|| format!("cannot write {}", out.display()))?;
    println!("{} ({:.2} GB)", out.display(), out.metadata()?.len() as f64 / 1e9);
    Ok(())
}
