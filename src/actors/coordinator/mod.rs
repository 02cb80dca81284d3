//! The coordinator: it forms groups, watches them, and decides whose fault a failure is. It never
//! carries payload.
//!
//! The decisions are made by plain logic that is given messages and the time: [`forming`] until a
//! group is complete, then [`job`], and after a failure [`forming`] again. The [`actor`] connects that
//! logic to the network.

mod actor;
mod announcer;
mod forming;
mod job;
pub(crate) mod output;
pub(crate) mod registry;
pub(crate) mod terms;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use futures::channel::{mpsc, oneshot};
use futures::future::{OptionFuture, Shared, join, select};
use futures::{FutureExt, Stream};
use parking_lot::Mutex;

use actor::{CoordinatorActor, CoordinatorCommand, Observers};
use announcer::Announcer;
use registry::Snapshot;
use terms::{Predecessor, Terms};

use crate::config::{Config, with_port};
use crate::error::{Error, ErrorKind, Result};
use crate::net::credentials::Credentials;
use crate::net::{Environment, descriptors, listening, listing, monitor};
use crate::protocol::control::{Founding, Move};
use crate::protocol::event::Event;
use crate::runtime::{Spawner, Thread, block_on};
use crate::trace::{Collector, TraceFile};
use crate::transport::Listener;

/// A coordinator running on a thread of this process, for launchers and other programs that start
/// ranks themselves.
///
/// Ranks name its [`address`](Self::address) in [`Config::coordinator`]. It forms a group once enough
/// ranks have arrived, and may form another group when the first has ended. Dropping it stops it, and a
/// group that is still running fails with [`ErrorKind::CoordinatorLost`]. If that group recovers, one
/// of its ranks takes over.
///
/// ```
/// use allhands::{Communicator, Config, Coordinator};
///
/// # futures::executor::block_on(async {
/// let coordinator = Coordinator::start("127.0.0.1:0", Config::default().world_size(1)).await?;
/// let comm = Communicator::join(Config::default().coordinator(coordinator.address())).await?;
/// comm.close().await?;
/// coordinator.finished().await
/// # }).unwrap();
/// ```
pub struct Coordinator {
    address: String,
    actor: mpsc::UnboundedSender<CoordinatorCommand>,
    failure: Arc<Mutex<Option<Error>>>,
    finished: Shared<oneshot::Receiver<Result<()>>>,
    stopped: Shared<oneshot::Receiver<()>>,
    thread: Thread,
    spawner: Arc<dyn Spawner>,
    /// Whether the coordinator runs inside a rank. Dropping it then waits until it has handed its
    /// job over to another rank, or the job has ended.
    pub(crate) lingers: bool,
    /// The number that names it in its welcomes.
    pub(crate) id: u64,
}

/// Why a rank starts a coordinator for a job that has had another coordinator.
pub(crate) enum Legacy {
    /// The other coordinator is lost.
    Lost(Predecessor),
    /// The other coordinator hands the job over.
    HandedOver(Box<Snapshot>),
}

/// What a deputy or an heir knows for the coordinator that it starts.
pub(crate) struct Takeover {
    pub legacy: Legacy,
    pub founding: Founding,
    /// Where restarted ranks look for the coordinator.
    pub first_address: String,
    /// Where the other ranks dial the deputy.
    pub rank_address: String,
    /// The IP address at which the deputy has reached its group's coordinator.
    pub coordinator_ip: Option<IpAddr>,
}

impl Coordinator {
    /// Listens on `listen`, a `host:port` whose port may be 0. From `config` it uses the world size,
    /// which must be set, `min_ranks`, the recovery timeout, the [`trace`](Config::trace), and the
    /// settings that keep strangers out.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`] if it cannot listen there or write the trace, or if other hosts could reach
    /// it and there is no token, no TLS and no `insecure` setting.
    pub async fn start(listen: &str, config: Config) -> Result<Self> {
        Self::start_in(Environment::of_caller(&config)?, listen.to_owned(), config).await
    }

    /// Starts the coordinator in a rank's process, at the first of these `places` that is free. Returns
    /// `None` if another process coordinates.
    pub(crate) async fn start_for_rank(
        places: &[String],
        config: &Config,
        env: &Environment,
    ) -> Option<Self> {
        for place in places {
            match Self::start_in(env.clone(), place.clone(), config.clone()).await {
                Ok(coordinator) => return Some(coordinator),
                Err(error) => tracing::debug!("this rank is not the coordinator: {error}"),
            }
        }
        None
    }

