//! Binds each rank to a share of the launcher's cores.

use std::io;
use std::ops::Range;

/// Calls `spawn` while this thread is bound to the slot's cores, so that the child inherits the
/// binding.
#[cfg(target_os = "linux")]
pub fn on_share<T>(
    slot: usize,
    slots: usize,
    spawn: impl FnOnce() -> io::Result<T>,
) -> io::Result<T> {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    // Linux may number a core's hardware threads far apart, and two sockets' cores in turn.
    static BY_PLACE: std::sync::LazyLock<Vec<usize>> = std::sync::LazyLock::new(|| {
        let mut cores = Vec::from_iter(0..CpuSet::MAX_CPU);
        cores.sort_by_cached_key(|core| {
            ["physical_package_id", "core_id"].map(|name| {
                let path = format!("/sys/devices/system/cpu/cpu{core}/topology/{name}");
                std::fs::read_to_string(path).ok()?.trim().parse::<i64>().ok()
            })
        });
        cores
    });

    let (allowed, mut own) = (sched_getaffinity(None)?, CpuSet::new());
    let cores = Vec::from_iter(BY_PLACE.iter().copied().filter(|&core| allowed.is_set(core)));
    cores[share(slot, slots, cores.len())].iter().for_each(|&core| own.set(core));
    sched_setaffinity(None, &own)?;
    let child = spawn();
    sched_setaffinity(None, &allowed)?;
    child
}

#[cfg(not(target_os = "linux"))]
pub fn on_share<T>(_: usize, _: usize, _: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    Err(io::Error::other("--bind needs Linux"))
}

/// The indices of a slot's cores. If there are fewer cores than slots, neighbouring slots share a
/// core.
#[cfg_attr(not(any(target_os = "linux", test)), expect(dead_code))]
fn share(slot: usize, slots: usize, cores: usize) -> Range<usize> {
    let start = slot * cores / slots;
    start..((slot + 1) * cores / slots).max(start + 1)
}

#[cfg(test)]
#[test]
fn shares_are_even_and_use_every_core() {
    let shares = |slots, cores| Vec::from_iter((0..slots).map(|slot| share(slot, slots, cores)));
    assert_eq!(shares(2, 8), [0..4, 4..8]);
    assert_eq!(shares(3, 8), [0..2, 2..5, 5..8]);
    assert_eq!(shares(4, 2), [0..1, 0..1, 1..2, 1..2]);
    assert_eq!(shares(5, 3), [0..1, 0..1, 1..2, 1..2, 2..3]);
}
