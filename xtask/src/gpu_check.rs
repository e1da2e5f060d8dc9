//! `cargo xtask gpu-check`

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{peer_source, ptx, root, target_dir};

/// Small enough to send to a borrowed machine.
const MOST_BYTES: u64 = 20 << 20;
/// Crates that it links and never times, which are built for size.
const UNTIMED: &str = "aho-corasick aws-lc-sys blockdraft-conformance blockdraft-testkit blockdraft-text \
    clap_builder derivre jiff llguidance minijinja minijinja-contrib regex-syntax regexr splintr";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Also pack llama.cpp's pinned source, which it builds and times beside us.
    #[arg(long)]
    peer: bool,
    /// Also run it here, with the flags that follow `--`.
    #[arg(long)]
    run: bool,
    #[arg(last = true, requires = "run")]
    flags: Vec<String>,
}

/// Builds the executable, and prints its path.
pub(crate) fn build(sh: &Shell) -> Result<std::path::PathBuf> {
    let _root = sh.push_dir(root());
    ptx::check_fresh(sh)?;
    // These apply to the example alone. The engine and the backend that it times are built as usual.
    let mut smaller = vec!["-Cstrip=symbols", "-Ccodegen-units=1", "-Copt-level=s"];
    if cfg!(target_os = "linux") {
        smaller.push("-Crelocation-model=static");
    }
    if cfg!(all(target_os = "linux", target_arch = "x86_64")) {
        // Merges functions with the same code. Only there is rustc's default linker able to.
        smaller.push("-Clink-arg=-Wl,--icf=all");
    }
    let untimed = UNTIMED
        .split(' ')
        .map(|name| format!("--config=profile.release.package.{name}.opt-level='z'"));
    let example = ["--package", "blockdraft-gpu-check", "--example", "gpu-check"];
    cmd!(sh, "cargo rustc --release {untimed...} {example...} -- {smaller...}").run()?;
    let program =
        target_dir(sh)?.join(format!("release/examples/gpu-check{}", std::env::consts::EXE_SUFFIX));
    let bytes = program.metadata()?.len();
    ensure!(
        bytes <= MOST_BYTES,
        "{} has {bytes} bytes, and may have {MOST_BYTES}",
        program.display()
    );
    println!("{} ({:.1} MiB)", program.display(), bytes as f64 / f64::from(1 << 20));
    Ok(program)
}

pub(crate) fn run(sh: &Shell, Args { peer, run, mut flags }: Args) -> Result<()> {
    let program = build(sh)?;
    if peer {
        let archive = program.with_file_name("llama.cpp.tar.zst");
        peer_source::pack(sh, &archive)?;
        println!(
            "{} ({:.1} MiB), for its --peer",
            archive.display(),
            archive.metadata()?.len() as f64 / f64::from(1 << 20)
        );
        flags.push(format!("--peer={}", archive.display()));
    }
    if run {
        cmd!(sh, "{program} {flags...}").run()?;
    }
    Ok(())
}
