//! All-to-all by pairwise exchange.
//!
//! At distance d = 1 to n - 1, a member sends to the one d places ahead and receives from the one
//! d places behind, so no rank is everyone's target at once. Each byte is sent once, over n - 1
//! links a rank.

use super::Algorithm;
use super::parts::Parts;
use super::step::Round;
use super::team::Team;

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
        let (to, from) = (self.team.ahead(self.distance), self.team.behind(self.distance));
        round.send(self.team.rank(to), self.outgoing.part(to));
        round.receive(self.team.rank(from), self.incoming.part(from));
        self.distance += 1;
        true
    }
}
