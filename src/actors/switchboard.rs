//! The actor that opens a rank's data links and hands them to its engines.
//!
//! It runs on the control thread, so a rank can be dialled while it computes. The uplink starts it
//! and owns its task.
//!
//! A pair of ranks has one link for each lane of each group. If both dial at once, the lower rank's
//! connection is kept.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::rc::Rc;
use std::sync::{Arc, Once};

use actix::fut::wrap_future;
use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, Message};
use tracing::warn;

use super::Environment;
use super::connection::{HANDSHAKE_TIMEOUT, read_message, serve, shake_hands, write_message};
use super::engine::Input;
use super::environment::Task;
use super::group::Group;
use crate::config::{Token, Transport};
use crate::error::printable;
use crate::protocol::control::{Contact, Departure, GroupId};
use crate::protocol::handshake::{Answer, Hello, Lane, Side};
use crate::transport::{Link, Listener, Network, Stream};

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
}

/// What a dialler needs to know.
pub(super) struct Directory {
    pub env: Environment,
    pub token: Token,
    pub transport: Transport,
    pub job: u64,
    pub rank: usize,
    pub roster: Arc<[Contact]>,
}

pub(super) struct Switchboard {
    directory: Rc<Directory>,
    listeners: Vec<Box<dyn Listener>>,
    acceptors: Vec<Task>,
    groups: BTreeMap<GroupId, Arc<Group>>,
    lines: BTreeMap<Line, State>,
    /// Links for sub-groups that a faster peer has entered before us.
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
    pub fn new(directory: Directory, listeners: Vec<Box<dyn Listener>>) -> Self {
        Self {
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

    fn answer(&self, hello: &Hello, line: Line) -> Answer {
        let Directory { job, rank, ref roster, .. } = *self.directory;
        let is_ours = hello.job == job && hello.to == rank && hello.from < roster.len();
        match self.lines.get(&line) {
            _ if !is_ours || self.forgotten.contains(&line.group) => Answer::WrongPeer,
            None => Answer::Accepted,
            Some(State::Opening(Side::Dialler)) if line.peer < rank => Answer::Accepted,
            Some(_) => Answer::Crossed,
        }
    }

    /// Runs our side's attempt to open a line. It yields no link if the peer's attempt wins.
    fn open(
        &mut self,
        line: Line,
        side: Side,
        attempt: impl Future<Output = io::Result<Option<Box<dyn Link>>>> + 'static,
        ctx: &mut Context<Self>,
    ) {
        self.lines.insert(line, State::Opening(side));
        let env = self.directory.env.clone();
        let attempt = async move {
            let outcome = env.timeout(HANDSHAKE_TIMEOUT, attempt).await;
            outcome.unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into()))
        };
        ctx.spawn(
            wrap_future(attempt)
                .map(move |outcome, board: &mut Self, _| board.settle(line, side, outcome)),
        );
    }

    fn settle(&mut self, line: Line, side: Side, outcome: io::Result<Option<Box<dyn Link>>>) {
        if self.lines.get(&line) != Some(&State::Opening(side)) {
            return;
        }
        self.lines.remove(&line);
        if let Some(link) = outcome.transpose() {
            self.lines.insert(line, State::Settled);
            let link = link.map_err(|error| format!("it could not be opened: {error}"));
            let input = Input::Link { lane: line.lane, peer: line.peer, link };
            match self.groups.get(&line.group) {
                Some(group) => group.post(input),
                None => self.early.entry(line.group).or_default().push(input),
            }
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
        } else if let Some(group) = self.groups.get(&group) {
            group.post(Input::Departed(departure));
        }
    }
}

impl Actor for Switchboard {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        let Directory { env, token, .. } = &*self.directory;
        for listener in self.listeners.drain(..) {
            let (arrivals, queue) = futures::channel::mpsc::unbounded();
            // Streams cannot cross threads, so they cannot go through the mailbox.
            let deliver =
                move |stream, hello| drop(arrivals.unbounded_send(Arrival(stream, hello)));
            self.acceptors.push(env.spawn(serve(listener, token.clone(), env.clone(), deliver)));
            ctx.add_message_stream(queue);
        }
    }
}

#[derive(Message)]
#[rtype(result = "()")]
struct Arrival(Box<dyn Stream>, Hello);

impl Handler<Arrival> for Switchboard {
    type Result = ();

    fn handle(&mut self, Arrival(mut stream, hello): Arrival, ctx: &mut Context<Self>) {
        let line = Line { group: hello.group, peer: hello.from, lane: hello.lane };
        match self.answer(&hello, line) {
            Answer::Accepted => {
                let accept = async move {
                    write_message(&mut stream, &Answer::Accepted).await?;
                    stream.into_link(Side::Listener).await.map(Some)
                };
                self.open(line, Side::Listener, accept, ctx);
            }
            refusal => {
                ctx.spawn(wrap_future(
                    async move { drop(write_message(&mut stream, &refusal).await) },
                ));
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
                self.open(line, Side::Dialler, self.directory.clone().dial(line), ctx)
            }
            Order::Departed(group, departure) => self.announce(group, departure),
            Order::Forget(id) => {
                self.groups.remove(&id).iter().for_each(|group| group.drop_late_links());
                self.lines.retain(|line, _| line.group != id);
                self.forgotten.insert(id);
            }
        }
    }
}

impl Directory {
    /// Dials through memory if the peer is on this host, and over the network otherwise.
    async fn dial(self: Rc<Self>, line: Line) -> io::Result<Option<Box<dyn Link>>> {
        let (ours, theirs) = (&self.roster[self.rank], &self.roster[line.peer]);
        let is_nearby = ours.host_id == theirs.host_id && ours.nearby_address.is_some();
        let nearby =
            self.env.nearby.as_deref().zip(theirs.nearby_address.as_ref()).filter(|_| is_nearby);
        let mut stream = match nearby {
            Some((network, address)) => match self.connect(network, address).await {
                Err(error) if self.transport == Transport::Auto => {
                    let stream = self.connect(&*self.env.network, &theirs.address).await?;
                    static NOTICE: Once = Once::new();
                    NOTICE.call_once(|| {
                        warn!("using TCP, as shared memory is out of reach: {error}")
                    });
                    stream
                }
                outcome => outcome?,
            },
            None => self.connect(&*self.env.network, &theirs.address).await?,
        };
        let Line { group, lane, peer } = line;
        write_message(
            &mut stream,
            &Hello { job: self.job, group, lane, from: self.rank, to: peer },
        )
        .await?;
        match read_message(&mut stream).await? {
            Answer::Accepted => stream.into_link(Side::Dialler).await.map(Some),
            Answer::Crossed => Ok(None),
            Answer::WrongPeer => {
                Err(io::Error::other("the rank that answered is not in this group"))
            }
        }
    }

    async fn connect(&self, network: &dyn Network, address: &str) -> io::Result<Box<dyn Stream>> {
        let connect = async {
            let mut stream = network.dial(address).await?;
            shake_hands(&mut stream, Side::Dialler, &self.token, &self.env).await?;
            Ok(stream)
        };
        let name_address = |error: io::Error| {
            io::Error::new(error.kind(), format!("{}: {error}", printable(address)))
        };
        connect.await.map_err(name_address)
    }
}
