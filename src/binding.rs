//! What the Python package needs beyond the public API. The two are released together, so this is
//! no part of that API, and may change in any release.

use std::ffi::OsString;
use std::time::Instant;

pub use crate::actors::watching;
use crate::call::Fault;
pub use crate::call::ForeignLine;
use crate::{Communicator, Config, Coordinator, Result, blocking};

/// As [`Config::from_variables`], with the settings of a JSON object in place of their variables.
pub fn config(variables: Vec<(OsString, OsString)>, overrides: &str) -> Result<Config> {
    Config::from_layers(variables.into_iter().collect(), overrides)
}

/// Starts a coordinator in the process of one of its ranks. If that process dies, the others blame
/// the rank.
pub async fn host(listen: &str, config: Config) -> Result<Coordinator> {
    let mut coordinator = Coordinator::start(listen, Config { may_host: true, ..config }).await?;
    // The binding does the waiting, where it can be interrupted.
    coordinator.lingers = false;
    Ok(coordinator)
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

/// Fails the group for an argument that the binding cannot pass on.
pub fn refuse(comm: &Communicator, reason: String) {
    comm.backend.fail(Fault::invalid(reason));
}

/// Blocks until `future` is done, or gives up at `deadline`.
pub fn block_until<T>(deadline: Instant, future: impl Future<Output = T>) -> Option<T> {
    crate::actors::block_until(Some(deadline), future)
}
