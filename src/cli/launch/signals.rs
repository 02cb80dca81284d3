//! Receives the signals that stop the launcher, and describes how a process ended, as text and as an exit
//! code.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rustix::process::Signal;
use tokio::signal::unix::{self, SignalKind};

pub fn exit_code(status: ExitStatus) -> u8 {
    status.signal().map_or(status.code().unwrap_or(1) as u8, signal_code)
}

pub fn signal_code(signal: i32) -> u8 {
    128 + signal as u8
}

pub fn describe(status: ExitStatus) -> String {
    match status.signal() {
        Some(signal) => format!("was killed by {}", signal_name(signal)),
        None => format!("exited with status {}", exit_code(status)),
    }
}

/// Names a signal, as in `signal 9 (SIGKILL)`. The standard library knows the names, but gives them
/// only through the text of an `ExitStatus`.
pub fn signal_name(signal: i32) -> String {
    ExitStatus::from_raw(signal).to_string().replacen(':', "", 1)
}

/// The signals that ask us to stop.
pub struct Interrupts([unix::Signal; 3]);

impl Interrupts {
    pub fn listen() -> std::io::Result<Self> {
        let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::quit()];
        let [interrupt, terminate, quit] = kinds.map(unix::signal);
        Ok(Self([interrupt?, terminate?, quit?]))
    }

    pub async fn next(&mut self) -> Signal {
        let [interrupt, terminate, quit] = &mut self.0;
        tokio::select! {
            biased;
            _ = interrupt.recv() => Signal::INT,
            _ = terminate.recv() => Signal::TERM,
            _ = quit.recv() => Signal::QUIT,
        }
    }
}
