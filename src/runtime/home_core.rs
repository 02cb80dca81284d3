//! Moves a thread that waits often to its rank's *home core*, without binding it there.
//!
//! With more ranks than cores, small calls are fastest if each core has the same number of ranks, and
//! neighbouring ranks share a core. The kernel does not find that placement, but leaves it alone while all
//! ranks are busy. Binding would keep it too, but would also leave a core idle when some ranks have more
//! work than others, and the rank's other threads would inherit it.

use std::cell::Cell;

/// A thread looks where it runs once in this many waits. So a thread that mostly computes is seldom moved.
const WAITS_PER_LOOK: u32 = 128;

thread_local! {
    static WAITS: Cell<u32> = const { Cell::new(0) };
}

/// Counts a wait, and now and then moves this thread to `core`.
#[inline]
pub(crate) fn note_wait(core: usize) {
    WAITS.set((WAITS.get() + 1) % WAITS_PER_LOOK);
    if WAITS.get() == 0 {
        move_to(core);
    }
}

/// Does nothing if the thread may not run on `core`.
#[cfg(target_os = "linux")]
fn move_to(core: usize) {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

    if core >= CpuSet::MAX_CPU || sched_getcpu() == core {
        return;
    }
    let allowed = sched_getaffinity(None).ok().filter(|allowed| allowed.is_set(core));
    if let Some(allowed) = allowed.filter(|_| !super::time_slice::may_be_filtered()) {
        let mut only = CpuSet::new();
        only.set(core);
        let _ = sched_setaffinity(None, &only).and_then(|()| sched_setaffinity(None, &allowed));
    }
}

#[cfg(not(target_os = "linux"))]
fn move_to(_: usize) {}

#[cfg(all(test, target_os = "linux"))]
#[test]
fn a_thread_that_waits_often_goes_home_and_stays_unbound() {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu};

    let allowed = sched_getaffinity(None).unwrap();
    for core in (0..CpuSet::MAX_CPU).filter(|&it| allowed.is_set(it)).take(2) {
        // The kernel may move the thread again at any time, so it gets many tries.
        let arrives = (0..100 * WAITS_PER_LOOK).any(|_| {
            note_wait(core);
            sched_getcpu() == core
        });
        assert!(arrives || super::time_slice::may_be_filtered());
        assert!(sched_getaffinity(None).unwrap() == allowed);
    }
}
