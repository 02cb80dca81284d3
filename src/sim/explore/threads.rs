//! Runs trials on threads of their own.

use std::ops::Range;
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

/// The usual stack of a main thread. A program's whole future may lie on the stack.
const STACK_BYTES: usize = 8 << 20;

/// Runs `work` on `count` new threads, and returns the result of each.
pub(super) fn on_new_threads<T: Send>(count: usize, work: impl Fn() -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let spawn = |_| thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, &work);
        let threads = Vec::from_iter((0..count).map(spawn));
        let threads = threads.into_iter().map(|it| it.expect("the system has refused a thread"));
        threads.map(|it| it.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
    })
}

/// Tries the numbers in order on all cores, and returns the lowest one at which something is found.
/// The result does not depend on the threads' timing, since all lower numbers are tried to their end.
pub(super) fn find_first<T: Send>(
    numbers: Range<u64>,
    try_one: impl Fn(u64) -> Option<T> + Sync,
) -> Option<(u64, T)> {
    let (next, end) = (AtomicU64::new(numbers.start), AtomicU64::new(numbers.end));
    let take = || {
        let after = |number| (number < end.load(Ordering::Relaxed)).then(|| number + 1);
        next.try_update(Ordering::Relaxed, Ordering::Relaxed, after).ok()
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let found = on_new_threads(numbers.take(cores).count(), || {
        let found = std::iter::from_fn(take).find_map(|number| Some((number, try_one(number)?)));
        found.inspect(|(number, _)| _ = end.fetch_min(*number, Ordering::Relaxed))
    });
    found.into_iter().flatten().min_by_key(|(number, _)| *number)
}
