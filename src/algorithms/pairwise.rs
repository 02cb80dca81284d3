//! All-to-all by pairwise exchange.
//!
//! At each distance d, from 1 to n - 1, a member sends to the member d places ahead and receives from the
//! member d places behind. So no rank is everyone's target at once. Each byte is sent once, and each rank
//! needs a link to every other rank.

use super::parts::Parts;
use super::sequence::{Boxed, rounds};
use super::team::Team;

/// A round covers this many distances, and lists all their sends first. The short path would otherwise
/// wait for each receive before the next send.
const DISTANCES_PER_ROUND: usize = 8;

/// Exchanges every part but our own.
pub(super) fn pairwise(team: Team, outgoing: Parts, incoming: Parts) -> Boxed {
    rounds((1..team.size).step_by(DISTANCES_PER_ROUND), move |round, first| {
        let distances = first..team.size.min(first + DISTANCES_PER_ROUND);
        for to in distances.clone().map(|it| team.ahead(it)) {
            round.send(team.rank(to), outgoing.part(to));
        }
        for from in distances.map(|it| team.behind(it)) {
            round.receive(team.rank(from), incoming.part(from));
        }
    })
}
