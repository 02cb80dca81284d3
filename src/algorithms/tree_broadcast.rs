//! Broadcast down a binomial tree.
//!
//! Members are numbered from the root. Each receives a block from its parent and sends it to its
//! children, farthest first, since that child has the most members below it. Blocks follow each
//! other down the tree. The first arrives everywhere after log n rounds, and the root sends
//! B log n bytes.

use super::Algorithm;
use super::step::{Round, Span};
use super::team::Team;

pub(super) struct TreeBroadcast {
    team: Team,
    block: usize,
    /// What is still to pass on. It is `None` only at the end, as an empty buffer is sent too.
    rest: Option<Span>,
}

impl TreeBroadcast {
    /// Member 0 is the root.
    pub fn new(team: Team, span: Span, block: usize) -> Self {
        Self { team, block, rest: Some(span) }
    }
}

impl Algorithm for TreeBroadcast {
    fn advance(&mut self, round: &mut Round<'_>) -> bool {
        let Some(rest) = self.rest else { return false };
        let block = rest.window(0, self.block);
        if let Some(parent) = self.team.parent() {
            round.receive(self.team.rank(parent), block);
        }
        for child in self.team.children().rev() {
            round.send(self.team.rank(child), block);
        }
        self.rest = Some(rest.from(block.len)).filter(|rest| rest.len > 0);
        true
    }
}