    pub(crate) async fn start_in(env: Environment, listen: String, config: Config) -> Result<Self> {
        let (world_size, is_hosted) = (config.validate_for_coordinator()?, config.host_coordinator);
        config.trace.iter().try_for_each(|path| TraceFile::new(path).check())?;
        let Config { min_ranks, is_launcher: is_sole, .. } = config;
        let founding = Founding { world_size, min_ranks, is_hosted, is_sole };
        let mut coordinator = Self::serve(env, listen, config, founding, None).await?;
        coordinator.lingers = is_hosted;
        Ok(coordinator)
    }

    /// Starts a deputy's coordinator. Its [`address`](Self::address) names the host by which the other
    /// ranks know the deputy.
    pub(crate) async fn take_over(
        env: Environment,
        listen: String,
        config: Config,
        takeover: Takeover,
    ) -> Result<Self> {
        let config = Config { host_coordinator: true, ..config };
        Self::serve(env, listen, config, takeover.founding, Some(takeover)).await
    }

    async fn serve(
        env: Environment,
        listen: String,
        config: Config,
        founding: Founding,
        takeover: Option<Takeover>,
    ) -> Result<Self> {
        let credentials = Credentials::load(&config)?;
        let (actor, receiver) = mpsc::unbounded();
        let ((listening, address), (finish, finished)) = (oneshot::channel(), oneshot::channel());
        let (has_stopped, stopped) = oneshot::channel();
        let failure = Arc::<Mutex<Option<Error>>>::default();
        let own = (!founding.is_sole).then_some((env.host_id, env.process));
        let collector = config.trace.as_ref().map(|_| Arc::new(Mutex::new(Collector::new(own))));
        let file = config.trace.as_deref().map(TraceFile::new).zip(collector.clone());
        let last_write = file.map(|(file, it)| file.follow(it, env.clone())).transpose()?;
        let mut observers = Observers {
            collector,
            failure: failure.clone(),
            finish: Some(finish),
            subscribers: Vec::new(),
            announcer: None,
        };
        let id = match &takeover {
            Some(Takeover { legacy: Legacy::HandedOver(snapshot), .. }) => snapshot.coordinator,
            _ => u64::from_le_bytes(env.random_bytes()),
        };
        let (spawner, commands) = (env.spawner.clone(), actor.clone());
        let serve = async move || {
            let _has_stopped: oneshot::Sender<()> = has_stopped;
            let listener = match bind(&listen, &config, &credentials, &env).await {
                Ok(listener) => listener,
                Err(error) => return drop(listening.send(Err(error))),
            };
            let socket = listener.address().parse::<SocketAddr>().ok();
            socket.inspect(|_| descriptors::make_room_for(founding.world_size));
            let host = takeover.as_ref().and_then(|it| it.rank_address.rsplit_once(':'));
            let address = match socket.zip(host) {
                Some((socket, (host, _))) => with_port(host, socket.port()),
                None => listener.address().to_owned(),
            };
            // A sole coordinator needs no proof that a rank has died.
            let local = env.local.as_ref().filter(|_| !founding.is_sole);
            let monitor =
                OptionFuture::from(local.map(|it| it.listen(""))).await.and_then(Result::ok);
            if listening.send(Ok(address.clone())).is_err() {
                return;
            }
            // A coordinator inside a rank is listed by that rank.
            let _listing = socket
                .filter(|_| !config.host_coordinator)
                .and_then(|_| listing::list(&address, &config));
            let Config { recovery_timeout, liveness_timeout, host_coordinator: is_hosted, .. } =
                config;
            let mut terms = Terms {
                founding,
                id,
                monitor: monitor.as_ref().map(|listener| listener.address().to_owned()),
                recovery_timeout,
                wildcard: socket.map(|socket| socket.ip()).filter(|ip| ip.is_unspecified()),
                process: (env.host_id, env.process),
                is_hosted,
                is_traced: config.trace.is_some(),
                first_ip: takeover.as_ref().and_then(|it| it.coordinator_ip),
                predecessor: None,
            };
            let mut snapshot = None;
            let announce = takeover.map(|Takeover { legacy, first_address, .. }| {
                // The announcement lasts long enough for the next deputy to take over from this deputy.
                let (lasts, (sender, news)) =
                    (2 * liveness_timeout + recovery_timeout, mpsc::unbounded());
                let world_size = config.stay.is_none().then_some(founding.world_size);
                observers.announcer =
                    Some((Move { address, world_size, formed: None, lasts }, sender));
                match legacy {
                    Legacy::Lost(predecessor) => terms.predecessor = Some(predecessor),
                    Legacy::HandedOver(state) => snapshot = Some(*state),
                }
                let (credentials, env) = (credentials.clone(), env.clone());
                Announcer { first_address, may_listen: founding.is_hosted, credentials, env }
                    .run(news)
            });
            let _monitor = monitor.map(|listener| {
                let report = move |rank, observation| {
                    drop(commands.unbounded_send(CoordinatorCommand::Observed(rank, observation)))
                };
                env.spawn(monitor::observe(listener, credentials.clone(), env.clone(), report))
            });
            let run = CoordinatorActor::run(
                receiver,
                listener,
                credentials,
                terms,
                snapshot,
                env,
                observers,
            );
            join(
                run.then(|()| OptionFuture::from(last_write.map(|it| it()))),
                OptionFuture::from(announce),
            )
            .await;
        };
        let thread = spawner.start("allhands-coordinator", true, serve)?;
        // The handle is made before we wait, so that the actor is stopped if this future is dropped.
        let (finished, stopped) = (finished.shared(), stopped.shared());
        let mut coordinator = Self {
            address: String::new(),
            actor,
            failure,
            finished,
            stopped,
            thread,
            spawner,
            lingers: false,
            id,
        };
        coordinator.address = address.await.map_err(Error::unanswered)??;
        Ok(coordinator)
    }

