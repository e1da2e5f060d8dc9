//! Packs the fixtures for embedding, less those that the conformance suite can do without.

use std::fs::File;
use std::io::{Result, Write};
use std::path::Path;

/// As in the `exclude` of conformance/Cargo.toml.
const LEFT_OUT: [&str; 7] =
    ["ministral", "qwen3moe", "smollm3", "qwen35vision", "qwen4", "qwen4exp", "quant"];

fn append(archive: &mut tar::Builder<Vec<u8>>, root: &Path, folder: &Path) -> Result<()> {
    for entry in std::fs::read_dir(root.join(folder))? {
        let name = folder.join(entry?.file_name());
        let (path, is_twin) = (root.join(&name), name.extension().is_some_and(|own| own == "gguf"));
        if !is_twin && !LEFT_OUT.iter().any(|own| name == Path::new(own)) {
            archive.append_path_with_name(&path, &name)?;
            if path.is_dir() {
                append(archive, root, &name)?;
            }
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=../testkit/fixtures");
    let mut archive = tar::Builder::new(Vec::new());
    append(&mut archive, Path::new("../testkit/fixtures"), Path::new(""))?;
    let archive = archive.into_inner()?;

    let path = Path::new(&std::env::var("OUT_DIR").unwrap()).join("fixtures.zst");
    let mut compressor = zstd::Encoder::new(File::create(path)?, 9)?;
    compressor.window_log(25)?;
    compressor.long_distance_matching(true)?;
    // Even bytes go first, and then odd ones: the exponents of bf16 compress well apart from the rest.
    for first in 0..2 {
        compressor.write_all(&Vec::from_iter(archive[first..].iter().step_by(2).copied()))?;
    }
    compressor.finish().map(drop)
}
