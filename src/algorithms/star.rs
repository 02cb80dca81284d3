//! Gather and scatter, straight between the root and every other rank.
//!
//! Every byte must pass the root's link anyway, so a tree would add copies and save no traffic there. A
//! call takes one round, and n - 1 links at the root. If the parts may differ in length, their sizes are
//! sent first.

use super::parts::Parts;
use super::sequence::{Boxed, after, once};
use super::step::{Area, Round, Span};
use super::team::Team;

/// Collects everyone's `input` in the `output` of `root`.
pub(super) fn gather(round: &mut Round<'_>, team: &Team, root: usize, input: Span, output: &Parts) {
    if team.me != root {
        return round.send(team.rank(root), input);
    }
    round.resize(Area::Output, output.whole().len);
    for member in team.all_ahead() {
        round.receive(team.rank(member), output.part(member));
    }
    round.copy(input, output.part(root));
}

/// As [`gather`], where each member knows only its own entry of the sizes.
pub(super) fn gather_v(team: Team, root: usize, input: Span) -> Boxed {
    let members = team.clone();
    let sizes = once(move |round| {
        match members.me {
            me if me != root => round.send(members.rank(root), Span::sizes(me, 1)),
            _ => members
                .all_ahead()
                .for_each(|it| round.receive(members.rank(it), Span::sizes(it, 1))),
        }
        None
    });
    after(sizes, move |round| {
        gather(round, &team, root, input, &Parts::listed(Area::Output, round.sizes));
        None
    })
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

/// As [`scatter`], where only the root knows the sizes, and the others start with zeros.
pub(super) fn scatter_v(team: Team, root: usize) -> Boxed {
    let members = team.clone();
    let sizes = once(move |round| {
        match members.me {
            me if me != root => round.receive(members.rank(root), Span::sizes(me, 1)),
            _ => {
                members.all_ahead().for_each(|it| round.send(members.rank(it), Span::sizes(it, 1)))
            }
        }
        None
    });
    after(sizes, move |round| {
        scatter(round, &team, root, &Parts::listed(Area::Input, round.sizes));
        None
    })
}
