//! The coordinator actor. It owns the connections and timers, and leaves the decisions to the [`Registry`].
//!
//! [`Coordinator::start`](super::Coordinator::start) starts it, and dropping that handle stops it.
//! Ranks learn of that from their connections closing.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use actix::fut::wrap_future;
use actix::{Actor, ActorContext, ActorFutureExt, AsyncContext, Context, Handler, Message};
use futures::channel::{mpsc, oneshot};
use parking_lot::Mutex;

use super::announcer::News;
use super::output::{ConnectionId, Output};
use super::registry::{Registry, Snapshot};
use super::terms::Terms;
use crate::error::{Error, Result};
use crate::net::Environment;
use crate::net::acceptor::{Accepted, Visit, accept};
use crate::net::credentials::Credentials;
use crate::net::probe::{Reach, probe};
use crate::net::resumable::{Member, answer, talk_to_rank, turn_away};
use crate::protocol::control::{Monitored, Move, Resumption, ToCoordinator, ToRank};
use crate::protocol::event::Event;
use crate::protocol::trace::Delivery;
use crate::runtime::{RunningTime, Task};
use crate::succession::Observation;
use crate::trace::Collector;
use crate::transport::{Listener, Stream};

const TICK: Duration = Duration::from_millis(50);
/// How long stopping waits for ranks to read their last messages.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

/// Where the handle learns what has happened.
pub(super) struct Observers {
    pub failure: Arc<Mutex<Option<Error>>>,
    pub finish: Option<oneshot::Sender<Result<()>>>,
    pub subscribers: Vec<mpsc::UnboundedSender<Event>>,
    /// If a deputy started this coordinator, the move that it announces and the channel to its
    /// announcer.
    pub announcer: Option<(Move, mpsc::UnboundedSender<News>)>,
    /// Set if the coordinator writes a timeline.
    pub collector: Option<Arc<Mutex<Collector>>>,
}

impl Observers {
    fn announce(&self, news: impl FnOnce(Move) -> News) {
        if let Some((moved, announcer)) = &self.announcer {
            let _ = announcer.unbounded_send(news(moved.clone()));
        }
    }

    fn publish(&mut self, event: Event) {
        match &event {
            Event::Formed(_) => *self.failure.lock() = None,
            Event::Failed(error) => drop(self.failure.lock().get_or_insert_with(|| error.clone())),
            Event::Ended(outcome) => {
                self.finish.take().map(|finish| finish.send(outcome.clone()));
                let error = outcome.as_ref().err().map(Into::into);
                self.announce(|it| {
                    News::Ended(ToCoordinator::Ended { address: it.address, error })
                });
            }
            _ => {}
        }
        self.subscribers.retain(|subscriber| subscriber.unbounded_send(event.clone()).is_ok());
    }
}

#[derive(Message)]
#[rtype(result = "()")]
pub(super) enum CoordinatorCommand {
    Exited {
        rank: usize,
        how: String,
        done: oneshot::Sender<()>,
    },
    Observed(Monitored, Observation),
    #[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "only the launcher sends it"))]
    ExcuseWaits,
    Subscribe(mpsc::UnboundedSender<Event>),
    Stop,
    /// Hands a running job over, and stops once no job is running.
    Retire,
}

#[derive(Message)]
#[rtype(result = "()")]
enum Signal {
    Tick,
    Heard(ConnectionId, ToCoordinator),
    /// A connection has broken. The actor replies only if the rank may resume its conversation.
    Interrupted(ConnectionId, oneshot::Sender<Member>),
    Disconnected(ConnectionId, io::Error),
    Probed {
        rank: usize,
        reach: Reach,
    },
}

/// A single request, such as for the status, or a rank's conversation, which may span several streams.
struct Connection {
    sender: mpsc::UnboundedSender<ToRank>,
    resumer: mpsc::UnboundedSender<(u64, Box<dyn Stream>)>,
    conversation: Option<u64>,
    /// Set once the rank has been welcomed.
    member: Option<Member>,
    _task: Task,
}

pub(super) struct CoordinatorActor {
    env: Environment,
    credentials: Credentials,
    time: RunningTime,
    registry: Registry,
    observers: Observers,
    connections: BTreeMap<ConnectionId, Connection>,
    /// The connection of each conversation, by [`Resumption::conversation`].
    conversations: BTreeMap<u64, ConnectionId>,
    next_connection: ConnectionId,
    /// The acceptor and the ticker, until we are told to stop.
    services: Vec<Task>,
    stops_when_idle: bool,
}

