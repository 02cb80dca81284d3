//! One rank from joining to leaving: its actor, the task that drives its async calls, and their
//! threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use futures::channel::{mpsc, oneshot};
use futures::future::{Either, Shared, select};
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;

use super::params::{JoinParams, Placement};
use crate::actors::Coordinator;
use crate::actors::rank::{ABANDON_TIMEOUT, Command, DRAIN_TIMEOUT, EventBus, RankActor};
use crate::engine::data_plane::{Duty, Owner};
use crate::error::{Error, ErrorKind, Result};
use crate::net::join::apply;
use crate::protocol::control::{Cores, Past, Steering, Welcome};
use crate::runtime::{Spawner, Thread, block_until, wind_down};
use crate::transport::WaitStrategy;

/// How long `abort` and `drop` wait for the coordinator to acknowledge.
const ACKNOWLEDGE_TIMEOUT: Duration = Duration::from_secs(2);

/// The last handle of any of a rank's groups takes this with it.
pub(super) struct Session {
    pub welcome: Welcome,
    pub owner: Arc<Owner>,
    pub placement: Placement,
    pub events: Arc<EventBus>,
    pub newcomers: Arc<AtomicUsize>,
    /// Taken by whatever ends the session: `close`, `recover` or `admit`.
    pub params: Mutex<Option<JoinParams>>,
    pub threads: Threads,
}

/// What runs for a rank, from before it is admitted. Dropping this makes the rank leave.
pub(super) struct Threads {
    pub actor: mpsc::UnboundedSender<Command>,
    duties: mpsc::UnboundedSender<Duty>,
    /// Ends with the actor.
    ended: Shared<oneshot::Receiver<()>>,
    running: Mutex<(Vec<Thread>, Option<Arc<Coordinator>>)>,
    spawner: Arc<dyn Spawner>,
}

impl Session {
    /// Joins as a new rank, or with the `past` of an earlier group.
    pub async fn start(params: JoinParams, past: Option<Past>) -> Result<Arc<Self>> {
        let ((actor, commands), (duties, to_drive)) = (mpsc::unbounded(), mpsc::unbounded());
        let ((mut admitted, admission), (has_ended, ended)) =
            (oneshot::channel(), oneshot::channel());
        let newcomers = Arc::<AtomicUsize>::default();
        let JoinParams { address, awaits_restart, config, env, host, events, .. } = params.clone();
        let threads = Threads {
            actor,
            duties,
            ended: ended.shared(),
            running: Mutex::new((Vec::new(), host)),
            spawner: env.spawner.clone(),
        };
        let driver = start_driver(&params, to_drive)?;
        threads.running.lock().0.push(driver);

        let (count, duties) = (newcomers.clone(), threads.duties.clone());
        let control = async move || {
            let _has_ended: oneshot::Sender<()> = has_ended;
            let application = apply(&address, awaits_restart, &config, &env, past);
            let outcome = match select(pin!(application), admitted.cancellation()).await {
                Either::Left((outcome, _)) => outcome,
                Either::Right(_) => return,
            };
            let admission = match outcome {
                Ok(admission) => admission,
                Err(error) => return drop(admitted.send(Err(error))),
            };
            events.enter(&admission.welcome.roster);
            let _ = admitted.send(Ok(admission.welcome.clone()));
            RankActor::run(admission, config, env, commands, events, count).await;
            duties.close_channel();
        };
        let thread = params.env.spawner.start("allhands-control", true, control)?;
        threads.running.lock().0.push(thread);

        let stopped = |_| Error::new(ErrorKind::Join, "the control thread stopped");
        let welcome: Welcome = admission.await.map_err(stopped)??;
        let actor = threads.actor.clone();
        let owner = Arc::new(Owner {
            notify: Box::new(move |notice| drop(actor.unbounded_send(Command::Notice(notice)))),
            driver: threads.duties.clone(),
            clock: params.env.clock.clone(),
            job: welcome.job,
            steering: Steering::of(&params.config),
            strategy: wait_strategy(&welcome, params.env.cores.as_ref()),
        });
        let (placement, events) = (params.placement, params.events.clone());
        let params = Mutex::new(Some(params));
        Ok(Arc::new(Self { welcome, owner, placement, events, newcomers, params, threads }))
    }

    /// If the actor has stopped, the command is dropped, and any sender in it.
    pub fn send(&self, command: Command) {
        let _ = self.threads.actor.unbounded_send(command);
    }

    /// Fails the group, and returns the verdict if this thread may wait for it and it comes in time.
    pub fn abort(&self, error: Error) -> Option<Error> {
        let (aborter, verdict) = oneshot::channel();
        self.send(Command::Abort(error, aborter));
        let verdict = verdict.shared();
        if self.threads.spawner.may_block() {
            let verdict = verdict.clone();
            wind_down(|| drop(block_until(Some(ACKNOWLEDGE_TIMEOUT), verdict)));
        }
        verdict.now_or_never()?.ok()
    }
}

/// Starts the task that drives the rank's async calls. If it ends too soon, the actor takes over.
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

fn wait_strategy(Welcome { rank, roster, .. }: &Welcome, cores: Option<&Cores>) -> WaitStrategy {
    let neighbours = roster.iter().filter(|it| it.host_id == roster[*rank].host_id);
    match cores {
        None => WaitStrategy::None,
        Some(cores) if cores.suffice_beside(neighbours.map(|it| &it.cores)) => WaitStrategy::Spin,
        Some(_) => WaitStrategy::Yield,
    }
}

impl Threads {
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
        let _ = self.actor.unbounded_send(Command::Depart { wait: false });
        self.duties.close_channel();
        let (ended, (threads, host)) = (self.ended.clone(), std::mem::take(self.running.get_mut()));
        if self.spawner.may_block() && !threads.is_empty() {
            wind_down(move || {
                let limit = ABANDON_TIMEOUT + DRAIN_TIMEOUT + ACKNOWLEDGE_TIMEOUT;
                if block_until(Some(limit), ended).is_some() {
                    threads.into_iter().for_each(Thread::join);
                }
                drop(host);
            });
        }
    }
}
