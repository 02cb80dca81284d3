//! Reduce up a binomial tree.
//!
//! Members are numbered from the root. Block by block, each reduces what its children send, nearest
//! first, and sends the result to its parent. The first block arrives after log n rounds; every
//! rank but the root sends B bytes.

use super::Algorithm;
use super::step::{Area, Round, Span};
use super::team::Team;

/// What becomes of the buffers of members other than the root.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Others {
    Preserved,
    Overwritten,
}

pub(super) struct TreeReduce {
    team: Team,
    span: Span,
    block: usize,
    uses_scratch: bool,
    state: State,
}

enum State {
    Prepare,
    Reduce { offset: usize },
    Done,
}

impl TreeReduce {
    /// Member 0 is the root.
    pub fn new(team: Team, span: Span, block: usize, others: Others) -> Self {
        let is_inner = team.parent().is_some() && team.children().next().is_some();
        let uses_scratch = is_inner && others == Others::Preserved;
        Self { team, span, block, uses_scratch, state: State::Prepare }
    }

    fn reduce(&self, round: &mut Round<'_>, block: Span) {
        let mut sum = block;
        if self.uses_scratch {
            sum = Span::of(Area::Scratch, block.len);
            round.copy(block, sum);
        }
        for child in self.team.children() {
            round.reduce(self.team.rank(child), sum);
        }
        if let Some(parent) = self.team.parent() {
            round.send(self.team.rank(parent), sum);
        }
    }
}

impl Algorithm for TreeReduce {
    fn advance(&mut self, round: &mut Round<'_>) -> bool {
        self.state = match self.state {
            State::Prepare => {
                if self.uses_scratch {
                    round.resize(Area::Scratch, self.block.min(self.span.len));
                }
                State::Reduce { offset: 0 }
            }
            State::Reduce { offset } => {
                self.reduce(round, self.span.window(offset, self.block));
                match offset + self.block {
                    offset if offset < self.span.len => State::Reduce { offset },
                    _ => State::Done,
                }
            }
            State::Done => return false,
        };
        true
    }
}
