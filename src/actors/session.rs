//! One rank from joining to leaving, and the back end that its handles call.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use actix::{Addr, Context};
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{BoxFuture, Either, Shared, select};
use parking_lot::Mutex;

use super::admission::{Admission, apply};
use super::engine::{Input, Members};
use super::environment::{Thread, mailbox};
use super::group::{Group, Staff};
use super::park::block_until;
use super::rank::{RankActor, Stop};
use super::switchboard::{Directory, Switchboard};
use super::uplink::{ABANDON_TIMEOUT, Colleagues, Command, DRAIN_TIMEOUT, Uplink};
use super::{Coordinator, Environment};

use crate::call::{Backend, Buffer, Buffers, Call, Fault, Reply, Request, Site};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::control::{Contact, Steering, WORLD};
use crate::protocol::signature::{Kind, Signature};
use crate::reduce::ElementType;
use crate::transport::Patience;

/// How long `abort` and `drop` wait for the coordinator to acknowledge.
const ACKNOWLEDGE_TIMEOUT: Duration = Duration::from_secs(2);

/// Where the rank actor runs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Placement {
    OwnThread,
    CallersThread,
}

/// Joins the group at `address`. `host` is a coordinator to keep running until the rank has left.
pub(crate) async fn join(
    address: String,
    config: Config,
    env: Environment,
    placement: Placement,
    host: Option<Arc<Coordinator>>,
) -> Result<Arc<dyn Backend>> {
    let (uplink, uplink_mailbox) = mailbox::<Uplink>();
    let (rank_actor, rank_mailbox) = mailbox::<RankActor>();
    let (admitted, admission) = oneshot::channel();
    let (has_ended, ended) = oneshot::channel::<()>();
    let session = Arc::new(Session {
        uplink: uplink.clone(),
        rank_actor: rank_actor.clone(),
        failure: Arc::default(),
        may_block: env.spawner.may_block(),
        ended: ended.shared(),
        resources: Mutex::new((Vec::new(), host)),
    });
    let no_thread = |error| Error::new(ErrorKind::Join, format!("cannot start a thread: {error}"));

    let run_actor =
        move || Context::with_receiver(rank_mailbox).into_future(RankActor).boxed_local();
    if placement == Placement::OwnThread {
        let thread = env
            .spawner
            .spawn_apart("allhands-rank", false, Box::new(run_actor))
            .map_err(no_thread)?;
        session.resources.lock().0.push(thread);
    } else if catch_unwind(AssertUnwindSafe(|| env.spawner.spawn(run_actor()))).is_err() {
        // tokio has no way to ask whether a `LocalSet` is running.
        return Err(Error::new(
            ErrorKind::Config,
            "join_local needs a tokio LocalSet or an actix system",
        ));
    }

    let (spawner, cores, failure) = (env.spawner.clone(), env.cores, session.failure.clone());
    let steering = Steering { algorithm: config.algorithm, reproducible: config.reproducible };
    let control = async move || {
        let (mut admitted, _has_ended) = (admitted, has_ended);
        let outcome =
            match select(pin!(apply(&address, &config, &env)), admitted.cancellation()).await {
                Either::Left((outcome, _)) => outcome,
                Either::Right(_) => return,
            };
        let Admission { stream, listeners, rank, job, roster } = match outcome {
            Ok(admission) => admission,
            Err(error) => return drop(admitted.send(Err(error))),
        };
        let _ = admitted.send(Ok((rank, job, roster.clone())));
        let (token, transport) = (config.token.clone().unwrap_or_default(), config.transport);
        let directory = Directory { env: env.clone(), token, transport, job, rank, roster };
        let switchboard = Switchboard::new(directory, listeners);
        let colleagues = Colleagues { own_address: uplink, rank_actor, switchboard, failure };
        Context::with_receiver(uplink_mailbox)
            .into_future(Uplink::new(stream, &config, env, colleagues))
            .await;
    };
    let thread =
        spawner.spawn_apart("allhands-control", true, Box::new(|| control().boxed_local()));
    session.resources.lock().0.push(thread.map_err(no_thread)?);

    let stopped = |_| Error::new(ErrorKind::Join, "the control thread stopped");
    let (rank, job, roster) = admission.await.map_err(stopped)??;
    let (rank_actor, uplink) = (session.rank_actor.clone(), session.uplink.clone());
    let staff =
        Staff { rank_actor, uplink, job, steering, patience: patience(rank, &roster, cores) };
    let members = Members { group: WORLD, rank, world_ranks: (0..roster.len()).collect(), roster };
    Ok(Arc::new(Member { seat: Seat::new(members, staff), session }))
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
struct Session {
    uplink: Addr<Uplink>,
    rank_actor: Addr<RankActor>,
    failure: Arc<OnceLock<Error>>,
    may_block: bool,
    /// Ends with the control thread's task.
    ended: Shared<oneshot::Receiver<()>>,
    resources: Mutex<(Vec<Thread>, Option<Arc<Coordinator>>)>,
}

impl Session {
    /// Whether `future` ended within `limit`.
    fn wait_for(&self, limit: Duration, future: impl Future) -> bool {
        self.may_block && block_until(Some(Instant::now() + limit), future).is_some()
    }

    /// Waits for the threads, once they are ending.
    fn release(&self) {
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

/// A rank's place in one group, which it leaves when this is dropped.
struct Seat {
    group: Arc<Group>,

    closed: Shared<oneshot::Receiver<Result<()>>>,
    /// How many splits have finished. Calls finish in order, so all members count alike.
    splits: Arc<Mutex<u64>>,
}

impl Seat {
    fn new(members: Members, staff: Staff) -> Self {
        let group = Arc::new(Group::new(members, staff));
        let (closer, closed) = oneshot::channel();
        group.staff.uplink.do_send(Command::Open(group.clone(), closer));
        Self { group, closed: closed.shared(), splits: Arc::default() }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.group.request(Input::Leave { wait: false });
    }
}

/// The back end of one group's handles. The seat is dropped before the session.
struct Member {
    seat: Seat,
    session: Arc<Session>,
}

impl Backend for Member {
    fn rank(&self) -> usize {
        self.seat.group.members.rank
    }

    fn size(&self) -> usize {
        self.seat.group.members.world_ranks.len()
    }

    fn submit(&self, call: Call, reply: Reply) {
        self.seat.group.request(Input::Call(call, reply));
    }

    fn run(&self, call: Call) -> Result<Buffers> {
        self.seat.group.run(call)
    }

    fn split(
        &self,
        choice: Option<(usize, usize)>,
        site: Site,
    ) -> BoxFuture<'static, Result<Arc<dyn Backend>>> {
        let kind = if choice.is_some() { Kind::Split } else { Kind::Duplicate };
        let (color, key) = choice.unwrap_or_default();
        let request = Request::Collective(Signature::new(kind, ElementType::U64, 2));
        let (input, output) = (Buffer::owned([color, key]), Buffer::resizable::<usize>(Vec::new()));
        let call = Call { request, buffers: Buffers { input, output, ..Buffers::default() }, site };

        // The sub-group is founded as the call ends, not when it is awaited. If the future is gone
        // by then, the seat is dropped, and the other members learn that this rank has left.
        let Seat { group, splits, .. } = &self.seat;
        let (parent, staff) = (group.members.clone(), group.staff.clone());
        let (splits, (founded, seat)) = (splits.clone(), oneshot::channel());
        self.submit(
            call,
            Box::new(move |outcome| {
                let _ = founded.send(outcome.map(|buffers| {
                    let mut splits = splits.lock();
                    *splits += 1;
                    Seat::new(
                        parent.split(*splits, &buffers.output.into_inner::<Vec<usize>>()),
                        staff,
                    )
                }));
            }),
        );
        let session = self.session.clone();
        Box::pin(async move {
            let seat = seat.await.map_err(Error::unanswered)??;
            Ok(Arc::new(Self { seat, session }) as _)
        })
    }

    fn fail(&self, fault: Fault) -> Error {
        let error = self.seat.group.members.confess(fault);
        let (aborter, verdict) = oneshot::channel();
        self.session.uplink.do_send(Command::Abort(error.clone(), aborter));
        self.session.wait_for(ACKNOWLEDGE_TIMEOUT, verdict);
        let error = self.session.failure.get().cloned().unwrap_or(error);
        self.seat.group.post(Input::Failed(error.clone()));
        error
    }

    fn close(&self) -> BoxFuture<'static, Result<()>> {
        let is_world = self.seat.group.members.group == WORLD;
        if is_world {
            // First, so that the uplink knows why the world is being left.
            self.session.uplink.do_send(Command::Depart { wait: true });
        }
        self.seat.group.request(Input::Leave { wait: true });
        let (closed, session) = (self.seat.closed.clone(), self.session.clone());
        Box::pin(async move {
            let outcome = closed.await.map_err(Error::unanswered).flatten();
            if is_world {
                let _ = session.ended.clone().await;
                session.release();
            }
            outcome
        })
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.fail(Fault { kind: ErrorKind::Aborted, reason: "it panicked".to_owned() });
        }
    }
}
