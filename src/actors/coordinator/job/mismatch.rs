//! Finds the first call on which a group's members differ, and says who is out of step.
//!
//! A rank reports every call that it has not seen confirmed, and a call on which ranks differ is
//! never confirmed. So the first such call is in the report of every rank that has made it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use super::progress::Progress;
use crate::error::{Error, ErrorKind, name_ranks, printable};
use crate::protocol::signature::Signature;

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
    let mut variants: Vec<(Signature, &str, Vec<usize>)> = Vec::new();
    for (&rank, member) in &group.members {
        let Some((_, signature, site)) = member.report.calls().find(|call| call.0 == number) else {
            continue;
        };
        match variants.iter_mut().find(|variant| variant.0 == signature) {
            Some((.., ranks)) => ranks.push(rank),
            None => variants.push((signature, site, vec![rank])),
        }
    }
    variants.sort_by_key(|(.., ranks)| std::cmp::Reverse(ranks.len()));
    let has_majority =
        matches!(&variants[..], [first, second, ..] if first.2.len() > second.2.len());
    let culprits =
        variants.iter().skip(has_majority.into()).flat_map(|(.., ranks)| ranks.iter().copied());
    let shown: Vec<String> = variants
        .iter()
        .take(MAX_VARIANTS)
        .map(|(signature, site, ranks)| {
            format!("{} called {signature} at {site}", name_ranks(ranks))
        })
        .collect();
    let text = format!("the ranks disagree on call #{number}: {}", shown.join("; "));
    Error::blaming(ErrorKind::Mismatch, culprits, printable(&text))
}
