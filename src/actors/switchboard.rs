//! The actor that opens a rank's data links and hands them to its engines.
//!
//! It runs on the control thread, so a rank can be dialled while it computes. The uplink starts it
//! and owns its task.
//!
//! A pair of ranks has one link for each lane of each group. If both dial at once, the lower rank's
//! connection is kept.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use actix::fut::wrap_future;
use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, Message};
use futures::channel::oneshot;
use futures::future::join_all;

use super::connection::write_message;
use super::directory::Directory;
use super::engine::Input;
use super::environment::Task;
use super::group::Group;
use super::reception::{Visit, receive};
use super::uplink::Bulletin;
use crate::protocol::control::{Departure, GroupId, Welcome};
use crate::protocol::handshake::{Answer, Hello, Lane, Side};
use crate::transport::{Link, Listener, Stream};

/// Our side's attempt to open a line. It yields no link if the peer's attempt wins.
type Attempt = Result<Option<Box<dyn Link>>, String>;

/// One link, which may not exist yet. The peer is in the world's numbering.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Line {
    pub group: GroupId,
    pub peer: usize,
    pub lane: Lane,
}

#[derive(Message)]
#[rtype(result = "()")]
pub(super) enum Order {
    Open(Arc<Group>),
    Dial(Line),
    /// Tell the group of a departure, but only after any link that the leaver may have written to.
    Departed(GroupId, Departure),
    Forget(GroupId),
    /// Try these ranks, and answer with those that cannot be reached.
    Survey(Vec<usize>, oneshot::Sender<Vec<usize>>),
}

pub(super) struct Switchboard {
    bulletin: Arc<Bulletin>,
    directory: Rc<Directory>,
    listeners: Vec<Box<dyn Listener>>,
    acceptors: Vec<Task>,
    groups: BTreeMap<GroupId, Arc<Group>>,
    lines: BTreeMap<Line, State>,
    /// Links and departures in groups that a faster peer has entered before us.
    early: BTreeMap<GroupId, Vec<Input>>,
    held_departures: Vec<(GroupId, Departure)>,
    forgotten: BTreeSet<GroupId>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Opening(Side),
    Settled,
}

impl Switchboard {
    pub fn new(
        directory: Directory,
        listeners: Vec<Box<dyn Listener>>,
        bulletin: Arc<Bulletin>,
    ) -> Self {
        Self {
            bulletin,
            directory: Rc::new(directory),
            listeners,
            acceptors: Vec::new(),
            groups: BTreeMap::new(),
            lines: BTreeMap::new(),
            early: BTreeMap::new(),
            held_departures: Vec::new(),
            forgotten: BTreeSet::new(),
        }
    }

    fn answer(&mut self, mut stream: Box<dyn Stream>, hello: Hello, ctx: &mut Context<Self>) {
        let Welcome { job, rank, ref roster, .. } = self.directory.welcome;
        let is_ours = hello.job == job && hello.to == rank && hello.from < roster.len();
        let answer = match hello.purpose.map(|(group, lane)| Line { group, peer: hello.from, lane })
        {
            _ if !is_ours => Answer::WrongPeer,
            None => Answer::Accepted,
            Some(line) if self.forgotten.contains(&line.group) => Answer::WrongPeer,
            Some(line) if self.has_precedence(line) => Answer::Crossed,
            Some(line) => {
                let directory = self.directory.clone();
                return self.open(
                    line,
                    Side::Listener,
                    async move { directory.accept(stream).await },
                    ctx,
                );
            }
        };
        ctx.spawn(wrap_future(async move { drop(write_message(&mut stream, &answer).await) }));
    }

    /// Whether we have a connection for this line that wins over one from the peer.
    fn has_precedence(&self, line: Line) -> bool {
        match self.lines.get(&line) {
            Some(State::Opening(Side::Dialler)) => self.directory.welcome.rank < line.peer,
            state => state.is_some(),
        }
    }

