//! `cargo xtask bench cycles`: estimates for ARM's matmul kernels, beside llama.cpp's.
//!
//! QEMU lists the instructions that a multiplication runs, and llvm-mca plays that list on a model of a core.
//! Nothing is timed, and memory is taken to be as fast as the first cache.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::cross::{ARM_CPUS, ARM_LINUX, qemu};
use crate::{output_of, peer_source, root};

const INPUTS: usize = 2048;
/// Each program multiplies by matrices with these outputs. Their difference leaves out all that a call costs
/// once, such as rounding the inputs.
const OUTPUTS: [usize; 2] = [16, 48];
/// The function that it calls before, between and after them.
const MARK: &str = "trace_mark";
/// Each instruction set, with the compiler's name for it and the cores that it is the best one of.
const PATHS: [(&str, &str, [&str; 2]); 2] = [
    ("neon", "armv8.2-a+fp16+dotprod", ["apple-m1", "neoverse-n1"]),
    ("neon-i8mm", "armv8.6-a+fp16+dotprod+i8mm", ["apple-m2", "neoverse-v2"]),
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The ending of the names of llvm-mc and llvm-mca, which must be of LLVM 17 or later.
    #[arg(long, default_value = "-19", allow_hyphen_values = true)]
    llvm: String,
    /// The rows to multiply: 1, or multiples of 4.
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "1,8")]
    rows: Vec<usize>,
}

pub(crate) fn run(sh: &Shell, args: &Args) -> Result<()> {
    let example = ["--release", "--package", "blockdraft-quant", "--example", "traced"];
    ARM_LINUX.cargo(sh, "build")?.args(example).run()?;
    let ours = ARM_LINUX.built(sh, "examples/traced")?;
    for (isa, architecture, cores) in PATHS {
        let theirs = build_peer(sh, architecture, ours.with_file_name(format!("llama-{isa}")))?;
        println!(
            "\n| `{isa}` | Rows | Instructions | Cycles, {} |\n|---|---|---|---|---|",
            cores.join(" | ")
        );
        for format in ["Q4_K", "Q8_0", "Q4_0"] {
            for rows in &args.rows {
                let case = [*rows, INPUTS, OUTPUTS[0], OUTPUTS[1]].map(|own| own.to_string());
                let case = [&[isa.to_owned(), format.to_owned()][..], &case].concat();
                let [ours, theirs] =
                    [&ours, &theirs].map(|own| costs(sh, &args.llvm, (own, &case), cores));
                let cells = ours?.into_iter().zip(theirs?);
                let cells = cells.map(|(ours, theirs)| {
                    format!(" {ours:.0} / {theirs:.0} = {:.2} |", ours / theirs)
                });
                println!("| {format} | {rows} |{}", String::from_iter(cells));
            }
        }
    }
    Ok(())
}

fn build_peer(sh: &Shell, architecture: &str, program: PathBuf) -> Result<PathBuf> {
    let (ggml, harness) =
        (peer_source::fetch(sh)?.join("ggml"), root().join("benches/llama_traced.cpp"));
    let flags = ["-O3", "-DNDEBUG", "-std=c++17", "-ffunction-sections", "-Wl,--gc-sections"];
    let headers =
        ["include", "src", "src/ggml-cpu"].map(|own| format!("-I{}", ggml.join(own).display()));
    let kernels = ggml.join("src/ggml-cpu/arch/arm/repack.cpp");
    let build = cmd!(
        sh,
        "aarch64-linux-gnu-g++ -march={architecture} {flags...} {headers...} {kernels} {harness} -o {program}"
    );
    output_of(build).map(|_| program)
}

/// The instructions, and then each core's cycles, for 1,024 weights.
fn costs(
    sh: &Shell,
    llvm: &str,
    (program, case): (&Path, &[String]),
    cores: [&str; 2],
) -> Result<Vec<f64>> {
    let [emulator, flags @ ..] = qemu(ARM_CPUS[1]);
    let log =
        output_of(cmd!(sh, "{emulator} {flags...} -d in_asm,exec,nochain {program} {case...}"))?
            .stderr;
    let target = ["-mtriple=aarch64", "-mattr=+v8.6a,+fullfp16"];
    let mut totals = Vec::new();
    for words in traces(&String::from_utf8_lossy(&log))? {
        let bytes = String::from_iter(
            words.iter().flat_map(|word| word.to_le_bytes()).map(|own| format!("{own} ")),
        );
        let listing = cmd!(sh, "llvm-mc{llvm} -disassemble -triple=aarch64 -mattr=+all")
            .stdin(bytes)
            .read()?;
        // The model would guess at the time of a callee, whose instructions are in the list.
        let listing = listing.replace("\tbl\t", "\tb\t").replace("\tblr\t", "\tbr\t");
        let mut own = vec![words.len() as f64];
        for core in cores {
            let model = cmd!(
                sh,
                "llvm-mca{llvm} {target...} -mcpu={core} -iterations=1 -all-views=false -summary-view"
            );
            let report = String::from_utf8(output_of(model.stdin(&listing))?.stdout)?;
            let cycles = report
                .lines()
                .find_map(|line| line.strip_prefix("Total Cycles:")?.trim().parse().ok());
            own.push(cycles.with_context(|| format!("no cycles in {report}"))?);
        }
        totals.push(own);
    }
    let weights = ((OUTPUTS[1] - OUTPUTS[0]) * INPUTS) as f64;
    Ok(totals[0]
        .iter()
        .zip(&totals[1])
        .map(|(few, more)| (more - few) * 1024.0 / weights)
        .collect())
}

/// The instructions that ran between marks. The log lists each block of code once, and then names it each time
/// that it runs.
fn traces(log: &str) -> Result<Vec<Vec<u32>>> {
    let (mut blocks, mut listed) = (HashMap::new(), Vec::new());
    let mut traces: Vec<Vec<u32>> = Vec::new();
    for line in log.lines() {
        let mut words = line.split_whitespace();
        match (words.next(), words.next(), words.next()) {
            (Some(address), Some(word), _) if address.starts_with("0x") => {
                listed.push(u32::from_str_radix(word, 16)?);
            }
            (Some("Trace"), _, Some(block)) => {
                if !listed.is_empty() {
                    blocks.insert(block, std::mem::take(&mut listed));
                }
                if line.ends_with(MARK) {
                    traces.push(Vec::new());
                } else if let Some(trace) = traces.last_mut() {
                    trace.extend(
                        blocks.get(block).context("QEMU listed no code: it needs Capstone")?,
                    );
                }
            }
            _ => {}
        }
    }
    traces.pop();
    ensure!(traces.len() == OUTPUTS.len(), "the program made {} traces", traces.len());
    Ok(traces)
}

#[test]
fn a_trace_has_each_run_of_a_block() {
    let mark = "Trace 0: 0xa [0/4] trace_mark\n";
    let log = format!(
        "0x4: d65f03c0 ret\n{mark}IN: f\n0x8: 00000001 a\n0xc: 00000002 b\n\nTrace 0: 0xb [0/8] f\n{mark}{}{mark}",
        "Trace 0: 0xb [0/8] f\n".repeat(2)
    );
    assert_eq!(traces(&log).unwrap(), [vec![1, 2], vec![1, 2, 1, 2]]);
}
