//! Describes a call: what to do, and the buffers to do it in.
//!
//! A handle makes a `Call` and gives it to a *back end*, which carries it out. The back end is a rank's
//! data plane, or in a federated group the hub's client.

mod attention;
mod buffer;
mod message;
mod site;
mod stats;
mod threshold;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use futures::channel::mpsc::{UnboundedReceiver, unbounded};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tracing::Span;

pub(crate) use attention::{Callers, Ticket, await_with};
pub(crate) use buffer::{Buffer, Loan};
pub(crate) use message::{Envelope, Pattern, Selector, Withdrawal};
pub use message::{Intake, MessageStatus};
pub use site::ForeignLine;
pub(crate) use site::Site;
pub(crate) use stats::Meter;
pub use stats::{CallRecord, Stats};
pub(crate) use threshold::crossed;

use crate::error::{Error, ErrorKind, Result, panic_text, printable};
use crate::protocol::collective::{Kind, Operator};
use crate::protocol::control::{Contact, Origin, Relocation, Welcome};
use crate::protocol::event::Event;
use crate::protocol::signature::Signature;
use crate::reduce::{self, Op};

pub(crate) struct Call {
    pub request: Request,
    /// Boxed, because moving the buffers from function to function would take a fifth of a small call's time.
    pub buffers: Box<Buffers>,
    pub site: Site,
}

impl Call {
    #[inline]
    pub fn new(request: Request, input: Buffer, output: Buffer, site: Site) -> Self {
        let (part_bytes, merge, received, caller) = Default::default();
        let buffers = Box::new(Buffers { input, output, part_bytes, merge, received, caller });
        Self { request, buffers, site }
    }

    /// The place for the ticket of a send or receive. A collective has none.
    #[inline]
    pub fn ticket(&mut self) -> Option<&mut Option<Arc<Ticket>>> {
        match &mut self.request {
            Request::Send(it) | Request::Receive(it) => Some(&mut it.ticket),
            Request::ReceiveAny(it) => Some(&mut it.ticket),
            _ => None,
        }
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
    Receive(Envelope),
    /// Boxed, so that it does not make every call larger.
    ReceiveAny(Box<Selector>),
}

/// The memory of one call. A back end hands it back with the result in it.
///
/// A collective's [`Shape`](crate::protocol::collective::Shape) says how it uses the input and the
/// output. A send has only an input, and a receive only an output. The back end gives a result its
/// length, with [`Buffer::resize`].
#[derive(Default)]
pub(crate) struct Buffers {
    /// For a compressed sum, this is the residual, and is written.
    pub input: Buffer,
    pub output: Buffer,
    /// The bytes of each rank's part of the input, if the caller has cut it by counts.
    pub part_bytes: Vec<u64>,
    pub merge: Option<Merge>,
    pub received: Received,
    /// The span in which an async call was made, if calls are traced. The call may start on another thread.
    pub caller: Option<Box<Span>>,
}

/// What a finished call tells the caller about its output.
#[derive(Debug, Default, PartialEq)]
pub(crate) enum Received {
    /// The caller's own arguments say all there is to know.
    #[default]
    AsAgreed,
    /// The bytes of each part of the output. A scatter's output has one part, and the output of a
    /// gather or an all-to-all has a part from each rank.
    Parts(Vec<u64>),
    Message(MessageStatus),
}

impl Buffers {
    /// The number of elements in each part of the output, if the ranks' parts may differ.
    #[inline]
    pub fn counts<T>(&self) -> Vec<usize> {
        let Received::Parts(parts) = &self.received else { return Vec::new() };
        parts.iter().map(|&bytes| bytes as usize / size_of::<T>()).collect()
    }

    pub fn status(&self) -> MessageStatus {
        let Received::Message(status) = self.received else {
            unreachable!("a receive or a probe that succeeds leaves its status");
        };
        status
    }

    /// The last step of a reduction. It turns a sum into an average if that was asked for, and gives
    /// the operator's identity to a rank that had no data to reduce.
    #[inline]
    pub fn finish_reduction(&mut self, signature: &Signature, rank: usize, size: usize) {
        let description = || signature.kind.describe();
        match signature.op {
            Some(Op::Average) if description().writes(signature.root as usize == rank) => {
                let divide = |piece: &mut [u8], _| reduce::divide(signature.element, piece, size);
                self.output.change_pieces(self.output.len(), divide);
            }
            Some(op) if rank == 0 && description().operator == Operator::BelowOwnRank => {
                let fill =
                    |piece: &mut [u8], _| reduce::fill_with_identity(signature.element, op, piece);
                self.output.change_pieces(self.output.len(), fill);
            }
            _ => {}
        }
    }
}

type MergeFn = dyn FnMut(&[u8], &[u8]) -> Result<Vec<u8>, String> + Send;

/// The caller's merge function, on encoded values.
pub(crate) struct Merge(pub Box<MergeFn>);

impl Merge {
    /// Merges the value of some lower ranks with that of the ranks just above them.
    pub fn apply(&mut self, lower: &[u8], higher: &[u8]) -> Result<Vec<u8>, OwnFault> {
        match catch_unwind(AssertUnwindSafe(|| (self.0)(lower, higher))) {
            Ok(merged) => merged.map_err(OwnFault::invalid),
            Err(panic) => Err(OwnFault::aborted(format!(
                "its merge function panicked: {}",
                panic_text(&*panic)
            ))),
        }
    }
}

/// Why this rank cannot go on. It becomes the whole group's error, naming this rank.
#[derive(Debug)]
pub(crate) struct OwnFault {
    pub kind: ErrorKind,
    pub reason: String,
}

impl OwnFault {
    pub fn invalid(reason: String) -> Self {
        Self { kind: ErrorKind::InvalidInput, reason }
    }

    pub fn aborted(reason: impl ToString) -> Self {
        Self { kind: ErrorKind::Aborted, reason: reason.to_string() }
    }

    /// The group's error. Federated parties do not know each other's contacts.
    pub fn blame(&self, rank: usize, contact: Option<&Contact>) -> Error {
        let deed = match self.kind {
            ErrorKind::InvalidInput => "made an invalid call",
            ErrorKind::Mismatch => "is out of step",
            _ => "aborted",
        };
        let contact = contact.map_or(String::new(), |contact| format!(" ({contact})"));
        let text = format!("rank {rank}{contact} {deed}: {}", self.reason);
        Error::blaming(self.kind, [rank], printable(&text))
    }
}

/// Takes a call's outcome. It is called exactly once, when the back end has let go of the buffers.
pub(crate) type Reply = Box<dyn FnOnce(Result<Box<Buffers>>) + Send>;

/// What a handle needs from whatever carries out its calls. Dropping it leaves the group, or
/// aborts it during a panic.
pub(crate) trait Backend: Send + Sync {
    fn place(&self) -> &Place;

    /// Queues a call behind those made before it.
    fn submit(&self, call: Call, reply: Reply);

    /// Works on the queued calls for a moment, if they would run on this thread anyway.
    fn assist(&self) {}

    /// Makes a call and waits for it on this thread. The buffers may be borrowed, so nothing may
    /// touch them once this returns or unwinds.
    fn run(&self, call: Call) -> Result<Box<Buffers>>;

    /// Returns a guard. The program counts as awaiting a collective of this group while it keeps the guard.
    fn awaiting(&self) -> Option<Arc<()>> {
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
