//! Catches a test's panic, with its place in the source, and keeps the panic hook from printing it.

use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use crate::error::panic_text;

pub(super) struct Panic {
    pub message: String,
    /// The file, line and column. It is unknown if the program has since replaced the panic hook.
    pub place: Option<String>,
}

thread_local! {
    /// The panics so far, while this thread is inside [`catch`].
    static SEEN: RefCell<Option<Vec<Panic>>> = const { RefCell::new(None) };
}

/// The hook is shared by all threads, so panics outside [`catch`] go to the hook that was there before.
fn install_hook() {
    let earlier = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        let message = panic_text(info.payload()).to_owned();
        // The process is about to abort, so nothing else would show what has happened.
        let aborts = message == "panic in a destructor during cleanup";
        let place = info.location().map(ToString::to_string);
        let is_kept = SEEN.try_with(|seen| {
            let mut seen = seen.borrow_mut();
            let Some(seen) = seen.as_mut() else { return false };
            for Panic { message, place } in seen.iter().filter(|_| aborts) {
                eprintln!("panicked at {}:\n{message}", place.as_deref().unwrap_or_default());
            }
            seen.push(Panic { message, place });
            !aborts
        });
        if is_kept != Ok(true) {
            earlier(info);
        }
    }));
}

pub(super) fn catch<T>(work: impl FnOnce() -> T) -> Result<T, Panic> {
    static HOOK: Once = Once::new();
    HOOK.call_once(install_hook);
    let outer = SEEN.replace(Some(Vec::new()));
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    let seen = SEEN.replace(outer).unwrap_or_default();
    outcome.map_err(|payload| {
        // The simulator raises a rank's panic again with more words, and the first place is the one that matters.
        let text = panic_text(&*payload);
        let cause = seen.into_iter().find(|panic| text.contains(&panic.message));
        cause.unwrap_or_else(|| Panic { message: text.to_owned(), place: None })
    })
}
