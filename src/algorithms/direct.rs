//! All-reduce in two hops, or in four for many members.
//!
//! Every member sends each part straight to its owner, who adds them up and sends the sum to all. That
//! is as few bytes as a ring sends, in 2 rounds where the ring takes 2(n - 1). So it suits a long link as
//! well as a short one, and needs no measurement that could change the order of a sum. It takes n - 1
//! links a rank.
//!
//! A large team is laid out as a grid. Each row reduces to its owners, who all-reduce along their
//! columns. That is as few bytes again, in 4 rounds and over about 2√n links.

use super::parts::Parts;
use super::sequence::{Boxed, once, sequence};
use super::step::{Round, Span};
use super::team::Team;

/// A team of more becomes a grid, if its size has a divisor.
const MAX_WITHOUT_GRID: usize = 32;
const MAX_GRID: usize = 1024;
/// Within a host, more ranks are faster with halving and doubling or a ring, which use fewer links.
pub(super) const MAX_ON_HOST: usize = 4;
/// All of a hop's sends must be able to run at once, and a receive beside them.
pub(super) const MAX_ROW: usize = 64;

/// The members in a row of the grid that is nearest to a square, unless those are too many.
pub(super) fn row_size(members: usize) -> Option<usize> {
    match members {
        _ if members <= MAX_WITHOUT_GRID => Some(members),
        ..=MAX_GRID => (members.isqrt()..=MAX_ROW).find(|&row| members.is_multiple_of(row)),
        _ => None,
    }
}

pub(super) fn direct(team: Team, row_size: usize, span: Span, unit: usize) -> Boxed {
    once(move |round| {
        let (row, column) = team.in_grid(row_size);
        let parts = Parts::even(span, row.size, unit);
        let pieces = Parts::even(parts.part(row.me), column.size, unit);
        reduce_at_owners(round, &row, &parts);
        reduce_at_owners(round, &column, &pieces);
        share(round, &column, |member| pieces.part(member));
        share(round, &row, |member| parts.part(member));
        None
    })
}

fn reduce_at_owners(round: &mut Round<'_>, team: &Team, parts: &Parts) {
    // Each addition waits for the last, and would hold up any send that is listed after it.
    team.all_ahead().for_each(|owner| round.send(team.rank(owner), parts.part(owner)));
    team.all_behind().for_each(|member| round.reduce(team.rank(member), parts.part(team.me)));
}

/// Every member sends its part to all.
pub(super) fn share(round: &mut Round<'_>, team: &Team, part_of: impl Fn(usize) -> Span) {
    round.multicast(team, part_of(team.me));
    team.all_behind().for_each(|owner| round.receive(team.rank(owner), part_of(owner)));
}

/// All-gather in one hop, a block at a time. It never reads the output.
pub(super) fn all_gather(team: Team, input: Span, parts: Parts, block: usize) -> Boxed {
    sequence((0..parts.longest().max(1)).step_by(block).map(move |offset| {
        let (team, parts, ours) = (team.clone(), parts.clone(), input.window(offset, block));
        once(move |round| {
            let block_of = |member| parts.part(member).window(offset, block);
            // A rank that ran ahead would find no free slot, and write once for each peer.
            if offset > 0 {
                round.wait();
            }
            round.multicast(&team, ours);
            round.copy(ours, block_of(team.me));
            team.all_behind().for_each(|member| round.receive(team.rank(member), block_of(member)));
            None
        })
    }))
}
