//! Knows which process is running, and notes what ends a run early: a panic, or something that cannot be
//! simulated.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use super::name_node;
use crate::runtime::Panic;
use crate::{Error, ErrorKind};

const NO_SYSTEM: &str = "needs an actix `System` or `Arbiter`, whose threads are not simulated";

/// What tokio and actix say when a program asks for something that the simulator does not give it, and
/// what the program has then done.
const SYMPTOMS: [(&str, &str); 4] = [
    ("A Tokio 1.x context was found, but IO is disabled", "uses a real socket, pipe or signal"),
    ("Cannot start a runtime from within a runtime", "starts a runtime of its own"),
    ("System is not running", NO_SYSTEM),
    ("Arbiter is not running", NO_SYSTEM),
];

thread_local! {
    /// The process whose code is running. It is `None` on a thread that is not simulating.
    pub(super) static RUNNING: Cell<Option<usize>> = const { Cell::new(None) };
    /// The virtual time. A log line or a panic may come while the world is locked, so it has a copy here.
    pub(super) static NOW: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    /// The halt that this thread has last raised as a panic.
    static RAISED: RefCell<Option<Halt>> = const { RefCell::new(None) };
    static HALT: RefCell<Option<Halt>> = const { RefCell::new(None) };
}

/// Why a run has ended early, and in which process.
#[derive(Clone, Debug)]
pub(super) struct Halt {
    pub node: usize,
    pub time: Duration,
    pub cause: Cause,
}

#[derive(Clone, Debug)]
pub(super) enum Cause {
    Panic(Panic),
    /// What the process has done, as in `calls tokio::spawn`.
    Unsupported(String),
}

impl Halt {
    /// Hands the halt to the caller of a run, by a panic or as an error.
    #[track_caller]
    pub fn raise(&self, seed: u64) -> Error {
        let (time, name) = (self.time, name_node(self.node));
        let subject = format!("seed {seed}, virtual time {time:?}: {name}");
        match &self.cause {
            Cause::Panic(panic) => {
                RAISED.set(Some(self.clone()));
                panic!("{subject} {panic}")
            }
            Cause::Unsupported(deed) => {
                Error::new(ErrorKind::Unsupported, format!("{subject} {deed}"))
            }
        }
    }
}

/// The program's own panic, if `caught` only repeats it with the seed, time and rank. Otherwise `caught`.
pub(super) fn original_of(caught: Panic) -> Panic {
    match RAISED.take().map(|halt| halt.cause) {
        Some(Cause::Panic(panic)) if caught.message.ends_with(&panic.to_string()) => panic,
        _ => caught,
    }
}

/// Only the first cause counts, since later causes usually follow from it.
fn note(cause: Cause) {
    if let Some(node) = RUNNING.get() {
        HALT.with_borrow_mut(|halt| _ = halt.get_or_insert(Halt { node, time: NOW.get(), cause }));
    }
}

pub(super) fn note_panic(panic: Panic) {
    match SYMPTOMS.iter().find(|(text, _)| panic.message.starts_with(text)) {
        Some((_, deed)) => drop(refuse(deed)),
        None => note(Cause::Panic(panic)),
    }
}

/// Ends the run once the running task yields. `deed` continues a sentence whose subject is the process.
pub(super) fn refuse(deed: &str) -> Error {
    note(Cause::Unsupported(deed.to_owned()));
    Error::new(ErrorKind::Unsupported, format!("this simulated process {deed}"))
}

/// As [`refuse`], where no error can be returned and the caller must not go on.
pub(super) fn refuse_and_unwind(deed: &str) -> ! {
    std::panic::resume_unwind(Box::new(refuse(deed)))
}

pub(super) fn is_halted() -> bool {
    HALT.with_borrow(Option::is_some)
}

pub(super) fn take() -> Option<Halt> {
    HALT.take()
}

/// Marks this thread as simulating until it is dropped.
pub(super) struct Simulating(());

impl Simulating {
    pub fn begin() -> Self {
        crate::runtime::note_panics();
        RUNNING.set(Some(0));
        NOW.set(Duration::ZERO);
        Self(())
    }
}

impl Drop for Simulating {
    fn drop(&mut self) {
        RUNNING.set(None);
        HALT.set(None);
    }
}
