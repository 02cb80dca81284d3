//! Prefix reductions by doubling, after Hillis and Steele.
//!
//! At distance d = 1, 2, 4... a member sends its result so far to the member d places ahead, which
//! reduces it into its own result. That is log n rounds, and at most B log n bytes sent by each rank. An
//! exclusive scan then moves every result up by one member.
//!
//! Where the member d places ahead would be past the last, an empty frame goes around to the start. So
//! every member hears from every other, as in any call without a root.

use super::sequence::{Boxed, rounds};
use super::step::{Area, Round, Span};
use super::team::Team;

/// An exclusive scan leaves the buffer of member 0 as it was.
pub(super) fn scan(team: Team, span: Span, block: usize, is_exclusive: bool) -> Boxed {
    rounds(span.windows(block), move |round, block| {
        let is_first = block.start == span.start;
        if is_first {
            round.resize(Area::Scratch, block.len);
        }
        for distance in team.doubling_distances() {
            let (to, from) = (team.rank(team.ahead(distance)), team.rank(team.behind(distance)));
            if team.me + distance < team.size {
                send_copy(round, to, block);
            } else if is_first {
                round.send(to, block.window(0, 0));
            }
            if team.me >= distance {
                round.reduce(from, block);
            } else if is_first {
                round.receive(from, block.window(0, 0));
            }
        }
        if is_exclusive && team.me + 1 < team.size {
            send_copy(round, team.rank(team.me + 1), block);
        }
        if is_exclusive && team.me > 0 {
            round.receive(team.rank(team.me - 1), block);
        }
    })
}

/// Sends a copy of `block`. The next receive writes to `block`, so it would otherwise wait for this send,
/// and thus for all the members ahead.
fn send_copy(round: &mut Round<'_>, to: usize, block: Span) {
    let copy = Span::of(Area::Scratch, block.len);
    round.copy(block, copy);
    round.send(to, copy);
}
