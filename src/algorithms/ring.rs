//! All-reduce and all-gather for large buffers.
//!
//! The buffer has one *part* for each member, and members pass parts to their right. In the first
//! lap each reduces what it receives, and ends with its own part of the result. In the second lap
//! the finished parts go round. A lap is n - 1 rounds, and B(n - 1)/n bytes sent by each rank.
//!
//! Both laps are run on one *stripe* of every part before the next stripe is touched, so the second
//! lap finds its bytes in the cache.

use super::Algorithm;
use super::layout::Pace;
use super::parts::Parts;
use super::step::{Round, Span};
use super::team::Team;

/// Which laps to run.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Laps {
    Both,
    Reduce,
    /// Each member's part is in place already.
    Gather,
    /// Our part is in this span, and is copied to its place as it goes out.
    GatherFrom(Span),
    /// As `Gather`, but member 0 has every part and is sent none.
    GatherFromRoot,
}

pub(super) struct Ring {
    team: Team,
    parts: Parts,
    longest: usize,
    pace: Pace,
    laps: Laps,
    /// Where the present stripe starts within each part.
    stripe: usize,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    Reduce { step: usize },
    Gather { step: usize },
    Done,
}

impl Ring {
    /// The team must have at least two members.
    pub fn new(team: Team, parts: Parts, pace: Pace, laps: Laps) -> Self {
        let longest = parts.longest();
        Self { team, parts, longest, pace, laps, stripe: 0, state: Self::first_state(laps) }
    }

    fn first_state(laps: Laps) -> State {
        match laps {
            Laps::Both | Laps::Reduce => State::Reduce { step: 0 },
            _ => State::Gather { step: 0 },
        }
    }

    fn next_stripe(&mut self) -> State {
        self.stripe += self.pace.stripe();
        if self.stripe < self.longest { Self::first_state(self.laps) } else { State::Done }
    }

    fn neighbours(&self) -> (usize, usize) {
        (self.team.rank(self.team.behind(1)), self.team.rank(self.team.ahead(1)))
    }

    fn reduce(&self, round: &mut Round<'_>, step: usize) {
        let (left, right) = self.neighbours();
        let outgoing = self.parts.part(self.team.behind(step + 1));
        let incoming = self.parts.part(self.team.behind(step + 2));
        for offset in self.pace.offsets(self.stripe, self.longest) {
            if let Some(block) = self.pace.block_of(outgoing, offset) {
                round.send(right, block);
            }
            if let Some(block) = self.pace.block_of(incoming, offset) {
                round.reduce(left, block);
            }
        }
    }

    fn gather(&self, round: &mut Round<'_>, step: usize) {
        let (left, right) = self.neighbours();
        let outgoing = self.parts.part(self.team.behind(step));
        let incoming = self.parts.part(self.team.behind(step + 1));
        let source = match self.laps {
            Laps::GatherFrom(source) if step == 0 => source,
            _ => outgoing,
        };
        let needs = |member| member != 0 || self.laps != Laps::GatherFromRoot;
        for offset in self.pace.offsets(self.stripe, self.longest) {
            let sent = self.pace.block_of(source, offset).filter(|_| needs(self.team.ahead(1)));
            if let Some(block) = sent {
                round.send(right, block);
            }
            if let Some(block) =
                self.pace.block_of(incoming, offset).filter(|_| needs(self.team.me))
            {
                round.receive(left, block);
            }
            if let Some(block) = sent.filter(|_| source != outgoing) {
                round.copy(block, outgoing.window(offset, block.len));
            }
        }
    }
}

impl Algorithm for Ring {
    fn advance(&mut self, round: &mut Round<'_>) -> bool {
        let last_step = self.team.size - 2;
        self.state = match self.state {
            State::Reduce { step } => {
                self.reduce(round, step);
                match self.laps {
                    _ if step < last_step => State::Reduce { step: step + 1 },
                    Laps::Both => State::Gather { step: 0 },
                    _ => self.next_stripe(),
                }
            }
            State::Gather { step } => {
                self.gather(round, step);
                if step < last_step { State::Gather { step: step + 1 } } else { self.next_stripe() }
            }
            State::Done => return false,
        };
        true
    }
}
