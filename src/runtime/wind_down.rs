//! Runs the waits that must finish before the process exits, without blocking an async worker for long.
//!
//! Leaving a group is such a wait. A process that exited before its goodbye had been sent would look dead
//! to the other ranks.
#![allow(unsafe_code)]

use std::sync::{Arc, Once, mpsc};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;

use super::block_on::simulated_wait;

/// How long an async worker waits. A healthy coordinator answers within this time, so the goodbye
/// normally comes before whatever the program does next.
pub(crate) const WORKER_TIMEOUT: Duration = Duration::from_millis(100);

/// The threads that may still be waiting. Each comes with the id of the process that started it,
/// since a forked child has none of these threads.
static UNFINISHED: Mutex<Vec<(u32, JoinHandle<()>)>> = Mutex::new(Vec::new());

/// Runs `wait` and blocks until it is done. Inside a tokio runtime, `wait` runs on another thread,
/// and the caller blocks for at most [`WORKER_TIMEOUT`]. The process joins that thread when it
/// exits.
pub(crate) fn wind_down(wait: impl FnOnce() + Send + 'static) {
    if tokio::runtime::Handle::try_current().is_err() || simulated_wait().is_some() {
        return wait();
    }
    static AT_EXIT: Once = Once::new();
    AT_EXIT.call_once(|| at_exit(join_unfinished));

    let (running, ended) = mpsc::channel::<()>();
    let thread = spawn_or_run(move || {
        let _running = running;
        wait();
    });
    let mut unfinished = UNFINISHED.lock();
    unfinished.retain(|(_, thread)| !thread.is_finished());
    unfinished.extend(thread.map(|thread| (std::process::id(), thread)));
    drop(unfinished);
    let _ = ended.recv_timeout(WORKER_TIMEOUT);
}

/// Runs `work` on a new thread, or on this thread if the system cannot start another.
pub fn spawn_or_run(work: impl FnOnce() + Send + 'static) -> Option<JoinHandle<()>> {
    let work = Arc::new(Mutex::new(Some(work)));
    let run = move || work.lock().take().map_or((), |work| work());
    Builder::new().name("allhands-leave".to_owned()).spawn(run.clone()).map_err(|_| run()).ok()
}

pub(super) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the function takes no argument, cannot unwind, and lives as long as this library.
    unsafe { libc::atexit(handler) };
}

extern "C" fn join_unfinished() {
    // The threads are joined one at a time and without holding the lock, since each thread may
    // start another.
    while let Some((process, thread)) = { UNFINISHED.lock().pop() } {
        match process == std::process::id() {
            true => drop(thread.join()),
            false => std::mem::forget(thread),
        }
    }
}
