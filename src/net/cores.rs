//! Asks the system which cores this rank may use.

use crate::protocol::control::Cores;
use crate::protocol::signature::hash;

/// The lesser of the cgroup's quota and the cores that this thread may use.
fn parallelism() -> u32 {
    std::thread::available_parallelism().map_or(1, |count| count.get() as u32)
}

#[cfg(target_os = "linux")]
pub(super) fn own_cores() -> Cores {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    let (mut allowed, mut all) = (Vec::new(), CpuSet::new());
    let affinity = sched_getaffinity(None).unwrap_or_default();
    for core in 0..CpuSet::MAX_CPU.min(64 * Cores::MAX_WORDS) {
        all.set(core);
        if affinity.is_set(core) {
            allowed.resize(core / 64 + 1, 0);
            allowed[core / 64] |= 1 << (core % 64);
        }
    }
    // A pinned thread would see only its own cores, so one that is not asks.
    let asker = std::thread::Builder::new().spawn(move || {
        let _ = sched_setaffinity(None, &all);
        parallelism()
    });
    let quota = asker.ok().and_then(|thread| thread.join().ok()).unwrap_or_else(parallelism);
    let read = |path| std::fs::read(path).unwrap_or_default();
    // Within a container, its own cgroup is the root.
    let namespace = std::fs::read_link("/proc/self/ns/cgroup").unwrap_or_default();
    let cgroup = [&read("/proc/self/cgroup"), namespace.as_os_str().as_encoded_bytes()].concat();
    let machine = hash(&read("/proc/sys/kernel/random/boot_id"));
    Cores { machine, allowed, cgroup: hash(&cgroup), quota }
}

#[cfg(not(target_os = "linux"))]
pub(super) fn own_cores() -> Cores {
    let machine = hash(rustix::system::uname().nodename().to_bytes());
    Cores { machine, quota: parallelism(), ..Cores::default() }
}

#[cfg(all(test, target_os = "linux"))]
#[test]
fn a_pinned_thread_sees_its_one_core_and_the_whole_quota() {
    use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

    let (unpinned, core, mut one) = (parallelism(), sched_getcpu(), CpuSet::new());
    one.set(core);
    sched_setaffinity(None, &one).unwrap();
    let Cores { allowed, quota, .. } = own_cores();
    assert_eq!(allowed, [vec![0; core / 64], vec![1 << (core % 64)]].concat());
    assert!(quota >= unpinned);
}
