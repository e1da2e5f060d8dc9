//! llama.cpp's pinned source, cut down to travel with gpu-check.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{root, target_dir};

/// What its library needs to build for the CPU and CUDA, besides the files directly in `ggml/src`.
const PARTS: [&str; 12] = [
    "CMakeLists.txt",
    "LICENSE",
    "cmake",
    "include",
    "licenses",
    "src",
    "vendor",
    "ggml/CMakeLists.txt",
    "ggml/cmake",
    "ggml/include",
    "ggml/src/ggml-cpu",
    "ggml/src/ggml-cuda",
];

/// Returns the folder of the whole source.
pub(crate) fn fetch(sh: &Shell) -> Result<PathBuf> {
    let folder = target_dir(sh)?.join("llama-cpp");
    let script = root().join("third_party/fetch-llama-cpp.sh");
    cmd!(sh, "{script} {folder}").run()?;
    Ok(folder.join("source"))
}

pub(crate) fn pack(sh: &Shell, archive: &Path) -> Result<()> {
    let source = fetch(sh)?;
    let loose = sh.read_dir(source.join("ggml/src"))?.into_iter().filter(|path| path.is_file());
    let mut builder = tar::Builder::new(zstd::Encoder::new(File::create(archive)?, 9)?);
    for path in PARTS.iter().map(|part| source.join(part)).chain(loose) {
        let name = Path::new("llama.cpp").join(path.strip_prefix(&source)?);
        if path.is_dir() {
            builder.append_dir_all(name, &path)?;
        } else {
            builder.append_path_with_name(&path, name)?;
        }
    }
    builder.into_inner()?.finish()?;
    Ok(())
}
