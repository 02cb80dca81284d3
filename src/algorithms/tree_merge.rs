//! Merges encoded values up a binomial tree, in rank order.
//!
//! A member's subtree is the ranks just above it. The member merges its children nearest first, so each
//! merge joins two adjacent runs of ranks, with the lower run on the left. Each value is sent as its
//! length, then its bytes. A rank holds two values at most and merges at most log n times.

use super::Algorithm;
use super::step::{Area, Local, Round, Span};
use super::team::Team;

/// Indices into the sizes.
const OUR_LEN: usize = 0;
const CHILD_LEN: usize = 1;

pub(super) struct TreeMerge {
    team: Team,
    merged_children: usize,
    state: State,
}

enum State {
    NextChild,
    Merge { child: usize },
    Done,
}

impl TreeMerge {
    /// Our value is the output, and its length the first of two sizes.
    pub fn new(team: Team) -> Self {
        Self { team, merged_children: 0, state: State::NextChild }
    }
}

impl Algorithm for TreeMerge {
    fn advance(&mut self, round: &mut Round<'_>) -> bool {
        self.state = match self.state {
            State::NextChild => match self.team.children().nth(self.merged_children) {
                Some(child) => {
                    let child = self.team.rank(child);
                    round.receive(child, Span::sizes(CHILD_LEN, 1));
                    round.wait();
                    State::Merge { child }
                }
                None => {
                    if let Some(parent) = self.team.parent().map(|member| self.team.rank(member)) {
                        round.send(parent, Span::sizes(OUR_LEN, 1));
                        round.send(parent, Span::of(Area::Output, round.sizes[OUR_LEN] as usize));
                    }
                    State::Done
                }
            },
            State::Merge { child } => {
                let len = round.sizes[CHILD_LEN] as usize;
                round.resize(Area::Scratch, len);
                round.receive(child, Span::of(Area::Scratch, len));
                round.perform(Local::Merge);
                self.merged_children += 1;
                State::NextChild
            }
            State::Done => return false,
        };
        true
    }
}