impl CoordinatorActor {
    pub async fn run(
        commands: mpsc::UnboundedReceiver<CoordinatorCommand>,
        listener: Box<dyn Listener>,
        credentials: Credentials,
        terms: Terms,
        snapshot: Option<Snapshot>,
        env: Environment,
        observers: Observers,
    ) {
        let mut ctx = Context::new();
        ctx.add_message_stream(commands);
        let address = ctx.address();
        let (acceptor, accepted) = accept::<ToCoordinator>(listener, credentials.clone(), &env);
        ctx.add_message_stream(accepted);
        let services = vec![acceptor, env.every(TICK, move || address.do_send(Signal::Tick))];
        let (mut registry, mut time) =
            (Registry::new(terms), RunningTime::new(4 * TICK, env.clock.now()));
        if let Some(snapshot) = snapshot {
            time.total = snapshot.now;
            registry.inherit(snapshot);
        }
        let (connections, conversations, next_connection, stops_when_idle) = Default::default();
        let actor = Self {
            time,
            env,
            credentials,
            registry,
            observers,
            connections,
            conversations,
            next_connection,
            services,
            stops_when_idle,
        };
        ctx.into_future(actor).await;
    }

    fn now(&mut self) -> Duration {
        if let Some(pause) = self.time.advance(self.env.clock.now()) {
            self.registry.note_pause(pause, self.time.total);
        }
        self.time.total
    }

    fn send(&mut self, id: ConnectionId, message: ToRank) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        if let ToRank::Welcome(welcome) = &message {
            let listener = welcome.contact.address.clone();
            connection.member = Some(Member { listener, group_size: welcome.size });
        }
        // A connection that has closed is reported as `Signal::Disconnected`.
        let _ = connection.sender.unbounded_send(message);
    }

    /// Takes the pieces out of a member's delivery, and answers it.
    fn collect(&mut self, id: ConnectionId, delivery: &mut Delivery) {
        let delivery = Delivery { pieces: std::mem::take(&mut delivery.pieces), ..*delivery };
        let is_member = self.connections.get(&id).is_some_and(|it| it.member.is_some());
        if let Some(collector) = self.observers.collector.as_ref().filter(|_| is_member) {
            let receipt = collector.lock().take(delivery, self.env.clock.now());
            self.send(id, ToRank::Trace(receipt));
        }
    }

    /// Starts the task that serves a new connection. Without a `resumption`, it serves a single request.
    fn open(
        &mut self,
        stream: Box<dyn Stream>,
        resumption: Option<Resumption>,
        ctx: &Context<Self>,
    ) -> ConnectionId {
        let (id, address) = (self.next_connection, ctx.address());
        self.next_connection += 1;
        let ((sender, outgoing), (resumer, resumed)) = (mpsc::unbounded(), mpsc::unbounded());
        let means = (self.credentials.clone(), self.env.clone());
        let _task = self.env.spawn(async move {
            let hear = |message| address.do_send(Signal::Heard(id, message));
            let member = async || {
                let (reply, member) = oneshot::channel();
                address.do_send(Signal::Interrupted(id, reply));
                member.await.ok()
            };
            let error = match resumption {
                Some(Resumption { serial, .. }) => {
                    talk_to_rank((serial, stream), resumed, means, outgoing, hear, member).await
                }
                None => answer(stream, outgoing).await,
            };
            address.do_send(Signal::Disconnected(id, error));
        });
        let conversation = resumption.map(|it| it.conversation);
        self.conversations.extend(conversation.map(|key| (key, id)));
        self.connections
            .insert(id, Connection { sender, resumer, conversation, member: None, _task });
        id
    }

    fn resume(&mut self, stream: Box<dyn Stream>, resumption: Resumption, ctx: &Context<Self>) {
        match self.conversations.get(&resumption.conversation) {
            Some(id) => {
                let _ = self.connections[id].resumer.unbounded_send((resumption.serial, stream));
            }
            None if resumption.is_known => {
                let env = self.env.clone();
                self.env.spawner.spawn(Box::pin(async move { turn_away(stream, &env).await }))
            }
            None => _ = self.open(stream, Some(resumption), ctx),
        }
    }

    /// Carries out what the registry has decided. Every handler ends with this.
    fn flush(&mut self, ctx: &mut Context<Self>) {
        let now = self.now();
        for output in self.registry.poll(now) {
            match output {
                Output::Send(id, message) => self.send(id, message),
                Output::HangUp(id) => {
                    self.connections.get(&id).iter().for_each(|it| it.sender.close_channel())
                }
                Output::Event(event) => self.observers.publish(event),
                Output::Attached { connection, listener, group_size } => {
                    let member = Some(Member { listener, group_size });
                    self.connections.entry(connection).and_modify(|it| it.member = member);
                }
                Output::Probe { rank, target, limit } => {
                    let (credentials, env, actor) =
                        (self.credentials.clone(), self.env.clone(), ctx.address());
                    // The probe runs outside the actor's context, which would poll it again for every
                    // message.
                    self.env.spawner.spawn(Box::pin(async move {
                        let reach = probe(&target, limit, &credentials, &env).await;
                        actor.do_send(Signal::Probed { rank, reach });
                    }));
                }
                Output::Announce(formed) => {
                    self.observers.announce(|it| News::Moved(Move { formed, ..it }))
                }
            }
        }
        let is_busy =
            |it: &Registry| it.is_running() || it.is_refusing() || it.is_handing_over(now);
        if self.stops_when_idle && !is_busy(&self.registry) {
            self.stops_when_idle = false;
            ctx.notify(CoordinatorCommand::Stop);
        }
        if self.services.is_empty() && self.connections.is_empty() {
            ctx.stop();
        }
    }
}

