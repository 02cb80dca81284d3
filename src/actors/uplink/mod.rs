//! The actor that speaks to the coordinator for one rank.
//!
//! It starts on the control thread when the rank is admitted. It sends heartbeats, passes on what
//! the engines find, brings them departures and the verdict, and sees the rank out. It stops when
//! the rank has left every group and its sends have drained, and takes the rank's other actors with
//! it. However it stops, every unfinished call gets an error.

mod audit;
mod groups;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use actix::fut::wrap_future;
use actix::{Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, Message};
use futures::channel::{mpsc, oneshot};
use parking_lot::Mutex;
use tracing::{debug, warn};

use audit::Audit;

use super::Environment;
use super::connection::converse;
use super::engine::{Event, Input};
use super::environment::Task;
use super::group::Group;
use super::news::News;
use super::rank::{Attend, RankActor, Stop};
use super::switchboard::{Line, Order, Switchboard};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result, printable};
use crate::protocol::control::{Contact, GroupId, Report, ToCoordinator, ToRank, WORLD};
use crate::transport::Stream;

/// How long a shortage of descriptors counts as the cause of a link that would not open.
const SHORTAGE_MEMORY: Duration = Duration::from_secs(3);
const LONGEST_HEARTBEAT: Duration = Duration::from_millis(250);
/// How long calls made before a verdict may still finish. Without it, a rank that fails just after
/// a call would fail that same call on ranks that are a moment behind.
const GRACE: Duration = Duration::from_millis(100);
/// How long the calls of dropped futures may delay leaving.
pub(super) const ABANDON_TIMEOUT: Duration = Duration::from_secs(3);
/// How long leaving waits for peers to take delivery. The kernel goes on trying after that.
pub(super) const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// What a rank's threads leave for each other to read.
#[derive(Default)]
pub(super) struct Bulletin {
    pub news: Arc<News>,
    /// The verdict.
    pub failure: OnceLock<Error>,
    /// How many ranks wait for admission.
    pub newcomers: AtomicUsize,
    /// When we last could not accept a connection, and why.
    pub shortage: Mutex<Option<(Duration, String)>>,
}

pub(super) struct Uplink {
    env: Environment,
    coordinator: mpsc::UnboundedSender<ToCoordinator>,
    switchboard: Addr<Switchboard>,
    rank_actor: Addr<RankActor>,
    tasks: Vec<Task>,
    heartbeat: Duration,
    liveness_timeout: Duration,
    /// Counted in heartbeats sent, so that a pause of our own is not held against the coordinator.
    silence: Duration,
    probe: u64,
    groups: BTreeMap<GroupId, Arc<Group>>,
    /// Who is told how each group ended, until it has.
    closers: BTreeMap<GroupId, oneshot::Sender<Result<()>>>,
    bulletin: Arc<Bulletin>,
    /// The other rank in whose process the coordinator runs, if one does.
    host: Option<(usize, Contact)>,
    audit: Audit,
    /// The first departure that failed a call of ours.
    overrun: Option<Error>,
    /// Told once the group has a verdict.
    aborters: Vec<oneshot::Sender<()>>,
    stage: Stage,
    /// The world is left last, so that its `close` covers what happened in the sub-groups.
    held_leave: Option<(Report, bool)>,
    is_connected: bool,
    draining: usize,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stage {
    Member,
    /// Waiting for our calls, and then for the other ranks.
    Closing,
    /// Waiting only for our calls.
    Leaving,
    SaidGoodbye,
}

#[derive(Message)]
#[rtype(result = "()")]
pub(super) enum Command {
    /// The rank has entered a group. The sender gets the outcome of closing it.
    Open(Arc<Group>, oneshot::Sender<Result<()>>),
    /// Fail the job with this error, and answer once there is a verdict.
    Abort(Error, oneshot::Sender<()>),
    /// As `Abort`, unless a departure has failed our calls, which is then the cause.
    Recover(Error, oneshot::Sender<()>),
    /// Answer with those of these ranks that cannot be reached.
    Survey(Vec<usize>, oneshot::Sender<Vec<usize>>),
    CallTimeout(Duration),
    /// Leave every group, with `wait` for the other ranks to leave too.
    Depart {
        wait: bool,
    },
}

#[derive(Message)]
#[rtype(result = "()")]
pub(super) struct FromEngine {
    pub group: GroupId,
    pub event: Event,
}

#[derive(Message)]
#[rtype(result = "()")]
enum Signal {
    Tick,
    Heard(ToRank),
    Disconnected(String),
}

/// The other parts of a rank that its uplink works with.
pub(super) struct Colleagues {
    pub own_address: Addr<Uplink>,
    pub rank_actor: Addr<RankActor>,
    pub switchboard: Switchboard,
    pub bulletin: Arc<Bulletin>,
    pub host: Option<(usize, Contact)>,
}

impl Uplink {
    pub fn new(
        stream: Box<dyn Stream>,
        config: &Config,
        env: Environment,
        with: Colleagues,
    ) -> Self {
        let (coordinator, outgoing) = mpsc::unbounded();
        let heartbeat = LONGEST_HEARTBEAT.min(config.liveness_timeout / 5);
        let (ticked, told) = (with.own_address.clone(), with.own_address);
        let context = Context::new();
        let switchboard = context.address();
        let tasks = vec![
            env.spawn(context.into_future(with.switchboard)),
            env.every(heartbeat, move || ticked.do_send(Signal::Tick)),
            env.spawn(async move {
                let error =
                    converse(stream, outgoing, |message| told.do_send(Signal::Heard(message)))
                        .await;
                told.do_send(Signal::Disconnected(error.to_string()));
            }),
        ];
        Self {
            env,
            coordinator,
            switchboard,
            rank_actor: with.rank_actor,
            tasks,
            heartbeat,
            liveness_timeout: config.liveness_timeout,
            silence: Duration::ZERO,
            probe: 0,
            groups: BTreeMap::new(),
            closers: BTreeMap::new(),
            bulletin: with.bulletin,
            host: with.host,
            audit: Audit::new(config.liveness_timeout),
            overrun: None,
            aborters: Vec::new(),
            stage: Stage::Member,
            held_leave: None,
            is_connected: true,
            draining: 0,
        }
    }

