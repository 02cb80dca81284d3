//! All-reduce in two hops, for a few hosts.
//!
//! Every member sends each part straight to its owner, who adds them up and sends the sum to all. That
//! is as few bytes as a ring sends, in 2 rounds where the ring takes 2(n - 1). So it suits a long link as
//! well as a short one, and needs no measurement that could change the order of a sum. It takes n - 1
//! links a rank.

use super::parts::Parts;
use super::sequence::{Boxed, once};
use super::team::Team;

/// All of a hop's transfers must be able to run at once.
pub(super) const MAX_MEMBERS: usize = 32;

pub(super) fn direct(team: Team, parts: Parts) -> Boxed {
    once(move |round| {
        let (distances, ours) = (1..team.size, parts.part(team.me));
        let ahead = distances.clone().map(|distance| team.ahead(distance));
        let behind = distances.map(|distance| team.behind(distance));
        // Each addition waits for the last, and would hold up any send that is listed after it.
        ahead.clone().for_each(|owner| round.send(team.rank(owner), parts.part(owner)));
        behind.clone().for_each(|member| round.reduce(team.rank(member), ours));
        ahead.for_each(|member| round.send(team.rank(member), ours));
        behind.for_each(|owner| round.receive(team.rank(owner), parts.part(owner)));
        None
    })
}
