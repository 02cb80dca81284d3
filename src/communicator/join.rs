//! Finds the group that a [`Config`] describes, and joins it.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared, try_join_all};
use parking_lot::Mutex;

use super::Communicator;
use super::rank::{JoinParams, Placement};
use crate::actors::Coordinator;
use crate::config::Config;
use crate::error::Result;
#[cfg(feature = "federated")]
use crate::federated::client::join as join_federation;
use crate::net::Environment;

pub(super) async fn join(config: Config, placement: Placement) -> Result<Communicator> {
    config.validate()?;
    let (backend, is_distributed) = if let Some(address) = config.coordinator.clone() {
        let env = Environment::between_processes(&config);
        let host = Coordinator::start_for_rank(&config).await;
        (
            JoinParams::new(address, config, env, placement)
                .hosting(host.map(Arc::new))
                .join()
                .await?,
            true,
        )
    } else if config.is_federated() {
        (join_federation(config).await?, true)
    } else if let Some(world_size) = config.in_memory_world_size {
        return MeetingPlace::named(&config, world_size).join(config, placement).await;
    } else {
        (MeetingPlace::new(&config, 1).join(config, placement).await?.backend, false)
    };
    Ok(Communicator::new(backend, is_distributed))
}

#[cfg(not(feature = "federated"))]
async fn join_federation(_: Config) -> Result<Arc<dyn crate::call::Backend>> {
    let text = "this program was built without the `federated` feature of allhands";
    Err(crate::Error::new(crate::ErrorKind::Unsupported, text))
}

pub(super) async fn in_memory(world_size: usize) -> Result<Vec<Communicator>> {
    let config = Config::default().world_size(world_size);
    let place = MeetingPlace::new(&config, config.validate_for_coordinator()?);
    try_join_all(
        (0..world_size).map(|rank| place.join(config.clone().rank(rank), Placement::OwnThread)),
    )
    .await
}

/// The network and coordinator of a group within this process.
struct MeetingPlace {
    env: Environment,
    coordinator: Shared<BoxFuture<'static, Result<Arc<Coordinator>>>>,
}

/// The places at which threads are joining now. A name is free again once they have all joined.
static NAMED_PLACES: Mutex<BTreeMap<Option<String>, Weak<MeetingPlace>>> =
    Mutex::new(BTreeMap::new());

impl MeetingPlace {
    fn new(config: &Config, world_size: usize) -> Self {
        let env = Environment::in_memory();
        let config = Config { world_size: Some(world_size), rank: None, ..config.clone() };
        let start = Coordinator::start_in(env.clone(), String::new(), config);
        Self { env, coordinator: start.map(|started| started.map(Arc::new)).boxed().shared() }
    }

    fn named(config: &Config, world_size: usize) -> Arc<Self> {
        let mut places = NAMED_PLACES.lock();
        places.retain(|_, place| place.strong_count() > 0);
        let entry = places.entry(config.in_memory_group.clone()).or_default();
        let place = entry.upgrade().unwrap_or_else(|| Arc::new(Self::new(config, world_size)));
        *entry = Arc::downgrade(&place);
        place
    }

    async fn join(&self, config: Config, placement: Placement) -> Result<Communicator> {
        let coordinator = self.coordinator.clone().await?;
        let (address, env) = (coordinator.address().to_owned(), self.env.clone().on_host(&config));
        let params = JoinParams::new(address, config, env, placement).hosting(Some(coordinator));
        Ok(Communicator::new(params.join().await?, true))
    }
}
