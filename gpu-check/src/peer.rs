//! llama.cpp, built on this machine and timed on the same files.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use blockdraft_cpu::Cpu;
use blockdraft_runtime::KvFormat;

const SOURCES: [(&str, &str); 2] = [
    ("CMakeLists.txt", include_str!("../peer/CMakeLists.txt")),
    ("time_passes.cpp", include_str!("../peer/time_passes.cpp")),
];
const PROGRAM: &str = "time-passes";
/// The lines of a failed command's output that an error shows.
const SHOWN_LINES: usize = 30;

/// Passes of one size, one after the other, from a depth.
#[derive(Clone, Copy)]
pub(crate) struct Passes {
    pub(crate) depth: usize,
    pub(crate) rows: usize,
    pub(crate) is_prompt: bool,
    pub(crate) count: usize,
}

/// What llama.cpp leaves to the host.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Offload {
    /// The layers on the card, unless that is all.
    pub(crate) card_layers: Option<usize>,
    /// The layers whose experts, or whose dense feed-forward, the host has.
    pub(crate) feed_forwards: usize,
}

impl std::fmt::Display for Offload {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.card_layers {
            Some(layers) => write!(f, "-ngl {layers}"),
            None => write!(f, "--n-cpu-moe or --n-cpu-ffn {}", self.feed_forwards),
        }
    }
}

/// The program of gpu-check/peer.
pub(crate) struct Peer(PathBuf);

fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let [printed, errors] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    let lines = Vec::from_iter(printed.lines().chain(errors.lines()));
    let end = &lines[lines.len().saturating_sub(SHOWN_LINES)..];
    ensure!(output.status.success(), "{command:?} failed:\n{}", end.join("\n"));
    Ok(printed.into_owned())
}

impl Peer {
    /// `path` is the archive of its source, beside which the program is built, or that program.
    pub(crate) fn prepare(path: &Path, with_cuda: bool) -> Result<Peer> {
        let path =
            path.canonicalize().with_context(|| format!("cannot find {}", path.display()))?;
        if path.extension().is_none_or(|extension| extension != "zst") {
            return Ok(Peer(path));
        }
        let folder = tempfile::tempdir()?;
        let (source, build) = (folder.path(), folder.path().join("build"));
        let mut archive = tar::Archive::new(zstd::Decoder::new(File::open(&path)?)?);
        // CMake loops on times from a machine whose clock is ahead.
        archive.set_preserve_mtime(false);
        archive.unpack(source).with_context(|| format!("cannot unpack {}", path.display()))?;
        SOURCES.iter().try_for_each(|(name, text)| fs::write(source.join(name), text))?;

        let settings = ["-DCMAKE_BUILD_TYPE=Release", &format!("-DGGML_CUDA={with_cuda}")];
        output_of(
            Command::new("cmake").arg("-S").arg(source).arg("-B").arg(&build).args(settings),
        )?;
        let jobs = std::thread::available_parallelism()?.to_string();
        output_of(Command::new("cmake").arg("--build").arg(&build).args(["--parallel", &jobs]))?;
        let program = path.with_file_name(PROGRAM);
        fs::copy(build.join(PROGRAM), &program)
            .with_context(|| format!("cannot write {}", program.display()))?;
        Ok(Peer(program))
    }

    /// The seconds of each pass of each group. The groups go deeper and deeper. The context has room for
    /// `least_context` tokens at least.
    pub(crate) fn time(
        &self,
        model: &Path,
        (kv, least_context, offload): (KvFormat, usize, Offload),
        groups: &[Passes],
    ) -> Result<Vec<Vec<f64>>> {
        let context =
            groups.iter().fold(0, |end, group| group.depth.max(end) + group.rows * group.count);
        let context = context.max(least_context);
        let chunk = groups.iter().map(|group| group.rows).max().unwrap_or(1);
        let mut command = Command::new(&self.0);
        command
            .arg(model)
            .arg(kv.to_string())
            .args([context, chunk, Cpu::default_threads()].map(|n| n.to_string()));
        command.arg(offload.card_layers.map_or("-1".to_owned(), |layers| layers.to_string()));
        command.arg(offload.feed_forwards.to_string());
        for &Passes { depth, rows, is_prompt, count } in groups {
            command.args([depth, rows].map(|n| n.to_string()));
            command.arg(if is_prompt { "last" } else { "all" }).arg(count.to_string());
        }
        let printed = output_of(&mut command)?;
        let lines = printed.lines().map(|line| line.split_whitespace().map(str::parse).collect());
        let seconds: Vec<Vec<f64>> = lines.collect::<Result<_, _>>()?;
        let counts = groups.iter().map(|group| group.count);
        ensure!(seconds.iter().map(Vec::len).eq(counts), "{PROGRAM} printed:\n{printed}");
        Ok(seconds)
    }
}
