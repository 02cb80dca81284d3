//! Finds ranks that wait for each other in a circle, as far as their heartbeats show.

use std::collections::BTreeMap;
use std::time::Duration;

use super::waits::Wait;
use super::{Job, Presence};
use crate::protocol::control::{Attention, GroupId, MessageWait, Need};

/// One rank's wait in a circle. A later `Hop` of that rank compares unequal if the wait has ended, or if
/// the rank has made progress in any call.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Hop {
    pub rank: usize,
    pub group: GroupId,
    pub message: Option<MessageWait>,
    pub since: Duration,
    /// The rank waits for other calls too.
    has_others: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Node {
    Rank(usize),
    /// The members of a group that have not begun the call with this number. Every rank that waits in
    /// that call has a single edge to this node, which keeps the graph small.
    Latecomers(GroupId, u64),
}

impl Hop {
    /// Whether a rank outside the circle may be able to free this one.
    pub fn is_open_to_all(&self) -> bool {
        self.has_others || self.message.is_some_and(|message| message.peer == MessageWait::ANY_RANK)
    }
}

impl Job {
    pub(super) fn hop_of(&self, rank: usize) -> Option<Hop> {
        let wait = self.wait_of(rank)?;
        let attended = self.waits_of(rank).filter(|it| it.attention > Attention::Background);
        Some(Hop {
            rank,
            group: wait.standing.report.group,
            message: wait.message.map(|message| message.wait),
            since: self.idle_since(&wait),
            has_others: attended.count() > 1,
        })
    }

    /// Finds ranks of which each waits for the next, and the last for the first. Only ranks that have
    /// been idle in their waits since before `cutoff` count.
    pub(super) fn find_circle(&self, cutoff: Duration) -> Option<Vec<Hop>> {
        let wait_of = |rank| self.wait_of(rank).filter(|wait| self.idle_since(wait) < cutoff);
        let ranks = (0..self.members.len()).filter(|&it| self.presence(it) == Presence::Present);
        let edges = |node| match node {
            Node::Rank(rank) => wait_of(rank).map_or(Vec::new(), |wait| needed_by(&wait)),
            Node::Latecomers(group, number) => {
                let late = self.groups[&group]
                    .ranks_that(|it| !it.has_left && it.report.started <= number);
                late.into_iter().map(Node::Rank).collect()
            }
        };
        let circle = find_cycle(ranks.clone().map(Node::Rank), edges)?.into_iter();
        let hops: Vec<Hop> = circle
            .filter_map(|node| if let Node::Rank(rank) = node { self.hop_of(rank) } else { None })
            .collect();
        // A receive from any rank can be ended by any sender, and a rank with several waits can be freed
        // by any of them. Such a rank is stuck only if every rank is stuck.
        let all_are_held = || {
            let mut held_calls = BTreeMap::new();
            let mut is_held = |wait: Wait<'_>| {
                wait.message.is_some()
                    || needed_by(&wait).into_iter().any(|node| {
                        matches!(node, Node::Rank(_))
                            || *held_calls.entry(node).or_insert_with(|| !edges(node).is_empty())
                    })
            };
            ranks
                .clone()
                .all(|rank| wait_of(rank).is_some() && self.waits_of(rank).all(&mut is_held))
        };
        (!hops.iter().any(Hop::is_open_to_all) || all_are_held()).then_some(hops)
    }
}

fn needed_by(wait: &Wait<'_>) -> Vec<Node> {
    let report = &wait.standing.report;
    let is_late = |rank| {
        let member = wait.group.members.get(&rank);
        member.is_some_and(|it| !it.has_left && it.report.started <= report.finished)
    };
    match report.need {
        _ if wait.message.is_some() => wait.blockers().into_iter().map(Node::Rank).collect(),
        Need::Everyone => vec![Node::Latecomers(report.group, report.finished)],
        Need::Rank(rank) if is_late(rank) => vec![Node::Rank(rank)],
        Need::Rank(_) | Need::Unknown => Vec::new(),
    }
}

/// A depth-first search, without recursion since a path may pass through every rank.
fn find_cycle(
    starts: impl Iterator<Item = Node>,
    edges: impl Fn(Node) -> Vec<Node>,
) -> Option<Vec<Node>> {
    let mut depths = BTreeMap::new();
    for start in starts {
        let (mut path, mut next) = (Vec::<(Node, Vec<Node>)>::new(), Some(start));
        while next.is_some() || !path.is_empty() {
            match next.map(|node| (node, depths.get(&node))) {
                Some((node, None)) => {
                    depths.insert(node, path.len());
                    path.push((node, edges(node)));
                }
                Some((node, Some(&depth))) if path.get(depth).is_some_and(|it| it.0 == node) => {
                    return Some(path[depth..].iter().map(|it| it.0).collect());
                }
                Some(_) => {}
                None => drop(path.pop()),
            }
            next = path.last_mut().and_then(|(_, untried)| untried.pop());
        }
    }
    None
}
