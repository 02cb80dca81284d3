//! All-gather for small parts (Bruck's algorithm, without its final rotation).
//!
//! A member starts with its own part. In the round at distance d = 1, 2, 4... it holds d parts, starting
//! with its own. It sends them to the member d places behind, and receives as many from the member d
//! places ahead. That is ceil(log n) rounds at any n, and B(n - 1)/n bytes sent by each rank.

use super::parts::Parts;
use super::sequence::{Boxed, rounds};
use super::team::Team;

/// Our part must be in place.
pub(super) fn bruck(team: Team, parts: Parts) -> Boxed {
    rounds(team.doubling_distances(), move |round, distance| {
        let count = distance.min(team.size - distance);
        // The `count` parts from `first` are one span, or two spans if they wrap around the end.
        let spans = |first: usize| {
            let end = first + count;
            let wrapped = (end > team.size).then(|| parts.run(0..end - team.size));
            [parts.run(first..end.min(team.size))].into_iter().chain(wrapped)
        };
        for span in spans(team.me) {
            round.send(team.rank(team.behind(distance)), span);
        }
        for span in spans(team.ahead(distance)) {
            round.receive(team.rank(team.ahead(distance)), span);
        }
    })
}
