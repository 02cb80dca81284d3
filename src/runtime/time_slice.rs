//! Asks the scheduler to run a thread soon after it wakes.
#![allow(unsafe_code)]

/// For a thread that does little at a time, and that others wait for.
///
/// From Linux 6.12, a thread with a shorter slice may take the core from one with a longer slice. Its
/// share of the processor stays the same, so this needs no privilege. Earlier kernels ignore it.
#[cfg(target_os = "linux")]
pub(super) fn shorten() {
    const SHORTEST_NANOS: u64 = 100_000;

    let has_usual_policy = |it: &libc::sched_attr| it.sched_policy == libc::SCHED_OTHER as u32;
    if let Some(present) = attributes().filter(has_usual_policy) {
        let wanted = libc::sched_attr { sched_runtime: SHORTEST_NANOS, ..present };
        // SAFETY: the kernel only reads the structure, whose size it has filled in itself.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const wanted, 0) };
    }
}

#[cfg(not(target_os = "linux"))]
pub(super) fn shorten() {}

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
        let tells_slices = attributes().unwrap().sched_runtime > 0;
        shorten();
        let libc::sched_attr { sched_runtime, sched_nice, .. } = attributes().unwrap();
        assert_eq!((sched_runtime, sched_nice), (if tells_slices { 100_000 } else { 0 }, nice));
    });
    thread.join().unwrap();
}
