//! The rank actor. It owns a rank's connections and timers, and leaves the decisions to the rank's [`State`].
//!
//! It starts when the rank is admitted, on a thread of its own, so that neither a long call nor a
//! busy caller delays a heartbeat or a peer that dials. It stops when the rank has left every group
//! and its sends have drained. However it stops, every unfinished call gets an error.

use std::fs::File;
use std::io;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use actix::fut::wrap_future;
use actix::{Actor, ActorContext, ActorFutureExt, AsyncContext, Context, Handler, Message};
use futures::StreamExt;
use futures::channel::{mpsc, oneshot};
use futures::future::{OptionFuture, join_all};
use parking_lot::Mutex;

use super::deputy::{Standby, Started};
use super::event_bus::EventBus;
use super::links::{LinkTable, Reception};
use super::stall::{self, Finding, StallDetector};
use super::state::{Output, State};
use super::tracer::Tracer;
use crate::config::Config;
use crate::engine::data_plane::{DataPlane, Notice};
use crate::engine::{EngineEvent, Input};
use crate::error::{Error, ErrorKind, Result};
use crate::net::Environment;
use crate::net::acceptor::{Accepted, Visit, accept};
use crate::net::dialer::{Dialer, LinkId, Opened};
use crate::net::directory::Directory;
use crate::net::framing::{is_orderly, write_message};
use crate::net::join::Admission;
use crate::net::listing::list;
use crate::net::outage::Redialer;
use crate::net::resumable::Conversation;
use crate::net::search::Loss;
use crate::protocol::control::{
    GroupId, Inspection, Relocation, Report, Stall, ToCoordinator, ToRank, Usage, Welcome,
};
use crate::protocol::handshake::{Answer, Hello, Purpose, Side};
use crate::runtime::Task;
use crate::trace::Sender;
use crate::transport::{Link, Stream};

/// How long leaving waits for peers to take delivery. The kernel goes on trying after that.
pub(crate) const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// What handles and data planes ask of their rank. Most are explained at the [`State`] method of the same
/// name.
#[derive(Message)]
#[rtype(result = "()")]
pub(crate) enum RankCommand {
    Open(Arc<DataPlane>, oneshot::Sender<Result<()>>),
    Abort(GroupId, Error, oneshot::Sender<Error>),
    Recover(Error, oneshot::Sender<Error>),
    Depart {
        wait: bool,
    },
    /// Dials `peer` and some `witnesses`, to find out which of them are unreachable.
    Survey {
        peer: usize,
        witnesses: Vec<usize>,
        reply: oneshot::Sender<Survey>,
    },
    /// The program is recovering, so this rank may act as a deputy.
    StandBy,
    /// Passes this on to the coordinator.
    Tell(Box<ToCoordinator>),
    Notice(Notice),
}

#[derive(Default)]
pub(crate) struct Survey {
    pub unreachable: Vec<usize>,
    /// The peer's host and process, unless the coordinator is lost and has not told them.
    pub identity: Option<(u64, u32)>,
}

/// Where the handles learn what has happened.
#[derive(Clone)]
pub(crate) struct Observers {
    pub events: Arc<EventBus>,
    /// How many ranks wait for admission.
    pub newcomers: Arc<AtomicUsize>,
    pub loss: Arc<OnceLock<Loss>>,
    /// Where the coordinator is, if it has handed over.
    pub relocation: Arc<Mutex<Option<Relocation>>>,
    /// Lets `allhands status` find the job.
    pub listing: Arc<Mutex<Option<File>>>,
    /// The id of the group that was called last. The handles write it.
    pub latest: Arc<AtomicU64>,
    pub trace: Arc<Mutex<Sender>>,
}

#[derive(Message)]
#[rtype(result = "()")]
enum Signal {
    Tick,
    /// It is time to deliver traced calls.
    Trace,
    Heard(ToRank),
    Disconnected(io::Error),
}

pub(crate) struct RankActor {
    state: State,
    links: LinkTable,
    stalls: StallDetector,
    coordinator: mpsc::UnboundedSender<ToCoordinator>,
    dialer: Rc<Dialer>,
    observers: Observers,
    /// The address of our listener on the network.
    listener: String,
    standby: Standby,
    is_standing_by: bool,
    /// The time spent in the groups that the rank has left.
    past_usage: Usage,
    takeover: Option<Started>,
    tracer: Option<Tracer>,
    _tasks: Vec<Task>,
}

