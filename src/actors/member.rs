//! The back end that the handles of one group call.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::channel::mpsc::UnboundedReceiver;
use futures::channel::oneshot;
use futures::future::{BoxFuture, Shared, ready};
use parking_lot::Mutex;

use super::engine::{Input, Members};
use super::group::{Group, Staff};
use super::regroup::regroup;
use super::session::{ACKNOWLEDGE_TIMEOUT, Placement, Session};
use super::uplink::Command;
use crate::call::{Backend, Buffer, Buffers, Call, Fault, Occasion, Reply, Request, Site, Stats};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::control::{WORLD, Welcome};
use crate::protocol::event::Event;
use crate::protocol::signature::{Kind, Signature};
use crate::reduce::ElementType;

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

/// The seat is dropped before the session.
pub(super) struct Member {
    seat: Seat,
    session: Arc<Session>,
}

impl Member {
    pub fn new(members: Members, staff: Staff, session: Arc<Session>) -> Self {
        Self { seat: Seat::new(members, staff), session }
    }

    fn is_world(&self) -> bool {
        self.seat.group.members.group == WORLD
    }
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

    fn assist(&self) {
        if self.seat.group.staff.placement == Placement::CallersThread {
            self.seat.group.assist();
        }
    }

    fn run(&self, call: Call) -> Result<Box<Buffers>> {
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
        let call = Call::new(request, input, output, site);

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
        let error = self.session.bulletin.failure.get().cloned().unwrap_or(error);
        self.seat.group.post(Input::Failed(error.clone()));
        error
    }

    fn close(&self) -> BoxFuture<'static, Result<()>> {
        let (is_world, mut is_current) = (self.is_world(), false);
        if is_world {
            is_current = self.session.recipe.lock().take().is_some();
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
            if is_current {
                session.bulletin.news.publish(Event::Ended(outcome.clone()));
            }
            outcome
        })
    }

    fn local_rank(&self) -> usize {
        let Welcome { rank, roster, .. } = self.session.welcome();
        roster[..*rank].iter().filter(|contact| contact.host_id == roster[*rank].host_id).count()
    }

    fn events(&self) -> UnboundedReceiver<Event> {
        self.session.bulletin.news.subscribe()
    }

    fn stats(&self) -> Stats {
        self.seat.group.stats()
    }

    fn set_call_timeout(&self, timeout: Duration) {
        if let Some(recipe) = &mut *self.session.recipe.lock() {
            recipe.config.call_timeout = timeout;
        }
        self.session.uplink.do_send(Command::CallTimeout(timeout));
    }

    fn check_regrouping(&self) -> Result<()> {
        let text = "a sub-group cannot recover or admit; use the communicator that was joined";
        self.is_world().then_some(()).ok_or_else(|| Error::new(ErrorKind::Unsupported, text))
    }

    fn regroup(&self, occasion: Occasion) -> BoxFuture<'static, Result<Arc<dyn Backend>>> {
        match self.check_regrouping() {
            Ok(()) => regroup(self.seat.group.clone(), self.session.clone(), occasion).boxed(),
            Err(error) => ready(Err(error)).boxed(),
        }
    }

    fn newcomers(&self) -> usize {
        self.session.bulletin.newcomers.load(std::sync::atomic::Ordering::Relaxed)
    }

    fn welcome(&self) -> Option<&Welcome> {
        self.is_world().then(|| self.session.welcome())
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.fail(Fault { kind: ErrorKind::Aborted, reason: "it panicked".to_owned() });
        }
    }
}
