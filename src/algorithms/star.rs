//! Gather and scatter, straight between the root and every other rank.
//!
//! Every byte must pass the root's link anyway, so a tree would add copies and save no traffic
//! there. It takes one round, and n - 1 links at the root.

use super::parts::Parts;
use super::step::{Area, Round, Span};
use super::team::Team;

/// Collects everyone's `input` in the output of `root`.
pub(super) fn gather(round: &mut Round<'_>, team: &Team, root: usize, input: Span) {
    if team.me != root {
        return round.send(team.rank(root), input);
    }
    let output = Span::of(Area::Output, input.len * team.size);
    let part = |member| output.window(member * input.len, input.len);
    round.resize(Area::Output, output.len);
    for member in team.all_ahead() {
        round.receive(team.rank(member), part(member));
    }
    round.copy(input, part(root));
}

/// Hands each member its part of the root's `input`.
pub(super) fn scatter(round: &mut Round<'_>, team: &Team, root: usize, input: &Parts) {
    let output = Span::of(Area::Output, input.part(team.me).len);
    round.resize(Area::Output, output.len);
    if team.me != root {
        return round.receive(team.rank(root), output);
    }
    for member in team.all_ahead() {
        round.send(team.rank(member), input.part(member));
    }
    round.copy(input.part(root), output);
}
