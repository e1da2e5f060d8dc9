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
    Overhead { name: "program", bytes: look().1 }
}

/// The memory that this process could have in all, without swapping.
pub(crate) fn budget() -> usize {
    look().0
}

/// That, and what it has now.
fn look() -> (usize, usize) {
    let (mut system, own) = (sysinfo::System::new(), sysinfo::get_current_pid().ok());
    let only_memory = sysinfo::ProcessRefreshKind::nothing().with_memory();
    system.refresh_memory();
    system.refresh_processes_specifics(
        sysinfo::ProcessesToUpdate::Some(own.as_slice()),
        false,
        only_memory,
    );
    let process = own.and_then(|pid| system.process(pid));
    let resident = process.map_or(0, sysinfo::Process::memory);
    // A control group's use counts files that it could drop, so only its limit is taken.
    let groups = [process.and_then(sysinfo::Process::cgroup_limits), system.cgroup_limits()];
    let limits = groups.into_iter().flatten().map(|group| group.total_memory);
    let free = Some(system.available_memory()).filter(|&bytes| bytes > 0);
    let budget = limits.chain(free.map(|bytes| bytes + resident)).min();
    (budget.map_or(usize::MAX, |bytes| bytes as usize), resident as usize)
}
