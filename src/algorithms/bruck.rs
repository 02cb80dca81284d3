//! All-gather for small parts (Bruck's algorithm, without its final rotation).
//!
//! A member starts with its own part. In the round at distance d = 1, 2, 4... it holds d parts, starting
//! with its own. It sends them to the member d places behind, and receives as many from the member d
//! places ahead. That is ceil(log n) rounds at any n, and B(n - 1)/n bytes sent by each rank.

use super::Algorithm;
use super::parts::Parts;
use super::step::{Round, Span};
use super::team::Team;

pub(super) struct Bruck {
    team: Team,
    parts: Parts,
    distance: usize,
}

impl Bruck {
    /// Our part must be in place.
    pub fn new(team: Team, parts: Parts) -> Self {
        Self { team, parts, distance: 1 }
    }

    /// `count` parts from `first`: one span, or two where they wrap around the end.
    fn spans(&self, first: usize, count: usize) -> impl Iterator<Item = Span> {
        let (end, size) = (first + count, self.team.size);
        let wrapped = (end > size).then(|| self.parts.run(0..end - size));
        [self.parts.run(first..end.min(size))].into_iter().chain(wrapped)
    }
}

impl Algorithm for Bruck {
    fn advance(&mut self, round: &mut Round<'_>) -> bool {
        let Self { ref team, distance, .. } = *self;
        if distance >= team.size {
            return false;
        }
        let count = distance.min(team.size - distance);
        for span in self.spans(team.me, count) {
            round.send(team.rank(team.behind(distance)), span);
        }
        for span in self.spans(team.ahead(distance), count) {
            round.receive(team.rank(team.ahead(distance)), span);
        }
        self.distance *= 2;
        true
    }
}
