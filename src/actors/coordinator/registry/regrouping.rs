//! Makes one new group of an earlier one's survivors, and of the newcomers that they admit.
//!
//! The new group is a job of its own, with new links, so no frame of the old can reach it. A lineage
//! only moves forward: a rank of an earlier epoch than the latest has been dropped.

use std::time::Duration;

use super::{ConnectionId, Event, Output, Recovery, Registry};
use crate::config::MAX_WORLD_SIZE;
use crate::error::{Error, ErrorKind, name_ranks};
use crate::protocol::control::{Application, Past};

const DROPPED: &str = "this rank was dropped, as its group has gone on or ended without it";

impl Registry {
    pub(super) fn rejoin(
        &mut self,
        id: ConnectionId,
        application: Application,
        past: Past,
        now: Duration,
    ) -> Result<(), String> {
        let root = past.lineage.root;
        let latest = self.latest.entry(root).or_insert((past.lineage.epoch, past.job));
        if past.lineage.epoch > latest.0 {
            // Those who came first were dropped before our time.
            *latest = (past.lineage.epoch, past.job);
            for (id, _) in self.recoveries.remove(&root).map_or(Vec::new(), Recovery::into_ranks) {
                self.refuse_because(id, DROPPED.to_owned());
            }
        } else if past.job != latest.1 {
            return Err(DROPPED.to_owned());
        }
        let (rank, job) = (past.origin.rank, self.jobs.get(&past.job));
        let deadline = now + application.recovery_timeout;
        let recovery = self.recoveries.entry(root).or_insert_with(|| Recovery::new(past, deadline));
        self.outputs.extend(recovery.add(rank, id, application, job).map(Output::HangUp));
        Ok(())
    }

    pub(super) fn review_recoveries(&mut self, now: Duration) {
        for (root, recovery) in std::mem::take(&mut self.recoveries) {
            if let Some(recovery) = self.review_recovery(recovery, now) {
                self.recoveries.insert(root, recovery);
            }
        }
    }

    /// Returns the recovery if it must go on waiting.
    fn review_recovery(&mut self, mut recovery: Recovery, now: Duration) -> Option<Recovery> {
        let (job, is_late) = (self.jobs.get(&recovery.past.job), now >= recovery.deadline);
        // One that is alive after all will apply again.
        self.outputs.extend(recovery.take_lost(job).into_iter().map(Output::HangUp));
        if recovery.applications().len() > 0 && !is_late && !recovery.is_complete(job, &self.gone) {
            return Some(recovery);
        }
        for id in recovery.take_cut_off() {
            let why = "this rank was dropped, as its link to another rank stays lost";
            self.refuse_because(id, why.to_owned());
        }

        let member = recovery.applications().next()?;
        let survivors = recovery.applications().len();
        let minima = recovery.applications().map(|application| application.min_ranks);
        let minimum = minima.chain([self.terms.min_ranks]).flatten().max().unwrap_or(1);
        let fitting = self.joiners.waiting().filter(|(_, new)| new.agrees_with(member).is_ok());
        if survivors + fitting.count() < minimum {
            if is_late {
                self.disband(recovery, minimum);
                return None;
            }
            return Some(recovery);
        }
        let admits = recovery.applications().flat_map(|a| &a.past).any(|past| past.admits);
        let wanted = if admits { MAX_WORLD_SIZE } else { minimum }.saturating_sub(survivors);
        let newcomers = self.joiners.take(wanted, member);

        let Past { lineage, job: parent, .. } = recovery.past;
        self.jobs.entry(parent).and_modify(|job| job.is_superseded = true);
        let ranks = recovery.into_ranks().into_iter().chain(newcomers).collect();
        let job = self.start_job(ranks, Some(lineage), now);
        self.latest.insert(lineage.root, (lineage.next().epoch, job));
        None
    }

    fn disband(&mut self, recovery: Recovery, minimum: usize) {
        let (survivors, missing) =
            (recovery.applications().len(), Vec::from_iter(recovery.missing()));
        let mut text = format!("the group needs {minimum} ranks, but has only {survivors}");
        if !missing.is_empty() {
            text += &format!("; missing: {}", name_ranks(&missing));
        }
        let error = Error::blaming(ErrorKind::Join, missing, text);
        let Past { lineage, job, .. } = recovery.past;
        self.latest.insert(lineage.root, (lineage.next().epoch, !job));
        recovery.into_ranks().into_iter().for_each(|(id, _)| self.refuse(id, &error));
        self.outputs.push(Output::Event(Event::Failed(error.clone())));
        if !self.jobs.contains_key(&job) {
            self.outputs.push(Output::Event(Event::Ended(Err(error))));
        }
    }
}
