//! Describes a call: what to do, and the buffers to do it in.
//!
//! A handle makes a `Call` and gives it to a *back end*, which carries it out. The back end is a rank's
//! data plane, or in a federated group the hub's client.

mod attention;
mod buffer;
mod buffers;
mod journal;
mod loan;
mod message;
mod own_fault;
mod site;
mod stats;
mod stopwatch;
mod threshold;
mod ticket;

use std::any::Any;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::channel::mpsc::{UnboundedReceiver, unbounded};
use futures::future::BoxFuture;
use parking_lot::Mutex;

pub(crate) use attention::{Awaiting, Callers, await_with, will_wait};
pub(crate) use buffer::Buffer;
pub(crate) use buffers::{Buffers, Merge, Received, last_step};
pub(crate) use journal::{CallId, Journal, Subject, Venue};
pub(crate) use loan::Loan;
pub(crate) use message::{Envelope, Pattern, Posting, Selector};
pub use message::{Intake, MessageStatus};
pub(crate) use own_fault::OwnFault;
pub use site::ForeignLine;
pub(crate) use site::Site;
pub use stats::{CallRecord, Stats};
pub(crate) use stats::{CallTime, Counter, Meter};
pub(crate) use threshold::crossed;
pub(crate) use ticket::{Stub, Ticket, Withdrawal};

use crate::error::{Error, ErrorKind, Result};
use crate::protocol::collective::Kind;
use crate::protocol::control::{Origin, Relocation, Welcome};
use crate::protocol::event::Event;
use crate::protocol::signature::{Key, Signature};

/// The most bytes of a *small* call, which a thread may work on though it has other things to do. For a
/// larger call, a hand-over to another thread takes a negligible time.
pub(crate) const MAX_SMALL_BYTES: usize = 256 * 1024;

pub(crate) struct Call {
    pub request: Request,
    /// Boxed, because moving the buffers from function to function would take a fifth of a small call's time.
    pub buffers: Box<Buffers>,
    pub site: Site,
}

impl Call {
    #[inline]
    pub fn new(request: Request, input: Buffer, output: Buffer, site: Site) -> Self {
        Self { request, buffers: Box::new(Buffers { input, output, ..Buffers::default() }), site }
    }

    pub fn lending(request: Request, loan: Loan<'static>, site: Site) -> Self {
        let (input, output) = loan.into_buffers();
        Self::new(request, input, output, site)
    }

    #[inline]
    pub fn is_message(&self) -> bool {
        matches!(self.request, Request::Send(_) | Request::Receive(_))
    }

    /// See [`Selector::posting`].
    #[inline]
    pub fn posting(&self) -> Option<Posting> {
        if let Request::Receive(selector) = &self.request { selector.posting() } else { None }
    }

    /// A call with a merge function is never small, because that function may take any time.
    #[inline]
    pub fn is_small(&self) -> bool {
        let Buffers { input, output, merge, .. } = &*self.buffers;
        merge.is_none()
            && !crossed("MAX_SMALL_BYTES", input.len().max(output.len()) > MAX_SMALL_BYTES)
    }

    /// A ticket for this call, if it is left running.
    #[inline]
    pub fn ticket(&self) -> Arc<Ticket> {
        Ticket::new(self.site, self.is_message(), false)
    }
}

#[derive(Clone)]
pub(crate) enum Request {
    Collective(Signature),
    /// A collective whose arguments are wrong. It takes its turn, then fails the group.
    Refused {
        kind: Kind,
        reason: String,
    },
    Send(Envelope),
    Receive(Selector),
}

/// Takes a call's outcome. It is called exactly once, when the back end has let go of the buffers.
pub(crate) type Reply = Box<dyn FnOnce(Result<Box<Buffers>>) + Send>;

/// What a handle needs from whatever carries out its calls. Dropping it leaves the group, or
/// aborts it during a panic.
pub(crate) trait Backend: Send + Sync {
    fn place(&self) -> &Place;

    /// Makes a call and waits for it on this thread. The buffers may be borrowed, so nothing may
    /// touch them once this returns or unwinds.
    fn run(&self, call: Call) -> Result<Box<Buffers>>;

    /// As [`run`](Self::run), and quicker, for a collective that repeats an earlier call whose buffers had
    /// these lengths. For any other call it does nothing, and returns `None`. The slices are as in
    /// [`Buffers::as_slices`].
    fn repeat(&self, _: Key, _input: &[u8], _output: &mut [u8], _: Site) -> Option<Result<()>> {
        None
    }

    /// As [`run`](Self::run), and quicker, for a send.
    fn send(&self, envelope: &Envelope, bytes: &[u8], site: Site) -> Result<()> {
        let run =
            |input, output| self.run(Call::new(Request::Send(*envelope), input, output, site));
        Loan::default().input(bytes).run(run).map(drop)
    }

    /// As [`run`](Self::run), and quicker, for a receive. Returns the message's length in bytes.
    fn receive(&self, posting: &Posting, bytes: &mut [u8], site: Site) -> Result<usize> {
        let run = |input, output| {
            self.run(Call::new(Request::Receive(posting.selector()), input, output, site))
        };
        Ok(Loan::default().output(bytes).run(run)?.status().bytes)
    }

    /// Queues a call behind those made before it, for a caller that will do nothing to see it through.
    fn submit(&self, call: Call, reply: Reply);

