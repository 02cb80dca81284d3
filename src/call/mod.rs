//! A call as a back end sees it: what to do, and the memory to do it in.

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
use crate::protocol::control::{Contact, Welcome};
use crate::protocol::event::Event;
use crate::protocol::signature::{Kind, Signature};
use crate::reduce::{self, Op};

pub(crate) struct Call {
    pub request: Request,
    /// Boxed, as moving them from hand to hand would take a fifth of a small call's time.
    pub buffers: Box<Buffers>,
    pub site: Site,
}

impl Call {
    #[inline]
    pub fn new(request: Request, input: Buffer, output: Buffer, site: Site) -> Self {
        Self {
            request,
            buffers: Box::new(Buffers { input, output, sizes: Vec::new(), merge: None }),
            site,
        }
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
/// | Calls | `input` | `output` | `sizes` (bytes) |
/// |---|---|---|---|
/// | `all_reduce`, `reduce`, `broadcast`, the scans | | in place | |
/// | a compressed sum | the residual, which is written | in place | |
/// | `all_gather`, `gather`, `reduce_scatter`, `all_to_all`, `split` | ours | result | |
/// | `all_gather_v`, `gather_v`, and those of values | our part | result | after: each rank's part |
/// | `scatter` | the root's | result | |
/// | `scatter_v`, `scatter_value` | the root's | result | the root's n, and after: our own |
/// | `all_to_all_v` | ours | result | n sent, then after: n received |
/// | `broadcast_value`, `all_reduce_value` | | in place, resized | |
/// | `send` | ours | | |
/// | `receive` | | result | after: its [`MessageStatus`] |
///
/// The back end gives a result its length, with [`Buffer::resize`].
#[derive(Default)]
pub(crate) struct Buffers {
    pub input: Buffer,
    pub output: Buffer,
    pub sizes: Vec<u64>,
    pub merge: Option<Merge>,
}

impl Buffers {
    /// The last step of a reduction: it turns a sum into an average if that was asked for, and gives
    /// rank 0 of an exclusive scan its result.
    #[inline]
    pub fn finish_reduction(&mut self, signature: &Signature, rank: usize, size: usize) {
        let has_result = || signature.kind != Kind::Reduce || signature.root as usize == rank;
        match signature.op {
            Some(Op::Average) if has_result() => {
                let divide = |piece: &mut [u8], _| reduce::divide(signature.element, piece, size);
                self.output.change_pieces(self.output.len(), divide);
            }
            Some(op) if signature.kind == Kind::ExclusiveScan && rank == 0 => {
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
pub(crate) trait Backend: std::any::Any + Send + Sync {
    fn place(&self) -> &Place;

    /// Queues a call behind those made before it.
    fn submit(&self, call: Call, reply: Reply);

    /// Works on the queued calls for a moment, if they would run on this thread anyway.
    fn assist(&self) {}

    /// Makes a call and waits for it on this thread. The buffers may be borrowed, so nothing may
    /// touch them once this returns or unwinds.
    fn run(&self, call: Call) -> Result<Box<Buffers>>;

    /// The program counts as awaiting a collective of this group for as long as it keeps this.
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

    /// Fails the group in this rank's name, and returns the error that its calls now get.
    fn fail(&self, fault: OwnFault) -> Error;

    /// Starts to close at once. The future ends when all ranks have closed or left.
    fn close(&self) -> BoxFuture<'static, Result<()>>;

    /// [`Event::Formed`] is left out unless it is `with_members`, whom a large group must look up.
    fn events(&self, _with_members: bool) -> UnboundedReceiver<Event> {
        unbounded().1
    }

    fn stats(&self) -> Stats;

    /// Changes this rank's call timeout, in all its groups and in those that take over.
    fn set_call_timeout(&self, _: Duration) {}

    /// Joins the group that takes over from this one.
    fn regroup(&self, occasion: Occasion) -> BoxFuture<'static, Result<Arc<dyn Backend>>>;

    /// How many ranks were waiting for admission when this rank last heard.
    fn newcomers(&self) -> usize {
        0
    }
}

/// A rank's place in one group.
pub(crate) struct Place {
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
    /// What the coordinator said of this group, if it formed it. Only such a group can have a successor.
    pub welcome: Option<Welcome>,
    /// That coordinator's address, as this rank has dialled it.
    pub coordinator: Option<String>,
}

/// Why ranks form a new group.
pub(crate) enum Occasion {
    Recovery,
    /// To take in newcomers. Every member has agreed to it in a call.
    Admission,
}
