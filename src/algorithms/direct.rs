//! The algorithms in which every part goes straight to the rank that needs it. An all-reduce then takes two
//! hops, or four for many members.
//!
//! In an all-reduce, the buffer has one part for each member, the part's *owner*. Every member sends each part straight to
//! its owner, which adds the parts up and sends the sum to all. That sends as few bytes as a ring, in 2
//! rounds where the ring takes 2(n - 1). So it suits long and short links alike, and choosing it needs no
//! measurement of latency, which could change the order of a sum. Each rank needs n - 1 links.
//!
//! A large team is laid out as a grid. Each row reduces to its owners, which all-reduce along their
//! columns. That sends the same number of bytes, in 4 rounds and over about 2√n links.

use super::parts::Parts;
use super::sequence::{Boxed, once, rounds};
use super::step::{Area, Round, Span};
use super::team::Team;

/// A team with more members than this becomes a grid, if its size has a suitable divisor.
const MAX_WITHOUT_GRID: usize = 32;
const MAX_GRID: usize = 1024;
/// The most ranks of one host that sum in two hops. On 5 to 8 ranks, two hops are slower from 1 MiB than
/// halving and doubling or a ring, which use fewer links.
pub(super) const MAX_ON_HOST: usize = 4;
/// The longest row. All of a hop's sends, and one receive, must be able to be in flight at once.
pub(super) const MAX_ROW: usize = 64;

/// The length of a row in the grid that is nearest to a square, or `None` if the team or that row would
/// be too large.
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
    // All sends come first. Each addition waits for the previous addition, and would hold up later sends.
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
    rounds((0..parts.longest().max(1)).step_by(block), move |round, offset| {
        let block_of = |member| parts.part(member).window(offset, block);
        let ours = input.window(offset, block);
        // A rank that ran ahead would find no free slot in its shared segment, and write the block
        // once for each peer.
        if offset > 0 {
            round.wait();
        }
        round.multicast(&team, ours);
        round.copy(ours, block_of(team.me));
        team.all_behind().for_each(|member| round.receive(team.rank(member), block_of(member)));
    })
}

/// Reduce-scatter in one hop, a block at a time. It leaves the input alone.
pub(super) fn reduce_scatter(team: Team, input: Parts, block: usize) -> Boxed {
    let output = Span::of(Area::Output, input.part(team.me).len);
    rounds((0..input.longest().max(1)).step_by(block), move |round, offset| {
        let (block_of, sum) =
            (|member| input.part(member).window(offset, block), output.window(offset, block));
        if offset == 0 {
            round.resize(Area::Output, output.len);
        }
        team.all_ahead().for_each(|owner| round.send(team.rank(owner), block_of(owner)));
        round.copy(block_of(team.me), sum);
        team.all_behind().for_each(|member| round.reduce(team.rank(member), sum));
    })
}

/// Broadcast in one hop. Member 0 is the root.
pub(super) fn broadcast(team: Team, span: Span) -> Boxed {
    once(move |round| {
        match team.me {
            0 => round.multicast(&team, span),
            _ => round.receive(team.rank(0), span),
        }
        None
    })
}
