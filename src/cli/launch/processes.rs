//! The launcher's ranks: how they are started, and whose fault it is when they fail.

use std::io::IsTerminal;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Command, ExitStatus, Stdio};

use crate::{Coordinator, ErrorKind};

use super::children::Children;
use super::options::Launch;
use super::output::Forwarders;
use super::reaper::Reaper;
use super::signals::{describe, exit_code};
use super::torch::TorchEnvironment;
use crate::cli::Outcome;

/// A *slot* is the rank that a process is started with. Its rank can change when the group recovers.
pub struct RankProcesses<'a> {
    pub launch: &'a Launch,
    pub running: Children,
    /// The slots that have failed, in the order they ended.
    pub failures: Vec<(usize, ExitStatus)>,
    /// The slot of each rank in the latest group.
    pub slots: Vec<Option<usize>>,
    pub coordinator: Coordinator,
    pub reaper: Reaper,
    pub forwarders: Forwarders,
    pub token: String,
    pub torch: TorchEnvironment,
}

impl RankProcesses<'_> {
    /// `restarts` is how often this slot has been started before.
    pub fn start(&mut self, slot: usize, restarts: usize) -> Outcome<()> {
        let Launch { world_size, command, stdout, .. } = self.launch;
        // The ranks are not the terminal's foreground job, so reading it would stop them.
        let has_stdin = slot == 0 && !std::io::stdin().is_terminal();
        let mut process = Command::new(&command[0]);
        self.torch.apply(&mut process, self.launch, slot, restarts, &self.local_address());
        process
            .args(&command[1..])
            .env("ALLHANDS_COORDINATOR", self.local_address())
            .env("ALLHANDS_WORLD_SIZE", world_size.to_string())
            .env("ALLHANDS_RANK", slot.to_string())
            .env("ALLHANDS_TOKEN", &self.token)
            .env("ALLHANDS_RESTART_COUNT", restarts.to_string())
            .stdin(if has_stdin { Stdio::inherit() } else { Stdio::null() })
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = self
            .reaper
            .spawn(&mut process)
            .map_err(|error| format!("cannot start rank {slot} as {:?}: {error}", command[0]))?;
        self.forwarders.add(&mut child, slot, *stdout)?;
        self.running.add(slot, child);
        Ok(())
    }

    fn local_address(&self) -> String {
        match self.coordinator.address().parse::<SocketAddr>() {
            Ok(socket) if socket.ip().is_unspecified() => {
                format!("{}:{}", Ipv4Addr::LOCALHOST, socket.port())
            }
            _ => self.coordinator.address().to_owned(),
        }
    }

    /// Waits until all have ended, or with `stops_early` until one has failed.
    pub async fn wait(&mut self, stops_early: bool) {
        while let Some((slot, status)) = self.running.next().await {
            self.failures.extend((!status.success()).then_some((slot, status)));
            self.coordinator.report_exit(slot, &describe(status)).await;
            if stops_early && !status.success() {
                return;
            }
        }
    }

    pub fn slots_of(&self, ranks: &[usize]) -> Vec<usize> {
        ranks.iter().filter_map(|&rank| *self.slots.get(rank)?).collect()
    }

    /// Our exit code and last line, if a rank has failed. The first process to exit may only have
    /// been reporting another's fault, so the coordinator's finding comes first.
    pub fn verdict(&self) -> Option<(u8, String)> {
        let first = self.failures.first()?;
        let line = |&(slot, status): &(usize, ExitStatus)| {
            (exit_code(status), format!("rank {slot} failed first: it {}", describe(status)))
        };
        let Some(cause) = self.coordinator.failure() else { return Some(line(first)) };
        let culprits = self.slots_of(cause.ranks());
        let (code, text) =
            match (self.failures.iter().find(|(slot, _)| culprits.contains(slot)), &culprits[..]) {
                (Some(culprit), _) => line(culprit),
                (None, [slot, ..]) if cause.kind() != ErrorKind::Join => {
                    (1, format!("rank {slot} failed first"))
                }
                (None, _) => line(first),
            };
        Some((code, format!("{text}\nallhands: the group's error: {cause}")))
    }
}
