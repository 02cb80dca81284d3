//! Lets a test see that it has reached the code beyond a threshold. `docs/testing.md` lists all the
//! thresholds.

use std::collections::BTreeSet;
use std::fmt::Display;

use parking_lot::Mutex;
use tracing::{Level, enabled, trace};

const TARGET: &str = "allhands::thresholds";

/// Returns `is_crossed`. A debug build also logs the threshold's name, the first time that this process
/// crosses it. In a release build this costs nothing.
#[inline(always)]
pub(crate) fn crossed(name: impl Display, is_crossed: bool) -> bool {
    if cfg!(debug_assertions) && is_crossed && enabled!(target: TARGET, Level::TRACE) {
        log_once(name.to_string());
    }
    is_crossed
}

#[cold]
fn log_once(name: String) {
    static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if LOGGED.lock().insert(name.clone()) {
        trace!(target: TARGET, "crossed `{name}`");
    }
}
