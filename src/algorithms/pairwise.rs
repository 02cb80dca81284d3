//! All-to-all by pairwise exchange.
//!
//! At each distance d, from 1 to n - 1, a member sends to the member d places ahead and receives from the
//! member d places behind. So no rank is everyone's target at once. Each byte is sent once, and each rank
//! needs a link to every other rank.

use super::Algorithm;
use super::parts::Parts;
use super::step::Round;
use super::team::Team;

/// A round covers this many distances, and lists all their sends first. The short path would otherwise
/// wait for each receive before the next send.
const DISTANCES_PER_ROUND: usize = 8;

pub(super) struct Pairwise {
    team: Team,
    outgoing: Parts,
    incoming: Parts,
    distance: usize,
}

impl Pairwise {
    /// Exchanges every part but our own.
    pub fn new(team: Team, outgoing: Parts, incoming: Parts) -> Self {
        Self { team, outgoing, incoming, distance: 1 }
    }
}

impl Algorithm for Pairwise {
    fn advance(&mut self, round: &mut Round<'_>) -> bool {
        if self.distance == self.team.size {
            return false;
        }
        let Self { team, outgoing, incoming, distance } = self;
        let distances = *distance..team.size.min(*distance + DISTANCES_PER_ROUND);
        for to in distances.clone().map(|it| team.ahead(it)) {
            round.send(team.rank(to), outgoing.part(to));
        }
        for from in distances.clone().map(|it| team.behind(it)) {
            round.receive(team.rank(from), incoming.part(from));
        }
        *distance = distances.end;
        true
    }
}
