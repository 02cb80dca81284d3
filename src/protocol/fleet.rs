//! What the [`Group`](crate::actors::Group) actors of a fleet send each other, as point-to-point messages.

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::error::{Error, Result};

/// The longest encoded message or answer of a user's actor.
pub(crate) const MAX_BODY_BYTES: usize = 256 << 20;
pub(crate) const MAX_PACKET_BYTES: usize = 2 * MAX_BODY_BYTES;
/// The longest name of a recipient or a collective.
pub(crate) const MAX_NAME_BYTES: usize = 1024;

/// All that one member has for another at some moment.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Packet {
    /// How much mail the sender has received from the receiver, in all groups so far.
    pub received: u64,
    /// The number of the first item of `mail`.
    pub first: u64,
    pub mail: Vec<Mail>,
    /// Unlike mail, this and `to_member` hold only within one group, and are never sent again.
    pub to_sequencer: Vec<ToSequencer>,
    pub to_member: Vec<ToMember>,
}

/// What one member tells another exactly once and in order, however often their group changes.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Mail {
    /// A request, with a number by which the mail about it names it.
    Request(u64, Request),
    /// A request that wants no answer is in its actor's mailbox.
    Delivered(u64),
    /// The actor has handled a request, or never will. If no answer is wanted, the body is empty.
    Answer(u64, Result<Body>),
    /// Asks the receiver to send no more requests.
    Leaving,
    /// Answers `Leaving`, once the sender awaits nothing more from the member that leaves.
    Finished,
}

impl Mail {
    /// Roughly the memory that this takes.
    pub fn bytes(&self) -> usize {
        64 + match self {
            Self::Request(_, request) => request.bytes(),
            Self::Answer(_, Ok(body)) => body.len(),
            _ => 0,
        }
    }
}

/// A message for the actor that the receiver has registered under `name`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Request {
    pub name: Arc<str>,
    /// The [fingerprint](super::value::fingerprint) of the message's type.
    pub message_type: u64,
    pub wants_answer: bool,
    pub body: Body,
}

impl Request {
    pub fn bytes(&self) -> usize {
        self.name.len() + self.body.len()
    }
}

/// An [encoded](super::value::encode) value. Clones share its bytes.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Body(Arc<ByteBuf>);

impl From<Vec<u8>> for Body {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Arc::new(bytes.into()))
    }
}

impl Deref for Body {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// What a member tells the *sequencer*, which is rank 0 and puts named collectives in order.
#[derive(Serialize, Deserialize)]
pub(crate) enum ToSequencer {
    /// The first message in each group. A newcomer has no transcript.
    Recap(Option<Transcript>),
    /// The member has made a call. `call` describes it, and `heard` is the end of the member's transcript.
    Announce { name: String, serial: u64, call: String, heard: u64 },
    /// The member takes a call back. At a timeout, the calls that wait with it fail too.
    Withdraw { name: String, serial: u64, is_timeout: bool },
    /// The member is leaving and will announce no more calls, so no call must wait for it.
    Retire,
}

/// What the sequencer tells a member.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum ToMember {
    /// The longest transcript that any member has. Members announce their calls once they have this.
    Recap(Transcript),
    /// Every rank but the `absent` ranks starts its oldest call of this name, or fails it with the
    /// `mismatch`. All members have heard the first `confirmed` decisions.
    Decide { name: String, absent: Vec<usize>, confirmed: u64, mismatch: Option<Error> },
    /// This call will not start. `missing` are the ranks that did not make it in time.
    Withdrawn { name: String, serial: u64, missing: Vec<usize> },
    /// There are no more decisions in this group. Each member finishes its calls and joins the next group.
    Regroup,
}

/// The latest decisions, which some member may not have heard yet.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Transcript {
    /// How many decisions the fleet has had in all its groups, up to the last of `names`.
    pub end: u64,
    pub names: VecDeque<String>,
}

impl Transcript {
    /// Adds a decision, and forgets the first `confirmed` decisions, which every member has heard.
    pub fn push(&mut self, name: String, confirmed: u64) {
        let known_to_all = self.names.len() - self.after(confirmed).len();
        self.names.drain(..known_to_all);
        self.names.push_back(name);
        self.end += 1;
    }

    /// The names of the decisions after the first `count`.
    pub fn after(&self, count: u64) -> impl ExactSizeIterator<Item = &String> {
        let later = self.end.saturating_sub(count) as usize;
        self.names.iter().skip(self.names.len().saturating_sub(later))
    }
}
