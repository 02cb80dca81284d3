//! Matches the members' collectives by name, and puts them in the one order that the engine needs.
//!
//! The sequencer runs in rank 0 of each group. Members announce each call to it. When every member has a
//! call of some name, the sequencer compares the oldest such calls and tells all members its *decision*.
//! Calls that differ never reach the engine, and neither do calls that some member does not make. So they
//! fail alone. The sequencer does no I/O and reads no clock.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::error::{Error, ErrorKind, name_all, printable};
use crate::member_id::MemberId;
use crate::protocol::fleet::{ToMember, ToSequencer, Transcript};
use crate::vote::Vote;

/// The serial number and the description of each waiting call of one name, by rank and oldest first.
/// A rank without such a call has no entry.
type Queues = BTreeMap<usize, VecDeque<(u64, String)>>;

#[derive(Default)]
pub(super) struct Sequencer {
    members: Vec<MemberId>,
    /// How many members' transcripts have come, and the longest of them.
    recaps: (usize, Transcript),
    /// How many decisions each rank is known to have heard.
    heard: Vec<u64>,
    waiting: BTreeMap<String, Queues>,
    /// The ranks that take part only in the calls that they have announced already.
    retired: BTreeSet<usize>,
    is_closed: bool,
    /// Each message with the rank that it is for.
    pub outputs: Vec<(usize, ToMember)>,
}

impl Sequencer {
    pub fn new(members: Vec<MemberId>) -> Self {
        Self { heard: vec![0; members.len()], members, ..Self::default() }
    }

    pub fn hear(&mut self, rank: usize, message: ToSequencer) {
        match message {
            _ if self.is_closed => {}
            ToSequencer::Recap(transcript) => {
                let (count, longest) = &mut self.recaps;
                *count += 1;
                if let Some(longer) = transcript.filter(|it| it.end > longest.end) {
                    *longest = longer;
                }
                if *count == self.members.len() {
                    let recap = ToMember::Recap(std::mem::take(longest));
                    self.tell_all(recap);
                }
            }
            ToSequencer::Announce { name, serial, call, heard } => {
                self.heard[rank] = heard;
                let queues = self.waiting.entry(name.clone()).or_default();
                queues.entry(rank).or_default().push_back((serial, call));
                self.decide_all(&name);
            }
            ToSequencer::Retire => {
                self.retired.insert(rank);
                Vec::from_iter(self.waiting.keys().cloned())
                    .iter()
                    .for_each(|name| self.decide_all(name));
            }
            ToSequencer::Withdraw { name, serial, is_timeout } => {
                self.withdraw(rank, name, serial, is_timeout)
            }
        }
    }

    /// Makes no more decisions, and has the members form the next group.
    pub fn close(&mut self) {
        if !std::mem::replace(&mut self.is_closed, true) {
            self.tell_all(ToMember::Regroup);
        }
    }

    /// The ranks that a call must still wait for, given which ranks have made it.
    fn missing(&self, has_called: impl Fn(&usize) -> bool) -> impl Iterator<Item = usize> {
        (0..self.members.len())
            .filter(move |rank| !has_called(rank) && !self.retired.contains(rank))
    }

    fn decide_all(&mut self, name: &str) {
        while self
            .waiting
            .get(name)
            .is_some_and(|it| self.missing(|rank| it.contains_key(rank)).next().is_none())
        {
            self.decide(name.to_owned());
        }
    }

    fn decide(&mut self, name: String) {
        let calls = self.take(&name, 0, |_| true);
        let absent =
            self.retired.iter().copied().filter(|rank| !calls.contains_key(rank)).collect();
        let vote = Vote::count(calls.into_iter().map(|(rank, (_, call))| (rank, call)));
        let mismatch = (vote.0.len() > 1).then(|| self.mismatch(&vote));
        let confirmed = self.heard.iter().copied().min().unwrap_or(0);
        self.tell_all(ToMember::Decide { name, absent, confirmed, mismatch });
    }

    fn mismatch(&self, vote: &Vote<String>) -> Error {
        let show = |(call, ranks): &(String, Vec<usize>)| {
            let members = Vec::from_iter(ranks.iter().map(|&rank| self.members[rank]));
            format!("{} called {call}", name_all("member", &members))
        };
        let text =
            format!("the members differ: {}", Vec::from_iter(vote.0.iter().map(show)).join("; "));
        Error::blaming(ErrorKind::Mismatch, vote.culprits(), printable(&text))
    }

    /// A timeout fails the matching calls of the other members too. Each of those would otherwise time out
    /// by itself, and blame the members that had given up before it.
    fn withdraw(&mut self, rank: usize, name: String, serial: u64, is_timeout: bool) {
        let queue = self.waiting.get(&name).and_then(|queues| queues.get(&rank));
        // The call has been decided if it is not here.
        let Some(position) = queue.and_then(|it| it.iter().position(|call| call.0 == serial))
        else {
            return;
        };
        let calls = self.take(&name, position, |other| is_timeout || other == rank);
        let missing = Vec::from_iter(self.missing(|rank| !is_timeout || calls.contains_key(rank)));
        for (rank, (serial, _)) in calls {
            let (name, missing) = (name.clone(), missing.clone());
            self.outputs.push((rank, ToMember::Withdrawn { name, serial, missing }));
        }
    }

    /// Removes the call at `position` from the queue of each chosen rank that has so many calls.
    fn take(
        &mut self,
        name: &str,
        position: usize,
        is_chosen: impl Fn(usize) -> bool,
    ) -> BTreeMap<usize, (u64, String)> {
        let Some(queues) = self.waiting.get_mut(name) else { return BTreeMap::new() };
        let chosen = queues.iter_mut().filter(|(rank, _)| is_chosen(**rank));
        let calls =
            chosen.filter_map(|(&rank, queue)| Some((rank, queue.remove(position)?))).collect();
        queues.retain(|_, queue| !queue.is_empty());
        if queues.is_empty() {
            self.waiting.remove(name);
        }
        calls
    }

    fn tell_all(&mut self, message: ToMember) {
        self.outputs.extend((0..self.members.len()).map(|rank| (rank, message.clone())));
    }
}
