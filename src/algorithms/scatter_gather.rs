//! Broadcast for large buffers between hosts (van de Geijn's algorithm).
//!
//! The root scatters a part to each member down a binomial tree, and a [ring](super::ring)
//! all-gathers the parts. That is log n + n - 1 rounds a window, but no rank sends more than 2B
//! bytes, where the root of a tree sends B log n.

use super::layout::Pace;
use super::parts::Parts;
use super::ring::{Laps, ring};
use super::sequence::{Boxed, once, sequence};
use super::step::Span;
use super::team::Team;

/// Member 0 is the root, and there must be another.
pub(super) fn scatter_gather(team: Team, span: Span, pace: Pace) -> Boxed {
    sequence(span.windows(team.size * pace.stripe()).map(move |window| {
        let team = team.clone();
        once(move |round| {
            let parts = Parts::even(window, team.size, 1);
            let share_of = |member| parts.run(member..team.subtree_end(member));
            if let Some(parent) = team.parent() {
                round.receive(team.rank(parent), share_of(team.me));
            }
            for child in team.children().rev() {
                round.send(team.rank(child), share_of(child));
            }
            Some(ring(team, parts, pace, Laps::GatherFromRoot))
        })
    }))
}
