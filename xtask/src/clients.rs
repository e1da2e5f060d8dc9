//! The tests of the server through the official Python clients.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::python::{self, PROGRAM};
use crate::root;

pub(crate) fn check(sh: &Shell, is_full: bool) -> Result<()> {
    let (tests, benchmark) =
        (root().join("crates/server/tests/clients"), root().join("benches/serving.py"));
    let pins = tests.join("requirements.txt");
    let python = python::environment(sh, "client-python", &pins, "the API clients")?;
    let (_program, _folder) =
        (sh.push_env(PROGRAM, python::tested_program(sh)?), sh.push_dir(tests));
    cmd!(sh, "{python} -m ruff format --check . {benchmark}").run()?;
    cmd!(sh, "{python} -m ruff check . {benchmark}").run()?;
    cmd!(sh, "{python} -m mypy --strict {benchmark}").run()?;
    cmd!(sh, "{python} -m pytest --quiet").run()?;
    if is_full {
        cmd!(sh, "{python} -m pytest --quiet -rs -m outside").run()?;
    }
    Ok(())
}
