//! The back end that the handles of one group call.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender};
use futures::channel::oneshot;
use futures::future::{BoxFuture, Shared, ready};
use futures::{FutureExt, TryFutureExt};
use parking_lot::Mutex;

use super::params::JoinParams;
use super::regroup::regroup;
use super::session::Session;
use crate::actors::rank::RankCommand;
use crate::call::{
    Awaiting, Backend, Buffer, Buffers, Call, Envelope, Occasion, OwnFault, Place, Posting, Reply,
    Request, Site, Stats, Ticket, Withdrawal,
};
use crate::engine::data_plane::{DataPlane, Owner};
use crate::engine::{Input, Members};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::collective::Kind;
use crate::protocol::control::{ToCoordinator, WORLD, Welcome};
use crate::protocol::event::Event;
use crate::protocol::signature::{Key, Signature, mix};
use crate::reduce::ElementType;
use crate::runtime::present_panic;

/// A rank's place in one group, which it leaves when this is dropped.
struct Seat {
    plane: Arc<DataPlane>,
    closed: Shared<oneshot::Receiver<Result<()>>>,
    /// How many splits have finished. Calls finish in order, so all members count alike.
    splits: Arc<Mutex<u64>>,
    /// How many sub-groups have been made from each list of members, by the list's hash.
    sub_groups: Mutex<BTreeMap<u64, u64>>,
}

impl Seat {
    fn new(members: Members, owner: Arc<Owner>, actor: &UnboundedSender<RankCommand>) -> Self {
        let plane = Arc::new(DataPlane::new(members, owner));
        let (closer, closed) = oneshot::channel();
        let _ = actor.unbounded_send(RankCommand::Open(plane.clone(), closer));
        Self {
            plane,
            closed: closed.shared(),
            splits: Arc::default(),
            sub_groups: Mutex::default(),
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.plane.request(Input::Leave { wait: false });
    }
}

/// The fields are in this order so that the seat is dropped before the session.
struct Member {
    seat: Seat,
    session: Arc<Session>,
    place: Place,
    /// How many futures of calls have been polled. Racing threads may lose a count, which does no harm.
    futures: AtomicU32,
}

impl JoinParams {
    /// The parameters with which the rank in `place` could join again as a newcomer. A federated party has
    /// none, and nor has a rank that has closed its group.
    pub fn of(place: &Place) -> Option<Self> {
        let session = place.session.as_ref()?.upgrade()?.downcast::<Session>().ok()?;
        let params = session.params.lock().clone()?;
        Some(Self { address: params.first_address.clone(), lost_link: None, ..params })
    }

    pub async fn join(self) -> Result<Arc<dyn Backend>> {
        let JoinParams { hosted, places_to_host, config, env, .. } = self.clone();
        hosted.start_first(&places_to_host, &config, &env).await;
        let session = Session::start(self, None).await?;
        hosted.settle(Some(&session.welcome));
        Ok(Member::of_world(session))
    }
}

impl Member {
    #[inline]
    fn note_call(&self) {
        self.session.observers.latest.store(self.seat.plane.members.group, Relaxed);
    }

    fn of_world(session: Arc<Session>) -> Arc<dyn Backend> {
        let members = Members::of_world(&session.welcome);
        let seat = Seat::new(members, session.owner.clone(), &session.threads.actor);
        Self::seated(seat, session)
    }

    fn seated(seat: Seat, session: Arc<Session>) -> Arc<dyn Backend> {
        let (members, Welcome { rank, hosts, .. }) = (&seat.plane.members, &session.welcome);
        let place = Place {
            federation: None,
            rank: members.rank,
            size: members.world_ranks.len(),
            local_rank: hosts.beside(*rank).and_then(|it| it.position(*rank)).unwrap_or(0),
            welcome: (members.group == WORLD).then(|| session.welcome.clone()),
            coordinator: Some(session.address.clone()),
            relocation: session.observers.relocation.clone(),
            session: Some(Arc::downgrade(&session) as _),
        };
        Arc::new(Self { seat, session, place, futures: AtomicU32::new(0) })
    }
}

impl Backend for Member {
    fn place(&self) -> &Place {
        &self.place
    }

    fn submit(&self, call: Call, reply: Reply) {
        self.note_call();
        self.seat.plane.submit(call, reply);
    }

    fn start(&self, call: Call) -> Arc<Ticket> {
        self.note_call();
        self.seat.plane.start(call)
    }

    fn repeat(&self, key: Key, input: &[u8], output: &mut [u8], site: Site) -> Option<Result<()>> {
        self.note_call();
        self.seat.plane.repeat(key, input, output, site)
    }

    fn send(&self, envelope: &Envelope, bytes: &[u8], site: Site) -> Result<()> {
        self.note_call();
        self.seat.plane.send(envelope, bytes, site)
    }

    fn receive(&self, posting: &Posting, bytes: &mut [u8], site: Site) -> Result<usize> {
        self.note_call();
        self.seat.plane.receive(posting, bytes, site)
    }

    fn start_send(
        &self,
        envelope: &Envelope,
        bytes: &'static [u8],
        site: Site,
    ) -> Option<Arc<Ticket>> {
        self.note_call();
        self.seat.plane.start_send(envelope, bytes, site)
    }

    fn post(
        &self,
        posting: &Posting,
        bytes: &'static mut [u8],
        site: Site,
    ) -> Result<u64, &'static mut [u8]> {
        self.note_call();
        self.seat.plane.post_receive(posting, bytes, site)
    }

    fn collect(&self, number: u64, may_wait: bool) -> Result<usize, Arc<Ticket>> {
        self.seat.plane.collect(number, may_wait)
    }

