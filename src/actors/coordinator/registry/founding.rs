//! Handles ranks that have not been in a group yet: forms a group of them, holds them for admission to
//! the running group, or refuses them.

use std::time::Duration;

use tracing::info;

use super::{ConnectionId, Event, Output, Recovery, Registry};
use crate::config::MAX_WORLD_SIZE;
use crate::error::{Error, ErrorKind};
use crate::protocol::control::{Application, ToRank};

/// After we have run out of descriptors, how long we wait for each further rank to dial so that we can
/// refuse it.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(10);

/// Why a group could not form. We keep it in order to tell the group's ranks that are still dialling.
pub(super) struct Refusal {
    error: Error,
    untold: usize,
    until: Duration,
}

impl Registry {
    pub(super) fn arrive(
        &mut self,
        id: ConnectionId,
        new: Application,
        now: Duration,
    ) -> Result<(), String> {
        if let Some(Refusal { error, untold, until }) = &mut self.refusal {
            (*untold, *until) = (untold.saturating_sub(1), now + REFUSAL_TIMEOUT);
            return Err(error.to_string());
        }
        if self.joiners.len() == MAX_WORLD_SIZE {
            return Err(format!("{MAX_WORLD_SIZE} ranks are waiting already"));
        }
        if let Some(job) = self.current_job().filter(|job| job.is_under_way()) {
            new.agrees_with(job.founder())?;
            info!("a newcomer ({}) waits for admission", new.contact);
            let notice = "the group is running, so this rank waits for its members to admit it";
            let warning = Output::Send(id, ToRank::Warning(notice.to_owned()));
            // A fleet admits its newcomers at once.
            self.outputs.extend((!new.is_of_fleet()).then_some(warning));
        }
        // A member that applies again has given its earlier application up, and must not count twice.
        if let Some(earlier) = self.joiners.find_member(&new) {
            self.joiners.remove(earlier);
            self.outputs.push(Output::HangUp(earlier));
        }
        self.joiners.add(id, new);
        Ok(())
    }

    pub(super) fn review_joiners(&mut self, now: Duration) {
        if let Some(refusal) = self.refusal.take_if(|it| it.untold == 0 || now >= it.until) {
            self.outputs.push(Output::Event(Event::Ended(Err(refusal.error))));
        }
        // If enough new ranks for a whole group are here, they need not wait for a failed group to end.
        let is_relief = || {
            self.recoveries.is_empty()
                && self.joiners.len() >= self.joiners.world_size
                && self.current_job().is_some_and(|job| job.failure().is_some())
        };
        if self.joiners.len() == 0 || self.is_running() && !is_relief() {
            return;
        }
        for (id, why) in self.joiners.vet(now) {
            self.refuse_because(id, why);
        }
        if let Some(error) = self.joiners.hopeless_error() {
            self.give_up(error);
        } else if let Some(ranks) = self.joiners.take_complete(self.terms.founding.min_ranks, now) {
            self.start_job(ranks, None, now);
        }
    }

    pub(super) fn time_out(&mut self, id: ConnectionId) {
        if !self.is_running() {
            let error = self.joiners.timeout_error(self.terms.founding.min_ranks);
            if !self.joiners.are_fleet() {
                return self.give_up(error);
            }
            // The other members of a fleet go on waiting, each until its own timeout.
            self.withdraw(id);
            return self.refuse(id, &error);
        }
        self.withdraw(id);
        let why = "the group is running, and did not admit this rank within the join timeout";
        self.refuse_because(id, why.to_owned());
    }

    /// We cannot take another connection, so a group that is forming can never be completed.
    pub fn run_out_of_descriptors(&mut self, why: &str, now: Duration) {
        let text = format!("the coordinator cannot take another rank: {why}");
        // A recovery goes on without the ranks that cannot reach us.
        let survivors = self.recoveries.values().flat_map(Recovery::connections);
        self.outputs.extend(survivors.map(|id| Output::Send(id, ToRank::Warning(text.clone()))));
        if !self.is_running() && self.joiners.len() > 0 {
            let untold = self.joiners.world_size.saturating_sub(self.joiners.len());
            let error = Error::new(ErrorKind::Join, text);
            self.refuse_joiners(&error);
            self.refusal = Some(Refusal { error, untold, until: now + REFUSAL_TIMEOUT });
        }
    }

    /// Whether we keep running only to refuse the ranks that we had no file descriptors for.
    pub fn is_refusing(&self) -> bool {
        self.refusal.is_some()
    }

    fn give_up(&mut self, error: Error) {
        self.refuse_joiners(&error);
        self.outputs.push(Output::Event(Event::Ended(Err(error))));
    }

    /// Refuses all waiting ranks in one step, so that all are told the same missing ranks.
    fn refuse_joiners(&mut self, error: &Error) {
        for id in self.joiners.waiting().map(|(id, _)| id).collect::<Vec<_>>() {
            self.joiners.remove(id);
            self.refuse(id, error);
        }
        self.outputs.push(Output::Event(Event::Failed(error.clone())));
    }
}
