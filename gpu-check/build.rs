//! Packs the fixtures for embedding. Each model is there in two formats, so with a long window they
//! take half the room.

use std::fs::File;

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=../testkit/fixtures");
    let path = std::path::Path::new(&std::env::var("OUT_DIR").unwrap()).join("fixtures.tar.zst");
    let mut compressor = zstd::Encoder::new(File::create(path)?, 9)?;
    compressor.window_log(25)?;
    compressor.long_distance_matching(true)?;
    let mut archive = tar::Builder::new(compressor);
    archive.append_dir_all(".", "../testkit/fixtures")?;
    archive.into_inner()?.finish().map(drop)
}
