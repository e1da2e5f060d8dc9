//! Python environments, with pinned packages, in the target folder.

use std::env::consts::EXE_SUFFIX;
use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::target_dir;

pub(crate) const PYTHON: &str = if cfg!(windows) { "python" } else { "python3" };
/// Names a built `blockdraft` to Python code.
pub(crate) const PROGRAM: &str = "BLOCKDRAFT_PROGRAM";
/// Installs PyTorch's 3 GB several times as fast as pip does.
const UV: &str = "uv==0.13.15";

/// The program that `cargo test` has built.
pub(crate) fn tested_program(sh: &Shell) -> Result<PathBuf> {
    Ok(target_dir(sh)?.join(format!("debug/blockdraft{EXE_SUFFIX}")))
}

pub(crate) fn check_version(sh: &Shell) -> Result<()> {
    let test = "import sys; sys.exit(sys.version_info < (3, 11))";
    let ran = cmd!(sh, "{PYTHON} -c {test}").quiet().run().ok();
    ran.with_context(|| format!("this needs Python 3.11 or later, as `{PYTHON}`"))
}

/// The Python of the environment `name`, with the packages in `pins`, which `contents` describes.
pub(crate) fn environment(sh: &Shell, name: &str, pins: &Path, contents: &str) -> Result<PathBuf> {
    check_version(sh)?;
    let folder = sh.create_dir(target_dir(sh)?.join(name))?;
    let lock = File::create(folder.join("install.lock"))?;
    lock.lock()?;
    let python = folder.join(if cfg!(windows) { "Scripts/python.exe" } else { "bin/python" });
    let (wanted, stamp) = (sh.read_file(pins)?, folder.join(pins.file_name().unwrap_or_default()));
    if !python.exists() || sh.read_file(&stamp).ok().as_ref() != Some(&wanted) {
        eprintln!("installing {contents} into {}, once", folder.display());
        cmd!(sh, "{PYTHON} -m venv {folder}")
            .quiet()
            .run()
            .context("Python lacks its venv module")?;
        cmd!(sh, "{python} -m pip install --quiet --disable-pip-version-check {UV}")
            .quiet()
            .run()?;
        install(sh, &python, &["--requirements".into(), pins.into()])?;
        sh.write_file(stamp, wanted)?;
    }
    Ok(python)
}

pub(crate) fn install(sh: &Shell, python: &Path, packages: &[OsString]) -> Result<()> {
    let flags = ["--quiet", "--system-certs", "--no-cache", "--no-deps"];
    let command = cmd!(sh, "{python} -m uv pip install {flags...} --python {python} {packages...}");
    command.quiet().run().context("cannot install Python packages")
}
