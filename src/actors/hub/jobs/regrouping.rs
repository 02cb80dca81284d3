//! Takes the requests of parties that recover, admit or wait for admission, and carries out what
//! [`succession`] decides for them.

use std::sync::Arc;
use std::time::Duration;

use super::ended::Ended;
use super::{Jobs, Stage};
use crate::actors::hub::job::Job;
use crate::actors::hub::party::{Application, Caller, Party, Standing, State, Waiter, answer};
use crate::actors::hub::succession;
use crate::call::OwnFault;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::grpc::membership::{Placement, Predecessor};

impl Jobs {
    /// Checks that a party may ask for a place in the next group, and takes it out of its earlier group.
    pub(super) fn apply(&mut self, caller: &Caller, predecessor: Predecessor) -> Result<Standing> {
        let (seat, parties) = (caller.rank, &predecessor.parties);
        let earlier_rank = parties.iter().position(|&party| party as usize == seat);
        let are_known = parties.iter().all(|&party| (party as usize) < self.rules.world_size);
        let Some(earlier_rank) = earlier_rank.filter(|_| are_known) else {
            return Err(Error::new(
                ErrorKind::Join,
                "the party's earlier group is not of this hub",
            ));
        };
        let earlier = Caller { token: Some(predecessor.token), ..caller.clone() };
        let live = self.find(&earlier);
        let ended = self.ended.iter().find(|job| job.knows(&earlier)).map(|job| job.number);
        let is_remembered = live.is_some() || ended.is_some();
        match live {
            Some(stage) if !self.job(stage).can_regroup() => {
                let text = "a job that has stock XGBoost workers cannot change its members";
                return Err(Error::new(ErrorKind::Unsupported, text));
            }
            // The other parties may still need the reply to the call in which they agreed to admit.
            Some(stage) if predecessor.is_admission => self.party(stage, seat).dismiss(Ok(())),
            Some(stage) => {
                let fault = OwnFault::aborted("it called recover");
                self.end(stage, Err(fault.blame(earlier_rank, None)));
            }
            None if is_remembered && ended == self.latest => {}
            None if !is_remembered && !self.has_run_a_job => {}
            None => return Err(dropped()),
        }
        self.drop_earlier_applicants(&predecessor)?;
        let is_survivor = |party: &Party| party.caller.is(&earlier) && self.is_present(party);
        let was_given_up = live.is_none() && !self.survivors.iter().any(is_survivor);
        let patience = Duration::from_millis(predecessor.recovery_timeout_ms);
        let deadline = self.now + patience.min(self.rules.call_timeout);
        Ok(Standing::Applicant(Application {
            predecessor,
            earlier_rank,
            deadline,
            was_given_up,
            is_remembered,
        }))
    }

    /// Makes way for an applicant from `group`, or fails if there are applicants from a later group. Only a
    /// restarted hub hears from parties of different groups.
    fn drop_earlier_applicants(&mut self, group: &Predecessor) -> Result<()> {
        for seat in self.live[Stage::Forming as usize].iter_mut().flat_map(|job| &mut job.seats) {
            let Some(Application { predecessor: theirs, .. }) =
                seat.as_ref().and_then(Party::application)
            else {
                continue;
            };
            // With the same token, this is the first attempt of a party that asks again.
            if theirs.epoch < group.epoch || theirs.token == group.token {
                seat.take().iter_mut().for_each(|party| party.dismiss(Err(dropped())));
            } else if (theirs.epoch, &theirs.parties) != (group.epoch, &group.parties) {
                return Err(dropped());
            }
        }
        Ok(())
    }

    /// Tells the party which group it belongs to, as soon as that has been decided.
    pub fn place(&mut self, caller: &Caller, waiter: Waiter<Arc<Placement>>) {
        // The party's new group may have failed already, and the party must be in it to recover from that.
        let survivor = self.survivors.iter().find(|party| party.caller.is(caller));
        if let Some(Party { standing: Standing::Placed(placement), .. }) = survivor {
            return answer([waiter], Ok(placement.clone()));
        }
        let Some(stage) = self.find(caller) else {
            let ended = self.ended.iter().find(|job| job.knows(caller));
            return answer([waiter], Err(ended.map_or_else(dropped, Ended::refusal)));
        };
        let party = self.party(stage, caller.rank);
        match &party.standing {
            Standing::Placed(placement) => answer([waiter], Ok(placement.clone())),
            _ => party.state = State::Placing(waiter),
        }
    }

    pub fn newcomers(&self) -> usize {
        self.live[Stage::Forming as usize].iter().flat_map(succession::newcomers).count()
    }

    pub(super) fn place_waiting_parties(&mut self) {
        let [running, Some(forming)] = &self.live else { return };
        let running = running.iter().filter(|job| job.can_regroup()).flat_map(Job::parties);
        let has_incumbents = running.chain(&self.survivors).any(|party| {
            self.is_present(party) && !party.is_done() && forming.seats[party.caller.rank].is_none()
        });
        let now = self.now;
        if let Some(members) = succession::decide(self.job(Stage::Forming), has_incumbents, now) {
            self.start_successor(members);
        }
        // A founder expects a job of all the parties. That job cannot start while a smaller group runs.
        if let [Some(running), Some(forming)] = &mut self.live
            && running.parties().any(|it| !it.is_done())
        {
            let left_out = forming.seats.iter_mut().zip(&running.seats).filter(|it| it.1.is_none());
            for mut founder in left_out.filter_map(|(seat, _)| seat.take_if(|it| it.is_placed())) {
                founder.dismiss(Err(runs_without(founder.rank)));
            }
        }
    }

    fn start_successor(&mut self, members: Vec<Party>) {
        // The forming job has a number already, under which its parties' arrival was logged.
        let (next, rules) = (self.next_number(), self.rules);
        let mut job =
            Job::new(std::mem::replace(&mut self.job(Stage::Forming).number, next), rules);
        let seats: Vec<usize> = members.iter().map(|party| party.caller.rank).collect();
        tracing::info!("job {} takes over, and its ranks are the parties {seats:?}", job.number);
        job.size = members.len();
        seats.into_iter().zip(members).for_each(|(seat, party)| job.seats[seat] = Some(party));
        self.run(job);
    }

    pub(super) fn is_present(&self, party: &Party) -> bool {
        party.is_present(self.rules.liveness_timeout, self.now)
    }
}

/// The error for a founder that has come too late. A program takes it as it takes any other drop.
pub(crate) fn runs_without(rank: usize) -> Error {
    let text = format!("a job is running without rank {rank}, which must join again to enter it");
    Error::blaming(ErrorKind::RankLost, [rank], text)
}

fn dropped() -> Error {
    let text = "the other parties have gone on without this party, which may join again";
    Error::new(ErrorKind::Join, text)
}
