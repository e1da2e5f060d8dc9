//! Building for other systems, and running the result on an emulator.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

use crate::{root, target_dir};

/// Debian's libraries for ARM programs.
const ARM_LIBRARIES: &str = "/usr/aarch64-linux-gnu";
/// QEMU's CPUs that have `sdot` alone, and `smmla` too.
pub(crate) const ARM_CPUS: [&str; 2] = ["neoverse-n1", "max,sve=off,pauth=off"];

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Target {
    pub(crate) triple: &'static str,
    /// The C compiler and linker for it on Linux.
    compiler: &'static str,
    /// Debian's packages that build for it and run it.
    packages: &'static str,
}

pub(crate) const ARM_LINUX: Target = Target {
    triple: "aarch64-unknown-linux-gnu",
    compiler: "aarch64-linux-gnu-gcc",
    packages: "g++-aarch64-linux-gnu qemu-user",
};
pub(crate) const WINDOWS: Target = Target {
    triple: "x86_64-pc-windows-gnu",
    compiler: "x86_64-w64-mingw32-gcc",
    packages: "gcc-mingw-w64-x86-64 nasm wine wine64",
};
/// It can only be checked, since Apple's headers and libraries are for Macs alone. So its C compiler does
/// nothing.
pub(crate) const MACOS: Target =
    Target { triple: "aarch64-apple-darwin", compiler: "true", packages: "" };

/// The words that go before an ARM program.
pub(crate) fn qemu(cpu: &str) -> [&str; 5] {
    ["qemu-aarch64", "-L", ARM_LIBRARIES, "-cpu", cpu]
}

/// Other targets have a folder of their own, or their settings would have this machine's build redone.
fn folder(sh: &Shell) -> Result<PathBuf> {
    Ok(target_dir(sh)?.join("cross"))
}

/// Rust's library takes random numbers from a function of Windows 10 that Debian 12's Wine lacks.
const RANDOM_DLL: &str = "
    #include <windows.h>
    #include <ntsecapi.h>
    __declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *out, SIZE_T len) { return RtlGenRandom(out, len); }";

/// Runs `command` with a Wine that is the project's own, and quiet.
pub(crate) fn with_wine<'a>(sh: &Shell, command: Cmd<'a>) -> Result<Cmd<'a>> {
    let prefix = folder(sh)?.join("wine");
    let settings = [("WINEPREFIX", prefix.as_os_str()), ("WINEDEBUG", "-all".as_ref())];
    let (dll, compiler) =
        (prefix.join("drive_c/windows/system32/bcryptprimitives.dll"), WINDOWS.compiler);
    if !dll.exists() {
        cmd!(sh, "wineboot --init").envs(settings).run()?;
        cmd!(sh, "{compiler} -shared -x c - -o {dll}").stdin(RANDOM_DLL).run()?;
    }
    Ok(command.envs(settings))
}

impl Target {
    pub(crate) fn find_compiler(self, sh: &Shell) -> Result<()> {
        let Target { triple, compiler, packages } = self;
        let found = cmd!(sh, "{compiler} --version").quiet().ignore_stdout().run();
        found.with_context(|| format!("{triple} needs {compiler}; on Debian, install {packages}"))
    }

    /// A command of cargo's for this target. Where rustup has not added its standard library, that is built
    /// from `rust-src`.
    pub(crate) fn cargo<'a>(self, sh: &'a Shell, subcommand: &str) -> Result<Cmd<'a>> {
        self.find_compiler(sh)?;
        let (triple, folder, manifest) = (self.triple, folder(sh)?, root().join("Cargo.toml"));
        let mut command =
            cmd!(sh, "cargo {subcommand} --manifest-path {manifest} --target {triple}")
                .env("CARGO_TARGET_DIR", &folder)
                .env(self.setting("LINKER"), self.compiler);
        if self == MACOS {
            command =
                command.envs(["CC", "AR"].map(|tool| (format!("{tool}_{triple}"), self.compiler)));
        }
        if Path::new(&cmd!(sh, "rustc --print target-libdir --target {triple}").read()?).is_dir() {
            return Ok(command);
        }
        if self == WINDOWS {
            self.build_startup(sh, &folder)?;
            let search = format!("target.{triple}.rustflags=['-L', {folder:?}]");
            command = command.args(["--config", &search]);
        }
        Ok(command.arg("-Zbuild-std").env("RUSTC_BOOTSTRAP", "1"))
    }

    /// The objects that open and close a MinGW program, which cargo does not build with the library.
    fn build_startup(self, sh: &Shell, folder: &Path) -> Result<()> {
        let toolchain = PathBuf::from(cmd!(sh, "rustc --print sysroot").read()?);
        let (sources, triple) =
            (toolchain.join("lib/rustlib/src/rust/library/rtstartup"), self.triple);
        sh.create_dir(folder)?;
        for name in ["rsbegin", "rsend"] {
            let (source, object) =
                (sources.join(format!("{name}.rs")), folder.join(format!("{name}.o")));
            let build =
                cmd!(sh, "rustc --target {triple} --emit obj -Awarnings {source} -o {object}");
            let built = build.env("RUSTC_BOOTSTRAP", "1").quiet().run();
            built.with_context(|| format!("run `rustup target add {triple}`"))?;
        }
        Ok(())
    }

    /// The variable for one of cargo's settings of this target.
    pub(crate) fn setting(self, name: &str) -> String {
        format!("CARGO_TARGET_{}_{name}", self.triple.to_uppercase().replace('-', "_"))
    }

    /// Where an optimised build leaves a file.
    pub(crate) fn built(self, sh: &Shell, name: &str) -> Result<PathBuf> {
        Ok(folder(sh)?.join(self.triple).join("release").join(name))
    }

    /// Builds the program, and returns its path.
    pub(crate) fn build(self, sh: &Shell) -> Result<PathBuf> {
        self.cargo(sh, "build")?.arg("--release").run()?;
        self.built(sh, if self == WINDOWS { "blockdraft.exe" } else { "blockdraft" })
    }
}
