//! Reductions in which an *owner* collects all members' operands before it combines them.
//!
//! Block by block, each member sends each owner its part, and the owner combines the parts in the
//! members' order. So 16-bit floats can be summed in `f32` and rounded once. And if every member owns the
//! whole buffer, all get the same bits in one hop. An owner needs n - 1 links, and n blocks of scratch
//! space.

use std::ops::RangeInclusive;

use super::direct::{MAX_ROW, share};
use super::parts::Parts;
use super::sequence::{Boxed, rounds};
use super::step::{Area, Local, Span};
use super::team::Team;
use crate::reduce::{ElementType, Op};

/// The sizes of team that can combine in this way, and would otherwise round more than once.
pub(super) const SUITED: RangeInclusive<usize> = 3..=MAX_ROW;

/// Which members are owners, and which bytes each of them combines.
pub(super) enum Owners {
    /// Every member owns the whole of this span.
    All(Span),
    /// The first `count` members each own a part, and keep the result in `result` or else in place.
    First { count: usize, parts: Parts, result: Option<Span> },
    /// Every member owns a part, and sends the result to all.
    Sharing(Parts),
}

impl Owners {
    fn part_of(&self, member: usize) -> Option<Span> {
        match self {
            Self::All(whole) => Some(*whole),
            Self::First { count, parts, .. } => (member < *count).then(|| parts.part(member)),
            Self::Sharing(parts) => Some(parts.part(member)),
        }
    }
}

pub(super) fn combine(team: Team, owners: Owners, how: (ElementType, Op), block: usize) -> Boxed {
    let (element, op) = how;
    let longest = owners.part_of(0).map_or(0, |part| part.len);
    // There is at least one round, because empty parts are sent too.
    rounds((0..longest.max(1)).step_by(block), move |round, offset| {
        let block_of = |member| owners.part_of(member).map(|part| part.window(offset, block));
        let ours = block_of(team.me);
        if let Some(ours) = ours.filter(|_| offset == 0) {
            round.resize(Area::Scratch, team.size * ours.len);
        }
        if let Owners::All(whole) = &owners {
            round.multicast(&team, whole.window(offset, block));
        } else {
            for owner in team.all_ahead() {
                block_of(owner).into_iter().for_each(|theirs| round.send(team.rank(owner), theirs));
            }
        }
        if let Some(ours) = ours {
            let operands = Span::of(Area::Scratch, team.size * ours.len);
            let operand = |member| operands.window(member * ours.len, ours.len);
            round.copy(ours, operand(team.me));
            team.all_behind().for_each(|member| round.receive(team.rank(member), operand(member)));
            round.perform(Local::Combine { operands, len: ours.len, element, op });
            let result = match &owners {
                Owners::First { result: Some(result), .. } => result.window(offset, block),
                _ => ours,
            };
            round.copy(operand(0), result);
        }
        if let Owners::Sharing(parts) = &owners {
            share(round, &team, |member| parts.part(member).window(offset, block));
        }
    })
}