impl RankActor {
    /// Enters the group at once, and runs when it is awaited. `commands` may have been sent from any
    /// thread, and before the actor was there.
    pub fn run(
        Admission { mut conversation, listeners, credentials, welcome, .. }: Admission,
        config: Config,
        env: Environment,
        commands: mpsc::UnboundedReceiver<RankCommand>,
        observers: Observers,
        standby: Standby,
    ) -> impl Future<Output = ()> {
        let mut ctx = Context::new();
        ctx.add_message_stream(commands);
        let state = State::new(&welcome, config.liveness_timeout);
        let redialer =
            Redialer::new(env.clone(), credentials.clone(), welcome.size, config.liveness_timeout);
        if welcome.may_hand_over {
            conversation = conversation.following_handovers(&welcome, redialer.clone());
        }
        let Conversation { outgoing: coordinator, incoming, route, task } = conversation;
        ctx.add_message_stream(
            incoming.map(|it| it.map_or_else(Signal::Disconnected, Signal::Heard)),
        );
        observers.events.enter(&welcome, &coordinator);
        let ticked = ctx.address();
        let coordinator_ip = route.map(|route| route.peer.ip());
        let ticker = env.every(state.heartbeat_period(), move || ticked.do_send(Signal::Tick));
        let mut _tasks = vec![ticker, task];
        let tracer = Tracer::start(&observers.trace, &welcome, &config, &env, &coordinator);
        if tracer.is_some() {
            let actor = ctx.address();
            _tasks.push(
                env.every(Sender::period(welcome.size), move || actor.do_send(Signal::Trace)),
            );
        }
        let listener = listeners[0].address().to_owned();
        for listener in listeners {
            let (acceptor, accepted) = accept::<Hello>(listener, credentials.clone(), &env);
            _tasks.push(acceptor);
            ctx.add_message_stream(accepted);
        }
        let links = LinkTable::default();
        let stalls = StallDetector::new(config.liveness_timeout, redialer.patience());
        let directory = Directory::new(welcome.contacts.clone(), coordinator.clone());
        let dialer = Rc::new(Dialer { env, redialer, config, welcome, directory, coordinator_ip });
        let (is_standing_by, past_usage, takeover) = Default::default();
        let mut actor = Self {
            state,
            links,
            stalls,
            coordinator,
            dialer,
            observers,
            listener,
            standby,
            is_standing_by,
            past_usage,
            takeover,
            tracer,
            _tasks,
        };
        actor.flush(&mut ctx);
        ctx.into_future(actor)
    }

    fn now(&self) -> Duration {
        self.dialer.env.clock.now()
    }

