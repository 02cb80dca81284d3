//! Brings all ranks of a new group to the state of the furthest rank.

use std::fmt::Display;

use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::checkpoints::Checkpoints;
use super::sampler::Sampler;
use super::state::{Snapshot, State};
use super::stop::Stop;
use crate::call::OwnFault;
use crate::communicator::blocking::Communicator;
use crate::error::{Error, ErrorKind, Result, name_ranks, printable};
use crate::vote::Vote;

/// One rank's copy of the training.
pub(super) struct Replica<'a, S> {
    pub state: &'a mut S,
    pub sampler: Sampler,
    /// Whether `after_step` has still to finish for the latest step.
    pub is_pending: bool,
    /// Whether `after_step` has ended the training.
    pub is_stopped: bool,
    /// The number of the group in which the state last changed, or `None` if the state is still the
    /// program's own. The step alone does not identify a state: a rank may finish a step and be dropped,
    /// and the other ranks then make that step again, with other rounding.
    pub changed_in: Option<u64>,
    /// The step from which the first group meant to start. A later group must not start from an earlier
    /// step, which would happen if the only rank with the checkpoint were lost.
    pub first_step: u64,
}

/// What a rank offers to a new group. Ranks whose offers are equal, and were changed in some group, have the
/// same state.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Offer {
    step: u64,
    is_pending: bool,
    is_stopped: bool,
    changed_in: Option<u64>,
    is_checkpoint: bool,
}

impl<S: State> Replica<'_, S> {
    /// Returns a number for this group that no other group has. The ranks must agree on `settings`.
    ///
    /// After a failure, the replica is either as it was or as the furthest rank's was.
    pub fn catch_up(
        &mut self,
        comm: &Communicator,
        settings: &str,
        checkpoints: Option<&Checkpoints>,
    ) -> Result<u64, Stop<S::Error>> {
        let fail = |fault| comm.0.backend.fail(fault);
        self.sampler.widen(comm.world_size());
        let saved = checkpoints.filter(|_| self.changed_in.is_none()).map(Checkpoints::newest);
        let saved = saved.transpose().map(Option::flatten);
        let own = self.offer(*saved.as_ref().unwrap_or(&None));
        let (settings, offers): (Vec<String>, Vec<Offer>) =
            comm.all_gather_value((settings.to_owned(), own))?.into_iter().unzip();
        // A newcomer's checkpoint may be left from another job, so it never replaces a live state.
        let progress = |it: &Offer| (it.changed_in.is_some(), it.step, !it.is_pending);
        let root = (0..offers.len()).rev().max_by_key(|&rank| progress(&offers[rank])).unwrap_or(0);
        let (best, is_root) = (offers[root], comm.rank() == root);
        if best.changed_in.is_some() {
            let fitness = saved.and_then(|_| check_fit(&settings[comm.rank()], &settings[root]));
            fitness.map_err(|fault| withdraw(comm, fault))?;
        } else {
            saved.map_err(fail)?;
            check_agreement(settings)?;
            self.set_out_from(best.step).map_err(fail)?;
        }
        let lacks = |rank: usize| match best.changed_in {
            Some(_) => offers[rank] != best,
            None => rank != root,
        };
        let lacking = Vec::from_iter((0..offers.len()).filter(|&rank| lacks(rank)));

        let (mut sampler, mut snapshot) = (self.sampler.clone(), None);
        if let Some(checkpoints) = checkpoints.filter(|_| is_root && best.is_checkpoint) {
            snapshot = Some(self.resume(checkpoints, best.step, &mut sampler).map_err(fail)?);
        } else if is_root && !lacking.is_empty() {
            info!("sending the state of step {} to {}", best.step, name_ranks(&lacking));
            snapshot = Some(self.snapshot(comm)?);
        }
        let (sampler, group) = comm.broadcast_value(Some((sampler, group_number(comm))), root)?;
        if !lacking.is_empty()
            && let Some(snapshot) = Snapshot::broadcast(comm, snapshot, root, lacks(comm.rank()))?
        {
            snapshot.load_into(self.state).map_err(|error| Stop::aborting(comm, error))?;
        }
        (self.sampler, self.is_pending, self.is_stopped) =
            (sampler, best.is_pending, best.is_stopped);
        self.changed_in = best.changed_in.or(Some(group));
        self.sampler.widen(comm.world_size());
        Ok(group)
    }

    /// Loads a checkpoint into the state and into `sampler`. A fault fails the whole group, since the other
    /// ranks would otherwise go on without this rank, and perhaps from the beginning.
    fn resume(
        &mut self,
        checkpoints: &Checkpoints,
        step: u64,
        sampler: &mut Sampler,
    ) -> Result<Snapshot, OwnFault> {
        let ((saved, snapshot), path) = (checkpoints.read(step)?, checkpoints.path(step));
        let unfit = |error: &dyn Display| {
            let reason = format!("it cannot resume from {}: {error:#}", path.display());
            OwnFault { kind: ErrorKind::Mismatch, reason }
        };
        sampler.resume(&saved).map_err(|error| unfit(&error))?;
        snapshot.load_into(self.state).map_err(|error| unfit(&error))?;
        warn!("resuming from the checkpoint {}", path.display());
        Ok(snapshot)
    }

    pub fn snapshot(&self, comm: &Communicator) -> Result<Snapshot, Stop<S::Error>> {
        let mut snapshot = Snapshot::default();
        self.state.save(&mut snapshot).map_err(|error| Stop::aborting(comm, error))?;
        Ok(snapshot)
    }

    /// Notes the first step of a job that has not trained yet. It fails if an earlier group had a later step.
    fn set_out_from(&mut self, step: u64) -> Result<(), OwnFault> {
        let earlier = std::mem::replace(&mut self.first_step, step);
        if step < earlier {
            return Err(OwnFault::invalid(format!(
                "the rank with the checkpoint of step {earlier} was lost before the others had its \
                 state, so start the job again"
            )));
        }
        Ok(())
    }

    /// A rank offers the checkpoint of step `saved`, if that is further than its own state.
    fn offer(&self, saved: Option<u64>) -> Offer {
        let (step, Self { is_pending, is_stopped, changed_in, .. }) = (self.sampler.step(), self);
        let saved = saved.filter(|&saved| saved > step);
        Offer {
            step: saved.unwrap_or(step),
            is_pending: *is_pending,
            is_stopped: *is_stopped,
            changed_in: *changed_in,
            is_checkpoint: saved.is_some(),
        }
    }
}

