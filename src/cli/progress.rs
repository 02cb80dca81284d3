//! Progress on standard error: one line that is redrawn in a terminal, and a few lines in a log.

use std::io::{IsTerminal, Write, stderr};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

const TERMINAL_PERIOD: Duration = Duration::from_millis(200);
const LOG_PERIOD: Duration = Duration::from_secs(2);
const BAR_CELLS: usize = 30;
const ERASE_LINE: &str = "\r\x1b[K";

/// Shows the `fraction` that is done, or if that is not known the time taken, until `work` returns.
/// Quick work shows nothing.
pub fn show_during<T>(
    label: &str,
    fraction: impl Fn() -> Option<f64> + Send,
    work: impl FnOnce() -> T,
) -> T {
    let (running, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            let in_terminal = stderr().is_terminal();
            let period = if in_terminal { TERMINAL_PERIOD } else { LOG_PERIOD };
            let (start, mut logged_tenths) = (Instant::now(), None);
            // Work goes on even if nobody can be told of it.
            let show = |text: &str| drop(stderr().write_all(text.as_bytes()));
            while ended.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
                let (tenths, bar, figure) = match (
                    fraction().map(|done| (100.0 * done) as usize),
                    start.elapsed().as_secs(),
                ) {
                    (Some(percent), _) => {
                        let cells = "=".repeat(percent * BAR_CELLS / 100);
                        (percent / 10, format!(" [{cells:BAR_CELLS$}]"), format!("{percent}%"))
                    }
                    (None, seconds) => {
                        (seconds as usize / 10, String::new(), format!("{seconds} s"))
                    }
                };
                if in_terminal {
                    show(&format!("{ERASE_LINE}{label}{bar} {figure}"));
                } else if logged_tenths.replace(tenths) != Some(tenths) {
                    show(&format!("{label}: {figure}\n"));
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
