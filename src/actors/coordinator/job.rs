//! A formed group and its sub-groups, from the welcome to the last goodbye.
//!
//! A job gets at most one *verdict*: the first cause of failure, which goes to every rank.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use humantime::format_duration;
use tracing::{info, warn};

use super::progress::Progress;
use super::registry::Output;
use super::{ConnectionId, mismatch};
use crate::error::{Error, ErrorKind, Result, name_ranks, printable};
use crate::protocol::control::{
    Application, Contact, GroupId, Symptom, ToCoordinator, ToRank, WORLD,
};

/// How long a mismatch waits for the ranks that have not made the call yet. Their calls decide
/// which side is the majority.
const VOTE_TIMEOUT: Duration = Duration::from_secs(1);
const WARNING_PERIOD: Duration = Duration::from_secs(60);

pub(super) struct Job {
    members: Vec<Member>,
    present: usize,
    groups: BTreeMap<GroupId, Progress>,
    /// Symptoms, each with its reporter and the probe that the suspect must answer.
    suspicions: Vec<(usize, Symptom, u64)>,
    /// A mismatch whose verdict is waiting for votes: its group, and when it was found.
    inquiry: Option<(GroupId, Duration)>,
    probes: u64,
    last_tick: Duration,
    last_warning: Duration,
    has_verdict: bool,
    /// The verdict, or an earlier departure that failed calls without one.
    failure: Option<Error>,
}

struct Member {
    connection: ConnectionId,
    application: Application,
    silence: Duration,
    answered_probe: u64,
    is_gone: bool,
}

impl Job {
    pub fn new(
        job: u64,
        ranks: Vec<(ConnectionId, Application)>,
        now: Duration,
        out: &mut Vec<Output>,
    ) -> Self {
        let roster: Arc<[Contact]> =
            ranks.iter().map(|(_, application)| application.contact.clone()).collect();
        let welcome = |(rank, (connection, application))| {
            out.push(Output::Send(
                connection,
                ToRank::Welcome { rank, job, roster: roster.clone() },
            ));
            Member {
                connection,
                application,
                silence: Duration::ZERO,
                answered_probe: 0,
                is_gone: false,
            }
        };
        let mut world = Progress::new(0..ranks.len());
        world.members.values_mut().for_each(|member| member.has_opened = true);
        Self {
            present: ranks.len(),
            members: ranks.into_iter().enumerate().map(welcome).collect(),
            groups: [(WORLD, world)].into(),
            suspicions: Vec::new(),
            inquiry: None,
            probes: 0,
            last_tick: now,
            last_warning: now,
            has_verdict: false,
            failure: None,
        }
    }

    /// How the job ended, once every rank is gone.
    pub fn outcome(&self) -> Option<Result<()>> {
        (self.present == 0).then(|| self.failure.clone().map_or(Ok(()), Err))
    }

    /// Who holds `rank`, while the job is sound and that rank is in it.
    pub fn holder(&self, rank: usize) -> Option<&Contact> {
        let member =
            self.members.get(rank).filter(|member| !member.is_gone && !self.has_verdict)?;
        Some(&member.application.contact)
    }

    pub fn handle(
        &mut self,
        rank: usize,
        message: ToCoordinator,
        now: Duration,
        out: &mut Vec<Output>,
    ) {
        if self.members[rank].is_gone {
            return;
        }
        self.members[rank].silence = Duration::ZERO;
        match message {
            ToCoordinator::Heartbeat { probe, reports } => {
                self.members[rank].answered_probe = probe;
                self.send(rank, ToRank::Heartbeat, out);
                for report in reports {
                    self.groups
                        .entry(report.group)
                        .and_modify(|group| group.record(rank, report, now));
                }
            }
            ToCoordinator::Open { group, members } => self.open(rank, group, &members, now, out),
            ToCoordinator::Symptom(symptom)
                if symptom.peer < self.members.len() && !self.has_verdict =>
            {
                self.probe([symptom.peer], out);
                self.suspicions.push((rank, symptom, self.probes));
            }
            ToCoordinator::Fail(cause) => self.fail(cause.into(), out),
            ToCoordinator::Leave { report, wait } => {
                let id = report.group;
                self.groups.entry(id).and_modify(|group| group.record(rank, report, now));
                self.depart(rank, id, wait, now, out);
            }
            ToCoordinator::Goodbye => self.dismiss(rank, now, out),
            // It may have given up just as the group formed.
            ToCoordinator::GiveUp | ToCoordinator::Join(_) | ToCoordinator::Symptom(_) => {}
        }
        if self.inquiry.is_some() || !self.suspicions.is_empty() {
            self.review(now, out);
        }
    }

    /// A rank has died or fallen silent. That is no failure if it had left all its groups.
    pub fn lose(&mut self, rank: usize, why: &str, now: Duration, out: &mut Vec<Output>) {
        let is_needed =
            |group: &Progress| group.members.get(&rank).is_some_and(|member| !member.has_left);
        if self.groups.values().any(is_needed) {
            let text = format!("{} was lost: {why}", self.name(rank));
            self.fail(Error::blaming(ErrorKind::RankLost, [rank], text), out);
        }
        if rank < self.members.len() {
            self.dismiss(rank, now, out);
        }
    }

