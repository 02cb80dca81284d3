//! Settings, and the checks that they make sense together.

mod address;
pub(crate) mod federated;
mod given;
mod keys;
mod launchers;
mod network;

use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use address::is_host_and_port;
pub(crate) use address::{MAX_HOST_BYTES, ip_of, with_port};
#[cfg(feature = "cli")]
pub(crate) use launchers::OWN_RUN_ID_PREFIX;
pub use launchers::ambient_variables;

use crate::error::{Error, ErrorKind, Result};

/// The most ranks in one group.
pub(crate) const MAX_WORLD_SIZE: usize = 65_536;
const MIN_LIVENESS_TIMEOUT: Duration = Duration::from_millis(100);
pub(crate) const MAX_TIMEOUT: Duration = Duration::from_secs(366 * 24 * 3600);

/// How ranks in different processes carry their data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory within a host where it can be set up, and TCP otherwise.
    #[default]
    Auto,
    /// Shared memory within a host, or an error. TCP between hosts.
    Shm,
    /// TCP, even within a host.
    Tcp,
}

/// An algorithm to force on the collectives that can use it. The others still choose their own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Algorithm {
    /// Choose by buffer size, world size and host layout.
    #[default]
    Auto,
    /// All-reduce by exchanging whole buffers in log n rounds.
    RecursiveDoubling,
    /// All-reduce by recursive halving, then recursive doubling.
    HalvingDoubling,
    /// All-reduce or all-gather around a ring.
    Ring,
    /// All-reduce within each host, then between hosts.
    TwoLevel,
    /// Broadcast down a binomial tree.
    Tree,
    /// Broadcast by scattering, then all-gathering.
    ScatterGather,
    /// All-gather in log n rounds.
    Bruck,
}

/// A shared secret, kept out of `Debug` output.
#[derive(Clone, Default)]
pub(crate) struct Token(pub String);

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

/// The three files of mutual TLS, any of which may be missing until they are checked.
#[derive(Clone, Debug, Default)]
pub(crate) struct TlsFiles {
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

/// Which group to join, and how. The default is a rank alone.
///
/// Each method sets the setting of the same name. [`from_json`](Self::from_json) reads it from the
/// key of that name, and [`from_env`](Self::from_env) from `ALLHANDS_` and the name in capitals.
/// Settings made in code are checked when they are used.
///
/// ```
/// use allhands::Config;
///
/// let in_code = Config::default().coordinator("localhost:7000").world_size(4).rank(2);
/// let in_json = Config::from_json(r#"{"coordinator": "localhost:7000", "rank": 2}"#)?;
/// # Ok::<(), allhands::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Config {
    pub(crate) coordinator: Option<String>,
    /// It is rank 0 under a launcher that brings no coordinator.
    pub(crate) may_host: bool,
    pub(crate) world_size: Option<usize>,
    pub(crate) rank: Option<usize>,
    pub(crate) transport: Transport,
    pub(crate) algorithm: Algorithm,
    pub(crate) reproducible: bool,
    pub(crate) host: Option<String>,
    pub(crate) bind: Option<String>,
    pub(crate) advertise: Option<String>,
    pub(crate) ports: Option<RangeInclusive<u16>>,
    pub(crate) checksum: bool,
    pub(crate) tls: TlsFiles,
    pub(crate) token: Option<Token>,
    pub(crate) insecure: bool,
    pub(crate) join_timeout: Duration,
    pub(crate) liveness_timeout: Duration,
    pub(crate) call_timeout: Duration,
    pub(crate) recovery_timeout: Duration,
    pub(crate) min_ranks: Option<usize>,
    pub(crate) in_memory_world_size: Option<usize>,
    pub(crate) in_memory_rank: Option<usize>,
    pub(crate) in_memory_group: Option<String>,
    pub(crate) federated: federated::Settings,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            coordinator: None,
            may_host: false,
            world_size: None,
            rank: None,
            transport: Transport::Auto,
            algorithm: Algorithm::Auto,
            reproducible: false,
            host: None,
            bind: None,
            advertise: None,
            ports: None,
            checksum: false,
            tls: TlsFiles::default(),
            token: None,
            insecure: false,
            join_timeout: Duration::from_secs(5 * 60),
            liveness_timeout: Duration::from_secs(10),
            call_timeout: Duration::from_secs(30 * 60),
            recovery_timeout: Duration::from_secs(60),
            min_ranks: None,
            in_memory_world_size: None,
            in_memory_rank: None,
            in_memory_group: None,
            federated: federated::Settings::default(),
        }
    }
}

