//! Reduce-scatter that leaves the caller's input alone.
//!
//! This is the first lap of the [ring](super::ring), with the partial results in two alternating
//! stripes of scratch space: n - 1 rounds a stripe, and B(n - 1)/n bytes sent by each rank.

use super::Algorithm;
use super::layout::Pace;
use super::parts::Parts;
use super::step::{Area, Round, Span};
use super::team::Team;

pub(super) struct RingReduceScatter {
    team: Team,
    input: Parts,
    pace: Pace,
    state: State,
}

enum State {
    Prepare,
    Pass { stripe: usize, step: usize },
    Done,
}

impl RingReduceScatter {
    /// The team must have at least two members.
    pub fn new(team: Team, input: Parts, pace: Pace) -> Self {
        Self { team, input, pace, state: State::Prepare }
    }

    fn slot_len(&self) -> usize {
        self.pace.stripe().min(self.input.longest())
    }

    fn pass(&self, round: &mut Round<'_>, stripe: usize, step: usize) {
        let Self { team, input, pace, .. } = self;
        let (left, right) = (team.rank(team.behind(1)), team.rank(team.ahead(1)));
        let outgoing = input.part(team.behind(step + 1));
        let incoming = input.part(team.behind(step + 2));
        for offset in pace.offsets(stripe, input.longest()) {
            let slot = |step: usize, len| {
                let start = step % 2 * self.slot_len() + offset - stripe;
                Span { area: Area::Scratch, start, len }
            };
            if let Some(block) = pace.block_of(outgoing, offset) {
                round.send(right, if step == 0 { block } else { slot(step - 1, block.len) });
            }
            if let Some(block) = pace.block_of(incoming, offset) {
                let sum = match team.size - step {
                    2 => Span { area: Area::Output, start: offset, len: block.len },
                    _ => slot(step, block.len),
                };
                round.copy(block, sum);
                round.reduce(left, sum);
            }
        }
    }
}

impl Algorithm for RingReduceScatter {
    fn advance(&mut self, round: &mut Round<'_>) -> bool {
        self.state = match self.state {
            State::Prepare => {
                round.resize(Area::Output, self.input.part(self.team.me).len);
                round.resize(Area::Scratch, (self.team.size - 2).min(2) * self.slot_len());
                State::Pass { stripe: 0, step: 0 }
            }
            State::Pass { stripe, step } => {
                self.pass(round, stripe, step);
                match stripe + self.pace.stripe() {
                    _ if step + 2 < self.team.size => State::Pass { stripe, step: step + 1 },
                    next if next < self.input.longest() => State::Pass { stripe: next, step: 0 },
                    _ => State::Done,
                }
            }
            State::Done => return false,
        };
        true
    }
}
