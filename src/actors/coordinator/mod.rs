//! The coordinator: it forms groups, watches them, and decides whose fault a failure is. It never
//! carries payload.
//!
//! The decisions are made by plain logic that is given messages and the time: [`forming`] until a
//! group is complete, then [`job`], and after a failure [`forming`] again. The [`actor`] connects that
//! logic to the network.

mod actor;
mod forming;
mod job;
pub(crate) mod output;
pub(crate) mod registry;

use std::sync::Arc;

use futures::channel::{mpsc, oneshot};
use futures::future::Shared;
use futures::{FutureExt, Stream};
use parking_lot::Mutex;

use actor::{Command, CoordinatorActor, Observers};
use registry::Terms;

use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::net::credentials::Credentials;
use crate::net::{Environment, listening};
use crate::protocol::event::Event;
use crate::runtime::{Thread, wind_down};

/// A coordinator running on a thread of this process, for launchers and other programs that start
/// ranks themselves.
///
/// Ranks name its [`address`](Self::address) in [`Config::coordinator`]. It forms a group once
/// enough of them have arrived, and may form another when that has ended. Dropping it stops it, and
/// a group that is still running fails with [`ErrorKind::CoordinatorLost`].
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
    actor: mpsc::UnboundedSender<Command>,
    failure: Arc<Mutex<Option<Error>>>,
    finished: Shared<oneshot::Receiver<Result<()>>>,
    thread: Thread,
    /// It is a rank's, and must outlast the other ranks.
    pub(crate) lingers: bool,
}

impl Coordinator {
    /// Listens on `listen`, a `host:port` whose port may be 0. Of `config` it uses the world size,
    /// which must be set, `min_ranks`, the recovery timeout, and the settings that keep strangers out.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`] if it cannot listen there, or if other hosts could reach it and there
    /// is no token, no TLS and no `insecure` setting.
    pub async fn start(listen: &str, config: Config) -> Result<Self> {
        let env = Environment::between_processes(&config);
        Self::start_in(env, listen.to_owned(), config).await
    }

    /// Serves a launcher's group from its rank 0, unless that is somebody else's job.
    pub(crate) async fn start_for_rank(config: &Config) -> Option<Self> {
        for place in config.places_to_host() {
            match Self::start(&place, config.clone()).await {
                Ok(coordinator) => return Some(coordinator),
                Err(error) => tracing::info!("this rank is not the coordinator: {error}"),
            }
        }
        None
    }

    pub(crate) async fn start_in(env: Environment, listen: String, config: Config) -> Result<Self> {
        let world_size = config.validate_for_coordinator()?;
        let credentials = Credentials::load(&config)?;
        let (actor, receiver) = mpsc::unbounded();
        let (listening, address) = oneshot::channel();
        let (finish, finished) = oneshot::channel();
        let failure = Arc::<Mutex<Option<Error>>>::default();
        let observers =
            Observers { failure: failure.clone(), finish: Some(finish), subscribers: Vec::new() };
        let (spawner, is_hosted) = (env.spawner.clone(), config.may_host);
        let serve = async move || {
            let listener = match listen.strip_suffix(":0").filter(|_| config.may_host) {
                Some(host) => listening::listen(host, &config, &env).await,
                None => env.network.listen(&listen).await.map_err(|error| {
                    Error::new(ErrorKind::Config, format!("cannot listen on {listen:?}: {error}"))
                }),
            };
            let listener = listener
                .and_then(|listener| credentials.check_exposure(&*listener).map(|()| listener));
            let address = listener.as_ref().map(|listener| listener.address().to_owned());
            if let (Ok(()), Ok(listener)) =
                (listening.send(address.map_err(Error::clone)), listener)
            {
                let socket = listener.address().parse::<std::net::SocketAddr>();
                let wildcard =
                    socket.ok().map(|socket| socket.ip()).filter(|ip| ip.is_unspecified());
                let Config { min_ranks, recovery_timeout, .. } = config;
                let process = (env.host_id, env.process);
                let terms =
                    Terms { world_size, min_ranks, recovery_timeout, wildcard, process, is_hosted };
                CoordinatorActor::run(receiver, listener, credentials, terms, env, observers).await;
            }
        };
        let thread = spawner.start("allhands-coordinator", true, serve)?;
        // Made first, so that the actor is stopped if this future is dropped.
        let (finished, lingers) = (finished.shared(), is_hosted);
        let mut coordinator =
            Self { address: String::new(), actor, failure, finished, thread, lingers };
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
        self.send(Command::Subscribe(subscriber));
        events
    }

    /// Waits until the first group, and any that took over from it, has ended or failed to form.
    /// Returns the last one's error, if any.
    pub async fn finished(&self) -> Result<()> {
        self.finished.clone().await.map_err(Error::unanswered)?
    }

    /// What went wrong first in the latest group, if anything has so far.
    pub fn failure(&self) -> Option<Error> {
        self.failure.lock().clone()
    }

    /// Tells it that the process that asked for `rank` has ended, as in `"exited with status 3"`, and
    /// waits until [`failure`](Self::failure) reflects that. Nobody then waits for it to call, nor,
    /// unless `min_ranks` is set, to join. A rank that had left its group is no failure.
    pub async fn report_exit(&self, rank: usize, how: &str) {
        let (done, handled) = oneshot::channel();
        self.send(Command::Exited { rank, how: how.to_owned(), done });
        let _ = handled.await;
    }

    /// These ranks of a group that another coordinator formed will not come to recover.
    pub(crate) fn report_gone(&self, job: u64, ranks: Vec<usize>) {
        self.send(Command::Gone { job, ranks });
    }

    /// If the actor has stopped, the command is dropped, and any sender in it.
    fn send(&self, command: Command) {
        let _ = self.actor.unbounded_send(command);
    }
}

impl std::fmt::Debug for Coordinator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Coordinator").field("address", &self.address).finish_non_exhaustive()
    }
}

impl Drop for Coordinator {
    fn drop(&mut self) {
        let waits = self.lingers && !std::thread::panicking();
        self.send(if waits { Command::StopWhenIdle } else { Command::Stop });
        let thread = std::mem::take(&mut self.thread);
        if self.lingers { wind_down(|| thread.join()) } else { thread.join() }
    }
}
