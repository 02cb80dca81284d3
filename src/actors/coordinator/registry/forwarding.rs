//! Redirects ranks to a deputy's coordinator, which has taken over from the coordinator at this address.

use std::time::Duration;

use tracing::info;

use super::{Event, Job, Output, Registry};
use crate::config::MAX_TIMEOUT;
use crate::error::{Error, ErrorKind, Result, printable};
use crate::protocol::control::{Lineage, Move, ToRank};

pub(super) struct Forwarding {
    address: String,
    until: Duration,
}

impl Registry {
    pub(super) fn note_move(&mut self, moved: Move, now: Duration) {
        if moved.world_size.is_some_and(|size| size != self.terms.founding.world_size) {
            return;
        }
        if let Some(lineage) = moved.formed {
            if self.has_passed(lineage) {
                return;
            }
            self.advance(lineage, 0, 0);
            if moved.world_size.is_none() {
                self.yield_to(lineage, &moved.address);
            }
        }
        if self.is_running() {
            return;
        }
        let (address, until) = (moved.address, now + moved.lasts.min(MAX_TIMEOUT));
        if self.forwarding.as_ref().is_none_or(|known| known.address != address) {
            info!("the group's coordinator is now at {}", printable(&address));
        }
        for id in self.joiners.waiting().map(|(id, _)| id).collect::<Vec<_>>() {
            self.joiners.remove(id);
            self.answer(id, ToRank::Redirect(address.clone()));
        }
        self.forwarding = Some(Forwarding { address, until });
    }

    /// Restarted members may have started a second fleet here while they could not be told of the `other`
    /// fleet at `address`. We end their group, so that they join the other fleet as newcomers.
    fn yield_to(&mut self, other: Lineage, address: &str) {
        let is_rival = |job: &&mut Job| {
            !job.is_superseded && job.lineage.root != other.root && job.founder().is_of_fleet()
        };
        let Some(job) = self.jobs.values_mut().find(is_rival) else { return };
        let text = format!(
            "the fleet was already running at {}, so this group gives way",
            printable(address)
        );
        job.fail(Error::new(ErrorKind::CoordinatorLost, text));
        let Lineage { root, epoch } = job.lineage;
        self.advance(Lineage { root, epoch: epoch + 1 }, 0, 0);
    }

    pub(super) fn note_end(&mut self, address: &str, outcome: Result<()>) {
        if self.forwarding.take_if(|known| known.address == address).is_some() {
            self.outputs.push(Output::Event(Event::Ended(outcome)));
        }
    }

    pub(super) fn expire_forwarding(&mut self, now: Duration) {
        if let Some(known) = self.forwarding.as_ref().filter(|known| now >= known.until) {
            let address = known.address.clone();
            let text =
                format!("the coordinator that took over at {} was lost", printable(&address));
            self.note_end(&address, Err(Error::new(ErrorKind::CoordinatorLost, text)));
        }
    }

    pub(super) fn redirect(&self) -> Option<ToRank> {
        self.forwarding.as_ref().map(|known| ToRank::Redirect(known.address.clone()))
    }
}
