//! Runs a group of processes on this host, with a coordinator for them.

mod children;
mod guardian;
mod output;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::time::Duration;

use allhands::{Config, Coordinator, ErrorKind};
use rustix::process::Signal;
use tokio::signal::unix::{self, SignalKind};
use tokio::time::timeout;

use children::Children;
use guardian::Guardian;
use output::Forwarders;
pub use output::Prefix;

use crate::{Outcome, say};

/// How long the other ranks get to report after one has failed.
const REPORT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a rank gets to act on a signal before it is killed.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Launch {
    pub world_size: usize,
    pub command: Vec<OsString>,
    pub stdout: Prefix,
}

/// The token in our environment, if there is one.
pub fn given_token() -> Outcome<Option<String>> {
    let token = std::env::var_os("ALLHANDS_TOKEN").filter(|token| !token.is_empty());
    Ok(token
        .map(OsString::into_string)
        .transpose()
        .map_err(|_| "ALLHANDS_TOKEN must be valid UTF-8")?)
}

impl Launch {
    pub fn run(self) -> Outcome {
        crate::block_on(self.supervise())
    }

    async fn supervise(self) -> Outcome {
        let mut interrupts = Interrupts::listen()?;
        let token = match given_token()? {
            Some(token) => token,
            None => format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?),
        };
        let guardian = Guardian::start(crate::allow_many_files())?;
        let config = Config::default().world_size(self.world_size).token(&token);
        let coordinator = Coordinator::start("127.0.0.1:0", config).await?;
        let mut ranks = Ranks { running: Children::new()?, ended: Vec::new(), coordinator };
        let mut forwarders = Forwarders::default();
        for rank in 0..self.world_size {
            let mut command = self.command_for(rank, ranks.coordinator.address(), &token);
            let mut child = guardian.spawn(&mut command).map_err(|error| {
                format!("cannot start rank {rank} as {:?}: {error}", self.command[0])
            })?;
            forwarders.add(&mut child, rank, self.stdout)?;
            ranks.running.add(rank, child);
        }

        let finish = async {
            ranks.wait_for(|status| !status.success()).await;
            let _ = timeout(REPORT_TIMEOUT, ranks.wait_for(|_| false)).await;
        };
        let interrupt = tokio::select! {
            biased;
            signal = interrupts.next() => Some(signal),
            () = finish => None,
        };
        // Settled before we end anyone, so that our own signals are not taken for the cause.
        let verdict = ranks.verdict();
        guardian.signal_all(interrupt.unwrap_or(Signal::TERM));
        let _ = timeout(STOP_TIMEOUT, ranks.wait_for(|_| false)).await;
        drop(guardian);
        let _ = timeout(STOP_TIMEOUT, ranks.wait_for(|_| false)).await;
        drop(ranks);
        tokio::select! {
            biased;
            () = forwarders.finish() => {}
            // Whoever reads our output has stalled, and the user has run out of patience.
            signal = interrupts.next() => std::process::exit(signal_code(signal.as_raw()).into()),
        }

        let (code, text) = match (interrupt, verdict) {
            (Some(signal), _) => (
                signal_code(signal.as_raw()),
                format!("stopped by {}", signal_name(signal.as_raw())),
            ),
            (None, Some(verdict)) => verdict,
            (None, None) => return Ok(ExitCode::SUCCESS),
        };
        say(text);
        Ok(code.into())
    }

    fn command_for(&self, rank: usize, coordinator: &str, token: &str) -> Command {
        // The ranks are not the terminal's foreground job, so reading it would stop them.
        let has_stdin = rank == 0 && !std::io::stdin().is_terminal();
        let mut command = Command::new(&self.command[0]);
        command
            .args(&self.command[1..])
            .env("ALLHANDS_COORDINATOR", coordinator)
            .env("ALLHANDS_WORLD_SIZE", self.world_size.to_string())
            .env("ALLHANDS_RANK", rank.to_string())
            .env("ALLHANDS_TOKEN", token)
            .stdin(if has_stdin { Stdio::inherit() } else { Stdio::null() })
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }
}

struct Ranks {
    running: Children,
    /// In the order they ended.
    ended: Vec<(usize, ExitStatus)>,
    coordinator: Coordinator,
}

impl Ranks {
    /// Waits until all have ended, or one has with a status that `stops`.
    async fn wait_for(&mut self, stops: impl Fn(ExitStatus) -> bool) {
        while let Some((rank, status)) = self.running.next().await {
            self.ended.push((rank, status));
            self.coordinator.report_exit(rank, &describe(status)).await;
            if stops(status) {
                return;
            }
        }
    }

    /// Our exit code and last line, if a rank has failed. The first process to exit may only have
    /// been reporting another's fault, so the coordinator's finding comes first.
    fn verdict(&self) -> Option<(u8, String)> {
        let failed = || self.ended.iter().copied().filter(|(_, status)| !status.success());
        let first = failed().next()?;
        let line = |(rank, status)| {
            (exit_code(status), format!("rank {rank} failed first: it {}", describe(status)))
        };
        let Some(cause) = self.coordinator.failure() else { return Some(line(first)) };
        let (code, text) =
            match (failed().find(|(rank, _)| cause.ranks().contains(rank)), cause.ranks()) {
                (Some(culprit), _) => line(culprit),
                (None, [rank, ..]) if cause.kind() != ErrorKind::Join => {
                    (1, format!("rank {rank} failed first"))
                }
                (None, _) => line(first),
            };
        Some((code, format!("{text}\nallhands: the group's error: {cause}")))
    }
}

fn exit_code(status: ExitStatus) -> u8 {
    status.signal().map_or(status.code().unwrap_or(1) as u8, signal_code)
}

fn signal_code(signal: i32) -> u8 {
    128 + signal as u8
}

fn describe(status: ExitStatus) -> String {
    match status.signal() {
        Some(signal) => format!("was killed by {}", signal_name(signal)),
        None => format!("exited with status {}", exit_code(status)),
    }
}

/// As in `signal 9 (SIGKILL)`. The standard library knows the names, but only shows them.
fn signal_name(signal: i32) -> String {
    ExitStatus::from_raw(signal).to_string().replacen(':', "", 1)
}

/// The signals that ask us to stop.
struct Interrupts([unix::Signal; 3]);

impl Interrupts {
    fn listen() -> std::io::Result<Self> {
        let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::quit()];
        let [interrupt, terminate, quit] = kinds.map(unix::signal);
        Ok(Self([interrupt?, terminate?, quit?]))
    }

    async fn next(&mut self) -> Signal {
        let [interrupt, terminate, quit] = &mut self.0;
        tokio::select! {
            biased;
            _ = interrupt.recv() => Signal::INT,
            _ = terminate.recv() => Signal::TERM,
            _ = quit.recv() => Signal::QUIT,
        }
    }
}