    /// Carries out what the state has decided. Every handler ends with this.
    fn flush(&mut self, ctx: &mut Context<Self>) {
        if let Some((tracer, error)) = self.tracer.as_ref().zip(self.state.failure()) {
            tracer.note_failure(error);
        }
        for output in self.state.poll() {
            let planes = &self.links.planes;
            match output {
                Output::Tell(ToCoordinator::Goodbye) => {
                    self.tracer.take().inspect(|it| it.leave(self.state.has_lost_host()));
                    self.tell(ToCoordinator::Goodbye);
                }
                Output::Tell(message) => self.tell(message),
                Output::Heartbeat(probe) => self.send_heartbeat(probe),
                Output::Inspection => self.send_inspection(),
                Output::HangUp { was_reset } => {
                    self.coordinator.close_channel();
                    self.dialer.directory.give_up();
                    self.observers.events.learn(self.dialer.welcome.job, None);
                    self.observers.loss.get_or_init(|| Loss { at: self.now(), was_reset });
                }
                Output::Publish(event) => {
                    self.observers.events.publish(Some(self.dialer.welcome.job), event)
                }
                Output::Newcomers(count) => {
                    self.observers.newcomers.store(count, Ordering::Relaxed)
                }
                Output::Learn(contacts) => {
                    let Dialer { directory, welcome, .. } = &*self.dialer;
                    directory.learn(&contacts);
                    if contacts.len() == welcome.size {
                        self.observers.events.learn(welcome.job, Some(contacts));
                    }
                }
                Output::Inherit { offer, snapshot } => {
                    let started =
                        self.standby.inherit(&snapshot, &self.listener, self.dialer.clone());
                    let answer = move |address, rank: &mut Self, _: &mut _| {
                        rank.tell(ToCoordinator::Inherited { offer, address })
                    };
                    ctx.spawn(wrap_future(started).map(answer));
                }
                Output::Relocate(to) => {
                    self.tracer.iter().for_each(Tracer::note_handover);
                    if let listing @ Some(_) = &mut *self.observers.listing.lock() {
                        *listing = list(&to.address, &self.dialer.config);
                    }
                    *self.observers.relocation.lock() = Some(to);
                }
                Output::Post(group, input) => self.links.post(group, input),
                Output::Close { group, wait } => planes[&group].request(Input::Leave { wait }),
                Output::Abandon(group) => {
                    let plane = planes[&group].clone();
                    plane.post(Input::Leave { wait: false });
                    ctx.spawn(wrap_future(async move { plane.drive_to_the_end().await }));
                }
                Output::CancelAfter { delay, only, error } => {
                    let sleep = wrap_future(self.dialer.env.clock.sleep(delay));
                    ctx.spawn(sleep.map(move |(), rank: &mut Self, _| match error {
                        Some(verdict) => rank.post_all(only, || Input::Enforce(verdict.clone())),
                        None => rank.post_all(only, || {
                            Input::Cancel(Error::closed(rank.dialer.welcome.rank))
                        }),
                    }));
                }
                Output::Departed(group, departure) => self.links.announce(group, departure),
                Output::Stalled { waiter, stall } => self.judge(waiter, stall, ctx),
                Output::Verdict(aborter, error) => drop(aborter.send(error)),
                Output::Closed(closer, outcome) => drop(closer.send(outcome)),
                Output::Stop => ctx.stop(),
            }
        }
    }

    fn judge(&mut self, waiter: usize, stall: Stall, ctx: &mut Context<Self>) {
        let (plane, now) = (self.links.planes.get(&stall.group), self.now());
        match plane.and_then(|it| self.stalls.judge(it, waiter, stall, now)) {
            Some(Finding::Lost(link)) => self.tell(ToCoordinator::LinkLost(link)),
            Some(Finding::Suspect { peer }) => {
                let dialer = self.dialer.clone();
                let probe = wrap_future(async move { dialer.sees_outage_end(peer).await });
                ctx.spawn(probe.map(move |has_ended, rank: &mut Self, _| {
                    rank.stalls.probed(waiter, stall, has_ended, rank.dialer.env.clock.now())
                }));
            }
            None => {}
        }
    }

    fn send_heartbeat(&mut self, probe: u64) {
        let planes = || self.links.planes.values();
        let latest = self.links.planes.get(&self.observers.latest.load(Ordering::Relaxed));
        let now = self.now();
        self.tell(ToCoordinator::Heartbeat {
            probe,
            reports: planes().map(|plane| plane.report()).collect(),
            stalls: stall::stalls(planes(), now),
            last_call: latest.and_then(|plane| plane.last_call()),
            usage: planes().map(|plane| plane.usage(now)).fold(self.past_usage, Usage::plus),
        });
    }

    fn send_inspection(&self) {
        let is_alone = self.dialer.env.spawner.has_one_thread();
        let mut inspection = Inspection { is_alone, ..Inspection::default() };
        for (&group, plane) in &self.links.planes {
            if let Some((calls, exchanges)) = plane.inspect() {
                inspection.calls += calls;
                inspection.exchanges.insert(group, exchanges.into_iter().collect());
            } else {
                inspection.is_alone = false;
            }
        }
        self.tell(ToCoordinator::Inspection(inspection));
    }

    fn tell(&self, message: ToCoordinator) {
        // A closed connection is reported as `Signal::Disconnected`.
        let _ = self.coordinator.unbounded_send(message);
    }

