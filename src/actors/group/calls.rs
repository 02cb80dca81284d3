//! A member's named collectives that wait for the [sequencer](super::sequencer)'s decision.
//!
//! A waiting call outlives its group, and is announced again in the next group. But a group may fail when
//! only some members have heard a decision. The others would then match their call with a later call of the
//! same name. So each group begins with a *recap* of the latest decisions, and a member fails the calls whose
//! decisions it has missed.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use futures::future::LocalBoxFuture;
use humantime::format_duration;

use super::reply::Caller;
use crate::communicator::Communicator;
use crate::error::{Error, ErrorKind, name_all};
use crate::member_id::MemberId;
use crate::protocol::fleet::{ToMember, ToSequencer, Transcript};

const MAX_WAITING: usize = 65_536;
/// How long a call that has timed out waits for the sequencer to say which members are missing.
const WITHDRAWAL_TIMEOUT: Duration = Duration::from_secs(1);

/// Who is there when a call starts.
pub(super) struct Participants<'a> {
    /// The whole group, and its members by rank.
    pub world: (&'a Communicator, &'a [MemberId]),
    /// The same for the members that take part. Those are all members, unless some are leaving.
    pub callers: (&'a Communicator, &'a [MemberId]),
}

/// Makes a call on the handle at once. The future passes the outcome on.
pub(super) type Start = Box<dyn FnOnce(Participants<'_>) -> LocalBoxFuture<'static, ()>>;

pub(super) struct NamedCall {
    /// The arguments on which all members must agree, as text.
    pub description: String,
    pub start: Start,
    pub caller: Rc<dyn Caller>,
    pub timeout: Duration,
    pub deadline: Duration,
}

struct Waiting {
    serial: u64,
    call: NamedCall,
    /// Whether we have given the call up. It stays in its queue, since a decision may be on its way.
    is_withdrawn: bool,
}

impl Waiting {
    fn fail(&self, name: &str, error: &Error) {
        self.call.caller.fail(error.context(format_args!("the collective {name:?} failed")));
    }

    fn time_out(&self, name: &str, missing: &[usize], members: &[MemberId]) {
        let ids = Vec::from_iter(missing.iter().filter_map(|&rank| members.get(rank).copied()));
        let text = match (format_duration(self.call.timeout), &ids[..]) {
            (timeout, []) => format!("the fleet had not finished regrouping after {timeout}"),
            (_, ids) => format!("{} did not call it in time", name_all("member", ids)),
        };
        let error = Error::blaming(ErrorKind::Timeout, missing.iter().copied(), text);
        self.fail(name, &error.with_members(ids));
    }
}

#[derive(Default)]
pub(super) struct Calls {
    waiting: BTreeMap<String, VecDeque<Waiting>>,
    count: usize,
    next_serial: u64,
    /// `None` until the first recap of this member's stay.
    transcript: Option<Transcript>,
    /// Whether the sequencer takes announcements: from the recap until the group ends.
    is_open: bool,
    /// Whether this member is leaving, and takes no more calls.
    pub is_retired: bool,
    /// The sub-groups for calls that leaving members take no part in, by the ranks that they leave out.
    sub_groups: BTreeMap<Vec<usize>, (Communicator, Vec<MemberId>)>,
    /// Why the latest group to fail did so.
    failure: Option<Error>,
    pub outputs: Vec<ToSequencer>,
}

impl Calls {
    pub fn push(&mut self, name: String, call: NamedCall) {
        let waiting = Waiting { serial: self.next_serial, call, is_withdrawn: false };
        if self.count == MAX_WAITING {
            let text = format!("{MAX_WAITING} collectives are waiting already");
            return waiting.fail(&name, &Error::new(ErrorKind::Overloaded, text));
        }
        (self.next_serial, self.count) = (self.next_serial + 1, self.count + 1);
        if self.is_open {
            self.outputs.push(self.announcement(&name, &waiting));
        }
        self.waiting.entry(name).or_default().push_back(waiting);
    }

    fn announcement(&self, name: &str, Waiting { serial, call, .. }: &Waiting) -> ToSequencer {
        let heard = self.transcript.as_ref().map_or(0, |transcript| transcript.end);
        ToSequencer::Announce {
            name: name.to_owned(),
            serial: *serial,
            call: call.description.clone(),
            heard,
        }
    }

    /// A group has formed.
    pub fn enter(&mut self) {
        self.outputs = vec![ToSequencer::Recap(self.transcript.clone())];
    }

    /// The group has ended, with a `failure` or as planned. Nothing more may be heard from its sequencer.
    pub fn close(&mut self, failure: Option<Error>) {
        (self.is_open, self.failure) = (false, failure.or(self.failure.take()));
        self.sub_groups.clear();
    }

    /// Returns the future of a call that has started. Fails if the sequencer's message makes no sense.
    pub fn hear(
        &mut self,
        message: ToMember,
        comm: &Communicator,
        members: &[MemberId],
    ) -> Result<Option<LocalBoxFuture<'static, ()>>, String> {
        match message {
            ToMember::Recap(transcript) => self.recap(transcript),
            ToMember::Decide { name, absent, confirmed, mismatch } => {
                self.transcript.get_or_insert_default().push(name.clone(), confirmed);
                if absent.contains(&comm.rank()) {
                    return Ok(None);
                }
                let waiting = self.take(&name, |_| true).ok_or("it decided on an unknown call")?;
                match mismatch {
                    Some(error) => waiting.fail(&name, &naming_members(error, members)),
                    None => return self.start(waiting.call.start, absent, comm, members).map(Some),
                }
            }
            ToMember::Withdrawn { name, serial, missing } => {
                if let Some(waiting) = self.take(&name, |it| it.serial == serial) {
                    waiting.time_out(&name, &missing, members);
                }
            }
            ToMember::Regroup => self.close(None),
        }
        Ok(None)
    }

    fn start(
        &mut self,
        start: Start,
        absent: Vec<usize>,
        comm: &Communicator,
        members: &[MemberId],
    ) -> Result<LocalBoxFuture<'static, ()>, String> {
        let world = (comm, members);
        let (sub_group, callers) = match self.sub_groups.entry(absent) {
            entry if entry.key().is_empty() => {
                return Ok(start(Participants { world, callers: world }));
            }
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let ranks =
                    Vec::from_iter((0..members.len()).filter(|rank| !entry.key().contains(rank)));
                let backend = comm.backend.sub_group(&ranks).map_err(|error| error.to_string())?;
                entry.insert((
                    Communicator::new(backend, true),
                    ranks.iter().map(|&rank| members[rank]).collect(),
                ))
            }
        };
        Ok(start(Participants { world, callers: (sub_group, callers) }))
    }

    fn recap(&mut self, transcript: Transcript) {
        let heard = self.transcript.as_ref().map_or(transcript.end, |own| own.end);
        let cause =
            self.failure.take().unwrap_or_else(|| Error::new(ErrorKind::RankLeft, "a member left"));
        for name in transcript.after(heard) {
            self.take(name, |_| true).inspect(|missed| missed.fail(name, &cause));
        }
        for (name, queue) in &mut self.waiting {
            queue.iter().filter(|it| it.is_withdrawn).for_each(|it| it.time_out(name, &[], &[]));
            queue.retain(|it| !it.is_withdrawn);
        }
        self.waiting.retain(|_, queue| !queue.is_empty());
        (self.transcript, self.is_open) = (Some(transcript), true);
        let announcements =
            Vec::from_iter(self.all().map(|(name, it)| self.announcement(name, it)));
        self.count = announcements.len();
        self.outputs.extend(announcements);
        self.outputs.extend(self.is_retired.then_some(ToSequencer::Retire));
    }

    /// Removes the oldest call of this name that `is_it` accepts.
    fn take(&mut self, name: &str, is_it: impl Fn(&Waiting) -> bool) -> Option<Waiting> {
        let queue = self.waiting.get_mut(name)?;
        let waiting = queue.remove(queue.iter().position(is_it)?)?;
        if queue.is_empty() {
            self.waiting.remove(name);
        }
        self.count -= 1;
        Some(waiting)
    }

    fn all(&self) -> impl Iterator<Item = (&String, &Waiting)> {
        self.waiting.iter().flat_map(|(name, queue)| queue.iter().map(move |it| (name, it)))
    }

    /// Gives up the calls whose time is up, and returns the next deadline.
    pub fn expire(&mut self, now: Duration, members: &[MemberId]) -> Option<Duration> {
        for (name, queue) in &mut self.waiting {
            for waiting in queue.iter_mut().filter(|it| now >= it.call.deadline) {
                if self.is_open && !waiting.is_withdrawn {
                    let (name, serial) = (name.clone(), waiting.serial);
                    self.outputs.push(ToSequencer::Withdraw { name, serial, is_timeout: true });
                    waiting.call.deadline = now + WITHDRAWAL_TIMEOUT;
                } else {
                    // In an open group, it is the sequencer's member that does not answer.
                    waiting.time_out(name, if self.is_open { &[0] } else { &[] }, members);
                    waiting.call.deadline = Duration::MAX;
                }
                waiting.is_withdrawn = true;
            }
        }
        self.all().map(|(_, it)| it.call.deadline).filter(|&it| it != Duration::MAX).min()
    }

    /// Takes no more calls, so that the other members' calls need not wait for this leaving member.
    pub fn retire(&mut self) {
        if !std::mem::replace(&mut self.is_retired, true) && self.is_open {
            self.outputs.push(ToSequencer::Retire);
        }
    }

    /// Takes back the calls that nobody waits for, or with an `error` all calls. The other members' calls
    /// stay, and go on without this member.
    pub fn retract(&mut self, error: Option<&Error>) {
        for (name, queue) in &mut self.waiting {
            for waiting in queue.iter_mut().filter(|it| !it.is_withdrawn) {
                error.inspect(|error| waiting.fail(name, error));
                waiting.is_withdrawn = waiting.call.caller.is_gone();
                if waiting.is_withdrawn && self.is_open {
                    let (name, serial) = (name.clone(), waiting.serial);
                    self.outputs.push(ToSequencer::Withdraw { name, serial, is_timeout: false });
                }
            }
        }
    }

    /// Fails every call, because this member's stay in the fleet has ended.
    pub fn reset(&mut self, error: &Error) {
        self.all().for_each(|(name, waiting)| waiting.fail(name, error));
        *self = Self::default();
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }
}

/// Adds the ids of the ranks that `error` blames. `members` are the ids by rank.
pub(super) fn naming_members(error: Error, members: &[MemberId]) -> Error {
    let ids = Vec::from_iter(error.ranks().iter().filter_map(|&rank| members.get(rank).copied()));
    error.with_members(ids)
}
