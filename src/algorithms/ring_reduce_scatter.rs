//! Reduce-scatter that leaves the caller's input alone.
//!
//! This is the first lap of the [ring](super::ring), with the partial results in two alternating
//! stripes of scratch space: n - 1 rounds a stripe, and B(n - 1)/n bytes sent by each rank.

use super::layout::Pace;
use super::parts::Parts;
use super::sequence::{Boxed, rounds};
use super::step::{Area, Span};
use super::team::Team;

/// The team must have at least two members.
pub(super) fn ring_reduce_scatter(team: Team, input: Parts, pace: Pace) -> Boxed {
    let (left, right) = (team.rank(team.behind(1)), team.rank(team.ahead(1)));
    let longest = input.longest();
    let slot_len = pace.stripe().min(longest);
    rounds(pace.steps_by_stripe(longest, 0..team.size - 1), move |round, (stripe, step)| {
        if stripe == 0 && step == 0 {
            round.resize(Area::Output, input.part(team.me).len);
            round.resize(Area::Scratch, (team.size - 2).min(2) * slot_len);
        }
        let outgoing = input.part(team.behind(step + 1));
        let incoming = input.part(team.behind(step + 2));
        for offset in pace.offsets(stripe, longest) {
            let slot = |step: usize, len| {
                let start = step % 2 * slot_len + offset - stripe;
                Span { area: Area::Scratch, start, len }
            };
            if let Some(block) = pace.block_of(outgoing, offset) {
                round.send(right, if step == 0 { block } else { slot(step - 1, block.len) });
            }
            if let Some(block) = pace.block_of(incoming, offset) {
                let sum = match team.size - step {
                    2 => Span { area: Area::Output, start: offset, len: block.len },
                    _ => slot(step, block.len),
                };
                round.copy(block, sum);
                round.reduce(left, sum);
            }
        }
    })
}