    /// Hands an input to the engines of all groups, or `only` to the engine of one group.
    fn post_all(&self, only: Option<GroupId>, input: impl Fn() -> Input) {
        let planes = self.links.planes.values();
        for plane in planes.filter(|plane| only.is_none_or(|it| it == plane.members.group)) {
            plane.post(input());
        }
    }

    fn hear_engine(&mut self, group: GroupId, event: EngineEvent, ctx: &mut Context<Self>) {
        match event {
            EngineEvent::Dial { class, peer } => {
                let (link, dialer) = (LinkId { group, peer, class }, self.dialer.clone());
                if let Some(arriving) = self.links.begin_dial(link) {
                    let dial = async move { dialer.dial(link, arriving).await };
                    Self::open_link(link, Side::Dialler, dial, ctx);
                }
            }
            EngineEvent::Backlog => self.links.read_ahead(|it| it == group),
            EngineEvent::Closing(departure) => {
                self.state.tell(ToCoordinator::Closing { group, departure })
            }
            EngineEvent::Overran(departure) => {
                let plane = self.links.planes.get(&group);
                self.state.overran(departure, plane.is_some_and(|it| it.members.fails_alone))
            }
            EngineEvent::Fail(error) => {
                self.state.tell(ToCoordinator::Fail(group, (&error).into()))
            }
            EngineEvent::LinkLost(link) => self.state.tell(ToCoordinator::LinkLost(link)),
            EngineEvent::Watch(peer) => self.state.tell(ToCoordinator::Watch { group, peer }),
            EngineEvent::Symptom(symptom) => self.state.suspect(symptom),
            EngineEvent::Left { links, message_bytes, wait, error } => {
                let Some(plane) = self.links.forget(group) else { return };
                self.stalls.forget(group);
                self.past_usage = self.past_usage.plus(plane.usage(self.now()));
                // After a verdict no peer will read our last bytes, so we do not wait to deliver them.
                // A `RankLeft` error comes without a verdict, and the remaining peers may still be reading.
                let is_verdict = error.as_ref().is_some_and(|it| it.kind() != ErrorKind::RankLeft);
                let has_failed =
                    self.state.failure().is_some() || plane.members.fails_alone && is_verdict;
                self.state.left(Report { message_bytes, ..plane.report() }, wait, error);
                self.drain(links, if has_failed { Duration::ZERO } else { DRAIN_TIMEOUT }, ctx);
            }
        }
    }

    fn hear_peer(&mut self, stream: Box<dyn Stream>, hello: Hello, ctx: &mut Context<Self>) {
        let dialer = self.dialer.clone();
        let Welcome { job, rank, size, .. } = dialer.welcome;
        let mut takeover = None;
        let (mut stream, answer) = match hello.purpose {
            _ if hello.job != job || hello.to != rank || hello.from >= size => {
                (stream, Answer::WrongPeer)
            }
            Purpose::Probe => (stream, Answer::Accepted),
            Purpose::TakeOver => {
                takeover = self.take_over();
                (stream, Answer::Declined)
            }
            Purpose::Link(group, class, role) => {
                let link = LinkId { group, peer: hello.from, class };
                match self.links.receive(stream, link, role, rank) {
                    Reception::First(streams) => {
                        let accept = async move { dialer.accept(link.peer, streams, role).await };
                        return Self::open_link(link, Side::Listener, accept, ctx);
                    }
                    Reception::Further => return,
                    Reception::Ended(stream, answer) => (stream, answer),
                }
            }
        };
        ctx.spawn(wrap_future(async move {
            let address = OptionFuture::from(takeover).await.flatten();
            let _ = write_message(&mut stream, &address.map_or(answer, Answer::Coordinator)).await;
        }));
    }

    fn take_over(&mut self) -> Option<Started> {
        let start = || self.standby.take_over(&self.listener, self.dialer.clone());
        let is_due = self.is_standing_by && self.state.needs_coordinator();
        is_due.then(|| self.takeover.get_or_insert_with(start).clone())
    }

