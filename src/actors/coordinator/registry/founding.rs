//! What becomes of ranks that have been in no group yet.

use std::time::Duration;

use tracing::info;

use super::{ConnectionId, Event, Output, Registry};
use crate::config::MAX_WORLD_SIZE;
use crate::error::{Error, ErrorKind};
use crate::protocol::control::{Application, ToRank};

impl Registry {
    pub(super) fn arrive(&mut self, id: ConnectionId, new: Application) -> Result<(), String> {
        if self.joiners.len() == MAX_WORLD_SIZE {
            return Err(format!("{MAX_WORLD_SIZE} ranks are waiting already"));
        }
        if let Some(job) = self.current_job().filter(|job| job.is_under_way()) {
            new.agrees_with(job.founder())?;
            info!("a newcomer ({}) waits for admission", new.contact);
            let notice = "the group is running, so this rank waits for its members to admit it";
            self.outputs.push(Output::Send(id, ToRank::Warning(notice.to_owned())));
        }
        self.joiners.add(id, new);
        Ok(())
    }

    pub(super) fn review_joiners(&mut self, now: Duration) {
        // A whole new crew need not wait for what is left of a failed group.
        let is_relief = || {
            self.recoveries.is_empty()
                && self.joiners.len() >= self.joiners.world_size
                && self.current_job().is_some_and(|job| job.failure().is_some())
        };
        if self.joiners.len() == 0 || self.is_running() && !is_relief() {
            return;
        }
        for (id, why) in self.joiners.vet() {
            self.refuse_because(id, why);
        }
        if let Some(error) = self.joiners.hopeless_error() {
            self.give_up(error);
        } else if let Some(ranks) = self.joiners.take_complete() {
            self.start_job(ranks, None, now);
        }
    }

    pub(super) fn time_out(&mut self, id: ConnectionId) {
        if !self.is_running() {
            return self.give_up(self.joiners.timeout_error());
        }
        self.withdraw(id);
        let why = "the group is running, and did not admit this rank within the join timeout";
        self.refuse_because(id, why.to_owned());
    }

    /// We cannot take another connection, so a group that is forming never will.
    pub fn run_out_of_descriptors(&mut self, why: &str) {
        if !self.is_running() && self.joiners.len() > 0 {
            let text = format!("the coordinator cannot take another rank: {why}");
            self.give_up(Error::new(ErrorKind::Join, text));
        }
    }

    /// Refuses all who wait at once, so that all are told the same missing ranks.
    fn give_up(&mut self, error: Error) {
        for id in self.joiners.waiting().map(|(id, _)| id).collect::<Vec<_>>() {
            self.joiners.remove(id);
            self.refuse(id, &error);
        }
        let events = [Event::Failed(error.clone()), Event::Ended(Err(error))];
        self.outputs.extend(events.map(Output::Event));
    }
}
