//! Finds the seat of a party that sends a request, or gives it one.

use super::ended::unknown;
use super::{Jobs, STAGES, Stage};
use crate::actors::hub::job::{Job, duplicate, wrong_sequence};
use crate::actors::hub::party::{Caller, Party, Standing, Timeouts};
use crate::error::{Error, ErrorKind, Result};

impl Jobs {
    /// Finds the caller's seat, or gives it a seat. An error refuses only this caller, and fails no job.
    /// A new party is a founder unless `standing` says otherwise.
    pub(super) fn seat(
        &mut self,
        caller: Caller,
        sequence: u64,
        standing: Option<Standing>,
    ) -> Result<Stage> {
        self.stopped.clone().map_or(Ok(()), Err)?;
        let (rank, now) = (caller.rank, self.now);
        let starts_over = caller.token.is_none() && sequence == 0;
        let stage = match self.find(&caller) {
            Some(Stage::Running) if starts_over && !self.is_held(Stage::Running, rank) => {
                self.party(Stage::Running, rank).dismiss(Ok(()));
                return self.admit(caller, None);
            }
            Some(Stage::Running) if starts_over => return Err(duplicate(rank)),
            Some(Stage::Forming) if starts_over && !self.is_held(Stage::Forming, rank) => {
                return self.admit(caller, None);
            }
            Some(stage) => stage,
            None if starts_over => return self.admit(caller, None),
            None => match self.ended.iter().find(|job| job.knows(&caller)) {
                Some(job) => return Err(job.refusal()),
                None if sequence == 0 => return self.admit(caller, standing),
                None if caller.token.is_some() => return Err(unknown()),
                None => self.reconnect(rank, sequence)?,
            },
        };
        let party = self.party(stage, rank);
        // A slow link may deliver a request long after its sender has repeated it and moved on.
        if caller.token.is_some() && caller.connection.number < party.caller.connection.number {
            return Err(Error::new(ErrorKind::Join, "the party has a newer connection"));
        }
        party.hear(caller, now);
        let is_at_work = !party.is_done();
        // The rank's holder is still at work, so a party that waits with that rank in the forming job is
        // a duplicate.
        if let (Stage::Running, true, [_, Some(forming)]) = (stage, is_at_work, &mut self.live)
            && let Some(mut twin) = forming.seats[rank].take()
        {
            twin.dismiss(Err(duplicate(rank)));
        }
        Ok(stage)
    }

    /// Places a stock worker that turns up on a new connection in the middle of a job.
    fn reconnect(&self, rank: usize, sequence: u64) -> Result<Stage> {
        let is_at = |open: u64| sequence == open || sequence.checked_add(1) == Some(open);
        match (&self.live[Stage::Running as usize], self.ended.front()) {
            (Some(job), _) if is_at(job.sequence) => {
                let has_token = |party: &Party| party.caller.token.is_some();
                let is_taken = self.is_held(Stage::Running, rank)
                    || job.seats[rank].as_ref().is_none_or(has_token);
                if is_taken { Err(duplicate(rank)) } else { Ok(Stage::Running) }
            }
            (_, Some(job)) if is_at(job.sequence) && job.result.is_err() => Err(job.refusal()),
            (job, _) => Err(wrong_sequence(rank, sequence, job.as_ref().map_or(0, |j| j.sequence))),
        }
    }

    /// Gives a new party its seat in the forming job.
    fn admit(&mut self, caller: Caller, standing: Option<Standing>) -> Result<Stage> {
        let (rank, rules, now) = (caller.rank, self.rules, self.now);
        if STAGES.into_iter().any(|stage| self.is_held(stage, rank)) {
            return Err(duplicate(rank));
        }
        // An applicant has only just left its earlier group, and nothing may be decided without it.
        if !matches!(standing, Some(Standing::Applicant(_))) {
            // Clears away a forming job whose parties have all died since the last tick.
            self.advance();
            if self.live[Stage::Forming as usize].is_none() {
                self.tell_latecomer(&caller)?;
            }
        }
        let number = self.next_number();
        let job = self.live[Stage::Forming as usize].get_or_insert_with(|| Job::new(number, rules));
        let timeouts = Timeouts { join: rules.call_timeout, call: rules.call_timeout };
        let peer = caller.connection.peer.clone();
        let mut party = Party::new(caller, timeouts, now);
        party.standing = standing.unwrap_or(party.standing);
        if let Some(mut replaced) = job.seats[rank].replace(party) {
            replaced.dismiss(Err(duplicate(rank)));
        }
        let (number, here, size) = (job.number, job.parties().count(), rules.world_size);
        tracing::info!("job {number}: rank {rank} arrived from {peer} ({here} of {size})");
        Ok(Stage::Forming)
    }

    /// A job may fail before all its parties have arrived. A party that arrives just afterwards is told
    /// why, or it would wait for ranks that have given up.
    fn tell_latecomer(&mut self, caller: &Caller) -> Result<()> {
        let Some(job) = self.ended.front_mut() else { return Ok(()) };
        match &job.result {
            Err(error)
                if job.callers[caller.rank].is_none()
                    && job.was_forming
                    && self.now - job.at <= self.rules.liveness_timeout
                    && !matches!(error.kind(), ErrorKind::Join | ErrorKind::RankLost) =>
            {
                job.callers[caller.rank] = Some(caller.clone());
                Err(error.clone())
            }
            _ => Ok(()),
        }
    }

    fn is_held(&self, stage: Stage, rank: usize) -> bool {
        let holds = |party: &Party| party.holds_its_rank(self.rules.liveness_timeout, self.now);
        self.seated(stage, rank).is_some_and(holds)
    }
}