impl Actor for CoordinatorActor {
    type Context = Context<Self>;
}

impl Handler<Accepted<Visit<ToCoordinator>>> for CoordinatorActor {
    type Result = ();

    fn handle(&mut self, accepted: Accepted<Visit<ToCoordinator>>, ctx: &mut Context<Self>) {
        match accepted {
            Accepted::Admitted((stream, ToCoordinator::Resume(it))) => self.resume(stream, it, ctx),
            Accepted::Admitted((stream, request)) => {
                let id = self.open(stream, None, ctx);
                self.handle(Signal::Heard(id, request), ctx);
            }
            Accepted::NoRoom(why) => {
                let now = self.now();
                self.registry.run_out_of_descriptors(&why, now);
                self.flush(ctx);
            }
        }
    }
}

impl Handler<Signal> for CoordinatorActor {
    type Result = ();

    fn handle(&mut self, signal: Signal, ctx: &mut Context<Self>) {
        let now = self.now();
        match signal {
            Signal::Tick => self.registry.tick(now),
            Signal::Heard(id, mut message) => {
                if let ToCoordinator::Trace(delivery) = &mut message {
                    self.collect(id, delivery);
                }
                self.registry.handle(id, message, now)
            }
            Signal::Probed { rank, reach } => self.registry.probed(rank, reach),
            Signal::Interrupted(id, reply) => {
                match self.connections.get(&id).and_then(|it| it.member.clone()) {
                    Some(member) => drop(reply.send(member)),
                    // Drop the rank at once, or a group could form with it before its task has ended.
                    None => {
                        let why = io::ErrorKind::ConnectionReset.into();
                        return self.handle(Signal::Disconnected(id, why), ctx);
                    }
                }
            }
            Signal::Disconnected(id, why) => {
                if let Some(key) = self.connections.remove(&id).and_then(|it| it.conversation) {
                    self.conversations.remove(&key);
                }
                // Once we are stopping, a closed connection is our own doing.
                if !self.services.is_empty() {
                    self.registry.disconnected(id, &why, now);
                }
            }
        }
        self.flush(ctx);
    }
}

impl Handler<CoordinatorCommand> for CoordinatorActor {
    type Result = ();

    fn handle(&mut self, command: CoordinatorCommand, ctx: &mut Context<Self>) {
        let now = self.now();
        match command {
            CoordinatorCommand::Exited { rank, how, done } => {
                self.registry.exited(rank, &how, now);
                self.flush(ctx);
                let _ = done.send(());
            }
            CoordinatorCommand::Observed(rank, observation) => {
                self.registry.observe(rank, observation)
            }
            CoordinatorCommand::ExcuseWaits => self.registry.excuse_waits(now),
            CoordinatorCommand::Subscribe(subscriber) => {
                self.observers.subscribers.push(subscriber)
            }
            CoordinatorCommand::Retire => {
                self.stops_when_idle = true;
                self.registry.retire(now);
            }
            CoordinatorCommand::Stop => {
                self.services.clear();
                self.connections.values().for_each(|it| it.sender.close_channel());
                let timeout = wrap_future::<_, Self>(self.env.clock.sleep(FLUSH_TIMEOUT));
                ctx.spawn(timeout.map(|(), _, ctx| ctx.stop()));
            }
        }
        self.flush(ctx);
    }
}
