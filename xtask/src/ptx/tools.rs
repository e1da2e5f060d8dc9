//! NVIDIA's pinned compiler and assembler, from the wheels that NVIDIA publishes.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, ensure};
use libloading::Library;
use xshell::{Shell, cmd};

use crate::{sha256, target_dir};

struct Wheel {
    requirement: &'static str,
    sha256: &'static str,
    file: &'static str,
}

/// The oldest compiler of CUDA 12, since a driver refuses PTX that is newer than itself.
const NVRTC: Wheel = Wheel {
    requirement: "nvidia-cuda-nvrtc-cu12==12.0.140",
    sha256: "8e94e991d85c422de4da87bdc7472fdc1364367bd4aace7000b559cd33122071",
    file: "nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
};
/// The first assembler that knows Blackwell.
const PTXAS: Wheel = Wheel {
    requirement: "nvidia-cuda-nvcc-cu12==12.8.93",
    sha256: "2d6dc36fb7cb5ac9c0b8825bc13d193c35487a315664007287d0126531238011",
    file: "nvidia/cuda_nvcc/bin/ptxas",
};

/// The path of a wheel's tool, which is fetched into the target folder the first time.
fn install(sh: &Shell, wheel: &Wheel) -> Result<PathBuf> {
    let (tools, requirement) = (target_dir(sh)?.join("cuda-tools"), wheel.requirement);
    let folder = tools.join(requirement.replace("==", "-"));
    if !folder.exists() {
        ensure!(
            cfg!(all(target_os = "linux", target_arch = "x86_64")),
            "the pinned tools are for Linux on x86-64"
        );
        let partial = tools.join("partial");
        sh.remove_path(&partial)?;
        cmd!(sh, "python3 -m pip download --quiet --no-deps --dest {partial} {requirement}")
            .run()
            .context("fetching NVIDIA's tools needs Python 3 with pip")?;
        let archive = sh.read_dir(&partial)?.pop().context("pip fetched nothing")?;
        let found = sha256(&sh.read_binary_file(&archive)?);
        ensure!(
            found == wheel.sha256,
            "{requirement} has the checksum {found}, not {}",
            wheel.sha256
        );
        cmd!(sh, "python3 -m zipfile --extract {archive} {partial}").run()?;
        let tool = partial.join(wheel.file);
        cmd!(sh, "chmod +x {tool}").quiet().run()?;
        sh.remove_path(archive)?;
        std::fs::rename(partial, &folder)?;
    }
    Ok(folder.join(wheel.file))
}

pub(super) fn assembler(sh: &Shell) -> Result<PathBuf> {
    install(sh, &PTXAS)
}

pub(super) struct Compiler {
    nvrtc: Library,
    _builtins: Library,
}

type Program = *mut c_void;
type Strings = *const *const c_char;

impl Compiler {
    pub(super) fn get(sh: &Shell) -> Result<Compiler> {
        let path = install(sh, &NVRTC)?;
        // SAFETY: both are NVIDIA's libraries, whose checksum was checked. The compiler looks for
        // its built-ins by name, so they are loaded first.
        unsafe {
            let _builtins = Library::new(path.with_file_name("libnvrtc-builtins.so.12.0"))?;
            Ok(Compiler { nvrtc: Library::new(&path)?, _builtins })
        }
    }

    /// Compiles a file of `folder` for Ampere. A warning is an error.
    pub(super) fn compile(&self, folder: &Path, file: &str, defines: &[String]) -> Result<String> {
        let (source, name) =
            (CString::new(std::fs::read(folder.join(file))?)?, CString::new(file)?);
        // Floats are fused only where a kernel says so, so that every width rounds alike.
        let fixed = ["-arch=compute_80", "-std=c++17", "--fmad=false", "-default-device"]
            .map(str::to_owned);
        let options = fixed
            .into_iter()
            .chain([format!("-I{}", folder.display())])
            .chain(defines.iter().cloned());
        let options = options.map(CString::new).collect::<Result<Vec<_>, _>>()?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();

        // SAFETY: the signatures are those of nvrtc.h, and every string outlives its call.
        unsafe {
            type Create = unsafe extern "C" fn(
                *mut Program,
                *const c_char,
                *const c_char,
                c_int,
                Strings,
                Strings,
            ) -> c_int;
            let create = self.nvrtc.get::<Create>("nvrtcCreateProgram")?;
            let compile =
                self.nvrtc.get::<unsafe extern "C" fn(Program, c_int, Strings) -> c_int>(
                    "nvrtcCompileProgram",
                )?;
            let destroy = self
                .nvrtc
                .get::<unsafe extern "C" fn(*mut Program) -> c_int>("nvrtcDestroyProgram")?;
            let mut program = null_mut();
            ensure!(
                create(&mut program, source.as_ptr(), name.as_ptr(), 0, null(), null()) == 0,
                "NVRTC did not start"
            );
            let status = compile(program, pointers.len() as c_int, pointers.as_ptr());
            let (log, ptx) =
                (self.text(program, "nvrtcGetProgramLog")?, self.text(program, "nvrtcGetPTX")?);
            destroy(&mut program);
            ensure!(
                status == 0 && log.trim().is_empty(),
                "{file} does not compile cleanly:\n{log}"
            );
            Ok(ptx)
        }
    }

    /// # Safety
    /// `program` is live, and `getter` is one of NVRTC's functions that fill a string.
    unsafe fn text(&self, program: Program, getter: &str) -> Result<String> {
        // SAFETY: each such function has a twin that gives the string's size, with its NUL.
        unsafe {
            let size_of = self.nvrtc.get::<unsafe extern "C" fn(Program, *mut usize) -> c_int>(
                format!("{getter}Size"),
            )?;
            let fill = self.nvrtc.get::<unsafe extern "C" fn(Program, *mut u8) -> c_int>(getter)?;
            let mut size = 0;
            size_of(program, &mut size);
            let mut bytes = vec![0; size + 1];
            fill(program, bytes.as_mut_ptr());
            Ok(CStr::from_bytes_until_nul(&bytes)?.to_string_lossy().into_owned())
        }
    }
}
