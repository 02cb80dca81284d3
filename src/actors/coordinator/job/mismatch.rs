//! Finds the first call on which a group's members differ, and says who is out of step.
//!
//! A rank reports every call that it has not seen confirmed, and a call on which ranks differ is
//! never confirmed. So the first such call is in the report of every rank that has made it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use super::progress::Progress;
use crate::error::{Error, ErrorKind, name_ranks, printable};
use crate::protocol::signature::Signature;
use crate::vote::Vote;

/// The most variants of a call that an error spells out.
const MAX_VARIANTS: usize = 8;

/// The number of the first call that two members made differently.
pub(super) fn find(group: &Progress) -> Option<u64> {
    let mut seen = BTreeMap::new();
    let calls = group.members.values().flat_map(|member| member.report.calls());
    let differing = calls.filter(|&(number, signature, _)| match seen.entry(number) {
        Entry::Vacant(entry) => *entry.insert(signature) != signature,
        Entry::Occupied(entry) => *entry.get() != signature,
    });
    differing.map(|(number, ..)| number).min()
}

/// Whether every member has made call `number`, or never will.
pub(super) fn all_have_voted(group: &Progress, number: u64) -> bool {
    group.members.values().all(|member| member.has_left || member.report.started > number)
}

/// Shows each variant of call `number`, and blames the ranks outside the majority.
pub(super) fn explain(group: &Progress, number: u64) -> Error {
    let call_of = |rank| group.members[&rank].report.calls().find(|call| call.0 == number);
    let vote = Vote::count(group.members.keys().filter_map(|&rank| Some((rank, call_of(rank)?.1))));
    let show = |(signature, ranks): &(Signature, Vec<usize>)| {
        let site = call_of(ranks[0]).map_or("?", |call| call.2);
        format!("{} called {signature} at {site}", name_ranks(ranks))
    };
    let shown: Vec<String> = vote.0.iter().take(MAX_VARIANTS).map(show).collect();
    let text = format!("the ranks disagree on call #{number}: {}", shown.join("; "));
    Error::blaming(ErrorKind::Mismatch, vote.culprits(), printable(&text))
}
