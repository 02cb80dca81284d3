//! A *session* is one rank's stay in a group, from joining to leaving. It owns the rank actor, the task
//! that drives unattended calls, and their threads.

use std::net::IpAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::{mpsc, oneshot};
use futures::future::{Either, Shared, select};
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;

use super::params::{JoinParams, Placement};
use crate::actors::rank::{
    ABANDON_TIMEOUT, DRAIN_TIMEOUT, Hosted, Observers, RankActor, RankCommand, Standby,
};
use crate::engine::data_plane::{Duty, Owner};
use crate::error::{Error, ErrorKind, Result};
use crate::net::join::apply;
use crate::net::listing::list;
use crate::net::monitor;
use crate::net::search::Earlier;
use crate::protocol::control::{GroupId, Steering, Welcome};
use crate::runtime::{Spawner, Thread, block_until};
use crate::succession::Voter;
use crate::transport::WaitStrategy;

/// How long `abort` and `drop` wait for the coordinator to acknowledge.
const ACKNOWLEDGE_TIMEOUT: Duration = Duration::from_secs(2);

/// Shared by the handles of all of a rank's groups, and dropped with the last handle.
pub(super) struct Session {
    pub welcome: Welcome,
    pub owner: Arc<Owner>,
    pub observers: Observers,
    /// The coordinator's address as we dialled it. `coordinator_ip` is the IP address that we reached.
    pub address: String,
    pub coordinator_ip: Option<IpAddr>,
    /// Taken by whatever ends the session: `close`, `recover` or `admit`.
    pub params: Mutex<Option<JoinParams>>,
    pub voter: Arc<Mutex<Voter>>,
    /// Carries requests to detach. The task that holds the [`monitor`] connection receives them.
    pub monitor: mpsc::UnboundedSender<oneshot::Sender<()>>,
    pub threads: Threads,
}

/// What runs for a rank, from before it is admitted. Dropping this makes the rank leave.
pub(super) struct Threads {
    pub actor: mpsc::UnboundedSender<RankCommand>,
    duties: mpsc::UnboundedSender<Duty>,
    /// Ends with the actor.
    ended: Shared<oneshot::Receiver<()>>,
    running: Mutex<(Vec<Thread>, Arc<Hosted>)>,
    spawner: Arc<dyn Spawner>,
}

impl Session {
    /// Joins as a new rank, or as one of an `earlier` group.
    pub async fn start(params: JoinParams, earlier: Option<Earlier>) -> Result<Arc<Self>> {
        let ((actor, commands), (duties, to_drive)) = (mpsc::unbounded(), mpsc::unbounded());
        let ((mut admitted, admission), (has_ended, ended)) =
            (oneshot::channel(), oneshot::channel());
        let JoinParams { address, first_address, config, env, hosted, events, trace, .. } =
            params.clone();
        let (newcomers, loss, relocation, listing, latest) = Default::default();
        let observers = Observers { events, newcomers, loss, relocation, listing, latest, trace };
        let call =
            earlier.as_ref().map_or("join", |it| if it.past.admits { "admit" } else { "recover" });
        observers.trace.lock().note_application(call, env.clock.now());
        let standby = Standby { hosted: Arc::downgrade(&hosted), first_address };
        let list = |address: &str| params.env.is_listed.then(|| list(address, &params.config))?;
        let _while_joining = list(&address);
        let threads = Threads {
            actor,
            duties,
            ended: ended.shared(),
            running: Mutex::new((Vec::new(), hosted)),
            spawner: env.spawner.clone(),
        };
        let driver = start_driver(&params, to_drive)?;
        threads.running.lock().0.push(driver);

        let (observed, duties) = (observers.clone(), threads.duties.clone());
        let (monitor, detach_requests) = mpsc::unbounded();
        let places_to_host =
            if earlier.is_none() { params.places_to_host.clone() } else { Vec::new() };
        let control = async move || {
            let _has_ended: oneshot::Sender<()> = has_ended;
            let application = async {
                tokio::select! {
                    biased;
                    outcome = apply(&address, &config, &env, earlier) => outcome,
                    never = standby.keep_trying_to_host(&places_to_host, &config, &env) => match never {},
                }
            };
            let outcome = match select(pin!(application), admitted.cancellation()).await {
                Either::Left((outcome, _)) => outcome,
                Either::Right(_) => return,
            };
            let admission = match outcome {
                Ok(admission) => admission,
                Err(error) => return drop(admitted.send(Err(error))),
            };
            let coordinator_ip = admission.conversation.route.map(|route| route.peer.ip());
            let place = (admission.welcome.clone(), admission.address.clone(), coordinator_ip);
            let (credentials, own_env) = (admission.credentials.clone(), env.clone());
            let actor = RankActor::run(admission, config, env.clone(), commands, observed, standby);
            let _monitor = env.spawn(async move {
                let stream = monitor::connect(&place.0, &credentials, &own_env).await;
                let _ = admitted.send(Ok(place));
                monitor::hold(stream, detach_requests).await;
            });
            actor.await;
            duties.close_channel();
        };
        let thread = params.env.spawner.start("allhands-control", true, control)?;
        threads.running.lock().0.push(thread);

        let stopped = |_| Error::new(ErrorKind::Join, "the control thread stopped");
        let (welcome, address, coordinator_ip): (Welcome, String, _) =
            admission.await.map_err(stopped)??;
        let actor = threads.actor.clone();
        let owner = Arc::new(Owner {
            notify: Box::new(move |notice| drop(actor.unbounded_send(RankCommand::Notice(notice)))),
            driver: threads.duties.clone(),
            shares_thread: params.placement == Placement::CallersThread,
            clock: params.env.clock.clone(),
            callers: Arc::default(),
            journal: welcome.is_traced.then(|| observers.trace.lock().journal.clone()),
            job: welcome.job,
            steering: Steering::of(&params.config),
            strategy: match params.env.cores {
                None => WaitStrategy::None,
                Some(_) if params.config.stay.is_some() => WaitStrategy::Brief,
                Some(_) if welcome.has_own_core => WaitStrategy::Spin,
                Some(_) => WaitStrategy::Yield { home: welcome.home_core },
            },
        });
        *observers.listing.lock() = list(&address);
        let params = Mutex::new(Some(JoinParams { address: address.clone(), ..params }));
        let voter =
            Voter::new(welcome.coordinator, welcome.founding.is_sole, welcome.lineage.epoch);
        Ok(Arc::new(Self {
            welcome,
            owner,
            observers,
            address,
            coordinator_ip,
            params,
            voter: Arc::new(Mutex::new(voter)),
            monitor,
            threads,
        }))
    }

