//! Lets a rank start a new coordinator, as a deputy when the group has lost its own, or as the heir of a
//! coordinator that hands over. The module also keeps the coordinators that run in the rank's process.

use std::convert::Infallible;
use std::future::pending;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{LocalBoxFuture, Shared, join_all};
use parking_lot::Mutex;
use tracing::warn;

use crate::actors::coordinator::terms::Predecessor;
use crate::actors::coordinator::{Coordinator, Legacy, Takeover};
use crate::config::Config;
use crate::net::Environment;
use crate::net::dialer::Dialer;
use crate::net::listening::resolve;
use crate::net::probe::Target;
use crate::protocol::control::{Contact, Welcome};
use crate::protocol::value;

const HOSTING_PERIOD: Duration = Duration::from_secs(1);

/// The coordinators in this rank's process. They pass from each of the rank's groups to the next, and
/// stop when it has left the last.
#[derive(Default)]
pub(crate) struct Hosted {
    /// The coordinator at the job's first address.
    first: Mutex<Option<Arc<Coordinator>>>,
    as_deputy: Mutex<Vec<Coordinator>>,
}

impl Hosted {
    pub fn new(first: Arc<Coordinator>) -> Self {
        Self { first: Mutex::new(Some(first)), as_deputy: Mutex::default() }
    }

    /// Starts the coordinator at the job's first address, unless this rank or another process has done so.
    pub async fn start_first(&self, places: &[String], config: &Config, env: &Environment) {
        if self.first.lock().is_none() {
            let started = Coordinator::start_for_rank(places, config, env).await;
            *self.first.lock() = started.map(Arc::new);
        }
    }

    /// Stops the deputy's coordinators unless the `next` group uses them. A coordinator that is in use
    /// will hand over when it is dropped.
    pub fn settle(&self, next: Option<&Welcome>) {
        let mut started = self.as_deputy.lock();
        for coordinator in &mut *started {
            coordinator.lingers = next.is_some_and(|next| next.coordinator == coordinator.id);
        }
        started.retain(|coordinator| coordinator.lingers || next.is_none());
    }

    /// Stops the coordinators that belong to this rank alone, and gives each up to `limit` to hand over.
    pub async fn retire(&self, limit: Duration, env: &Environment) {
        let first = self.first.lock().take().filter(|it| it.lingers);
        let others = std::mem::take(&mut *self.as_deputy.lock());
        let all = first.as_deref().into_iter().chain(&others);
        join_all(all.map(|coordinator| coordinator.retire(env.clock.sleep(limit)))).await;
    }
}

/// What a rank needs to start a coordinator.
pub(crate) struct Standby {
    pub hosted: Weak<Hosted>,
    pub first_address: String,
}

/// Gives the address of a coordinator that this rank has started, or `None` if it could not start one.
pub(super) type Started = Shared<LocalBoxFuture<'static, Option<String>>>;

impl Standby {
    /// Runs while the rank waits to join. The process that had the first address may give it up meanwhile,
    /// and no other rank may be set to take it.
    pub async fn keep_trying_to_host(
        &self,
        places: &[String],
        config: &Config,
        env: &Environment,
    ) -> Infallible {
        while !places.is_empty() {
            env.clock.sleep(HOSTING_PERIOD).await;
            let Some(hosted) = self.hosted.upgrade() else { break };
            hosted.start_first(places, config, env).await;
        }
        pending().await
    }

    /// Starts a coordinator in place of a lost coordinator.
    pub(super) fn take_over(&self, listener: &str, dialer: Rc<Dialer>) -> Started {
        let Dialer { env, welcome, coordinator_ip, .. } = &*dialer;
        let target = |contact: &Contact| Target {
            address: resolve(&contact.address, *coordinator_ip),
            is_on_our_host: contact.host_id == env.host_id,
        };
        let listeners = welcome.contacts.iter().map(|(&rank, it)| (rank, target(it))).collect();
        self.start(Ok(Legacy::Lost(Predecessor { job: welcome.job, listeners })), listener, dialer)
    }

    /// Starts a coordinator from the `snapshot` of a coordinator that hands over.
    pub(super) fn inherit(&self, snapshot: &[u8], listener: &str, dialer: Rc<Dialer>) -> Started {
        self.start(value::decode(snapshot).map(Legacy::HandedOver), listener, dialer)
    }

    /// Starts a coordinator on the interface of the rank's `listener`.
    fn start(&self, legacy: Result<Legacy, String>, listener: &str, dialer: Rc<Dialer>) -> Started {
        let (hosted, first_address) = (self.hosted.clone(), self.first_address.clone());
        let listen = listener.parse().map(|it: SocketAddr| SocketAddr::new(it.ip(), 0).to_string());
        let start = async move {
            let Dialer { ref env, ref config, ref welcome, coordinator_ip, .. } = *dialer;
            let (founding, rank_address) = (welcome.founding, welcome.contact.address.clone());
            let takeover =
                Takeover { legacy: legacy?, founding, first_address, rank_address, coordinator_ip };
            let listen = listen.unwrap_or_default();
            let started =
                Coordinator::take_over(env.clone(), listen, config.clone(), takeover).await;
            let mut coordinator = started.map_err(|error| error.to_string())?;
            let Some(hosted) = hosted.upgrade() else { return Ok(None) };
            // An heir's coordinator serves the present group, so it must be handed over in its turn.
            coordinator.lingers = coordinator.id == welcome.coordinator;
            let address = coordinator.address().to_owned();
            hosted.as_deputy.lock().push(coordinator);
            Ok(Some(address))
        };
        let warn = |why: &String| warn!("this rank cannot take over: {why}");
        start.map(move |outcome| outcome.inspect_err(warn).ok()?).boxed_local().shared()
    }
}