    fn open(
        &mut self,
        line: Line,
        side: Side,
        attempt: impl Future<Output = Attempt> + 'static,
        ctx: &mut Context<Self>,
    ) {
        self.lines.insert(line, State::Opening(side));
        ctx.spawn(
            wrap_future(attempt)
                .map(move |outcome, board: &mut Self, _| board.settle(line, side, outcome)),
        );
    }

    fn survey(
        &self,
        peers: Vec<usize>,
        reply: oneshot::Sender<Vec<usize>>,
        ctx: &mut Context<Self>,
    ) {
        let directory = self.directory.clone();
        // The other survivors are waiting, and their time is running.
        let limit = directory.open_timeout().min(directory.config.recovery_timeout / 2);
        ctx.spawn(wrap_future(async move {
            let is_lost = async |peer| (!directory.can_reach(peer, limit).await).then_some(peer);
            let _ = reply.send(
                join_all(peers.into_iter().map(is_lost)).await.into_iter().flatten().collect(),
            );
        }));
    }

    fn settle(&mut self, line: Line, side: Side, outcome: Attempt) {
        if self.lines.get(&line) != Some(&State::Opening(side)) {
            return;
        }
        self.lines.remove(&line);
        if let Some(link) = outcome.transpose() {
            self.lines.insert(line, State::Settled);
            let link = link.map_err(|error| format!("it could not be opened: {error}"));
            self.post(line.group, Input::Link { lane: line.lane, peer: line.peer, link });
        }
        for (group, departure) in std::mem::take(&mut self.held_departures) {
            self.announce(group, departure);
        }
    }

    /// A receive from a departed rank fails if there is no link from it, so one that is still
    /// opening must get there first.
    fn announce(&mut self, group: GroupId, departure: Departure) {
        let line = Line { group, peer: departure.rank, lane: Lane::Messages };
        if let Some(State::Opening(_)) = self.lines.get(&line) {
            self.held_departures.push((group, departure));
        } else {
            self.post(group, Input::Departed(departure));
        }
    }

    fn post(&mut self, id: GroupId, input: Input) {
        match self.groups.get(&id) {
            Some(group) => group.post(input),
            None if self.forgotten.contains(&id) => {}
            None => self.early.entry(id).or_default().push(input),
        }
    }
}

impl Actor for Switchboard {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        let Directory { env, credentials, .. } = &*self.directory;
        for listener in self.listeners.drain(..) {
            let (acceptor, visits) = receive::<Hello>(listener, credentials.clone(), env);
            self.acceptors.push(acceptor);
            ctx.add_message_stream(visits);
        }
    }
}

impl Handler<Visit<Hello>> for Switchboard {
    type Result = ();

    fn handle(&mut self, visit: Visit<Hello>, ctx: &mut Context<Self>) {
        match visit {
            Visit::Admitted(stream, hello) => self.answer(stream, hello, ctx),
            Visit::NoRoom(why) => {
                *self.bulletin.shortage.lock() = Some((self.directory.env.clock.now(), why))
            }
        }
    }
}

impl Handler<Order> for Switchboard {
    type Result = ();

    fn handle(&mut self, order: Order, ctx: &mut Context<Self>) {
        match order {
            Order::Open(group) => {
                let id = group.members.group;
                self.early.remove(&id).into_iter().flatten().for_each(|input| group.post(input));
                self.groups.insert(id, group);
            }
            Order::Dial(line) if self.lines.contains_key(&line) => {}
            Order::Dial(line) => {
                let directory = self.directory.clone();
                let dial = async move { directory.dial(line.peer, line.group, line.lane).await };
                self.open(line, Side::Dialler, dial, ctx);
            }
            Order::Survey(peers, reply) => self.survey(peers, reply, ctx),
            Order::Departed(group, departure) => self.announce(group, departure),
            Order::Forget(id) => {
                self.groups.remove(&id).iter().for_each(|group| group.drop_late_links());
                self.lines.retain(|line, _| line.group != id);
                self.forgotten.insert(id);
            }
        }
    }
}
