//! Watches a *job*: a group and its sub-groups, from when the group forms until its last rank has left.

mod balance;
mod blame;
mod circle;
mod deadlock;
mod departures;
mod diagnosis;
mod handover;
mod mismatch;
mod progress;
mod stalls;
mod status;
mod stragglers;
mod usage;
mod verdicts;
mod waits;
mod welcome;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use humantime::format_duration;
use serde::{Deserialize, Serialize};

use super::output::{ConnectionId, Output, PROMPT_SIZE};
use super::terms::Terms;
use crate::error::{Error, ErrorKind, Result};
use crate::net::framing::is_orderly;
use crate::protocol::control::{
    Application, Contacts, Departure, GroupId, Inspection, LastCall, Lineage, Report, Stall,
    Symptom, ToCoordinator, ToRank, WORLD, heartbeat_period,
};
use crate::protocol::event::Event;
use crate::succession::Observation;
use progress::Progress;
use usage::UsageHistory;

/// A silent rank is given up this much early, so that the others have their error by the timeout.
const VERDICT_ALLOWANCE: Duration = Duration::from_millis(200);

/// A job is serialised for a handover. That leaves out what is empty at such a time, or is soon found again.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Job {
    pub lineage: Lineage,
    /// Whether this job's survivors have formed another job.
    pub is_superseded: bool,
    #[serde(skip)]
    pub outputs: Vec<Output>,
    /// News of the ranks for the election that decides on this job's successor.
    #[serde(skip)]
    pub observations: Vec<(usize, Observation)>,
    members: Vec<Member>,
    contacts: Contacts,
    present: usize,
    groups: BTreeMap<GroupId, Progress>,
    /// The verdicts on the sub-groups that have failed alone. Such a sub-group is no longer in `groups`.
    failed_sub_groups: BTreeMap<GroupId, Error>,
    /// Symptoms, each with its reporter and the probe that the suspect must answer.
    suspicions: Vec<(usize, Symptom, u64)>,
    /// A mismatch whose verdict is waiting for votes: its group, and when it was found.
    vote: Option<(GroupId, Duration)>,
    probes: u64,
    #[serde(skip)]
    circle: Option<deadlock::Circle>,
    last_circle_check: Duration,
    /// How many sub-groups there have been.
    sub_groups: usize,
    /// The probe that a warning or a timeout is waiting on, and when it was sent.
    roll_call: Option<(u64, Duration)>,
    /// When we last woke from a pause, and how long that was.
    #[serde(skip)]
    pub pause: Option<(Duration, Duration)>,
    /// Whether the ranks took us for lost while we were paused. They will be back if they recover.
    was_abandoned: bool,
    last_tick: Duration,
    last_warning: Duration,
    last_departure: Duration,
    has_verdict: bool,
    /// The verdict, or an earlier departure that failed calls without one.
    failure: Option<Error>,
}

