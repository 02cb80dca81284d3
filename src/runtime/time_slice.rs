//! Asks the scheduler to run a thread soon after it wakes.
#![allow(unsafe_code)]

/// Shortens the calling thread's time slice. This suits a thread that does little at a time, and
/// that other threads wait for.
///
/// From Linux 6.12, a thread with a shorter slice may take the core from a thread with a longer
/// slice. The thread's share of the processor stays the same, so this needs no privilege. Earlier
/// kernels ignore the request.
#[cfg(target_os = "linux")]
pub(super) fn shorten() {
    const SHORTEST_NANOS: u64 = 100_000;

    if may_be_filtered() {
        return;
    }
    let has_usual_policy = |it: &libc::sched_attr| it.sched_policy == libc::SCHED_OTHER as u32;
    if let Some(present) = attributes().filter(has_usual_policy) {
        let wanted = libc::sched_attr { sched_runtime: SHORTEST_NANOS, ..present };
        // SAFETY: the kernel only reads the structure, whose size it has filled in itself.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const wanted, 0) };
    }
}

#[cfg(not(target_os = "linux"))]
pub(super) fn shorten() {}

/// Whether a seccomp filter may be watching this thread. We cannot ask what a filter allows, and
/// some filters kill the process for a change of scheduling, such as systemd's
/// `SystemCallFilter=~@resources`.
#[cfg(target_os = "linux")]
pub(super) fn may_be_filtered() -> bool {
    let Ok(status) = std::fs::read("/proc/thread-self/status") else { return true };
    let status = String::from_utf8_lossy(&status);
    status.lines().filter_map(|line| line.strip_prefix("Seccomp:")).any(|mode| mode.trim() != "0")
}

#[cfg(target_os = "linux")]
fn attributes() -> Option<libc::sched_attr> {
    // SAFETY: the structure holds only integers, and the kernel writes no more than the size given.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let size = size_of_val(&attributes);
        let status = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0);
        (status == 0).then_some(attributes)
    }
}

#[cfg(all(test, target_os = "linux"))]
#[test]
fn the_slice_is_short_and_the_priority_stays() {
    let thread = std::thread::spawn(|| {
        let nice = rustix::process::nice(3).unwrap();
        let usual = attributes().unwrap().sched_runtime;
        // An older kernel tells no slice. Most containers have a filter.
        // SAFETY: this request takes no pointer.
        let is_filtered = unsafe { libc::prctl(libc::PR_GET_SECCOMP) } > 0;
        let expected = if usual == 0 || is_filtered { usual } else { 100_000 };
        shorten();
        let libc::sched_attr { sched_runtime, sched_nice, .. } = attributes().unwrap();
        assert_eq!((sched_runtime, sched_nice), (expected, nice));
    });
    thread.join().unwrap();
}
