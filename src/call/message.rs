//! Which point-to-point message a call is about.

use std::fmt;

use crate::protocol::control::MessageWait;
use crate::reduce::ElementType;

/// The other rank of a message, its tag, and what it carries.
#[derive(Clone, Copy)]
pub(crate) struct Envelope {
    pub peer: usize,
    pub tag: u64,
    pub element: ElementType,
}

/// The source and the tag of the messages that a call matches, where `None` stands for any.
pub(crate) type Pattern = (Option<usize>, Option<u64>);

/// Which message a receive or a probe waits for.
#[derive(Clone, Copy)]
pub(crate) struct Selector {
    pub pattern: Pattern,
    pub element: ElementType,
    pub intake: Intake,
}

/// A receive that names both its source and its tag.
#[derive(Clone, Copy)]
pub(crate) struct Posting {
    pub envelope: Envelope,
    pub intake: Intake,
}

impl Selector {
    /// The same receive, unless it has a wildcard or is a probe.
    #[inline]
    pub fn posting(&self) -> Option<Posting> {
        let Self { pattern: (peer, tag), element, intake } = *self;
        let envelope = Envelope { peer: peer?, tag: tag?, element };
        (intake != Intake::Probe).then_some(Posting { envelope, intake })
    }
}

impl Posting {
    pub fn selector(&self) -> Selector {
        let Envelope { peer, tag, element } = self.envelope;
        Selector { pattern: (Some(peer), Some(tag)), element, intake: self.intake }
    }
}

/// As in `receive from any rank with tag 7`.
impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let peer = self.pattern.0.unwrap_or(MessageWait::ANY_RANK);
        let tag = self.pattern.1.unwrap_or(MessageWait::ANY_TAG);
        MessageWait { serial: 0, peer, tag, is_send: false }.fmt(f)
    }
}

/// What a call does with the message that it matches.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intake {
    /// Fills the whole buffer with the message.
    Exact,
    /// Puts the message at the start of the buffer, which may be longer.
    AtMost,
    /// Leaves the message for a later receive.
    Probe,
}

/// Where a message came from, and how long it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MessageStatus {
    /// The sender's rank in the group.
    pub source: usize,
    /// The tag that it was sent with.
    pub tag: u64,
    /// Its length in elements, of the type that was sent.
    pub len: usize,
    /// Its length in bytes.
    pub bytes: usize,
}
