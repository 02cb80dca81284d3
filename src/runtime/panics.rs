//! Remembers the message of this thread's panic. A handle that is dropped in a panic sends that message
//! to the other ranks, but Rust gives it only to a panic hook.

use std::cell::RefCell;
use std::sync::Once;

use crate::error::panic_text;

thread_local! {
    static LAST_PANIC: RefCell<Option<String>> = const { RefCell::new(None) };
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
        std::panic::set_hook(Box::new(move |panic| {
            let place = panic.location().map_or(String::new(), |place| format!(" at {place}"));
            let text = format!("it panicked{place}: {}", panic_text(panic.payload()));
            let _ = LAST_PANIC.try_with(|last| last.replace(Some(text)));
            earlier(panic);
        }));
    });
}

/// As in `it panicked at main.rs:4:9: no data`, if this thread is panicking.
pub(crate) fn present_panic() -> Option<String> {
    let noted = || LAST_PANIC.try_with(|last| last.borrow().clone()).ok().flatten();
    std::thread::panicking().then(|| noted().unwrap_or_else(|| "it panicked".to_owned()))
}
