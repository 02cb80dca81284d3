//! Progress on standard error: one line that is redrawn in a terminal, and a few lines in a log.

use std::io::{IsTerminal, Write, stderr};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use allhands::table::Progress;

const TERMINAL_PERIOD: Duration = Duration::from_millis(200);
const LOG_PERIOD: Duration = Duration::from_secs(2);
const BAR_CELLS: usize = 30;
const ERASE_LINE: &str = "\r\x1b[K";

/// Shows `progress` until `work` returns. Quick work shows nothing.
pub fn show_during<T>(progress: &Progress, work: impl FnOnce() -> T) -> T {
    let (running, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            let in_terminal = stderr().is_terminal();
            let period = if in_terminal { TERMINAL_PERIOD } else { LOG_PERIOD };
            let mut logged_tenths = None;
            // Work goes on even if nobody can be told of it.
            let show = |text: &str| drop(stderr().write_all(text.as_bytes()));
            while ended.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
                let percent = (100.0 * progress.fraction()) as usize;
                if in_terminal {
                    let bar = "=".repeat(percent * BAR_CELLS / 100);
                    show(&format!("{ERASE_LINE}reading [{bar:BAR_CELLS$}] {percent}%"));
                } else if logged_tenths.replace(percent / 10) != Some(percent / 10) {
                    show(&format!("reading: {percent}%\n"));
                }
            }
            if in_terminal {
                show(ERASE_LINE);
            }
        });
        let _until_the_end = running;
        work()
    })
}
