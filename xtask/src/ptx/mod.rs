//! `cargo xtask ptx`: everything in crates/cuda/src/generated, from the sources in cuda/.

mod assemble;
mod tools;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use xshell::Shell;

use crate::{root, sha256};

const STALE: &str = "is out of date: run `cargo xtask ptx`";
const CHECKSUMS: &str = "sources.sha256";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Write nothing, and fail if the committed files differ from fresh ones.
    #[arg(long)]
    check: bool,
    /// The compute capabilities to assemble for, separated by commas.
    #[arg(long, value_name = "SM,..", value_delimiter = ',', default_values_t = assemble::TARGETS)]
    targets: Vec<u32>,
}

impl Args {
    pub(crate) fn for_checking() -> Args {
        Args { check: true, targets: assemble::TARGETS.to_vec() }
    }
}

struct Module {
    name: String,
    ptx: String,
}

fn generated() -> PathBuf {
    root().join("crates/cuda/src/generated")
}

pub(crate) fn run(sh: &Shell, args: &Args) -> Result<()> {
    // First, since it is quick and the compiler may need a download.
    let bindings = bindings()?;
    let modules = compile(sh)?;
    let mut files = BTreeMap::from([
        ("args.rs".to_owned(), bindings.into_bytes()),
        (CHECKSUMS.to_owned(), checksums(sh)?.into_bytes()),
    ]);
    let mut list = "// Written by `cargo xtask ptx`.\n&[\n".to_owned();
    for Module { name, ptx } in &modules {
        list += &format!("    (\"{name}\", include_bytes!(\"{name}.ptx.zst\")),\n");
        files.insert(format!("{name}.ptx.zst"), zstd::bulk::compress(ptx.as_bytes(), 19)?);
    }
    files.insert("modules.rs".to_owned(), (list + "]\n").into_bytes());

    for path in sh.read_dir(generated())? {
        if !files.keys().any(|name| path.ends_with(name)) {
            ensure!(!args.check, "{} {STALE}", path.display());
            sh.remove_path(path)?;
        }
    }
    for (name, bytes) in files {
        if sh.read_binary_file(generated().join(&name)).ok().as_ref() != Some(&bytes) {
            ensure!(!args.check, "{name} {STALE}");
            sh.write_file(generated().join(name), bytes)?;
        }
    }
    assemble::check(sh, &modules, &args.targets)
}

/// Fails if a source has changed since the PTX was made. It needs none of NVIDIA's tools.
pub(crate) fn check_fresh(sh: &Shell) -> Result<()> {
    ensure!(sh.read_file(generated().join(CHECKSUMS))? == checksums(sh)?, "the PTX {STALE}");
    Ok(())
}

fn sources(sh: &Shell) -> Result<Vec<String>> {
    let files = sh.read_dir(root().join("cuda"))?.into_iter();
    let names = files.filter_map(|path| Some(path.file_name()?.to_str()?.to_owned()));
    Ok(names.filter(|name| [".cu", ".cuh", ".h"].iter().any(|end| name.ends_with(end))).collect())
}

fn checksums(sh: &Shell) -> Result<String> {
    let line = |name| {
        Ok(format!(
            "{}  cuda/{name}\n",
            sha256(&sh.read_binary_file(root().join("cuda").join(&name))?)
        ))
    };
    sources(sh)?.into_iter().map(line).collect()
}

/// A module for each source file, and of matmul.cu one for each format, so that a driver compiles
/// only what a model uses.
fn compile(sh: &Shell) -> Result<Vec<Module>> {
    let (folder, compiler) = (root().join("cuda"), tools::Compiler::get(sh)?);
    let table = sh.read_file(folder.join("weights.cuh"))?;
    let formats =
        table.lines().filter_map(|line| line.trim_start().strip_prefix("X(")?.split(',').next());
    let mut jobs: Vec<_> = formats
        .map(|format| {
            let defines = vec![format!("-DFORMAT={format}"), format!("-DIS_{format}")];
            (format!("matmul_{format}"), "matmul.cu".to_owned(), defines)
        })
        .collect();
    for file in sources(sh)?.into_iter().filter(|file| file != "matmul.cu") {
        jobs.extend(
            file.strip_suffix(".cu").map(|name| (name.to_owned(), file.clone(), Vec::new())),
        );
    }
    in_parallel(&jobs, |(name, file, defines)| {
        Ok(Module { name: name.clone(), ptx: compiler.compile(&folder, file, defines)? })
    })
}

fn bindings() -> Result<String> {
    #[derive(Debug)]
    struct PlainData;
    impl bindgen::callbacks::ParseCallbacks for PlainData {
        /// Deriving `Pod` also proves that a struct has no padding.
        fn add_derives(&self, _: &bindgen::callbacks::DeriveInfo<'_>) -> Vec<String> {
            vec!["bytemuck::Pod".to_owned(), "bytemuck::Zeroable".to_owned()]
        }
    }
    load_libclang()?;
    let builder = bindgen::builder().header(root().join("cuda/args.h").to_string_lossy());
    let builder = builder.parse_callbacks(Box::new(PlainData)).use_core().derive_debug(false);
    let builder = builder.rustfmt_configuration_file(Some(root().join("rustfmt.toml")));
    Ok(builder.generate()?.to_string())
}

/// bindgen's only way to say that it cannot find libclang is to panic, so the panic is kept quiet.
fn load_libclang() -> Result<()> {
    let hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(|_| {}));
    let loaded = std::panic::catch_unwind(bindgen::clang_version);
    std::panic::set_hook(hook);
    loaded.map(drop).ok().context(
        "turning cuda/args.h into Rust needs libclang, which was not found; install it with `sudo \
         apt install libclang-dev` or `sudo dnf install clang-devel`, or set LIBCLANG_PATH to the \
         folder that holds it",
    )
}

/// Maps `jobs` on all cores, keeping their order.
fn in_parallel<J: Sync, T: Send>(
    jobs: &[J],
    work: impl Fn(&J) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let share = jobs.len().div_ceil(std::thread::available_parallelism()?.get()).max(1);
    std::thread::scope(|scope| {
        let run = |jobs: &[J]| jobs.iter().map(&work).collect::<Vec<_>>();
        let threads: Vec<_> =
            jobs.chunks(share).map(|jobs| scope.spawn(move || run(jobs))).collect();
        threads.into_iter().flat_map(|thread| thread.join().expect("a job panicked")).collect()
    })
}
