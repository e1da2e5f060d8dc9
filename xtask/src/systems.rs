//! `cargo xtask systems`: ARM under QEMU, Windows under Wine, and a check of macOS.

use anyhow::Result;
use serde_json::json;
use xshell::{Shell, cmd};

use crate::cross::{ARM_CPUS, ARM_LINUX, MACOS, WINDOWS, qemu, with_wine};
use crate::{beside, root};

const ON_ARM: &str = "-pblockdraft-system -pblockdraft-parallel -pblockdraft-quant -pblockdraft-cpu \
    --lib --test parallel --test same_bits --test conformance";
/// Naming the program too keeps its dependencies' features, so that they are built once.
const ON_WINDOWS: &str = "-pblockdraft-system -pblockdraft-hub -pblockdraft-cli --no-fail-fast --lib --test downloads --test ids";

pub(crate) fn run(sh: &Shell) -> Result<()> {
    let _root = sh.push_dir(root());
    MACOS.cargo(sh, "clippy")?.args(["--release", "--", "-D", "warnings"]).run()?;
    let tests = WINDOWS.cargo(sh, "test")?.arg("--release").args(ON_WINDOWS.split(' '));
    with_wine(sh, tests)?.env(WINDOWS.setting("RUNNER"), "wine").run()?;
    beside(|| test_on_arm(sh, ARM_CPUS[0]), |sh| test_on_arm(sh, ARM_CPUS[1]))?;

    let (arm, windows) = (ARM_LINUX.build(sh)?, WINDOWS.build(sh)?);
    let arm = arm.display().to_string();
    let [dots, matrices] = ARM_CPUS.map(|cpu| [&qemu(cpu)[..], &[&arm]].concat());
    let programs = json!({"neon": dots, "neon-i8mm": matrices, "windows": ["wine", windows]});
    let own = ["--workspace", "--all-features", "--test", "other_systems"];
    cmd!(sh, "cargo clippy {own...} -- -D warnings").run()?;
    let tests = cmd!(sh, "cargo test {own...}");
    Ok(with_wine(sh, tests)?.env("BLOCKDRAFT_PROGRAMS", programs.to_string()).run()?)
}

fn test_on_arm(sh: &Shell, cpu: &str) -> Result<()> {
    let tests = ARM_LINUX.cargo(sh, "test")?.arg("--release").args(ON_ARM.split(' '));
    // Each of the CPUs has a fastest set of its own.
    let tests = tests.args(["--", "--skip", "slower_instruction_sets"]);
    Ok(tests.env(ARM_LINUX.setting("RUNNER"), qemu(cpu).join(" ")).run()?)
}