    /// Starts a call behind those made before it, and leaves it running. It finishes even if nobody
    /// waits for it.
    fn start(&self, call: Call) -> Arc<Ticket> {
        let ticket = call.ticket();
        let stub = Stub::of(&ticket);
        self.submit(call, Box::new(|outcome| stub.finish(outcome)));
        ticket
    }

    /// As [`start`](Self::start), and quicker, for a send. A send that finishes at once gets no ticket.
    fn start_send(
        &self,
        envelope: &Envelope,
        bytes: &'static [u8],
        site: Site,
    ) -> Option<Arc<Ticket>> {
        Some(self.start(Call::lending(
            Request::Send(*envelope),
            Loan::default().input(bytes),
            site,
        )))
    }

    /// As [`start`](Self::start), and quicker, for a receive. In place of a ticket, it returns a number
    /// with which the caller must [`collect`](Self::collect) the receive. If it cannot do that, it does
    /// nothing, and returns the buffer.
    fn post(
        &self,
        _: &Posting,
        bytes: &'static mut [u8],
        _: Site,
    ) -> Result<u64, &'static mut [u8]> {
        Err(bytes)
    }

    /// Finishes a [posted](Self::post) receive if that is quick, and returns the message's length in bytes.
    /// Otherwise it returns a ticket for the receive. It waits for a moment if it `may_wait`.
    fn collect(&self, _number: u64, _may_wait: bool) -> Result<usize, Arc<Ticket>> {
        unreachable!("this back end posts no receives")
    }

    /// Blocks until one of these calls of this group has finished, or until `limit` has passed.
    fn wait(&self, tickets: &[&Arc<Ticket>], limit: Option<Duration>) {
        Ticket::sleep_until_any(tickets, limit);
    }

    /// Does the work on started calls that can be done without waiting.
    fn advance(&self) {}

    /// Works on a call for a moment, and [hands it over](Self::hand_over) unless it then has finished.
    fn assist(&self, _: &Ticket) {}

    /// Whether the next future should let its executor run other tasks first. A loop of calls that never
    /// have to sleep would otherwise keep the executor's thread for ever. A simulation needs every future to
    /// yield, because faults strike and time passes only between tasks.
    fn must_yield(&self) -> bool {
        true
    }

    /// Says that the caller will wait to be woken by this ticket, and will not work on the call.
    fn hand_over(&self, _: &Ticket) {}

    /// Returns a guard. While the program keeps it, the program counts as awaiting the call of this
    /// ticket, or with `None` a collective of this group.
    fn awaiting(&self, _: Option<&Arc<Ticket>>) -> Option<Awaiting> {
        None
    }

    fn withdraw(&self, _: Withdrawal) {}

    /// Queues a `split` by color and key, or with `None` a `duplicate`.
    fn split(
        &self,
        choice: Option<(usize, usize)>,
        site: Site,
    ) -> BoxFuture<'static, Result<Arc<dyn Backend>>>;

    /// See [`binding::sub_group`](crate::binding::sub_group).
    fn sub_group(&self, _ranks: &[usize]) -> Result<Arc<dyn Backend>> {
        Err(Error::new(ErrorKind::Unsupported, "a federated group has no sub-groups"))
    }

    /// Fails the group in this rank's name, and returns the error that its calls now get.
    fn fail(&self, fault: OwnFault) -> Error;

    /// Starts to close at once. The future ends when all ranks have closed or left.
    fn close(&self) -> BoxFuture<'static, Result<()>>;

    /// Subscribes to events. [`Event::Formed`] is sent only `with_members`, because a rank of a large
    /// group must first look the members up.
    fn events(&self, _with_members: bool) -> UnboundedReceiver<Event> {
        unbounded().1
    }

    fn stats(&self) -> Stats;

    /// Changes this rank's call timeout, in this group and in the groups that take over from it.
    fn set_call_timeout(&self, _: Duration) {}

    /// Joins the group that takes over from this one.
    fn regroup(&self, occasion: Occasion) -> BoxFuture<'static, Result<Arc<dyn Backend>>>;

    /// How many ranks were waiting for admission when this rank last heard.
    fn newcomers(&self) -> usize {
        0
    }
}

/// A rank's place in one group.
#[derive(Default)]
pub(crate) struct Place {
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
    /// What the coordinator said of this group, if it formed it. Only such a group can have a successor.
    pub welcome: Option<Welcome>,
    /// That coordinator's address, as this rank has dialled it.
    pub coordinator: Option<String>,
    /// Set when that coordinator hands over.
    pub relocation: Arc<Mutex<Option<Relocation>>>,
    /// Set if the group is federated.
    pub federation: Option<Federation>,
    /// The rank's session, which knows how it has joined. That type belongs to a later module.
    pub session: Option<Weak<dyn Any + Send + Sync>>,
}

impl Place {
    /// Where the group's coordinator is now.
    pub fn coordinator_address(&self) -> Option<String> {
        self.relocation.lock().as_ref().map(|it| &it.address).or(self.coordinator.as_ref()).cloned()
    }
}

/// What a party knows of its federated group.
pub(crate) struct Federation {
    /// This party's own [`federated_min_rows`](crate::Config::federated_min_rows).
    pub min_rows: usize,
    pub origins: Vec<Origin>,
}

/// Why ranks form a new group.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Occasion {
    Recovery,
    /// To take in newcomers. Every member has agreed to it in a call.
    Admission,
}
