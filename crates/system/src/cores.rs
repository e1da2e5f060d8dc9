//! How many threads to compute with.

/// The physical cores that this process may use. On ARM that leaves out the efficiency cores, since every
/// fork would wait for the last task that one of them took.
pub fn performance_cores() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    let fast = if cfg!(target_arch = "aarch64") { fast_cores() } else { None };
    allowed.min(fast.filter(|&cores| cores > 0).unwrap_or_else(num_cpus::get_physical))
}

#[cfg(target_os = "linux")]
fn fast_cores() -> Option<usize> {
    use rustix::thread::{CpuSet, sched_getaffinity};
    let allowed = sched_getaffinity(None).ok()?;
    let capacities = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).map(|cpu| {
        let path = format!("/sys/devices/system/cpu/cpu{cpu}/cpu_capacity");
        std::fs::read_to_string(path).ok()?.trim().parse().ok()
    });
    Some(count_fast(&capacities.collect::<Option<Vec<_>>>()?))
}

/// Linux rates each core out of 1,024. Those of one kind differ a little, by their clocks and caches.
#[cfg(target_os = "linux")]
fn count_fast(capacities: &[usize]) -> usize {
    let best = capacities.iter().copied().max().unwrap_or(0);
    capacities.iter().filter(|&&own| 4 * own > 3 * best).count()
}

/// Level 0 is the fastest kind, and a chip may have a second kind that is not for efficiency.
#[cfg(target_os = "macos")]
fn fast_cores() -> Option<usize> {
    let read = |level: usize, key: &str| {
        let name = std::ffi::CString::new(format!("hw.perflevel{level}.{key}")).ok()?;
        let (mut value, mut len) = ([0u8; 64], 64);
        // SAFETY: the name ends in a NUL, the call writes at most `len` bytes, and it sets nothing.
        let status = unsafe {
            libc::sysctlbyname(
                name.as_ptr(),
                value.as_mut_ptr().cast(),
                &mut len,
                std::ptr::null_mut(),
                0,
            )
        };
        (status == 0).then_some(value)
    };
    let is_fast =
        |&level: &usize| read(level, "name").is_some_and(|name| !name.starts_with(b"Efficiency"));
    let cores =
        |level| Some(u32::from_ne_bytes(*read(level, "physicalcpu")?.first_chunk()?) as usize);
    (0..).take_while(is_fast).map(cores).sum()
}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
fn fast_cores() -> Option<usize> {
    None
}

#[cfg(all(test, target_os = "linux"))]
#[test]
fn efficiency_cores_are_left_out() {
    assert_eq!(count_fast(&[[718; 5], [997; 5], [731; 5], [1024; 5]].concat()), 10);
    assert_eq!(count_fast(&[414, 414, 414, 414, 870, 870, 870, 1024]), 4);
    assert_eq!(count_fast(&[1024; 64]), 64);
    assert_eq!(count_fast(&[414; 4]), 4, "a process that is confined to them uses them");
}