    fn open_link(
        link: LinkId,
        side: Side,
        attempt: impl Future<Output = Result<Option<Opened>, String>> + 'static,
        ctx: &mut Context<Self>,
    ) {
        let settle = move |mut outcome: Result<Option<Opened>, _>,
                           rank: &mut Self,
                           ctx: &mut Context<Self>| {
            if let Ok(Some((_, growable))) = &mut outcome
                && let Some(growable) = growable.take()
            {
                let dialer = rank.dialer.clone();
                ctx.spawn(wrap_future(async move { dialer.grow(link, growable).await }));
            }
            rank.links.settle(link, side, outcome.map(|opened| opened.map(|(link, _)| link)));
        };
        ctx.spawn(wrap_future(attempt).map(settle));
    }

    fn drain(&self, links: Vec<Box<dyn Link>>, limit: Duration, ctx: &mut Context<Self>) {
        let env = self.dialer.env.clone();
        let drained =
            async move { env.timeout(limit, join_all(links.into_iter().map(Link::close))).await };
        ctx.spawn(wrap_future(drained).map(|_, rank: &mut Self, ctx| {
            rank.state.drained();
            rank.flush(ctx);
        }));
    }
}

impl Actor for RankActor {
    type Context = Context<Self>;
}

impl Handler<RankCommand> for RankActor {
    type Result = ();

    fn handle(&mut self, command: RankCommand, ctx: &mut Context<Self>) {
        match command {
            RankCommand::Open(plane, closer) => {
                self.state.open(&plane.members, closer);
                self.links.add(plane);
            }
            RankCommand::Abort(group, error, aborter) => self.state.abort(group, &error, aborter),
            RankCommand::Recover(error, aborter) => self.state.recover(error, aborter),
            RankCommand::Depart { wait } => self.state.depart(wait),
            RankCommand::Survey { peer, mut witnesses, reply } => {
                let dialer = self.dialer.clone();
                witnesses.push(peer);
                ctx.spawn(wrap_future(async move {
                    let unreachable = dialer.unreachable(witnesses).await;
                    let identity = dialer.directory.contact(peer).await.map(|it| it.identity());
                    let _ = reply.send(Survey { unreachable, identity });
                }));
            }
            RankCommand::StandBy => self.is_standing_by = true,
            RankCommand::Tell(message) => self.state.tell(*message),
            RankCommand::Notice(Notice::Event(group, event)) => self.hear_engine(group, event, ctx),
            RankCommand::Notice(Notice::Undriven(duty)) => drop(ctx.spawn(wrap_future(duty.run()))),
        }
        self.flush(ctx);
    }
}

impl Handler<Signal> for RankActor {
    type Result = ();

    fn handle(&mut self, signal: Signal, ctx: &mut Context<Self>) {
        let is_tick = matches!(signal, Signal::Tick);
        match signal {
            Signal::Tick => self.state.tick(),
            Signal::Trace => self.tracer.iter().for_each(Tracer::tick),
            Signal::Heard(ToRank::Trace(receipt)) => {
                self.state.note_sign_of_life();
                if let Some(tracer) = &self.tracer {
                    tracer.hear(receipt);
                }
            }
            Signal::Heard(message) => self.state.hear(message, self.now()),
            Signal::Disconnected(why) => {
                self.state.lose_coordinator(&why.to_string(), !is_orderly(&why))
            }
        }
        self.flush(ctx);
        // Reading ahead wakes the engine, so it comes after the heartbeat, which should find the engine
        // asleep.
        if is_tick {
            self.links.read_ahead(|_| true);
        }
    }
}

impl Handler<Accepted<Visit<Hello>>> for RankActor {
    type Result = ();

    fn handle(&mut self, accepted: Accepted<Visit<Hello>>, ctx: &mut Context<Self>) {
        match accepted {
            Accepted::NoRoom(why) => self.state.note_shortage(why, self.now()),
            Accepted::Admitted((stream, hello)) => self.hear_peer(stream, hello, ctx),
        }
    }
}

impl Drop for RankActor {
    fn drop(&mut self) {
        self.observers.events.learn(self.dialer.welcome.job, None);
        let stopped = Error::new(ErrorKind::CoordinatorLost, "this rank's actor has stopped");
        self.post_all(None, || Input::Cancel(self.state.failure().unwrap_or(&stopped).clone()));
    }
}
