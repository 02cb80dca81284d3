//! Remembers this thread's panics, since Rust tells only a panic hook what they say and where they happen.
//!
//! A handle that is dropped in a panic sends the message to the other ranks. The simulator looks for panics
//! that tokio has caught.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::sync::Once;

use crate::error::panic_text;

/// What a panic said, and where it happened.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Panic {
    pub message: String,
    /// As in `main.rs:4:9`. It is unknown if the program has replaced our hook.
    pub location: Option<String>,
}

thread_local! {
    static LAST: RefCell<Option<Panic>> = const { RefCell::new(None) };
    /// The first panic since [`first_panic_in`] last began.
    static FIRST: RefCell<Option<Panic>> = const { RefCell::new(None) };
    static IS_QUIET: Cell<bool> = const { Cell::new(false) };
}

/// Adds a hook that notes each panic, and then calls the hook that was there.
pub(crate) fn note_panics() {
    static HOOK: Once = Once::new();
    // The hook cannot be changed during a panic.
    if std::thread::panicking() {
        return;
    }
    HOOK.call_once(|| {
        let earlier = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |info| {
            let message = panic_text(info.payload()).to_owned();
            let panic = Panic { message, location: info.location().map(ToString::to_string) };
            let _ = FIRST.try_with(|first| _ = first.borrow_mut().get_or_insert(panic.clone()));
            let aborts = panic.message == "panic in a destructor during cleanup";
            let previous = LAST.try_with(|last| last.replace(Some(panic)));
            if !IS_QUIET.get() {
                return earlier(info);
            }
            // Nobody will catch this panic, so nothing else would show what has happened.
            if aborts {
                previous.into_iter().flatten().for_each(|panic| eprintln!("a destructor {panic}"));
                earlier(info);
            }
        }));
    });
}

fn last_panic() -> Option<Panic> {
    LAST.try_with(|last| last.borrow().clone()).ok()?
}

/// As in `it panicked at main.rs:4:9: no data`, if this thread is panicking.
pub(crate) fn present_panic() -> Option<String> {
    let describe = |panic: Panic| format!("it {panic}");
    std::thread::panicking().then(|| last_panic().map_or("it panicked".to_owned(), describe))
}

#[cfg(feature = "sim")]
impl Panic {
    /// Describes a panic that this thread has just caught.
    pub fn caught(payload: &(dyn std::any::Any + Send)) -> Self {
        let message = panic_text(payload).to_owned();
        last_panic().filter(|it| it.message == message).unwrap_or(Self { message, location: None })
    }
}

/// Runs `work`, and catches its panic. No panic of this thread is printed meanwhile.
#[cfg(feature = "sim")]
pub(crate) fn catch_quietly<T>(work: impl FnOnce() -> T) -> Result<T, Panic> {
    note_panics();
    let (was_quiet, earlier) = (IS_QUIET.replace(true), LAST.take());
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    let outcome = outcome.map_err(|payload| Panic::caught(&*payload));
    IS_QUIET.set(was_quiet);
    LAST.set(earlier);
    outcome
}

/// Runs `work`, and returns the first of the panics that it has caught itself.
#[cfg(feature = "sim")]
pub(crate) fn first_panic_in(work: impl FnOnce()) -> Option<Panic> {
    FIRST.set(None);
    work();
    FIRST.take()
}

/// As in `panicked at main.rs:4:9: no data`.
impl fmt::Display for Panic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.location {
            Some(location) => write!(f, "panicked at {location}: {}", self.message),
            None => write!(f, "panicked: {}", self.message),
        }
    }
}