impl Config {
    /// The coordinator's `host:port`. An IPv6 address goes in brackets.
    pub fn coordinator(self, address: impl Into<String>) -> Self {
        Self { coordinator: Some(address.into()), ..self }
    }

    /// The size of the group, from 1 to 65,536. A coordinator that expects another size refuses
    /// this rank. Without it, the rank takes the coordinator's.
    pub fn world_size(self, world_size: usize) -> Self {
        Self { world_size: Some(world_size), ..self }
    }

    /// The rank to ask for. Without it, the coordinator gives out free ranks, sorted by host.
    pub fn rank(self, rank: usize) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// How data travels between processes.
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    /// Forces an algorithm. All ranks must force the same.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm, ..self }
    }

    /// Makes a float reduction give the same bits whatever the transport, host layout or buffer
    /// length. All ranks must agree on it.
    pub fn reproducible(self, reproducible: bool) -> Self {
        Self { reproducible, ..self }
    }

    /// This rank's host, in place of the machine's own name. Errors show it, and ranks count as
    /// neighbours only if theirs is the same.
    pub fn host(self, name: impl Into<String>) -> Self {
        Self { host: Some(name.into()), ..self }
    }

    /// How long to wait for the coordinator and the whole group. The default is 5 minutes.
    pub fn join_timeout(self, join_timeout: Duration) -> Self {
        Self { join_timeout, ..self }
    }

    /// The silence after which this rank counts as dead. The default is 10 seconds. Heartbeats
    /// come from a thread of their own, so computing for longer is fine.
    pub fn liveness_timeout(self, liveness_timeout: Duration) -> Self {
        Self { liveness_timeout, ..self }
    }

    /// How long to wait for a live rank that does not call. The default is 30 minutes.
    pub fn call_timeout(self, call_timeout: Duration) -> Self {
        Self { call_timeout, ..self }
    }

    /// How long [`recover`](crate::Communicator::recover) waits for the other survivors, and before
    /// that for a lost coordinator. The default is 1 minute.
    pub fn recovery_timeout(self, recovery_timeout: Duration) -> Self {
        Self { recovery_timeout, ..self }
    }

    /// The fewest ranks with which a group may recover. Fewer survivors wait for newcomers to make
    /// up the number. The default is 1, and the highest that any rank or the coordinator has wins.
    pub fn min_ranks(self, min_ranks: usize) -> Self {
        Self { min_ranks: Some(min_ranks), ..self }
    }

    /// Joins a group of this many threads of this process, each of which joins on its own.
    pub fn in_memory_world_size(self, world_size: usize) -> Self {
        Self { in_memory_world_size: Some(world_size), ..self }
    }

    /// The rank to ask for in the in-memory group.
    pub fn in_memory_rank(self, rank: usize) -> Self {
        Self { in_memory_rank: Some(rank), ..self }
    }

    /// A name that tells apart in-memory groups that form at the same time.
    pub fn in_memory_group(self, name: impl Into<String>) -> Self {
        Self { in_memory_group: Some(name.into()), ..self }
    }

    /// Checks every setting's range, and the settings against each other.
    pub(crate) fn validate(&self) -> Result<()> {
        self.check().map_err(|fault| fault.into_error(str::to_owned))
    }

    /// The world size, for a coordinator, which has no group to join.
    pub(crate) fn validate_for_coordinator(&self) -> Result<usize> {
        let world_size = self.check_ranges().and_then(|()| match self.world_size {
            Some(world_size) => Ok(world_size),
            None => BadSetting::at("world_size", "must be set for a coordinator"),
        });
        world_size.map_err(|fault| fault.into_error(str::to_owned))
    }

    fn check(&self) -> Result<(), BadSetting> {
        self.check_ranges()?;
        self.check_federated()?;
        self.check_group()
    }

    fn check_ranges(&self) -> Result<(), BadSetting> {
        check_membership(("world_size", self.world_size), ("rank", self.rank))?;
        check_membership(
            ("in_memory_world_size", self.in_memory_world_size),
            ("in_memory_rank", self.in_memory_rank),
        )?;
        for (key, timeout, least) in [
            ("join_timeout", self.join_timeout, Duration::from_millis(1)),
            ("liveness_timeout", self.liveness_timeout, MIN_LIVENESS_TIMEOUT),
            ("call_timeout", self.call_timeout, Duration::from_millis(1)),
            ("recovery_timeout", self.recovery_timeout, Duration::from_millis(1)),
        ] {
            if !(least..=MAX_TIMEOUT).contains(&timeout) {
                return BadSetting::at(
                    key,
                    format!("must be from {least:?} to a year, not {timeout:?}"),
                );
            }
        }
        check_membership(("min_ranks", self.min_ranks), ("rank", None))?;
        self.check_network()?;
        if self.host.as_ref().is_some_and(|host| !(1..=MAX_HOST_BYTES).contains(&host.len())) {
            return BadSetting::at("host", format!("must be 1 to {MAX_HOST_BYTES} bytes long"));
        }
        if self.reproducible && matches!(self.algorithm, Algorithm::Ring | Algorithm::TwoLevel) {
            return BadSetting::at("algorithm", "adds in an order that is not reproducible");
        }
        Ok(())
    }

    /// The settings must describe exactly one group: alone, in memory, or at a coordinator.
    fn check_group(&self) -> Result<(), BadSetting> {
        let in_memory = self.in_memory_world_size.is_some();
        if !in_memory && (self.in_memory_rank.is_some() || self.in_memory_group.is_some()) {
            return BadSetting::at(
                "in_memory_world_size",
                "must be set to join an in-memory group",
            );
        }
        match &self.coordinator {
            Some(_) if in_memory => {
                BadSetting::at("coordinator", "cannot be combined with in_memory_world_size")
            }
            Some(address) if !is_host_and_port(address) => BadSetting::at(
                "coordinator",
                format!("must look like host:7000 or [::1]:7000, not {address:?}"),
            ),
            None if self.world_size > Some(1) || self.rank > Some(0) => BadSetting::at(
                "coordinator",
                "must be set when the world size is above 1 or the rank above 0",
            ),
            _ => Ok(()),
        }
    }
}

/// What is wrong with one setting. The key is kept apart so that the message can spell it as the
/// user did.
struct BadSetting {
    key: String,
    problem: String,
}

impl BadSetting {
    fn at<T>(key: &str, problem: impl Into<String>) -> Result<T, Self> {
        Err(Self { key: key.to_owned(), problem: problem.into() })
    }

    fn into_error(self, spell: impl Fn(&str) -> String) -> Error {
        let text = format!("{} {}", spell(&self.key), self.problem);
        Error::new(ErrorKind::Config, crate::error::printable(&text))
    }
}

fn check_membership(
    (size_key, size): (&str, Option<usize>),
    (rank_key, rank): (&str, Option<usize>),
) -> Result<(), BadSetting> {
    let size = size.unwrap_or(MAX_WORLD_SIZE);
    if !(1..=MAX_WORLD_SIZE).contains(&size) {
        return BadSetting::at(size_key, format!("must be from 1 to {MAX_WORLD_SIZE}, not {size}"));
    }
    match rank {
        Some(rank) if rank >= size => {
            BadSetting::at(rank_key, format!("must be from 0 to {}, not {rank}", size - 1))
        }
        _ => Ok(()),
    }
}