fn check_fit(ours: &str, theirs: &str) -> Result<(), OwnFault> {
    if ours != theirs {
        let reason = printable(&format!("it would run {ours}, but the job runs {theirs}"));
        return Err(OwnFault { kind: ErrorKind::Mismatch, reason });
    }
    Ok(())
}

/// Fails a newcomer alone. The other ranks recover from an abort, so it cannot end a job that is under way.
fn withdraw(comm: &Communicator, OwnFault { kind, reason }: OwnFault) -> Error {
    comm.abort(&reason);
    let text = format!("rank {} cannot take part in the training: {reason}", comm.rank());
    Error::blaming(kind, [comm.rank()], text)
}

fn check_agreement(settings: Vec<String>) -> Result<()> {
    let vote = Vote::count(settings.into_iter().enumerate());
    let [(first, first_ranks), (second, second_ranks), ..] = &vote.0[..] else { return Ok(()) };
    let [first_ranks, second_ranks] = [first_ranks, second_ranks].map(|ranks| name_ranks(ranks));
    let text = format!("the training is {first} on {first_ranks}, but {second} on {second_ranks}");
    Err(Error::blaming(ErrorKind::Mismatch, vote.culprits(), printable(&text)))
}

/// The coordinator's number for the group follows from a simulation's seed. A federated group has no
/// coordinator, and is never simulated.
fn group_number(comm: &Communicator) -> u64 {
    let random = || getrandom::u64().expect("the system has random numbers");
    comm.0.backend.place().welcome.as_ref().map_or_else(random, |welcome| welcome.job)
}