    fn tell(&self, message: ToCoordinator) {
        // A closed connection is reported as `Signal::Disconnected`.
        let _ = self.coordinator.unbounded_send(message);
    }

    /// A group that we are leaving may have been replaced, and is no longer news.
    fn publish(&self, event: super::Event) {
        if self.stage == Stage::Member {
            self.bulletin.news.publish(event);
        }
    }

    fn send_heartbeat(&self) {
        let reports = self.groups.values().map(|group| group.report()).collect();
        let starvations = audit::starvations(self.groups.values(), self.env.clock.now());
        self.tell(ToCoordinator::Heartbeat { probe: self.probe, reports, starvations });
    }

    /// Asks for a verdict. `aborter` is dropped once there is one.
    fn abort(&mut self, error: &Error, aborter: oneshot::Sender<()>) {
        if self.bulletin.failure.get().is_none() {
            self.aborters.push(aborter);
            self.send_heartbeat();
            self.tell(ToCoordinator::Fail(error.into()));
        }
    }

    /// A rank that cannot reach us knows only that nobody answers.
    fn own_up_to_shortage(&self) {
        let is_recent = |(when, _): &(Duration, _)| self.env.clock.now() < *when + SHORTAGE_MEMORY;
        if let Some((_, why)) = self.bulletin.shortage.lock().take().filter(is_recent)
            && let Some(world) = self.groups.get(&WORLD)
        {
            let rank = world.members.rank;
            let text =
                format!("rank {rank} ({}) cannot accept a link: {why}", world.members.roster[rank]);
            self.tell(ToCoordinator::Fail(
                (&Error::blaming(ErrorKind::LinkLost, [rank], text)).into(),
            ));
        }
    }

    fn hear(&mut self, message: ToRank, ctx: &mut Context<Self>) {
        self.silence = Duration::ZERO;
        match message {
            ToRank::Probe(probe) => {
                self.own_up_to_shortage();
                self.probe = probe;
                self.send_heartbeat();
            }
            ToRank::Left { group, departures } => {
                departures.iter().for_each(|departure| {
                    self.switchboard.do_send(Order::Departed(group, departure.clone()))
                });
            }
            ToRank::Closed { group, error } => {
                self.closed(group, error.map_or(Ok(()), |cause| Err(cause.into())))
            }
            ToRank::Failed(cause) => self.fail(cause.into(), ctx),
            ToRank::Heartbeat { newcomers } => {
                if self.bulletin.newcomers.swap(newcomers, Ordering::Relaxed) != newcomers {
                    self.publish(super::Event::Newcomers(newcomers));
                }
            }
            ToRank::Warning(text) => warn!("{}", printable(&text)),
            ToRank::Awaited { waiter, starvation } => {
                let (group, now) = (self.groups.get(&starvation.group), self.env.clock.now());
                if let Some(error) =
                    group.and_then(|group| self.audit.judge(group, waiter, starvation, now))
                {
                    self.tell(ToCoordinator::Fail((&error).into()));
                }
            }
            ToRank::Welcome(_) | ToRank::Refused(_) | ToRank::ListenOn(_) | ToRank::Status(_) => {}
        }
    }

