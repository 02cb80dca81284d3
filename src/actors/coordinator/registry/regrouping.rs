//! Forms a new group from the survivors of an earlier group, and from the newcomers that they admit.
//!
//! The new group is a separate job with new links, so no frame of the old group can reach it. The groups
//! that follow each other form a *lineage*, in which each group has a higher epoch than the last. A rank
//! that comes with an older epoch has missed a recovery, and is told that it was dropped.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{ConnectionId, Event, Job, Latest, Output, Recovery, Registry};
use crate::actors::coordinator::forming::attendance::Knowledge;
use crate::actors::coordinator::job::Presence;
use crate::actors::coordinator::output::PROMPT_SIZE;
use crate::config::MAX_WORLD_SIZE;
use crate::error::{Error, ErrorKind, name_ranks};
use crate::protocol::control::{Application, Lineage, Past, ToRank, takeover_delay};
use crate::succession::{Election, Role, Step};

pub(super) const DROPPED: &str =
    "this rank was dropped, as its group has gone on or ended without it";

impl Registry {
    pub(super) fn rejoin(
        &mut self,
        id: ConnectionId,
        application: Application,
        past: Past,
        now: Duration,
    ) -> Result<(), String> {
        // Restarted members may have started the fleet afresh here while this member was away.
        let is_other = |job: &Job| job.lineage.root != past.lineage.root;
        if application.is_of_fleet() && self.current_job().is_some_and(is_other) {
            return Err(DROPPED.to_owned());
        }
        self.advance(past.lineage, past.job, past.size);
        let (root, rank) = (past.lineage.root, past.origin.rank);
        if past.job != self.latest[&root].job {
            return Err(DROPPED.to_owned());
        }
        if !past.admits {
            self.jobs.entry(past.job).and_modify(|job| job.note_recovery(rank, now));
        }
        let knowledge = self.knowledge(past.job);
        let is_watched = knowledge.presence(rank) == Presence::Present;
        let has_come_back = knowledge.is_out_of_reach(rank);
        let deadline = now + application.recovery_timeout;
        let recovery = self.recoveries.entry(root).or_insert_with(|| Recovery::new(past, deadline));
        if has_come_back {
            recovery.healing_until = now + application.liveness_timeout;
        }
        self.outputs
            .extend(recovery.add(rank, id, application, is_watched, now).map(Output::HangUp));
        Ok(())
    }

    /// Whether we know of a later group of this lineage.
    pub(super) fn has_passed(&self, Lineage { root, epoch }: Lineage) -> bool {
        self.latest.get(&root).is_some_and(|latest| latest.epoch > epoch)
    }

    /// Makes `job` the latest of its lineage, unless we know of a job that is as recent. Another
    /// coordinator may have formed it. Applicants from earlier groups are told that they were dropped.
    pub(super) fn advance(&mut self, Lineage { root, epoch }: Lineage, job: u64, size: usize) {
        if self.latest.get(&root).is_some_and(|latest| latest.epoch >= epoch) {
            return;
        }
        let election = Election::new(self.terms.id, Role::Replacement, size);
        self.latest.insert(root, Latest { epoch, job, election });
        let earlier = self.jobs.values_mut().filter(|it| it.lineage.root == root);
        earlier.for_each(|it| it.is_superseded |= it.lineage.epoch < epoch);
        for (id, _) in self.recoveries.remove(&root).map_or(Vec::new(), Recovery::into_ranks) {
            self.refuse_because(id, DROPPED.to_owned());
        }
    }

