//! The coordinator: it forms groups, watches them, and decides whose fault a failure is. It never
//! carries payload.
//!
//! The decisions are made by plain logic that is given messages and the time: [`lobby`] until a
//! group is complete, then [`job`]. The [`actor`] connects that logic to the network.

mod actor;
mod job;
mod lobby;
mod mismatch;
mod progress;
mod registry;

use actix::Addr;
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::Shared;
use parking_lot::Mutex;
use std::sync::Arc;

use actor::{Command, CoordinatorActor, Watch};

use super::Environment;
use super::connection::check_exposure;
use super::environment::{Thread, mailbox};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};

/// Numbers the coordinator's connections.
type ConnectionId = u64;

/// A coordinator running on a thread of this process, for launchers and other programs that start
/// ranks themselves.
///
/// Ranks name its [`address`](Self::address) in [`Config::coordinator`]. It forms a group each time
/// that enough of them have arrived. Dropping it stops it, and groups that are still running fail
/// with [`ErrorKind::CoordinatorLost`].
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
    actor: Addr<CoordinatorActor>,
    failure: Arc<Mutex<Option<Error>>>,
    finished: Shared<oneshot::Receiver<Result<()>>>,
    thread: Thread,
}

impl Coordinator {
    /// Listens on `listen`, a `host:port` whose port may be 0. Of `config` it uses the world size,
    /// which must be set, the token and `insecure`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`] if it cannot listen there, or if other hosts could reach it and there
    /// is neither a token nor the `insecure` setting.
    pub async fn start(listen: &str, config: Config) -> Result<Self> {
        let env = Environment::between_processes(&config);
        Self::start_in(env, listen.to_owned(), config).await
    }

    pub(crate) async fn start_in(env: Environment, listen: String, config: Config) -> Result<Self> {
        let world_size = config.validate_for_coordinator()?;
        let (actor, receiver) = mailbox();
        let (listening, address) = oneshot::channel();
        let (finish, finished) = oneshot::channel();
        let failure = Arc::<Mutex<Option<Error>>>::default();
        let watch = Watch { failure: failure.clone(), finish: Some(finish) };
        let spawner = env.spawner.clone();
        let serve = async move || {
            let listener = env.network.listen(&listen).await;
            let listener = listener
                .map_err(|error| {
                    Error::new(ErrorKind::Config, format!("cannot listen on {listen:?}: {error}"))
                })
                .and_then(|listener| check_exposure(&*listener, &config).map(|()| listener));
            let address = listener.as_ref().map(|listener| listener.address().to_owned());
            if let (Ok(()), Ok(listener)) =
                (listening.send(address.map_err(Error::clone)), listener)
            {
                let token = config.token.unwrap_or_default();
                CoordinatorActor::run(receiver, listener, token, world_size, env, watch).await;
            }
        };
        let thread =
            spawner.spawn_apart("allhands-coordinator", true, Box::new(|| serve().boxed_local()));
        let thread = thread.map_err(|error| {
            Error::new(ErrorKind::Join, format!("cannot start a thread: {error}"))
        })?;
        // Made first, so that the actor is stopped if this future is dropped.
        let mut coordinator =
            Self { address: String::new(), actor, failure, finished: finished.shared(), thread };
        coordinator.address = address.await.map_err(Error::unanswered)??;
        Ok(coordinator)
    }

    /// The address that it listens on, with the port that it got.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Waits until the first group has ended or failed to form, and returns its error, if any.
    pub async fn finished(&self) -> Result<()> {
        self.finished.clone().await.map_err(Error::unanswered)?
    }

    /// What went wrong first in the latest group, if anything has so far.
    pub fn failure(&self) -> Option<Error> {
        self.failure.lock().clone()
    }

    /// Tells it that a rank's process has ended, as in `"exited with status 3"`, and waits until
    /// [`failure`](Self::failure) reflects that. Nobody then waits for this rank, to join or to
    /// call. A rank that had left its group is no failure.
    pub async fn report_exit(&self, rank: usize, how: &str) {
        let (done, handled) = oneshot::channel();
        self.actor.do_send(Command::Exited { rank, how: how.to_owned(), done });
        let _ = handled.await;
    }
}

impl std::fmt::Debug for Coordinator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Coordinator").field("address", &self.address).finish_non_exhaustive()
    }
}

impl Drop for Coordinator {
    fn drop(&mut self) {
        self.actor.do_send(Command::Stop);
        std::mem::take(&mut self.thread).join();
    }
}
