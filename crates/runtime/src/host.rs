//! The host's memory.

use blockdraft_cpu::DryCpu;
use blockdraft_decode::{Devices, Overhead, Placed, Rehearsal, Setup};
use blockdraft_models::Site;

use crate::{MemoryPlan, Result};

pub(crate) fn plan(setup: &Setup<'_>, budget: usize) -> Result<MemoryPlan> {
    let rehearsal = Rehearsal::new(setup, || Ok(DryCpu::default()))?;
    rehearsal.plan(overhead(), budget)
}

/// See [`Devices::place`].
pub(crate) fn place(setup: &Setup<'_>, host: usize, tokens: usize) -> Result<Option<Placed>> {
    let (home, overheads) = (&|| Ok(DryCpu::default()), [overhead(); 2]);
    Devices { cards: &[], host, overheads, home, host_site: &dry_site }.place(setup, tokens, true)
}

pub(crate) fn dry_site() -> Site {
    Site::new(DryCpu::default())
}

pub(crate) fn overhead() -> Overhead {
    Overhead { name: "program", bytes: resident_bytes() }
}

fn resident_bytes() -> usize {
    let mut system = sysinfo::System::new();
    let own = sysinfo::get_current_pid().ok();
    let only_memory = sysinfo::ProcessRefreshKind::nothing().with_memory();
    system.refresh_processes_specifics(
        sysinfo::ProcessesToUpdate::Some(own.as_slice()),
        false,
        only_memory,
    );
    own.and_then(|pid| system.process(pid)).map_or(0, |process| process.memory() as usize)
}

/// The memory that this process could have in all, without swapping.
pub(crate) fn budget() -> usize {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    // A control group's use counts files that it could drop, so only its limit is taken.
    let limit = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
    match system.available_memory() {
        0 => usize::MAX,
        available => (available + resident_bytes() as u64).min(limit) as usize,
    }
}