    fn knowledge(&self, job: u64) -> Knowledge<'_> {
        match self.jobs.get(&job) {
            Some(job) => Knowledge::Incumbent(job),
            None if self.terms.predecessor.as_ref().is_some_and(|it| it.job == job) => {
                Knowledge::Deputy(&self.absentees)
            }
            None => Knowledge::Restarted,
        }
    }

    pub(super) fn review_recoveries(&mut self, now: Duration) {
        let has_ticked = std::mem::take(&mut self.has_ticked);
        for (root, recovery) in std::mem::take(&mut self.recoveries) {
            let is_due = has_ticked || recovery.past.size <= PROMPT_SIZE;
            let unfinished =
                if is_due { self.review_recovery(recovery, now) } else { Some(recovery) };
            self.recoveries.extend(unfinished.map(|recovery| (root, recovery)));
        }
    }

    /// Returns the recovery if it must go on waiting.
    fn review_recovery(&mut self, mut recovery: Recovery, now: Duration) -> Option<Recovery> {
        let (root, parent) = (recovery.past.lineage.root, recovery.past.job);
        let is_late = now >= recovery.deadline;
        let lost = recovery.take_lost(|rank| self.knowledge(parent).presence(rank), now);
        // An applicant that is alive after all will apply again.
        self.outputs.extend(lost.into_iter().map(Output::HangUp));
        let limit = takeover_delay(recovery.applications().next()?.liveness_timeout);
        if let Some(predecessor) = self.terms.predecessor.as_ref().filter(|it| it.job == parent) {
            let probes =
                self.absentees.probe(predecessor, |rank| recovery.contains(rank), limit, now);
            self.outputs.extend(probes);
        }
        if !is_late && !self.knowledge(parent).is_complete(&recovery, now) {
            return Some(recovery);
        }
        let knowledge = self.knowledge(parent);
        if !self.latest[&root].election.is_quorum(&recovery.voters()) {
            if !is_late && !knowledge.is_hopeless(&recovery) {
                return Some(recovery);
            }
            let error = minority(&recovery);
            return self.disband(recovery, error);
        }
        if matches!(knowledge, Knowledge::Deputy(_))
            && !std::mem::replace(&mut self.has_announced, true)
        {
            self.outputs.push(Output::Announce(None));
        }

        let minima = recovery.applications().map(|application| application.min_ranks);
        let minimum = minima.chain([self.terms.founding.min_ranks]).flatten().max().unwrap_or(1);
        let (member, cut_off) = (recovery.applications().next()?.clone(), recovery.cut_off());
        let survivors = recovery.applications().len() - cut_off.len();
        let fitting =
            self.joiners.waiting().filter(|(_, new)| new.agrees_with(&member).is_ok()).count();
        if survivors + fitting < minimum {
            // Drop the cut-off ranks first, since they may have to come back as the newcomers that the
            // rest wait for.
            self.drop_cut_off(&mut recovery, cut_off);
            if !is_late {
                return Some(recovery);
            }
            let error = too_few(&recovery, minimum);
            return self.disband(recovery, error);
        }
        let admits = recovery.applications().flat_map(|a| &a.past).any(|past| past.admits);
        let wanted = if admits { MAX_WORLD_SIZE } else { minimum }.saturating_sub(survivors);
        let election = &mut self.latest.get_mut(&root)?.election;
        let epoch = match election.poll(&recovery.voters(), &cut_off, wanted.min(fitting)) {
            Step::Wait => return Some(recovery),
            Step::Propose(proposal) => {
                let ask = |id| Output::Send(id, ToRank::Propose(proposal.clone()));
                self.outputs.extend(recovery.connections().map(ask));
                return Some(recovery);
            }
            Step::Form(proposal) => proposal.epoch,
        };

        self.drop_cut_off(&mut recovery, cut_off);
        self.jobs.entry(parent).and_modify(|job| job.is_superseded = true);
        let ranks =
            recovery.into_ranks().into_iter().chain(self.joiners.take(wanted, &member)).collect();
        // A rank that came during the failure has not been checked, and would be offered for ever.
        for (id, why) in self.joiners.take_unfitting(&member) {
            self.refuse_because(id, why);
        }
        self.start_job(ranks, Some(Lineage { root, epoch }), now);
        None
    }

    fn drop_cut_off(&mut self, recovery: &mut Recovery, ranks: BTreeSet<usize>) {
        for id in ranks.into_iter().filter_map(|rank| recovery.take(rank)) {
            let why = "this rank was dropped, as its link to another rank stays lost";
            self.refuse_because(id, why.to_owned());
        }
    }

    fn disband(&mut self, recovery: Recovery, error: Error) -> Option<Recovery> {
        recovery.connections().for_each(|id| self.refuse(id, &error));
        self.outputs.push(Output::Event(Event::Failed(error.clone())));
        if !self.jobs.contains_key(&recovery.past.job) {
            self.outputs.push(Output::Event(Event::Ended(Err(error))));
        }
        None
    }
}

fn minority(recovery: &Recovery) -> Error {
    let (count, missing) = (recovery.applications().len(), Vec::from_iter(recovery.missing()));
    let text = format!(
        "only {count} of the group's {} ranks came to recover, and a minority must not go on, as the \
         rest may have; missing: {}",
        recovery.past.size,
        name_ranks(&missing)
    );
    Error::blaming(ErrorKind::Join, missing, text)
}

fn too_few(recovery: &Recovery, minimum: usize) -> Error {
    let (survivors, missing) = (recovery.applications().len(), Vec::from_iter(recovery.missing()));
    let mut text = format!("the group needs {minimum} ranks, but has only {survivors}");
    if !missing.is_empty() {
        text += &format!("; missing: {}", name_ranks(&missing));
    }
    Error::blaming(ErrorKind::Join, missing, text)
}
