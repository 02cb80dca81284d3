//! The steps that an algorithm can ask for: transfers to and from peers, and local work, each on a range
//! of a buffer.

use std::collections::VecDeque;

use super::team::Team;
use crate::compress::Compression;
use crate::reduce::{ElementType, Op};

/// One of a call's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Area {
    /// The caller's data, never written; or the residual of a compressed sum.
    Input,
    /// The result. Calls that work in place start with the caller's data here.
    Output,
    /// Working space of a bounded size.
    Scratch,
    /// Byte counts, which an algorithm may read once they have arrived.
    Sizes,
}

/// A range of bytes in an area.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub area: Area,
    pub start: usize,
    pub len: usize,
}

impl Span {
    /// The first `len` bytes of an area.
    pub fn of(area: Area, len: usize) -> Self {
        Self { area, start: 0, len }
    }

    /// `count` entries of the sizes, from `first`.
    pub fn sizes(first: usize, count: usize) -> Self {
        Self { area: Area::Sizes, start: first * size_of::<u64>(), len: count * size_of::<u64>() }
    }

    /// At most `len` bytes from `offset`; empty past the end.
    #[inline]
    pub fn window(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self { area: self.area, start: self.start + offset, len: len.min(self.len - offset) }
    }

    pub fn end(self) -> usize {
        self.start + self.len
    }

    /// Everything from `offset`.
    #[inline]
    pub fn from(self, offset: usize) -> Self {
        self.window(offset, usize::MAX)
    }

    /// Consecutive windows of `len` bytes. An empty span has one empty window, so that its frames are sent.
    pub fn windows(self, len: usize) -> impl Iterator<Item = Self> + Send {
        (0..self.len.div_ceil(len).max(1)).map(move |index| self.window(index * len, len))
    }

    /// The bytes in both spans.
    pub fn intersection(self, other: Self) -> Self {
        let start = self.start.max(other.start);
        let end = self.end().min(other.end());
        let len = if self.area == other.area { end.saturating_sub(start) } else { 0 };
        Self { area: self.area, start, len }
    }

    #[inline]
    pub fn overlaps(self, other: Self) -> bool {
        self.intersection(other).len > 0
    }
}

/// What happens to arriving bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Landing {
    Copy,
    Reduce,
    /// The bytes are reduced into the very span that the previous step sends to the same peer. Each
    /// byte of the span is changed only after it has been sent. Whichever side has sent less can always
    /// go on, so the exchange needs neither a copy nor any room in the link.
    ReduceBehindSend,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Send,
    Receive(Landing),
}

/// The place of a send in a *multicast*, which is consecutive sends of one span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fanout {
    Single,
    First,
    Repeat,
}

/// One frame to or from a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Transfer {
    pub peer: usize,
    pub span: Span,
    pub direction: Direction,
    pub fanout: Fanout,
}

/// Work that involves no peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Local {
    /// Copies bytes between two different areas.
    Copy {
        from: Span,
        to: Span,
    },
    Resize {
        area: Area,
        len: usize,
    },
    /// Compresses values from the output into the scratch area. Their residual is at the same place in
    /// the input.
    Encode {
        from: Span,
        to: Span,
        compression: Compression,
    },
    /// Decompresses values from the scratch area into the output. With `adds`, it adds them to the
    /// output.
    Decode {
        from: Span,
        to: Span,
        compression: Compression,
        adds: bool,
    },
    /// Combines operands of `len` bytes, which lie side by side in the scratch area, into the first.
    Combine {
        operands: Span,
        len: usize,
        element: ElementType,
        op: Op,
    },
    /// Merges the value in the scratch area into the value in the output, and notes the new length in
    /// the first size.
    Merge,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Step {
    Transfer(Transfer),
    Local(Local),
    /// Holds back later steps until all earlier steps are done.
    Wait,
}

/// Collects the steps of an algorithm's next round.
pub(crate) struct Round<'a> {
    pub(super) steps: &'a mut VecDeque<Step>,
    /// The workspace's sizes. They are up to date only if the previous round ended with
    /// [`wait`](Self::wait).
    pub(super) sizes: &'a [u64],
}

impl Round<'_> {
    pub(super) fn send(&mut self, to: usize, span: Span) {
        self.transfer(to, span, Direction::Send);
    }

    /// Sends `span` to all the team's other members. The members on this host can all read one copy of
    /// it.
    pub(super) fn multicast(&mut self, team: &Team, span: Span) {
        let mut fanout = if team.size > 2 { Fanout::First } else { Fanout::Single };
        for member in team.all_ahead() {
            let (peer, direction) = (team.rank(member), Direction::Send);
            self.steps.push_back(Step::Transfer(Transfer { peer, span, direction, fanout }));
            fanout = Fanout::Repeat;
        }
    }

    pub(super) fn receive(&mut self, from: usize, span: Span) {
        self.transfer(from, span, Direction::Receive(Landing::Copy));
    }

    pub(super) fn reduce(&mut self, from: usize, span: Span) {
        self.transfer(from, span, Direction::Receive(Landing::Reduce));
    }

    /// Sends `span` to a peer that does the same, and reduces its bytes into ours.
    pub(super) fn exchange(&mut self, with: usize, span: Span) {
        self.send(with, span);
        self.transfer(with, span, Direction::Receive(Landing::ReduceBehindSend));
    }

    pub(super) fn copy(&mut self, from: Span, to: Span) {
        debug_assert_eq!(from.len, to.len);
        if from.len > 0 {
            self.perform(Local::Copy { from, to });
        }
    }

    pub(super) fn resize(&mut self, area: Area, len: usize) {
        self.perform(Local::Resize { area, len });
    }

    pub(super) fn perform(&mut self, local: Local) {
        self.steps.push_back(Step::Local(local));
    }

    pub(super) fn wait(&mut self) {
        self.steps.push_back(Step::Wait);
    }

    #[inline]
    fn transfer(&mut self, peer: usize, span: Span, direction: Direction) {
        let fanout = Fanout::Single;
        self.steps.push_back(Step::Transfer(Transfer { peer, span, direction, fanout }));
    }
}