#[derive(Serialize, Deserialize)]
struct Member {
    /// After a handover, this is `None` until the rank has attached. Its messages then wait in `backlog`.
    #[serde(skip)]
    connection: Option<ConnectionId>,
    #[serde(skip)]
    backlog: Vec<ToRank>,
    /// How many of its [counted](ToCoordinator::is_counted) messages we have handled.
    handled: u64,
    application: Application,
    presence: Presence,
    /// Until when a recovery waits for this rank. It is set if an outage may have broken the connection.
    place_kept_until: Duration,
    /// Whether the rank's monitor connection has shown that the rank will not be back.
    has_ended: bool,
    /// The groups that it has not left.
    groups: BTreeSet<GroupId>,
    /// A rank in our process shares our log, so it is not sent the warnings that we log.
    #[serde(skip)]
    shares_our_process: bool,
    silence: Duration,
    /// How long the rank has waited for its welcome, by its own heartbeats. It is zero once the rank has it.
    welcome_delay: Duration,
    answered_probe: u64,
    /// The calls that it has finished in the world.
    finished: u64,
    last_call: Option<LastCall>,
    /// When it was last seen in a call, or to have made one.
    last_in_call: Duration,
    /// When a call of any of its groups was last seen to move bytes or succeed.
    last_progress: Duration,
    inspection: Inspection,
    #[serde(skip)]
    usage: UsageHistory,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Presence {
    Present,
    /// Its connection broke or fell silent, but it may be alive.
    Lost,
    /// Its process ended while it was needed.
    Dead,
    Left,
}

impl Job {
    pub fn new(
        job: u64,
        lineage: Lineage,
        ranks: Vec<(ConnectionId, Application)>,
        terms: &Terms,
        now: Duration,
    ) -> Self {
        let contacts = ranks.iter().map(|(_, application)| application.contact.clone());
        let contacts = Arc::new(contacts.enumerate().collect());
        let member = |(connection, application): (_, Application)| Member {
            connection: Some(connection),
            backlog: Vec::new(),
            handled: 0,
            shares_our_process: application.contact.identity() == terms.process,
            application,
            presence: Presence::Present,
            place_kept_until: Duration::ZERO,
            has_ended: false,
            groups: [WORLD].into(),
            silence: Duration::ZERO,
            welcome_delay: Duration::ZERO,
            answered_probe: 0,
            finished: 0,
            last_call: None,
            last_in_call: now,
            last_progress: now,
            inspection: Inspection::default(),
            usage: UsageHistory::default(),
        };
        let mut world = Progress::new(0..ranks.len());
        world.members.values_mut().for_each(|member| member.has_opened = true);
        Self {
            lineage,
            outputs: welcome::welcomes(job, lineage, &ranks, &contacts, terms),
            contacts,
            present: ranks.len(),
            members: ranks.into_iter().map(member).collect(),
            groups: [(WORLD, world)].into(),
            last_tick: now,
            last_warning: now,
            last_departure: now,
            ..Self::default()
        }
    }

