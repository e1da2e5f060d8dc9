//! Assembles PTX as a driver would, for every supported card.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use super::{Module, in_parallel, tools};
use crate::output_of;

#[path = "../../../crates/cuda/src/kernels/overlap.rs"]
mod overlap;

pub(super) const TARGETS: [u32; 6] = [80, 86, 89, 90, 100, 120];

#[derive(Debug, Default, PartialEq)]
struct Usage {
    registers: usize,
    static_shared: usize,
    /// A spill, or an array that did not fit in registers.
    stack: usize,
}

/// Prints what each kernel uses on each target, and fails if any touches its stack.
pub(super) fn check(sh: &Shell, modules: &[Module], targets: &[u32]) -> Result<()> {
    let (ptxas, folder) = (tools::assembler(sh)?, sh.create_temp_dir()?);
    let (folder, jobs) = (
        folder.path(),
        modules.iter().flat_map(|module| targets.iter().map(move |&sm| (module, sm))),
    );
    let reports = in_parallel(&Vec::from_iter(jobs), |&(module, sm)| {
        let (sh, file) = (Shell::new()?, folder.join(format!("{}-{sm}.ptx", module.name)));
        sh.write_file(
            &file,
            if sm >= 90 { overlap::enable(&module.ptx) } else { module.ptx.clone() },
        )?;
        let (arch, cubin) = (format!("-arch=sm_{sm}"), file.with_extension("cubin"));
        read_report(&String::from_utf8_lossy(
            &output_of(cmd!(sh, "{ptxas} -v {arch} {file} -o {cubin}"))?.stderr,
        ))
    })?;
    let mut kernels = BTreeMap::<_, Vec<_>>::new();
    for (name, usage) in reports.into_iter().flatten() {
        kernels.entry(name).or_default().push(usage);
    }

    let header: String = targets.iter().map(|sm| format!("{:>7}", format!("sm_{sm}"))).collect();
    println!("{:<20}{header}  shared memory", "registers");
    let mut spills = Vec::new();
    for (name, usages) in &kernels {
        let registers: String =
            usages.iter().map(|usage| format!("{:>7}", usage.registers)).collect();
        println!("{name:<20}{registers}  {} bytes, plus the launch's", usages[0].static_shared);
        let spilled = usages.iter().zip(targets).filter(|(usage, _)| usage.stack > 0);
        spills.extend(
            spilled.map(|(usage, sm)| format!("{name} on sm_{sm} ({} bytes)", usage.stack)),
        );
    }
    ensure!(spills.is_empty(), "these kernels spill: {}", spills.join(", "));
    Ok(())
}

fn read_report(report: &str) -> Result<Vec<(String, Usage)>> {
    let entry = |text: &str| {
        let before = |label| text.split_once(label)?.0.rsplit(' ').next()?.parse().ok();
        let usage = Usage {
            registers: before(" registers")?,
            static_shared: before(" bytes smem").unwrap_or(0),
            stack: before(" bytes stack frame")?,
        };
        Some((text.split('\'').next()?.to_owned(), usage))
    };
    let entries = report.split("Compiling entry function '").skip(1);
    entries
        .map(|text| entry(text).with_context(|| format!("cannot read ptxas's report: {text}")))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_shows_its_spill() {
        let report = "ptxas info    : Compiling entry function 'attend' for 'sm_90'\n    \
            40 bytes stack frame, 56 bytes spill stores, 44 bytes spill loads\n\
            ptxas info    : Used 255 registers, used 1 barriers, 32 bytes smem\n";
        let usage = Usage { registers: 255, static_shared: 32, stack: 40 };
        assert_eq!(read_report(report).unwrap(), [("attend".to_owned(), usage)]);
    }
}
