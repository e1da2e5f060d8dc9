//! `cargo xtask train`, and the checks of the trainer in `train/`.

use std::env::consts::EXE_SUFFIX;
use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, exit};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{build, root, target_dir};

/// Installs PyTorch's 3 GB several times as fast as pip does.
const UV: &str = "uv==0.13.15";
const DFLASH: &str = "dflash==0.1.0";
/// Names a built `blockdraft`, to the trainer and in place of building one.
const PROGRAM: &str = "BLOCKDRAFT_PROGRAM";
const PYTHON: &str = if cfg!(windows) { "python" } else { "python3" };

#[derive(clap::Args)]
pub(crate) struct Args {
    /// See `cargo xtask train --help`.
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    flags: Vec<OsString>,
}

pub(crate) fn run(sh: &Shell, Args { flags }: &Args) -> Result<()> {
    let module = |python: &Path, name: &str| {
        let mut command = Command::new(python);
        // -P keeps the user's folder out of the module path.
        command.args(["-B", "-P", "-m", name]).args(flags).env("PYTHONPATH", root().join("train"));
        command
    };
    check_python(sh)?;
    // Help and mistakes come before the minutes of building and installing.
    let parsed = module(Path::new(PYTHON), "blockdraft_train.flags").status()?;
    if !parsed.success() || flags.iter().any(|flag| flag == "-h" || flag == "--help") {
        exit(parsed.code().unwrap_or(1));
    }
    let program = std::env::var_os(PROGRAM).map_or_else(|| build(sh), |path| Ok(path.into()))?;
    hand_over(module(&environment(sh, "train")?, "blockdraft_train").env(PROGRAM, program))
}

/// Becomes the command, so that a signal to this process reaches it.
#[cfg(unix)]
fn hand_over(command: &mut Command) -> Result<()> {
    Err(std::os::unix::process::CommandExt::exec(command)).context("cannot start the trainer")
}

#[cfg(not(unix))]
fn hand_over(command: &mut Command) -> Result<()> {
    exit(command.status().context("cannot start the trainer")?.code().unwrap_or(1))
}

/// Lints and tests the trainer, with the program that `cargo test` has built.
pub(crate) fn check(sh: &Shell, is_full: bool) -> Result<()> {
    check_python(sh)?;
    let python = environment(sh, if is_full { "peers" } else { "check" })?;
    let (target, _folder) = (target_dir(sh)?, sh.push_dir(root().join("train")));
    let _program = sh.push_env(PROGRAM, target.join(format!("debug/blockdraft{EXE_SUFFIX}")));
    cmd!(sh, "{python} -m ruff format --check").run()?;
    cmd!(sh, "{python} -m ruff check").run()?;
    cmd!(sh, "{python} -m mypy").run()?;
    cmd!(sh, "{python} -m pytest --quiet").run()?;
    if is_full {
        install(sh, &python, &[DFLASH.into()])?;
        cmd!(sh, "{python} -m pytest --quiet -rs -m peers").run()?;
    }
    Ok(())
}

fn check_python(sh: &Shell) -> Result<()> {
    let test = "import sys; sys.exit(sys.version_info < (3, 11))";
    let ran = cmd!(sh, "{PYTHON} -c {test}").quiet().run().ok();
    ran.with_context(|| format!("training needs Python 3.11 or later, as `{PYTHON}`"))
}

/// The Python of an environment in the target folder, with a group of `train/requirements`.
fn environment(sh: &Shell, group: &str) -> Result<PathBuf> {
    let folder = sh.create_dir(target_dir(sh)?.join("train-python"))?;
    let lock = File::create(folder.join("install.lock"))?;
    lock.lock()?;
    let python = folder.join(if cfg!(windows) { "Scripts/python.exe" } else { "bin/python" });
    let pins = root().join(format!("train/requirements/{group}.txt"));
    let (wanted, stamp) = (sh.read_file(&pins)?, folder.join(format!("{group}.txt")));
    if !python.exists() || sh.read_file(&stamp).ok().as_ref() != Some(&wanted) {
        eprintln!("installing PyTorch into {}: about 6 GB, once", folder.display());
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

fn install(sh: &Shell, python: &Path, packages: &[OsString]) -> Result<()> {
    let flags = ["--quiet", "--system-certs", "--no-cache", "--no-deps"];
    let command = cmd!(sh, "{python} -m uv pip install {flags...} --python {python} {packages...}");
    command.quiet().run().context("cannot install the trainer's Python packages")
}