    /// The address that it listens on, with the port that it got.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// What happens from now on. The stream ends when the coordinator is dropped.
    pub fn events(&self) -> impl Stream<Item = Event> + Send + Unpin + use<> {
        let (subscriber, events) = mpsc::unbounded();
        self.send(CoordinatorCommand::Subscribe(subscriber));
        events
    }

    /// Waits until the first group, and any group that took over from it, has ended or failed to form.
    /// Returns the last group's error, if any.
    pub async fn finished(&self) -> Result<()> {
        self.finished.clone().await.map_err(Error::unanswered)?
    }

    /// What went wrong first in the latest group, if anything has so far.
    pub fn failure(&self) -> Option<Error> {
        self.failure.lock().clone()
    }

    /// Tells the coordinator that the process that asked for `rank` has ended, and waits until
    /// [`failure`](Self::failure) reflects that. `how` is a phrase such as `"exited with status 3"`.
    ///
    /// No rank then waits for that process to make a call. Unless `min_ranks` is set, no rank waits for
    /// it to join either. It is no failure if the rank had already left its group.
    pub async fn report_exit(&self, rank: usize, how: &str) {
        let (done, handled) = oneshot::channel();
        self.send(CoordinatorCommand::Exited { rank, how: how.to_owned(), done });
        let _ = handled.await;
    }

    /// Hands a running job over and stops. If that has not happened when `patience` ends, it just stops.
    pub(crate) async fn retire(&self, patience: impl Future) {
        self.send(CoordinatorCommand::Retire);
        select(self.stopped.clone(), std::pin::pin!(patience)).await;
        self.send(CoordinatorCommand::Stop);
        let _ = self.stopped.clone().await;
    }

    /// Gives a function that starts the call timeout of every wait afresh.
    #[cfg(feature = "cli")]
    pub(crate) fn wait_excuser(&self) -> impl Fn() + Send + use<> {
        let actor = self.actor.clone();
        move || drop(actor.unbounded_send(CoordinatorCommand::ExcuseWaits))
    }

    /// If the actor has stopped, the command is dropped together with any sender in it, so no caller
    /// waits for a reply.
    fn send(&self, command: CoordinatorCommand) {
        let _ = self.actor.unbounded_send(command);
    }
}

async fn bind(
    listen: &str,
    config: &Config,
    credentials: &Credentials,
    env: &Environment,
) -> Result<Box<dyn Listener>> {
    let listener = match listen.strip_suffix(":0").filter(|_| config.host_coordinator) {
        Some(host) => listening::listen(host, config, env).await?,
        None => env.network.listen(listen).await.map_err(|error| {
            Error::new(ErrorKind::Config, format!("cannot listen on {listen:?}: {error}"))
        })?,
    };
    credentials.check_exposure(&*listener).map(|()| listener)
}

impl std::fmt::Debug for Coordinator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Coordinator").field("address", &self.address).finish_non_exhaustive()
    }
}

impl Drop for Coordinator {
    fn drop(&mut self) {
        let waits = self.lingers && !std::thread::panicking();
        self.send(if waits { CoordinatorCommand::Retire } else { CoordinatorCommand::Stop });
        let thread = std::mem::take(&mut self.thread);
        if !self.lingers || !self.spawner.may_block() {
            return thread.join();
        }
        let stopped = self.stopped.clone();
        self.spawner.wind_down(Box::new(|| {
            // A simulated thread cannot be joined.
            let _ = block_on(stopped);
            thread.join();
        }));
    }
}
