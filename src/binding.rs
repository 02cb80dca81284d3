//! What the Python package and the C library need beyond the public API. They are released together with
//! this crate, so this module is not part of its API, and may change in any release.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::call::OwnFault;
pub use crate::call::{ForeignLine, Intake};
pub use crate::communicator::calls::Collective;
pub use crate::communicator::described::Outcome;
pub use crate::communicator::started::{Posted, Started};
pub use crate::config::ambient_variables;
pub use crate::error::RECOVERABLE_KINDS;
pub use crate::protocol::collective::{Cut, Data, Description, Flow, Kind, Operator, Shape};
pub use crate::reduce::ElementType;
pub use crate::runtime::log::Log;
pub use crate::runtime::{block_on, block_until, spawn_or_run, watching};
use crate::{Communicator, Config, Coordinator, Error, Result, blocking};

/// As [`Config::from_variables`], with the settings of a JSON object in place of their variables.
pub fn config(variables: Vec<(OsString, OsString)>, overrides: &str) -> Result<Config> {
    Config::from_layers(variables.into_iter().collect(), overrides)
}

/// Starts a coordinator in the process of one of its ranks. If that process dies, the others blame
/// the rank. Port 0 stands for one of the rank's [`ports`].
pub async fn host(listen: &str, config: Config) -> Result<Coordinator> {
    let mut coordinator =
        Coordinator::start(listen, Config { host_coordinator: true, ..config }).await?;
    // The binding does the waiting, where it can be interrupted.
    coordinator.lingers = false;
    Ok(coordinator)
}

/// The ports on which a rank may listen, where 0 is any.
pub fn ports(config: &Config) -> RangeInclusive<u16> {
    config.port_range()
}

/// The address at which this rank has reached the coordinator of a joined group.
pub fn coordinator_address(comm: &Communicator) -> Option<String> {
    comm.backend.place().coordinator_address()
}

/// Makes the sub-group of these `ranks`, numbered in that order, without waiting for them.
///
/// Only the sub-group's members call this, as PyTorch requires. Members that make several sub-groups from
/// the same list must make them in the same order. A timeout, a mismatch or an abort in the sub-group fails
/// only the sub-group. A failure of the group that was joined fails the sub-group too.
pub fn sub_group(comm: &Communicator, ranks: &[usize]) -> Result<Communicator> {
    Ok(Communicator::new(comm.backend.sub_group(ranks)?, comm.is_distributed()))
}

/// A number that the members of a joined group share with no other group.
pub fn group_id(comm: &Communicator) -> Option<u64> {
    comm.backend.place().welcome.as_ref().map(|welcome| welcome.job)
}

/// This party's own [`federated_min_rows`](Config::federated_min_rows), or `None` if the group is not
/// federated.
pub fn federated_min_rows(comm: &Communicator) -> Option<usize> {
    comm.federated_min_rows()
}

/// Changes this rank's call timeout in one group, also for the calls that are waiting.
pub fn set_call_timeout(comm: &Communicator, timeout: Duration) -> Result<()> {
    Config::default().call_timeout(timeout).validate()?;
    comm.backend.set_call_timeout(timeout);
    Ok(())
}

/// A blocking handle whose calls, and those of its async handle, count as made at `line`.
pub fn called_from(mut comm: Communicator, line: &'static ForeignLine) -> blocking::Communicator {
    comm.line = Some(line);
    blocking::Communicator(comm)
}

/// The async handle behind a blocking one.
pub fn asynchronous(comm: &blocking::Communicator) -> &Communicator {
    &comm.0
}

/// Fails the group for an argument that the binding cannot pass on, and returns the group's error.
pub fn refuse(comm: &Communicator, reason: String) -> Error {
    comm.backend.fail(OwnFault::invalid(reason))
}