    /// If the actor has stopped, the command is dropped, and any sender in it.
    pub fn send(&self, command: RankCommand) {
        let _ = self.threads.actor.unbounded_send(command);
    }

    /// Fails a group, and returns the verdict if this thread may wait for it and it comes in time.
    pub fn abort(&self, group: GroupId, error: Error) -> Option<Error> {
        let (aborter, verdict) = oneshot::channel();
        self.send(RankCommand::Abort(group, error, aborter));
        let verdict = verdict.shared();
        if self.threads.spawner.may_block() {
            let verdict = verdict.clone();
            let wait = || drop(block_until(Some(ACKNOWLEDGE_TIMEOUT), verdict));
            self.threads.spawner.wind_down(Box::new(wait));
        }
        verdict.now_or_never()?.ok()
    }
}

/// Starts the task that drives the calls that nobody waits for. If it ends too soon, the actor takes over.
fn start_driver(params: &JoinParams, duties: mpsc::UnboundedReceiver<Duty>) -> Result<Thread> {
    let (run, spawner) = (|| duties.for_each_concurrent(None, Duty::run), &params.env.spawner);
    if params.placement == Placement::OwnThread {
        return spawner.start("allhands-rank", false, run);
    }
    // tokio has no way to ask whether a `LocalSet` is running.
    catch_unwind(AssertUnwindSafe(|| spawner.spawn(run().boxed_local()))).map_err(|_| {
        Error::new(ErrorKind::Config, "join_local needs a tokio LocalSet or an actix system")
    })?;
    Ok(Thread::default())
}

impl Threads {
    /// Leaves the coordinators of this process to the rank's next session.
    pub fn hand_on(&self) {
        self.running.lock().1 = Arc::default();
    }

    /// Waits for the actor to stop, and then for the threads.
    pub async fn join(&self) {
        let _ = self.ended.clone().await;
        self.duties.close_channel();
        let (threads, _host) = std::mem::take(&mut *self.running.lock());
        threads.into_iter().for_each(Thread::join);
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        let _ = self.actor.unbounded_send(RankCommand::Depart { wait: false });
        self.duties.close_channel();
        let (ended, (threads, host)) = (self.ended.clone(), std::mem::take(self.running.get_mut()));
        if self.spawner.may_block() && !threads.is_empty() {
            self.spawner.wind_down(Box::new(move || {
                let limit = ABANDON_TIMEOUT + DRAIN_TIMEOUT + ACKNOWLEDGE_TIMEOUT;
                if block_until(Some(limit), ended).is_some() {
                    threads.into_iter().for_each(Thread::join);
                }
                drop(host);
            }));
        }
    }
}
