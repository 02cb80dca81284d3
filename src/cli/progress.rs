//! Progress on standard error: one line that is redrawn in a terminal, and a few lines in a log.

use std::io::Write;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use crate::runtime::log::Log;

const TERMINAL_PERIOD: Duration = Duration::from_millis(200);
const LOG_PERIOD: Duration = Duration::from_secs(2);

/// Runs `work`, and meanwhile shows the `fraction` that is done. If the fraction is not known, it
/// shows the time taken. Quick work shows nothing.
pub fn show_during<T>(
    label: &str,
    fraction: impl Fn() -> Option<f64> + Send,
    work: impl FnOnce() -> T,
) -> T {
    let (running, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            let figure = if fraction().is_some() { "[{bar:30}] {pos}%" } else { "{elapsed}" };
            let style = ProgressStyle::with_template(&format!("{label} {figure}"));
            let bar = ProgressBar::new(100).with_style(style.expect("our labels are plain words"));
            let period = if bar.is_hidden() { LOG_PERIOD } else { TERMINAL_PERIOD };
            let mut logged_tens = None;
            while ended.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
                let percent = fraction().map(|done| ((100.0 * done) as u64, "%"));
                let (count, unit) = percent.unwrap_or((bar.elapsed().as_secs(), " s"));
                bar.set_position(count);
                if bar.is_hidden() && logged_tens.replace(count / 10) != Some(count / 10) {
                    let _ = Log.write_all(format!("{label}: {count}{unit}\n").as_bytes());
                }
            }
            bar.finish_and_clear();
        });
        let _until_the_end = running;
        work()
    })
}
