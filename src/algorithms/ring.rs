//! All-reduce and all-gather for large buffers.
//!
//! The buffer has one *part* for each member, and members pass parts to their right. In the first lap
//! each member reduces what it receives, and ends with its own part of the result. In the second lap
//! the finished parts go round. A lap is n - 1 rounds, and B(n - 1)/n bytes sent by each rank.
//!
//! Both laps are run on one *stripe* of every part before the next stripe is touched, so the second
//! lap finds its bytes in the cache.

use super::layout::Pace;
use super::parts::Parts;
use super::sequence::{Boxed, rounds};
use super::step::Span;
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

/// The team must have at least two members.
pub(super) fn ring(team: Team, parts: Parts, pace: Pace, laps: Laps) -> Boxed {
    let (left, right) = (team.rank(team.behind(1)), team.rank(team.ahead(1)));
    let (lap, longest) = (team.size - 1, parts.longest());
    // The steps are numbered through both laps.
    let steps = match laps {
        Laps::Both => 0..2 * lap,
        Laps::Reduce => 0..lap,
        Laps::Gather | Laps::GatherFrom(_) | Laps::GatherFromRoot => lap..2 * lap,
    };
    rounds(pace.steps_by_stripe(longest, steps), move |round, (stripe, step)| {
        let reduces = step < lap;
        // The first lap starts with our left neighbour's part, and the second lap with our own part.
        let distance = if reduces { step + 1 } else { step - lap };
        let outgoing = parts.part(team.behind(distance));
        let incoming = parts.part(team.behind(distance + 1));
        let source = match laps {
            Laps::GatherFrom(source) if distance == 0 => source,
            _ => outgoing,
        };
        let needs = |member| member != 0 || laps != Laps::GatherFromRoot;
        for offset in pace.offsets(stripe, longest) {
            let sent = pace.block_of(source, offset).filter(|_| needs(team.ahead(1)));
            if let Some(block) = sent {
                round.send(right, block);
            }
            match pace.block_of(incoming, offset).filter(|_| needs(team.me)) {
                Some(block) if reduces => round.reduce(left, block),
                Some(block) => round.receive(left, block),
                None => {}
            }
            if let Some(block) = sent.filter(|_| source != outgoing) {
                round.copy(block, outgoing.window(offset, block.len));
            }
        }
    })
}