    fn wait(&self, tickets: &[&Arc<Ticket>], limit: Option<Duration>) {
        self.seat.plane.wait(tickets, limit);
    }

    fn advance(&self) {
        self.seat.plane.advance();
    }

    fn assist(&self, ticket: &Ticket) {
        self.seat.plane.assist(ticket);
    }

    fn must_yield(&self) -> bool {
        let count = self.futures.load(Relaxed).wrapping_add(1);
        self.futures.store(count, Relaxed);
        count.is_multiple_of(32)
    }

    fn hand_over(&self, ticket: &Ticket) {
        self.seat.plane.hand_over(ticket);
    }

    fn run(&self, call: Call) -> Result<Box<Buffers>> {
        self.note_call();
        self.seat.plane.run(call)
    }

    fn awaiting(&self, ticket: Option<&Arc<Ticket>>) -> Option<Awaiting> {
        Some(self.seat.plane.awaiting(ticket))
    }

    fn withdraw(&self, which: Withdrawal) {
        self.seat.plane.request(Input::Withdraw(which));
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
        let call = Call::new(request, input, output, site);

        // The sub-group is founded as the call ends, not when it is awaited. If the future is gone
        // by then, the seat is dropped, and the other members learn that this rank has left.
        let Seat { plane, splits, .. } = &self.seat;
        let (parent, owner) = (plane.members.clone(), plane.owner.clone());
        let actor = self.session.threads.actor.clone();
        let (splits, (founded, seat)) = (splits.clone(), oneshot::channel());
        let found = move |buffers: Box<Buffers>| {
            let (mut splits, choices) = (splits.lock(), buffers.output.into_inner::<Vec<usize>>());
            *splits += 1;
            Seat::new(parent.split(*splits, &choices), owner, &actor)
        };
        self.submit(call, Box::new(move |outcome| drop(founded.send(outcome.map(found)))));
        let session = self.session.clone();
        Box::pin(async move { Ok(Self::seated(seat.await.map_err(Error::unanswered)??, session)) })
    }

    fn sub_group(&self, ranks: &[usize]) -> Result<Arc<dyn Backend>> {
        let (Seat { plane, sub_groups, .. }, Place { rank, size, .. }) = (&self.seat, &self.place);
        let own = plane.members.world_rank();
        // `close`, `recover` and `admit` take the parameters, and then no actor would open our links.
        if self.session.params.lock().is_none() {
            return Err(Error::closed(own));
        }
        let distinct = BTreeSet::from_iter(ranks.iter().filter(|&it| it < size));
        if distinct.len() < ranks.len() || !distinct.contains(rank) {
            let text = format!("{ranks:?} are not distinct ranks below {size} that include {rank}");
            return Err(Error::blaming(ErrorKind::InvalidInput, [own], text));
        }
        let list = ranks.iter().fold(mix(plane.members.group, 0), |hash, &it| mix(hash, it as u64));
        let ordinal = *sub_groups.lock().entry(list).and_modify(|count| *count += 1).or_default();
        let mut members = plane.members.sub_group(mix(list, ordinal), ranks);
        members.fails_alone = true;
        let seat = Seat::new(members, plane.owner.clone(), &self.session.threads.actor);
        Ok(Self::seated(seat, self.session.clone()))
    }

    fn fail(&self, fault: OwnFault) -> Error {
        let members = &self.seat.plane.members;
        let error = members.blame_self(fault);
        let error = self.session.abort(members.group, error.clone()).unwrap_or(error);
        self.seat.plane.post(Input::Failed(error.clone()));
        error
    }

    fn close(&self) -> BoxFuture<'static, Result<()>> {
        let (is_world, mut is_current) = (self.place.welcome.is_some(), false);
        if is_world {
            self.session.observers.listing.lock().take();
            is_current = self.session.params.lock().take().is_some();
            // First, so that the actor knows why the world is being left.
            self.session.send(RankCommand::Depart { wait: true });
        }
        self.seat.plane.request(Input::Leave { wait: true });
        let (closed, session) = (self.seat.closed.clone(), self.session.clone());
        Box::pin(async move {
            let outcome = closed.await.map_err(Error::unanswered).flatten();
            if is_world {
                session.threads.join().await;
            }
            if is_current {
                session.observers.events.publish(None, Event::Ended(outcome.clone()));
            }
            outcome
        })
    }

    fn events(&self, with_members: bool) -> UnboundedReceiver<Event> {
        self.session.observers.events.subscribe(with_members)
    }

    fn stats(&self) -> Stats {
        self.seat.plane.stats()
    }

    fn set_call_timeout(&self, timeout: Duration) {
        let group = self.seat.plane.members.group;
        if let Some(params) = self.session.params.lock().as_mut().filter(|_| group == WORLD) {
            params.config.call_timeout = timeout;
        }
        self.session.send(RankCommand::Tell(Box::new(ToCoordinator::CallTimeout(group, timeout))));
    }

    fn regroup(&self, occasion: Occasion) -> BoxFuture<'static, Result<Arc<dyn Backend>>> {
        if self.place.welcome.is_none() {
            let text = "a sub-group cannot recover or admit; use the communicator that was joined";
            return ready(Err(Error::new(ErrorKind::Unsupported, text))).boxed();
        }
        regroup(self.seat.plane.clone(), self.session.clone(), occasion)
            .map_ok(Self::of_world)
            .boxed()
    }

    fn newcomers(&self) -> usize {
        self.session.observers.newcomers.load(Relaxed)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if let Some(panic) = present_panic() {
            self.fail(OwnFault::aborted(panic));
        }
    }
}