    pub fn tick(&mut self, now: Duration, out: &mut Vec<Output>) {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.last_tick, now));
        for rank in 0..self.members.len() {
            let member = &mut self.members[rank];
            let timeout = member.application.liveness_timeout;
            // A long gap between ticks means that we were paused, not that the rank was silent.
            member.silence += elapsed.min(timeout / 4);
            if member.silence >= timeout && !member.is_gone {
                self.lose(
                    rank,
                    &format!("it was silent for {}", format_duration(timeout)),
                    now,
                    out,
                );
            }
        }
        self.review(now, out);
        if let Some((id, _)) = self.inquiry {
            self.probe_group(id, out);
        }
        self.groups
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.announce(id, out));
        self.check_waits(now, out);
    }

    fn open(
        &mut self,
        rank: usize,
        id: GroupId,
        members: &[usize],
        now: Duration,
        out: &mut Vec<Output>,
    ) {
        let known = || members.iter().copied().filter(|&member| member < self.members.len());
        let gone: Vec<usize> = known().filter(|&member| self.members[member].is_gone).collect();
        let group = self.groups.entry(id).or_insert_with(|| Progress::new(known()));
        group.members.entry(rank).and_modify(|member| member.has_opened = true);
        let departures: Arc<[_]> = group.announced().into();
        if !departures.is_empty() && !self.has_verdict {
            self.send(rank, ToRank::Left { group: id, departures }, out);
        }
        gone.into_iter().for_each(|member| self.depart(member, id, false, now, out));
    }

    fn dismiss(&mut self, rank: usize, now: Duration, out: &mut Vec<Output>) {
        if !std::mem::replace(&mut self.members[rank].is_gone, true) {
            self.present -= 1;
            out.push(Output::HangUp(self.members[rank].connection));
            for id in self.groups.keys().copied().collect::<Vec<_>>() {
                self.depart(rank, id, false, now, out);
            }
        }
    }

    fn depart(
        &mut self,
        rank: usize,
        id: GroupId,
        is_closing: bool,
        now: Duration,
        out: &mut Vec<Output>,
    ) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        // Other departures wait for the next tick, so that n of them do not cost n² messages.
        let is_urgent = group.depart(rank, is_closing);
        if group.is_empty() {
            self.review(now, out);
            self.close(id, out);
        } else if is_urgent {
            self.announce(id, out);
        }
    }

    fn announce(&mut self, id: GroupId, out: &mut Vec<Output>) {
        // After a verdict, ranks leave because of it, and must not be blamed for that.
        let Some(group) = self.groups.get_mut(&id).filter(|_| !self.has_verdict) else { return };
        let Some(departures) = group.take_unannounced() else { return };
        for (&rank, _) in self.groups[&id]
            .members
            .iter()
            .filter(|(_, member)| member.has_opened && !member.has_left)
        {
            self.send(rank, ToRank::Left { group: id, departures: departures.clone() }, out);
        }
    }

    fn close(&mut self, id: GroupId, out: &mut Vec<Output>) {
        // An inquiry elsewhere must reach the ranks before they are told that all is well.
        self.conclude_inquiry(out);
        self.note_overrun(out);
        let Some(group) = self.groups.remove(&id).filter(|_| !self.has_verdict) else { return };
        let error = self.overrun_error(&group);
        for (&rank, _) in group.members.iter().filter(|(_, member)| member.is_closing) {
            self.send(
                rank,
                ToRank::Closed { group: id, error: error.as_ref().map(Into::into) },
                out,
            );
        }
    }

    fn overrun_error(&self, group: &Progress) -> Option<Error> {
        group
            .overrun()
            .map(|departure| departure.error(&self.members[departure.rank].application.contact))
    }

    /// A departure fails only later calls, so it needs no verdict. But whoever started the job
    /// should hear that it came first.
    fn note_overrun(&mut self, out: &mut Vec<Output>) {
        if self.failure.is_none() {
            self.failure = self.groups.values().find_map(|group| self.overrun_error(group));
            out.extend(self.failure.clone().map(Output::Failed));
        }
    }

    /// Looks for a mismatch, and failing that, settles the symptoms whose suspect has answered.
    fn review(&mut self, now: Duration, out: &mut Vec<Output>) {
        if self.has_verdict {
            return;
        }
        if self.inquiry.is_none() {
            let differs = |group: &mut Progress| {
                std::mem::take(&mut group.has_new_calls) && mismatch::find(group).is_some()
            };
            if let Some(id) =
                self.groups.iter_mut().find_map(|(&id, group)| differs(group).then_some(id))
            {
                self.inquiry = Some((id, now));
                self.probe_group(id, out);
            }
        }
        if let Some((id, since)) = self.inquiry {
            let group = &self.groups[&id];
            let is_decided =
                mismatch::find(group).is_none_or(|number| mismatch::all_have_voted(group, number));
            if is_decided || now >= since + VOTE_TIMEOUT {
                self.conclude_inquiry(out);
            }
            return;
        }
        self.note_overrun(out);
        for (reporter, symptom, probe) in std::mem::take(&mut self.suspicions) {
            let Some(suspect) =
                self.groups.get(&symptom.group).and_then(|group| group.members.get(&symptom.peer))
            else {
                continue;
            };
            if suspect.has_left && symptom.call.is_none_or(|call| call >= suspect.report.finished) {
                // The news of its departure explains it.
            } else if suspect.has_left || self.members[symptom.peer].answered_probe >= probe {
                let (one, other) = (self.name(reporter), self.name(symptom.peer));
                let text = format!(
                    "the link between {one} and {other} was lost: {}",
                    printable(&symptom.reason)
                );
                return self.fail(
                    Error::blaming(ErrorKind::LinkLost, [reporter, symptom.peer], text),
                    out,
                );
            } else {
                self.suspicions.push((reporter, symptom, probe));
            }
        }
    }

    fn conclude_inquiry(&mut self, out: &mut Vec<Output>) {
        let group = self.inquiry.take().map(|(id, _)| &self.groups[&id]);
        if let Some(error) =
            group.and_then(|group| Some(mismatch::explain(group, mismatch::find(group)?)))
        {
            self.pronounce(error, out);
        }
    }

    /// Warns of ranks that keep others waiting, and fails the job at the call timeout.
    fn check_waits(&mut self, now: Duration, out: &mut Vec<Output>) {
        let may_warn = now >= self.last_warning + WARNING_PERIOD;
        let standings = self
            .groups
            .values()
            .flat_map(|group| group.members.iter().map(move |entry| (group, entry)));
        let overdue = standings
            .filter(|(_, (_, standing))| !standing.has_left && !self.has_verdict)
            .find_map(|(group, (&rank, standing))| {
                let timeout = self.members[rank].application.call_timeout;
                let patience = if may_warn { timeout.min(WARNING_PERIOD) } else { timeout };
                let waited =
                    |since| Some(now.saturating_sub(since)).filter(|&waited| waited >= patience);
                let in_call = || {
                    let waited = waited(standing.call_since).filter(|_| standing.is_in_call())?;
                    let (ranks, begun) = group.stragglers(standing.report.finished)?;
                    Some((
                        waited,
                        format!("call #{}", standing.report.finished),
                        ranks,
                        format!(", after {begun} calls"),
                    ))
                };
                let in_message = || {
                    let wait = standing
                        .report
                        .message_wait
                        .filter(|wait| wait.peer < self.members.len())?;
                    Some((
                        waited(standing.message_since)?,
                        format!("its {wait}"),
                        vec![wait.peer],
                        String::new(),
                    ))
                };
                let (waited, call, ranks, detail) = in_call().or_else(in_message)?;
                let whom = if let [one] = ranks[..] { self.name(one) } else { name_ranks(&ranks) };
                let text = format!(
                    "rank {rank} has waited {:.1} s in {call} for {whom}{detail}",
                    waited.as_secs_f64()
                );
                Some((waited >= timeout, Error::blaming(ErrorKind::Timeout, ranks, text)))
            });
        match overdue {
            Some((true, error)) => self.fail(error, out),
            Some((false, warning)) => {
                warn!("{warning}");
                self.last_warning = now;
            }
            None => {}
        }
    }

    /// Gives the verdict, unless a mismatch that is still being looked into came first.
    fn fail(&mut self, error: Error, out: &mut Vec<Output>) {
        self.conclude_inquiry(out);
        self.note_overrun(out);
        self.pronounce(error, out);
    }

    fn pronounce(&mut self, error: Error, out: &mut Vec<Output>) {
        if !std::mem::replace(&mut self.has_verdict, true) {
            info!("the group has failed: {error}");
            self.suspicions.clear();
            (0..self.members.len())
                .for_each(|rank| self.send(rank, ToRank::Failed((&error).into()), out));
            out.push(Output::Failed(self.failure.get_or_insert(error).clone()));
        }
    }

    fn probe_group(&mut self, id: GroupId, out: &mut Vec<Output>) {
        self.probe(self.groups[&id].members.keys().copied().collect::<Vec<_>>(), out);
    }

    fn probe(&mut self, ranks: impl IntoIterator<Item = usize>, out: &mut Vec<Output>) {
        self.probes += 1;
        ranks.into_iter().for_each(|rank| self.send(rank, ToRank::Probe(self.probes), out));
    }

    fn send(&self, rank: usize, message: ToRank, out: &mut Vec<Output>) {
        if !self.members[rank].is_gone {
            out.push(Output::Send(self.members[rank].connection, message));
        }
    }

    fn name(&self, rank: usize) -> String {
        format!("rank {rank} ({})", self.members[rank].application.contact)
    }
}
