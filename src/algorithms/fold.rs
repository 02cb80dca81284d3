//! Lets any number of ranks run an algorithm that needs a power of two.
//!
//! With p the largest power of two not above n, the first 2(n - p) members pair up. In each pair the odd
//! member hands its buffer to the even member, sits out, and is sent the result. The p members that
//! remain are the *core*, and keep their order. For example, with 6 members the core is members 0, 2, 4
//! and 5.

use super::step::{Round, Span};
use super::team::Team;

pub(super) struct Fold {
    team: Team,
    pairs: usize,
    /// The core has 2 to the power of `levels` members.
    pub levels: u32,
}

impl Fold {
    pub fn new(team: Team) -> Self {
        let levels = team.size.ilog2();
        Self { pairs: team.size - (1 << levels), levels, team }
    }

    /// Our place in the core, unless we sit out.
    pub fn place(&self) -> Option<usize> {
        match self.team.me {
            me if me >= 2 * self.pairs => Some(me - self.pairs),
            me => (me % 2 == 0).then_some(me / 2),
        }
    }

    /// The rank at a place in the core.
    pub fn rank_at(&self, place: usize) -> usize {
        self.team.rank(place + place.min(self.pairs))
    }

    pub fn fold_in(&self, round: &mut Round<'_>, span: Span) {
        match (self.partner(), self.place()) {
            (Some(partner), Some(_)) => round.reduce(partner, span),
            (Some(partner), None) => round.send(partner, span),
            (None, _) => {}
        }
    }

    pub fn fold_out(&self, round: &mut Round<'_>, span: Span) {
        match (self.partner(), self.place()) {
            (Some(partner), Some(_)) => round.send(partner, span),
            (Some(partner), None) => round.receive(partner, span),
            (None, _) => {}
        }
    }

    fn partner(&self) -> Option<usize> {
        (self.team.me < 2 * self.pairs).then(|| self.team.rank(self.team.me ^ 1))
    }
}
