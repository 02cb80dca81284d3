//! Keeps the launcher's child processes, and reports when each ends.
//!
//! We do not use tokio's child processes, because each holds a file descriptor. Each rank already needs
//! two pipes and a connection, so 256 ranks would then pass the usual limit of 1,024.

use std::collections::BTreeMap;
use std::io;
use std::process::{Child, ExitStatus};

use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Children {
    by_rank: BTreeMap<usize, Child>,
    ends: Signal,
}

impl Children {
    pub fn new() -> io::Result<Self> {
        Ok(Self { by_rank: BTreeMap::new(), ends: signal(SignalKind::child())? })
    }

    pub fn add(&mut self, rank: usize, child: Child) {
        self.by_rank.insert(rank, child);
    }

    pub fn len(&self) -> usize {
        self.by_rank.len()
    }

    pub fn ranks(&self) -> Vec<usize> {
        self.by_rank.keys().copied().collect()
    }

    /// Kills a rank's process, and returns whether it was running. `next` reports its end like any
    /// other.
    pub fn kill(&mut self, rank: usize) -> bool {
        let Some(child) = self.by_rank.get_mut(&rank) else { return false };
        matches!(child.try_wait(), Ok(None)) && child.kill().is_ok()
    }

    /// Waits for the next rank to end. Returns `None` if all ranks have ended.
    pub async fn next(&mut self) -> Option<(usize, ExitStatus)> {
        while !self.by_rank.is_empty() {
            let mut children = self.by_rank.iter_mut();
            let ended = children.find_map(|(&rank, child)| Some((rank, child.try_wait().ok()??)));
            if let Some((rank, _)) = ended {
                self.by_rank.remove(&rank);
                return ended;
            }
            self.ends.recv().await;
        }
        None
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        self.by_rank.values_mut().for_each(|child| drop(child.kill()));
    }
}
