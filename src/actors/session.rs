//! One rank from joining to leaving: its actors and their threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use actix::dev::channel::AddressReceiver;
use actix::{Addr, Context};
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{Either, Shared, select};
use parking_lot::Mutex;

use super::admission::{Admission, apply};
use super::directory::Directory;
use super::engine::Members;
use super::environment::{Thread, mailbox};
use super::group::Staff;
use super::member::Member;
use super::news::News;
use super::park::block_until;
use super::rank::{RankActor, Stop};
use super::regroup::Strike;
use super::switchboard::Switchboard;
use super::uplink::{ABANDON_TIMEOUT, Bulletin, Colleagues, Command, DRAIN_TIMEOUT, Uplink};
use super::{Coordinator, Environment};
use crate::call::Backend;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::control::{Contact, Past, Steering, WORLD, Welcome};
use crate::transport::Patience;

/// How long `abort` and `drop` wait for the coordinator to acknowledge.
pub(super) const ACKNOWLEDGE_TIMEOUT: Duration = Duration::from_secs(2);

/// Where the rank actor runs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Placement {
    OwnThread,
    CallersThread,
}

/// All that it takes to join a group, and later the groups that take over from it.
#[derive(Clone)]
pub(crate) struct Recipe {
    pub(super) address: String,
    /// Whether to keep dialling if nothing listens at that address.
    pub(super) awaits_restart: bool,
    pub(super) config: Config,
    pub(super) env: Environment,
    placement: Placement,
    host: Option<Arc<Coordinator>>,
    pub(super) strike: Option<Strike>,
    news: Arc<News>,
}

impl Recipe {
    /// `address` is the coordinator's.
    pub fn new(address: String, config: Config, env: Environment, placement: Placement) -> Self {
        let (host, strike, news) = Default::default();
        Self { address, awaits_restart: true, config, env, placement, host, strike, news }
    }

    /// Keeps a coordinator running until the rank has left.
    pub fn hosting(self, host: Option<Arc<Coordinator>>) -> Self {
        Self { host, ..self }
    }

    /// Joins as a new rank, or with the `past` of an earlier group.
    pub async fn join(self, past: Option<Past>) -> Result<Arc<dyn Backend>> {
        let (uplink, uplink_mailbox) = mailbox::<Uplink>();
        let (rank_actor, rank_mailbox) = mailbox::<RankActor>();
        let (admitted, admission) = oneshot::channel();
        let (has_ended, ended) = oneshot::channel::<()>();
        let Self { address, awaits_restart, config, env, host, .. } = self.clone();
        let session = Arc::new(Session {
            uplink: uplink.clone(),
            rank_actor: rank_actor.clone(),
            bulletin: Arc::new(Bulletin { news: self.news.clone(), ..Bulletin::default() }),
            welcome: OnceLock::new(),
            recipe: Mutex::default(),
            may_block: env.spawner.may_block(),
            ended: ended.shared(),
            resources: Mutex::new((Vec::new(), host)),
        });
        let thread = self.start_rank_actor(rank_mailbox)?;
        session.resources.lock().0.push(thread);

        let bulletin = session.bulletin.clone();
        let control = async move || {
            let (mut admitted, _has_ended) = (admitted, has_ended);
            let application = apply(&address, awaits_restart, &config, &env, past);
            let outcome = match select(pin!(application), admitted.cancellation()).await {
                Either::Left((outcome, _)) => outcome,
                Either::Right(_) => return,
            };
            let Admission { stream, listeners, credentials, welcome } = match outcome {
                Ok(admission) => admission,
                Err(error) => return drop(admitted.send(Err(error))),
            };
            bulletin.news.enter(&welcome.roster);
            let _ = admitted.send(Ok(welcome.clone()));
            let host = welcome
                .host
                .filter(|&host| host != welcome.rank)
                .and_then(|host| Some((host, welcome.roster.get(host)?.clone())));
            let coordinator_ip = stream.route().map(|route| route.peer.ip());
            let directory = Directory {
                env: env.clone(),
                credentials,
                config: config.clone(),
                welcome,
                coordinator_ip,
            };
            let switchboard = Switchboard::new(directory, listeners, bulletin.clone());
            let colleagues =
                Colleagues { own_address: uplink, rank_actor, switchboard, bulletin, host };
            Context::with_receiver(uplink_mailbox)
                .into_future(Uplink::new(stream, &config, env, colleagues))
                .await;
        };
        let control = Box::new(|| control().boxed_local());
        let thread = self.env.spawner.spawn_apart("allhands-control", true, control);
        session.resources.lock().0.push(thread.map_err(Error::no_thread)?);

        let stopped = |_| Error::new(ErrorKind::Join, "the control thread stopped");
        let welcome = admission.await.map_err(stopped)??;
        Ok(self.take_seat(session, welcome))
    }

