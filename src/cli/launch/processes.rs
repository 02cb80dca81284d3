//! Starts the launcher's ranks, and works out which rank is at fault when they fail.

use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};

use futures::StreamExt;
use futures::stream::BoxStream;

use super::affinity;
use super::children::Children;
use super::names::Names;
use super::options::Launch;
use super::output::Forwarders;
use super::reaper::Reaper;
use super::signals::{describe, exit_code};
use super::torch::TorchEnvironment;
use crate::cli::{Outcome, say};
use crate::{Coordinator, ErrorKind, Event};

/// How a slot's process ended.
pub struct Exit {
    pub slot: usize,
    pub status: ExitStatus,
    /// The process's name in our messages at the time when it ended.
    pub name: String,
    /// As in `exited with status 3`.
    pub how: String,
}

/// What the launcher waits for: an event from the coordinator, or the end of a process.
pub enum News {
    Event(Event),
    Exit(Exit),
}

pub struct RankProcesses<'a> {
    pub launch: &'a Launch,
    pub running: Children,
    /// The slots whose present process we have killed.
    pub killed: BTreeSet<usize>,
    /// The processes that have failed, in the order in which they ended.
    pub failures: Vec<Exit>,
    pub names: Names,
    pub coordinator: Coordinator,
    pub events: BoxStream<'static, Event>,
    pub reaper: Reaper,
    pub forwarders: Forwarders,
    pub token: String,
    /// The ranks are told the trace's file too, since PyTorch's may start a coordinator of their own.
    pub trace: Option<PathBuf>,
    pub torch: TorchEnvironment,
}

impl RankProcesses<'_> {
    /// Starts a slot's process. `restarts` is how often this slot has been started before.
    pub fn start(&mut self, slot: usize, restarts: usize) -> Outcome<()> {
        let Launch { world_size, command, prefix, binds, .. } = self.launch;
        // The ranks are not the terminal's foreground job, so a rank that read the terminal would
        // be stopped.
        let has_stdin = slot == 0 && !std::io::stdin().is_terminal();
        let mut process = Command::new(&command[0]);
        self.torch.apply(&mut process, self.launch, slot, restarts, &self.local_address());
        // Python holds back what it prints to a pipe, and loses it if the rank is killed.
        if std::env::var_os("PYTHONUNBUFFERED").is_none() {
            process.env("PYTHONUNBUFFERED", "1");
        }
        process
            .args(&command[1..])
            .env("ALLHANDS_COORDINATOR", self.local_address())
            .env("ALLHANDS_WORLD_SIZE", world_size.to_string())
            .env("ALLHANDS_RANK", slot.to_string())
            .env("ALLHANDS_TOKEN", &self.token)
            .env("ALLHANDS_RESTART_COUNT", restarts.to_string())
            .envs(self.trace.iter().map(|path| ("ALLHANDS_TRACE", path)))
            .stdin(if has_stdin { Stdio::inherit() } else { Stdio::null() })
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut spawn = || self.reaper.spawn(&mut process);
        let mut child = if *binds { affinity::on_share(slot, *world_size, spawn) } else { spawn() }
            .map_err(|error| format!("cannot start rank {slot} as {:?}: {error}", command[0]))?;
        self.forwarders.add(&mut child, slot, *prefix)?;
        self.running.add(slot, child);
        self.names.note_start(slot);
        Ok(())
    }

    pub fn kill(&mut self, slot: usize, why: &str) {
        if self.running.kill(slot) && self.killed.insert(slot) {
            say(format_args!("killing {}, as {why}", self.names.of(slot)));
        }
    }

    /// The next event or exit, or `None` once all processes have ended. Events come first.
    pub async fn next_news(&mut self) -> Option<News> {
        let (slot, status) = tokio::select! {
            biased;
            Some(event) = self.events.next() => return Some(News::Event(event)),
            end = self.running.next() => end?,
        };
        let how = match self.killed.remove(&slot) && status.code().is_none() {
            true => "was killed by the launcher".to_owned(),
            false => describe(status),
        };
        Some(News::Exit(Exit { slot, status, name: self.names.of(slot), how }))
    }

    fn local_address(&self) -> String {
        match self.coordinator.address().parse::<SocketAddr>() {
            Ok(socket) if socket.ip().is_unspecified() => {
                format!("{}:{}", Ipv4Addr::LOCALHOST, socket.port())
            }
            _ => self.coordinator.address().to_owned(),
        }
    }

    /// Waits until all processes have ended. With `stops_early`, it also returns as soon as a
    /// process fails.
    pub async fn wait(&mut self, stops_early: bool) {
        let mut silent = Vec::new();
        while let Some(news) = self.next_news().await {
            match news {
                News::Event(Event::Silent(rank)) => silent.extend(rank.asked_for),
                News::Event(Event::Formed(group)) => {
                    self.names.note_group(&group);
                    // A frozen process never ends by itself, and the survivors will not fail for it now.
                    for slot in silent.drain(..) {
                        self.kill(slot, "it was silent for the liveness timeout");
                    }
                }
                News::Event(_) => {}
                News::Exit(exit) => {
                    let (slot, status, how) = (exit.slot, exit.status, exit.how.clone());
                    self.failures.extend((!status.success()).then_some(exit));
                    self.coordinator.report_exit(slot, &how).await;
                    if stops_early && !status.success() {
                        return;
                    }
                }
            }
        }
    }

    /// Ends the processes that are still running, and returns the tasks that pass on the rest of
    /// their output.
    pub fn into_forwarders(self) -> Forwarders {
        self.forwarders
    }

    /// The size of the survivors' group, if the survivors have recovered although the launcher's
    /// options do not let them go on.
    fn unwanted_recovery(&self) -> Option<usize> {
        let size = self.names.group().len();
        (self.launch.elasticity.is_none() && size < self.launch.world_size).then_some(size)
    }

    /// Our exit code and last lines, if a rank has failed. The first process to exit may only have
    /// been reporting another's fault, so the coordinator's finding comes first.
    pub fn verdict(&self) -> Option<(u8, String)> {
        let first = self.failures.first()?;
        let line = |Exit { status, name, how, .. }: &Exit| {
            (exit_code(*status), format!("{name} failed first: it {how}"))
        };
        if let Some(size) = self.unwanted_recovery() {
            let (code, text) = line(first);
            let advice = format!(
                "the others had recovered, but without --min-ranks any failure ends the job. \
                 With --min-ranks {size}, the launcher would not have stopped them"
            );
            return Some((code, format!("{text}\n{advice}")));
        }
        let Some(cause) = self.coordinator.failure() else { return Some(line(first)) };
        let culprits = self.names.slots_of(cause.ranks());
        let culprit = self.failures.iter().find(|exit| culprits.contains(&exit.slot));
        let (code, text) = match (culprit, &culprits[..]) {
            (Some(culprit), _) => line(culprit),
            (None, [slot, ..]) if cause.kind() != ErrorKind::Join => {
                (1, format!("{} failed first", self.names.of(*slot)))
            }
            (None, _) => line(first),
        };
        Some((code, format!("{text}\nthe group's error: {cause}")))
    }
}
