//! Settings, and the checks that they make sense together.

mod address;
mod federated;
mod given;
mod keys;
mod launchers;
mod network;
mod settings;

use std::time::Duration;

use address::is_host_and_port;
pub(crate) use address::{MAX_HOST_BYTES, ip_of, with_port};
#[cfg(feature = "sim")]
pub(crate) use keys::SIMULATED_CONFIG;
#[cfg(feature = "cli")]
pub(crate) use launchers::OWN_RUN_ID_PREFIX;
pub use launchers::ambient_variables;
pub use settings::{Algorithm, Config, Transport};
pub(crate) use settings::{Stay, Token};

use crate::error::{Error, ErrorKind, Result};

/// The most ranks in one group.
pub(crate) const MAX_WORLD_SIZE: usize = 65_536;
pub(crate) const MAX_STREAMS: usize = 64;
const MIN_LIVENESS_TIMEOUT: Duration = Duration::from_millis(100);
pub(crate) const MAX_TIMEOUT: Duration = Duration::from_secs(366 * 24 * 3600);

impl Config {
    /// Checks every setting's range, and the settings against each other.
    pub(crate) fn validate(&self) -> Result<()> {
        self.check().map_err(|fault| fault.into_error(str::to_owned))
    }

    /// Checks the settings of a coordinator, which has no group to join, and returns the world
    /// size.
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
        self.check_group()?;
        self.check_hosting()
    }

    fn check_hosting(&self) -> Result<(), BadSetting> {
        let needed = |key| BadSetting::at(key, "must be set for a rank that hosts the coordinator");
        match self.coordinator.as_ref().and_then(|address| address.rsplit_once(':')) {
            _ if !self.host_coordinator => Ok(()),
            None => needed("coordinator"),
            Some(_) if self.world_size.is_none() => needed("world_size"),
            Some((host, _)) if self.would_expose(host) => BadSetting::at(
                "token",
                format!("must be set to a shared secret, as other hosts can reach {host:?}"),
            ),
            Some(_) => Ok(()),
        }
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
                let problem = format!("must be from {least:?} to a year, not {timeout:?}");
                return BadSetting::at(key, problem);
            }
        }
        check_membership(("min_ranks", self.min_ranks), ("rank", None))?;
        self.check_network()?;
        if let Some(streams) = self.streams.filter(|it| !(1..=MAX_STREAMS).contains(it)) {
            let problem = format!("must be auto or from 1 to {MAX_STREAMS}, not {streams}");
            return BadSetting::at("streams", problem);
        }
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
            let problem = "must be set to join an in-memory group";
            return BadSetting::at("in_memory_world_size", problem);
        }
        match &self.coordinator {
            Some(_) if in_memory => {
                BadSetting::at("coordinator", "cannot be combined with in_memory_world_size")
            }
            Some(address) => check_address("coordinator", address, 7000),
            None if self.world_size > Some(1) || self.rank > Some(0) => BadSetting::at(
                "coordinator",
                "must be set when the world size is above 1 or the rank above 0",
            ),
            None => Ok(()),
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

/// The error shows `usual_port` in its examples.
fn check_address(key: &str, address: &str, usual_port: u16) -> Result<(), BadSetting> {
    if is_host_and_port(address) {
        return Ok(());
    }
    let examples = format!("host:{usual_port} or [::1]:{usual_port}");
    BadSetting::at(key, format!("must look like {examples}, not {address:?}"))
}

fn check_all_or_none<T>(
    settings: [(&str, &Option<T>); 3],
    problem: &str,
) -> Result<(), BadSetting> {
    match settings.iter().find(|(_, value)| value.is_none()) {
        Some((key, _)) if settings.iter().any(|(_, it)| it.is_some()) => {
            BadSetting::at(key, problem)
        }
        _ => Ok(()),
    }
}
