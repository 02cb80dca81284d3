//! Finds the group that a [`Config`] describes, and joins it.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared, try_join_all};
use parking_lot::Mutex;
use tracing::warn;

use super::rank::{JoinParams, Placement};
use crate::actors::Coordinator;
use crate::call::Backend;
use crate::config::Config;
use crate::error::Result;
#[cfg(feature = "federated")]
use crate::federated::client::join as join_federation;
use crate::net::Environment;
use crate::net::simulated::{Joining, refuse_if_simulated, simulated_process};
use crate::trace::TraceFile;

const IN_MEMORY: &str = "joins a group in memory, whose threads are not simulated";

/// Joins the group of `config`. The flag says whether there is a group, as opposed to a rank that is alone.
pub(super) async fn join(config: Config, placement: Placement) -> Result<(Arc<dyn Backend>, bool)> {
    config.validate()?;
    if config.is_federated() {
        refuse_if_simulated("joins a federated group, which is not simulated")?;
        if config.trace.is_some() {
            warn!(
                "the setting trace is ignored, as a federated party tells nobody when it makes its calls"
            );
        }
        return Ok((join_federation(config).await?, true));
    }
    let is_distributed = config.coordinator.is_some() || config.in_memory_world_size.is_some();
    let (params, _name) = locate(config, placement).await?;
    Ok((join_for_handle(params).await?, is_distributed))
}

/// Joins so that a simulation sees the calls of the program's handle.
pub(super) fn join_for_handle(params: JoinParams) -> Joining {
    match simulated_process() {
        Some(process) => process.observe(params.join().boxed()),
        None => params.join().boxed(),
    }
}

/// Finds the coordinator for valid settings that are not federated. If the group is in memory, other threads
/// can join it by name for as long as the second result is kept.
pub(crate) async fn locate(
    config: Config,
    placement: Placement,
) -> Result<(JoinParams, Option<Arc<InMemoryGroup>>)> {
    if let Some(address) = config.coordinator.clone() {
        // A coordinator that cannot start is usually no error, since another rank may run one.
        if let Some(path) = config.trace.as_ref().filter(|_| config.host_coordinator) {
            TraceFile::new(path).check()?;
        }
        let env = Environment::of_caller(&config)?;
        return Ok((JoinParams::new(address, config, env, placement), None));
    }
    refuse_if_simulated(match config.in_memory_world_size {
        Some(_) => IN_MEMORY,
        None => {
            "joins with settings that name no coordinator, and so would be alone; start from \
                 `Config::from_env`, called inside the process"
        }
    })?;
    let group = match config.in_memory_world_size {
        Some(world_size) => InMemoryGroup::named(&config, world_size),
        None => Arc::new(InMemoryGroup::new(&config, 1)),
    };
    Ok((group.params(config, placement).await?, Some(group)))
}

#[cfg(not(feature = "federated"))]
async fn join_federation(_: Config) -> Result<Arc<dyn Backend>> {
    let text = "this program was built without the `federated` feature of allhands";
    Err(crate::Error::new(crate::ErrorKind::Unsupported, text))
}

pub(super) async fn in_memory(world_size: usize) -> Result<Vec<Arc<dyn Backend>>> {
    refuse_if_simulated(IN_MEMORY)?;
    let config = Config::default().world_size(world_size);
    let group = InMemoryGroup::new(&config, config.validate_for_coordinator()?);
    let join = async |rank| {
        group.params(config.clone().rank(rank), Placement::OwnThread).await?.join().await
    };
    try_join_all((0..world_size).map(join)).await
}

/// The network and coordinator of a group within this process.
pub(crate) struct InMemoryGroup {
    env: Environment,
    coordinator: Shared<BoxFuture<'static, Result<Arc<Coordinator>>>>,
}

/// The named groups that threads are joining now. A name is free again once all the group's threads
/// have joined.
static NAMED_GROUPS: Mutex<BTreeMap<Option<String>, Weak<InMemoryGroup>>> =
    Mutex::new(BTreeMap::new());

impl InMemoryGroup {
    fn new(config: &Config, world_size: usize) -> Self {
        let env = Environment::in_memory();
        let config = Config { world_size: Some(world_size), rank: None, ..config.clone() };
        let start = Coordinator::start_in(env.clone(), String::new(), config);
        Self { env, coordinator: start.map(|started| started.map(Arc::new)).boxed().shared() }
    }

    fn named(config: &Config, world_size: usize) -> Arc<Self> {
        let mut groups = NAMED_GROUPS.lock();
        groups.retain(|_, group| group.strong_count() > 0);
        let entry = groups.entry(config.in_memory_group.clone()).or_default();
        let group = entry.upgrade().unwrap_or_else(|| Arc::new(Self::new(config, world_size)));
        *entry = Arc::downgrade(&group);
        group
    }

    async fn params(&self, config: Config, placement: Placement) -> Result<JoinParams> {
        let coordinator = self.coordinator.clone().await?;
        let (address, env) = (coordinator.address().to_owned(), self.env.clone().on_host(&config));
        Ok(JoinParams::new(address, config, env, placement).hosting(coordinator))
    }
}
