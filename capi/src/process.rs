//! Sets up what the library needs in a C program's process: a log, protection from SIGPIPE, and a way to
//! notice a fork. Rust and Python programs get these from elsewhere.

use std::io::{IsTerminal, stderr};
use std::ptr::null_mut;
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

use allhands::binding::Log;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Logs warnings, or as `RUST_LOG` says. Only the first call has an effect.
pub fn log_to_stderr() {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::WARN.into());
    let log = tracing_subscriber::fmt().with_env_filter(filter.from_env_lossy()).with_target(false);
    let _ = log.with_writer(|| Log).with_ansi(stderr().is_terminal()).try_init();
}

/// Runs `start` with SIGPIPE blocked, so that the threads which it spawns have the signal blocked too.
/// Otherwise a federated party could end the process by writing to a server that has gone.
pub fn without_sigpipe<T>(start: impl FnOnce() -> T) -> T {
    // SAFETY: a set of signals is plain bits, and only this thread's mask is changed.
    unsafe {
        let (mut pipe, mut earlier) = std::mem::zeroed();
        libc::sigemptyset(&mut pipe);
        libc::sigaddset(&mut pipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &pipe, &mut earlier);
        let outcome = start();
        libc::pthread_sigmask(libc::SIG_SETMASK, &earlier, null_mut());
        outcome
    }
}

pub fn watch_for_forks() {
    extern "C" fn count_fork() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    static HOOK: Once = Once::new();
    // SAFETY: the handler only changes an atomic, which a forked child may do.
    HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) });
}

/// A number that differs between a process and its forked child. Asking the kernel for the process's id
/// instead would take a third of a small call's time.
#[inline]
pub fn forks() -> u32 {
    FORKS.load(Ordering::Relaxed)
}
