//! `cargo xtask dist`: an archive of the program for each target that can be built here.

use std::path::Path;

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::GzEncoder;
use xshell::{Shell, cmd};

use crate::cross::{ARM_LINUX, WINDOWS};
use crate::{build, root, sha256, target_dir};

const DOCUMENTS: [&str; 4] = ["README.md", "CHANGELOG.md", "LICENSE-APACHE", "LICENSE-MIT"];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Build only for this machine.
    #[arg(long)]
    host_only: bool,
}

pub(crate) fn run(sh: &Shell, args: &Args) -> Result<()> {
    let (host, folder) =
        (cmd!(sh, "rustc --print host-tuple").read()?, target_dir(sh)?.join("dist"));
    let mut programs = vec![(&*host, build(sh)?)];
    for target in
        [ARM_LINUX, WINDOWS].into_iter().filter(|own| !args.host_only && own.triple != host)
    {
        match target.find_compiler(sh) {
            Ok(()) => programs.push((target.triple, target.build(sh)?)),
            Err(missing) => eprintln!("skipped: {missing}"),
        }
    }
    for (triple, program) in programs {
        // `cargo binstall` looks for this name, and for the program in a folder of the same.
        let stem = format!("blockdraft-cli-{triple}-v{}", env!("CARGO_PKG_VERSION"));
        let (name, archive) = (format!("{stem}.tar.gz"), pack(&stem, &program)?);
        sh.write_file(
            folder.join(format!("{name}.sha256")),
            format!("{}  {name}\n", sha256(&archive)),
        )?;
        sh.write_file(folder.join(&name), archive)?;
        println!("{}", folder.join(name).display());
    }
    Ok(())
}

fn pack(folder: &str, program: &Path) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    // No owner or time of the machine that built it.
    archive.mode(tar::HeaderMode::Deterministic);
    for path in DOCUMENTS.map(|name| root().join(name)).into_iter().chain([program.to_owned()]) {
        let name = path.file_name().context("a file has a name")?;
        archive.append_path_with_name(&path, Path::new(folder).join(name))?;
    }
    Ok(archive.into_inner()?.finish()?)
}