    /// How the job ended, once every rank is gone. If the group `is_elastic`, or if the fault was ours,
    /// lost ranks first get the time `linger` to come back and recover.
    pub fn outcome(&self, linger: Duration, is_elastic: bool, now: Duration) -> Option<Result<()>> {
        let may_return = || {
            ((is_elastic || self.was_abandoned) && now < self.last_departure + linger
                || (0..self.members.len()).any(|rank| self.keeps_place(rank, now)))
                && self.members.iter().all(|member| member.presence != Presence::Left)
                && self.members.iter().any(|member| member.presence == Presence::Lost)
        };
        (self.present == 0 && !may_return()).then(|| self.failure.clone().map_or(Ok(()), Err))
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Whether the job has not failed, and some rank is still in the world group.
    pub fn is_under_way(&self) -> bool {
        self.failure.is_none() && self.groups.contains_key(&WORLD)
    }

    pub fn presence(&self, rank: usize) -> Presence {
        self.members.get(rank).map_or(Presence::Left, |member| member.presence)
    }

    /// Whether a rank is lost, but is not known to have ended.
    pub fn may_be_cut_off(&self, rank: usize) -> bool {
        self.presence(rank) == Presence::Lost && !self.members[rank].has_ended
    }

    /// Whether an outage may explain a rank's loss, and has lasted for less than the liveness timeout.
    pub fn keeps_place(&self, rank: usize, now: Duration) -> bool {
        self.may_be_cut_off(rank) && now < self.members[rank].place_kept_until
    }

    /// One member's application, for the settings that all share.
    pub fn founder(&self) -> &Application {
        &self.members[0].application
    }

    /// `newcomers` is how many ranks wait for admission.
    pub fn handle(&mut self, rank: usize, message: ToCoordinator, newcomers: usize, now: Duration) {
        if self.members[rank].presence != Presence::Present {
            return;
        }
        self.members[rank].handled += u64::from(message.is_counted());
        // A rank that still waits for its welcome cannot hear us, so it is of no use to the group.
        let (size, member) = (self.members.len(), &mut self.members[rank]);
        if matches!(message, ToCoordinator::Waiting) {
            member.welcome_delay += heartbeat_period(size, member.application.liveness_timeout);
        } else {
            (member.silence, member.welcome_delay) = Default::default();
        }
        match message {
            ToCoordinator::Heartbeat { probe, reports, stalls, last_call, usage } => {
                let member = &mut self.members[rank];
                member.usage.record(usage, now);
                if member.last_call.is_some() && member.last_call != last_call {
                    member.usage.note_pause(member.last_in_call, now);
                }
                if self.wait_of(rank).is_some() || self.members[rank].last_call != last_call {
                    (self.members[rank].last_call, self.members[rank].last_in_call) =
                        (last_call, now);
                }
                self.members[rank].answered_probe = probe;
                self.send_heartbeat(rank, newcomers);
                reports.into_iter().for_each(|report| self.record(rank, report, now));
                stalls.into_iter().for_each(|stall| self.pass_on(rank, stall));
            }
            ToCoordinator::Open { group, next, fails_alone } => {
                self.open(rank, group, next, fails_alone, now)
            }
            ToCoordinator::Inspection(inspection) => self.members[rank].inspection = inspection,
            ToCoordinator::Watch { group, peer } => self.watch(rank, group, peer),
            ToCoordinator::LookUp(None) => self.send(rank, ToRank::Contacts(self.contacts.clone())),
            ToCoordinator::LookUp(Some(peer)) => {
                let found = self.contacts.get(&peer).map(|contact| (peer, contact.clone()));
                self.send(rank, ToRank::Contacts(Arc::new(found.into_iter().collect())));
            }
            ToCoordinator::LinkLost(link) => self.lose_link(link.ends, &link.reason),
            ToCoordinator::Symptom(symptom) => self.suspect(rank, symptom),
            ToCoordinator::Fail(group, _) if self.failed_sub_groups.contains_key(&group) => {
                self.tell_sub_group_verdict(group, rank)
            }
            ToCoordinator::Fail(group, cause) => self.fail_in(group, cause.into()),
            ToCoordinator::Leave { report, wait } => {
                let id = report.group;
                self.record(rank, report, now);
                self.depart(rank, id, wait, now);
            }
            ToCoordinator::Closing { group, departure } => {
                self.announce_closing(group, Departure { rank, ..departure })
            }
            ToCoordinator::Detach => self.observations.push((rank, Observation::Detached)),
            ToCoordinator::Goodbye => {
                self.observations.push((rank, Observation::Ended));
                self.dismiss(rank, Presence::Left, now)
            }
            ToCoordinator::CallTimeout(group, timeout) => {
                let member = self.groups.get_mut(&group).and_then(|it| it.members.get_mut(&rank));
                member.into_iter().for_each(|it| it.call_timeout = Some(timeout));
            }
            // The actor has taken the pieces. Here the message only shows that the rank is alive.
            ToCoordinator::Trace(_) => {}
            // The rank may have sent some of these messages just as the group formed.
            ToCoordinator::GiveUp
            | ToCoordinator::Waiting
            | ToCoordinator::Accept(_)
            | ToCoordinator::Join(_)
            | ToCoordinator::Status
            | ToCoordinator::Resume(_)
            | ToCoordinator::Moved(_)
            | ToCoordinator::Inherited { .. }
            | ToCoordinator::Attach { .. }
            | ToCoordinator::Ended { .. } => {}
        }
        let is_urgent = self.vote.is_some() || !self.suspicions.is_empty();
        if is_urgent && self.members.len() <= PROMPT_SIZE {
            self.review(now);
        }
    }

    fn record(&mut self, rank: usize, report: Report, now: Duration) {
        if report.group == WORLD {
            self.members[rank].finished = report.finished;
        }
        if self.groups.get_mut(&report.group).is_some_and(|group| group.record(rank, report, now)) {
            self.members[rank].last_progress = now;
        }
    }

    /// Tells the sender that a rank is waiting for its bytes, so that the sender can time the stall. A
    /// sender that has left has sent all its bytes, so the waiter is then told to time the stall itself.
    fn pass_on(&mut self, waiter: usize, stall: Stall) {
        let group = self.groups.get(&stall.group).filter(|_| !self.has_verdict);
        if let Some(sender) = group.and_then(|group| group.members.get(&stall.sender)) {
            let judge = if sender.has_left { waiter } else { stall.sender };
            self.send(judge, ToRank::Awaited { waiter, stall });
        }
    }

    /// A rank's connection has ended. If we have just been paused, the pause is blamed and not the rank.
    pub fn disconnected(&mut self, rank: usize, why: &io::Error, now: Duration) {
        let timeout = self.members[rank].application.liveness_timeout;
        let explains = |&(woke, length): &_| length >= timeout / 2 && now < woke + timeout / 2;
        if let Some((_, length)) = self.pause.filter(explains).filter(|_| self.is_needed(rank)) {
            self.was_abandoned = true;
            let text = format!("the coordinator was paused for {:.1} s", length.as_secs_f64());
            self.fail(Error::new(ErrorKind::CoordinatorLost, text));
        }
        // The kernel closes a dead process's connections in an orderly way, and a firewall resets them.
        if self.presence(rank) == Presence::Present && self.is_needed(rank) && !is_orderly(why) {
            let member = &mut self.members[rank];
            member.place_kept_until = now + timeout.saturating_sub(member.silence);
        }
        self.lose(rank, &why.to_string(), now);
    }

    /// A rank has come to recover. If the group has not failed, the rank's old connection must have
    /// broken without our noticing.
    pub fn note_recovery(&mut self, rank: usize, now: Duration) {
        if !self.has_verdict && self.presence(rank) == Presence::Present {
            self.disconnected(rank, &io::ErrorKind::ConnectionReset.into(), now);
        }
    }

    /// Restarts the call timeout of every wait, because something outside the job is holding ranks up.
    pub fn excuse_waits(&mut self, now: Duration) {
        self.members.iter_mut().for_each(|member| member.last_progress = now);
    }

    /// A rank's monitor connection has ended.
    pub fn observe(&mut self, rank: usize, observation: Observation) {
        if let Some(member) = self.members.get_mut(rank) {
            member.has_ended |= observation == Observation::Ended;
            self.observations.push((rank, observation));
        }
    }

    fn is_needed(&self, rank: usize) -> bool {
        !self.members[rank].groups.is_empty()
    }

    /// A rank has died or fallen silent. That is no failure if it had left all its groups.
    fn lose(&mut self, rank: usize, why: &str, now: Duration) {
        if self.is_needed(rank) {
            let text = format!("{} was lost: {why}", self.name(rank));
            self.fail(Error::blaming(ErrorKind::RankLost, [rank], text));
        }
        self.observations.push((rank, Observation::Unreachable));
        self.dismiss(rank, Presence::Lost, now);
    }

    /// The process that asked for rank `asked_for` has ended.
    pub fn note_exit(&mut self, asked_for: usize, how: &str, now: Duration) {
        let is_it = |member: &Member| member.application.contact.asked_for == Some(asked_for);
        if let Some(rank) = self.members.iter().position(is_it) {
            self.lose(rank, how, now);
            if self.members[rank].presence == Presence::Lost {
                self.members[rank].presence = Presence::Dead;
            }
        }
    }

    pub fn tick(&mut self, now: Duration) {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.last_tick, now));
        for rank in 0..self.members.len() {
            let member = &mut self.members[rank];
            let timeout = member.application.liveness_timeout;
            // A long gap between ticks means that we were paused, not that the rank was silent.
            member.silence += elapsed.min(timeout / 4);
            if member.silence + VERDICT_ALLOWANCE.min(timeout / 5) >= timeout
                && member.presence == Presence::Present
            {
                self.lose(rank, &format!("it was silent for {}", format_duration(timeout)), now);
                self.outputs.push(Output::Event(Event::Silent(self.status_of(rank, now))));
            }
        }
        self.review(now);
        if let Some((id, _)) = self.vote {
            self.probe_group(id);
        }
        self.release_closers();
        self.check_circles(now);
        self.check_waits(now);
    }

    pub fn send_heartbeat(&mut self, rank: usize, newcomers: usize) {
        self.send(rank, ToRank::Heartbeat { newcomers, handled: self.members[rank].handled });
    }

    pub fn send(&mut self, rank: usize, message: ToRank) {
        let member = &mut self.members[rank];
        match member.connection {
            _ if member.presence != Presence::Present => {}
            Some(connection) => self.outputs.push(Output::Send(connection, message)),
            None => member.backlog.push(message),
        }
    }

    fn name(&self, rank: usize) -> String {
        format!("rank {rank} ({})", self.members[rank].application.contact)
    }
}
