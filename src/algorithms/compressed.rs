//! The compressed sum, in which `f32`s travel in a lossy format. Each value is rounded twice, whatever
//! the team's size.
//!
//! Each window has one share for each member, its *owner*, and goes through three stages:
//!
//! 1. every member encodes the others' shares, and sends each to its owner;
//! 2. the owner adds them to its own in `f32`, encodes the sum, and sends that to everyone;
//! 3. everyone decodes every sum, the owner too, so all get the same bits.
//!
//! The three stages in one round belong to three different windows, so that coding and the link's latency
//! overlap with sending. A member sends 2(n - 1)/n of the encoded buffer, over n - 1 links.

use super::layout::Pace;
use super::sequence::{Boxed, rounds};
use super::step::{Area, Local, Round, Span};
use super::team::Team;
use crate::compress::{ALIGNMENT, Compression};

const VALUE_BYTES: usize = size_of::<f32>();
/// In a large team, shorter shares would be mostly header.
const MIN_SHARE_BYTES: usize = 4096;

/// What a slot in the scratch area holds, for one member and one window.
#[derive(Clone, Copy)]
enum Slot {
    Outgoing,
    Incoming,
    Sum,
}

struct Compressed {
    team: Team,
    span: Span,
    compression: Compression,
    /// The bytes of a share before encoding. The shares of the last window may be shorter.
    share_bytes: usize,
    /// The rounds from one stage of a window to the next.
    lag: usize,
}

pub(super) fn compressed(team: Team, span: Span, compression: Compression, pace: Pace) -> Boxed {
    let longest = (4 * pace.block / team.size).max(MIN_SHARE_BYTES);
    let share_bytes = even_share(span.len, team.size).min(even_share(longest, 1));
    let windows = span.len.div_ceil(share_bytes * team.size).max(1);
    let lag = pace.lanes.min(windows);
    let stages = Compressed { team, span, compression, share_bytes, lag };
    rounds(0..windows + 2 * lag, move |round, number| {
        if number == 0 {
            round.resize(Area::Scratch, stages.slots_bytes(lag));
        }
        let window_in = |stage: usize| number.checked_sub(stage * lag).filter(|&it| it < windows);
        if let Some(window) = window_in(2) {
            stages.decode(round, window);
        }
        if let Some(window) = window_in(1) {
            stages.sum(round, window);
        }
        if let Some(window) = window_in(0) {
            stages.scatter(round, window);
        }
    })
}

impl Compressed {
    fn share(&self, window: usize, owner: usize) -> Span {
        let len = self.share_bytes * self.team.size;
        let window = self.span.window(window * len, len);
        let share_bytes = even_share(window.len, self.team.size);
        window.window(owner * share_bytes, share_bytes)
    }

    fn encoded_bytes(&self, bytes: usize) -> usize {
        self.compression.encoded_bytes(bytes / VALUE_BYTES)
    }

    /// The bytes of the slots for `windows` windows.
    fn slots_bytes(&self, windows: usize) -> usize {
        3 * windows * self.team.size * self.encoded_bytes(self.share_bytes)
    }

    /// Room for `share` once encoded. A window's slots are used again `lag` windows later, so each round
    /// lists the later stages first.
    fn slot(&self, slot: Slot, window: usize, member: usize, share: Span) -> Span {
        let within = (3 * member + slot as usize) * self.encoded_bytes(self.share_bytes);
        let start = self.slots_bytes(window % self.lag) + within;
        Span { area: Area::Scratch, start, len: self.encoded_bytes(share.len) }
    }

    /// Whom to send to and whom to receive from, at each distance.
    fn pairs(&self) -> impl Iterator<Item = (usize, usize)> {
        (1..self.team.size).map(|distance| (self.team.ahead(distance), self.team.behind(distance)))
    }

    fn scatter(&self, round: &mut Round<'_>, window: usize) {
        let (team, compression) = (&self.team, self.compression);
        for (to, from) in self.pairs() {
            let theirs = self.share(window, to);
            let outgoing = self.slot(Slot::Outgoing, window, to, theirs);
            round.perform(Local::Encode { from: theirs, to: outgoing, compression });
            round.send(team.rank(to), outgoing);
            let ours = self.share(window, team.me);
            round.receive(team.rank(from), self.slot(Slot::Incoming, window, from, ours));
        }
    }

    fn sum(&self, round: &mut Round<'_>, window: usize) {
        let (team, compression) = (&self.team, self.compression);
        let ours = self.share(window, team.me);
        for (_, member) in self.pairs() {
            let from = self.slot(Slot::Incoming, window, member, ours);
            round.perform(Local::Decode { from, to: ours, compression, adds: true });
        }
        let sum = |owner| self.slot(Slot::Sum, window, owner, self.share(window, owner));
        round.perform(Local::Encode { from: ours, to: sum(team.me), compression });
        for (to, from) in self.pairs() {
            round.send(team.rank(to), sum(team.me));
            round.receive(team.rank(from), sum(from));
        }
    }

    fn decode(&self, round: &mut Round<'_>, window: usize) {
        for owner in (0..self.team.size).map(|distance| self.team.behind(distance)) {
            let to = self.share(window, owner);
            let from = self.slot(Slot::Sum, window, owner, to);
            round.perform(Local::Decode { from, to, compression: self.compression, adds: false });
        }
    }
}

/// The bytes of each of `count` shares of whole blocks that together cover `bytes`.
fn even_share(bytes: usize, count: usize) -> usize {
    bytes.div_ceil(count).max(1).next_multiple_of(ALIGNMENT * VALUE_BYTES)
}