    fn lose_coordinator(&mut self, why: &str, ctx: &mut Context<Self>) {
        self.is_connected = false;
        // Tells a coordinator that is alive after all.
        self.coordinator.close_channel();
        if self.stage != Stage::SaidGoodbye {
            let error = match &self.host {
                Some((rank, contact)) => Error::blaming(
                    ErrorKind::RankLost,
                    [*rank],
                    format!("rank {rank} ({contact}) was lost, and its coordinator too: {why}"),
                ),
                None => Error::new(
                    ErrorKind::CoordinatorLost,
                    format!("the coordinator was lost: {why}"),
                ),
            };
            self.fail(error, ctx);
        }
    }

    fn fail(&mut self, error: Error, ctx: &mut Context<Self>) {
        if self.bulletin.failure.get().is_none() {
            self.publish(super::Event::Failed(error.clone()));
        }
        let error = self.bulletin.failure.get_or_init(|| error).clone();
        debug!(%error, "the group has failed");
        self.groups.values().for_each(|group| group.post(Input::Failed(error.clone())));
        self.aborters.clear();
        for (_, closer) in std::mem::take(&mut self.closers) {
            let _ = closer.send(Err(error.clone()));
        }
        self.cancel_after(GRACE, Some(error), ctx);
    }

    /// Later, ends the calls that are still unfinished; by default as abandoned.
    fn cancel_after(&self, delay: Duration, error: Option<Error>, ctx: &mut Context<Self>) {
        ctx.spawn(wrap_future(self.env.clock.sleep(delay)).map(move |(), uplink: &mut Self, _| {
            for group in uplink.groups.values() {
                group.post(Input::Cancel(
                    error.clone().unwrap_or_else(|| group.members.own_departure()),
                ));
            }
        }));
    }
}

impl Actor for Uplink {
    type Context = Context<Self>;
}

impl Handler<Signal> for Uplink {
    type Result = ();

    fn handle(&mut self, signal: Signal, ctx: &mut Context<Self>) {
        match signal {
            _ if !self.is_connected => {}
            Signal::Heard(message) => self.hear(message, ctx),
            Signal::Disconnected(why) => self.lose_coordinator(&why, ctx),
            Signal::Tick if self.silence >= self.liveness_timeout => {
                let timeout = humantime::format_duration(self.liveness_timeout);
                self.lose_coordinator(&format!("it was silent for {timeout}"), ctx);
            }
            Signal::Tick => {
                self.silence += self.heartbeat;
                self.send_heartbeat();
            }
        }
        self.advance(ctx);
    }
}

impl Handler<Command> for Uplink {
    type Result = ();

    fn handle(&mut self, command: Command, ctx: &mut Context<Self>) {
        match command {
            Command::Open(group, closer) => self.open(group, closer, ctx),
            Command::Abort(error, aborter) => self.abort(&error, aborter),
            Command::Recover(error, aborter) => {
                self.abort(&self.overrun.clone().unwrap_or(error), aborter)
            }
            Command::Survey(peers, reply) => self.switchboard.do_send(Order::Survey(peers, reply)),
            Command::CallTimeout(timeout) => self.tell(ToCoordinator::CallTimeout(timeout)),
            Command::Depart { wait } => self.depart(wait, ctx),
        }
        self.advance(ctx);
    }
}

impl Handler<FromEngine> for Uplink {
    type Result = ();

    fn handle(&mut self, FromEngine { group, event }: FromEngine, ctx: &mut Context<Self>) {
        match event {
            Event::Dial { lane, peer } => {
                self.switchboard.do_send(Order::Dial(Line { group, peer, lane }))
            }
            Event::Overran(departure) => {
                self.overrun.get_or_insert(departure);
                self.send_heartbeat();
            }
            Event::Fail(error) => self.tell(ToCoordinator::Fail((&error).into())),
            Event::Symptom(symptom) => {
                // The calls that we have made may explain it.
                self.send_heartbeat();
                self.tell(ToCoordinator::Symptom(symptom));
            }
            Event::Left { links, message_bytes, wait, error } => {
                self.left(group, message_bytes, wait, error);
                self.drain(links, ctx);
            }
        }
        self.advance(ctx);
    }
}

impl Handler<Attend> for Uplink {
    type Result = ();

    fn handle(&mut self, duty: Attend, ctx: &mut Context<Self>) {
        ctx.spawn(wrap_future(duty.run()));
    }
}

impl Drop for Uplink {
    fn drop(&mut self) {
        self.tasks.clear();
        self.rank_actor.do_send(Stop);
        for group in self.groups.values() {
            let stopped =
                || Error::new(ErrorKind::CoordinatorLost, "this rank's control thread has stopped");
            group.post(Input::Cancel(self.bulletin.failure.get_or_init(stopped).clone()));
        }
    }
}
