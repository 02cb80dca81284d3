//! Asks the system which cores this rank may use.

use crate::protocol::control::Cores;
use crate::protocol::signature::hash;

/// The lesser of the cgroup's quota and the cores that this thread may use.
fn parallelism() -> u32 {
    std::thread::available_parallelism().map_or(1, |count| count.get() as u32)
}

#[cfg(target_os = "linux")]
pub(super) fn own_cores() -> Cores {
    use rustix::thread::{CpuSet, sched_getaffinity};

    let (mut allowed, affinity) = (Vec::new(), sched_getaffinity(None).unwrap_or_default());
    for core in (0..CpuSet::MAX_CPU.min(64 * Cores::MAX_WORDS)).filter(|&it| affinity.is_set(it)) {
        allowed.resize(core / 64 + 1, 0);
        allowed[core / 64] |= 1 << (core % 64);
    }
    let read = |path| std::fs::read(path).unwrap_or_default();
    let membership = read("/proc/self/cgroup");
    let limit =
        super::cgroup::quota(&String::from_utf8_lossy(&membership), "/sys/fs/cgroup".as_ref());
    let quota = if allowed.is_empty() { parallelism() } else { limit.unwrap_or(u32::MAX) };
    // Within a container, its own cgroup is the root.
    let namespace = std::fs::read_link("/proc/self/ns/cgroup").unwrap_or_default();
    let cgroup = [&membership, namespace.as_os_str().as_encoded_bytes()].concat();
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