    fn start_rank_actor(&self, mailbox: AddressReceiver<RankActor>) -> Result<Thread> {
        let run = move || Context::with_receiver(mailbox).into_future(RankActor).boxed_local();
        let spawner = &self.env.spawner;
        if self.placement == Placement::OwnThread {
            return spawner
                .spawn_apart("allhands-rank", false, Box::new(run))
                .map_err(Error::no_thread);
        }
        // tokio has no way to ask whether a `LocalSet` is running.
        catch_unwind(AssertUnwindSafe(|| spawner.spawn(run()))).map_err(|_| {
            Error::new(ErrorKind::Config, "join_local needs a tokio LocalSet or an actix system")
        })?;
        Ok(Thread::default())
    }

    fn take_seat(self, session: Arc<Session>, welcome: Welcome) -> Arc<dyn Backend> {
        let Welcome { rank, job, roster, .. } = session.welcome.get_or_init(|| welcome).clone();
        let staff = Staff {
            rank_actor: session.rank_actor.clone(),
            uplink: session.uplink.clone(),
            clock: self.env.clock.clone(),
            placement: self.placement,
            job,
            steering: Steering::of(&self.config),
            patience: patience(rank, &roster, self.env.cores),
        };
        *session.recipe.lock() = Some(self);
        let members =
            Members { group: WORLD, rank, world_ranks: (0..roster.len()).collect(), roster };
        Arc::new(Member::new(members, staff, session))
    }
}

fn patience(rank: usize, roster: &[Contact], cores: Option<usize>) -> Patience {
    let neighbours =
        roster.iter().filter(|contact| contact.host_id == roster[rank].host_id).count();
    cores.map_or(
        Patience::None,
        |cores| if neighbours > cores { Patience::Yield } else { Patience::Spin },
    )
}

/// A rank's actors and threads. The last handle of any of its groups takes this with it.
pub(super) struct Session {
    pub uplink: Addr<Uplink>,
    rank_actor: Addr<RankActor>,
    pub bulletin: Arc<Bulletin>,
    welcome: OnceLock<Welcome>,
    /// Taken by whatever ends the session: `close`, `recover` or `admit`.
    pub recipe: Mutex<Option<Recipe>>,
    may_block: bool,
    /// Ends with the control thread's task.
    pub ended: Shared<oneshot::Receiver<()>>,
    resources: Mutex<(Vec<Thread>, Option<Arc<Coordinator>>)>,
}

impl Session {
    pub fn welcome(&self) -> &Welcome {
        self.welcome.get().expect("handles exist only after the welcome")
    }

    /// Whether `future` ended within `limit`.
    pub fn wait_for(&self, limit: Duration, future: impl Future) -> bool {
        self.may_block && block_until(Some(Instant::now() + limit), future).is_some()
    }

    /// Waits for the threads, once they are ending.
    pub fn release(&self) {
        self.rank_actor.do_send(Stop);
        let (threads, _host) = std::mem::take(&mut *self.resources.lock());
        threads.into_iter().for_each(Thread::join);
    }
}

impl Drop for Session {
    /// Blocks, for a bounded time, because the process may exit next and outrun the goodbye.
    fn drop(&mut self) {
        self.uplink.do_send(Command::Depart { wait: false });
        if self.wait_for(ABANDON_TIMEOUT + DRAIN_TIMEOUT + ACKNOWLEDGE_TIMEOUT, self.ended.clone())
        {
            self.release();
        }
        self.rank_actor.do_send(Stop);
    }
}
