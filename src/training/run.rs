//! The training loop.

use std::cell::Cell;
use std::future::poll_fn;
use std::path::PathBuf;

use tracing::warn;

use super::backward::Backward;
use super::catch_up::Replica;
use super::checkpoints::Checkpoints;
use super::drift;
use super::gradients::Gradients;
use super::sampler::{MicroBatch, Sampler};
use super::setbacks::Setbacks;
use super::state::State;
use super::stop::Stop;
use crate::call::Occasion;
use crate::communicator::blocking::Communicator;
use crate::communicator::rank::JoinParams;
use crate::communicator::regrouping::{Change, Regrouping};
use crate::error::{Error, ErrorKind, Result, printable};
use crate::runtime::block_on;

/// Trains a model on all ranks of a group, and goes on when ranks are lost or added.
///
/// Every rank starts from rank 0's state. After a failure or an admission, all ranks take the state of the
/// furthest rank, and a step is applied whole or not at all. So failures change the result only by
/// rounding. Every rank must be able to read every sample.
///
/// ```
/// use allhands::training::{Limit, Sampler, Snapshot, State, Training};
/// use allhands::{Config, Error, Result, blocking};
///
/// struct Mean(f64);
///
/// impl State for Mean {
///     type Error = Error;
///
///     fn save(&self, snapshot: &mut Snapshot) -> Result<()> {
///         snapshot.put_value("mean", &self.0)
///     }
///
///     fn load(&mut self, snapshot: &Snapshot) -> Result<()> {
///         snapshot.value("mean").map(|mean| self.0 = mean)
///     }
/// }
///
/// let comm = blocking::Communicator::join(Config::from_env()?)?;
/// let (samples, mut model) = ([1.0, 2.0, 6.0], Mean(0.0));
/// Training::new(comm, &mut model, Sampler::new(3, 3)?).run(
///     Limit::Epochs(40),
///     |model, batch, backward| {
///         let errors = batch.indices.iter().map(|&index| model.0 - samples[index]);
///         backward.add("mean", &[], &[errors.sum::<f64>() / batch.indices.len() as f64]);
///         Ok(())
///     },
///     |model, gradients| Ok(model.0 -= 0.5 * gradients.get::<f64>("mean")?[0]),
/// )?;
/// assert!((model.0 - 3.0).abs() < 1e-9);
/// # Ok::<(), Error>(())
/// ```
#[must_use = "nothing happens until `run`"]
pub struct Training<'a, S: State> {
    comm: Communicator,
    replica: Replica<'a, S>,
    gradients: Gradients,
    checkpoints: Option<Checkpoints>,
    after_step: Option<Box<AfterStep<'a, S>>>,
}

type AfterStep<'a, S> = dyn FnMut(&mut S, &Progress<'_>) -> Result<(), <S as State>::Error> + 'a;

/// How long to train. It counts from step 0, also in a job that resumes from a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limit {
    /// This many passes over the data set.
    Epochs(u64),
    /// This many batches.
    Steps(u64),
}

/// How far the training has come after a step.
#[derive(Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The present group, which changes with each recovery and admission.
    pub comm: &'a Communicator,
    /// The steps that are complete, including this step.
    pub step: u64,
    /// The epochs that are complete.
    pub epoch: u64,
    /// Whether this step has completed an epoch.
    pub ends_epoch: bool,
    /// Whether this step has reached the limit.
    pub is_last: bool,
    is_stopped: &'a Cell<bool>,
}

impl Progress<'_> {
    /// Makes this step the last. All ranks must call it in the same step. A checkpoint is saved, from
    /// which a later job would train on.
    pub fn stop(&self) {
        self.is_stopped.set(true);
    }
}

/// Where a rank was when the training ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Trained {
    /// Its rank in its last group. If a rank is lost at the very end, the others may keep their numbers, so
    /// only a [checkpoint](Training::checkpoints) is sure to save the result.
    pub rank: usize,
    /// The size of that group.
    pub world_size: usize,
}

impl<'a, S: State> Training<'a, S> {
    /// Prepares to train `state` in the group that `comm` has joined. All ranks need samplers with the same
    /// settings.
    pub fn new(comm: Communicator, state: &'a mut S, sampler: Sampler) -> Self {
        let replica = Replica {
            state,
            sampler,
            is_pending: false,
            is_stopped: false,
            changed_in: None,
            first_step: 0,
        };
        Self { comm, replica, gradients: Gradients::new(), checkpoints: None, after_step: None }
    }

    /// Calls `after_step` on every rank after each update, for example to log or to evaluate.
    ///
    /// It may make collectives on [`Progress::comm`], and must return their errors. After a failure it runs
    /// again, on all ranks, if the rank whose state is taken had not finished it. So it should change the
    /// state only after its last collective, and in the same way on every rank.
    pub fn after_step(
        self,
        after_step: impl FnMut(&mut S, &Progress<'_>) -> Result<(), S::Error> + 'a,
    ) -> Self {
        Self { after_step: Some(Box::new(after_step)), ..self }
    }

    /// Resumes from the newest checkpoint in `folder`, and saves a checkpoint there each time that `every`
    /// more steps are complete, and at the end. A job may resume on another number of ranks.
    ///
    /// The present rank 0 writes the checkpoint, and then removes the older ones. The ranks need not share
    /// the folder: they resume from the newest checkpoint that any of them has.
    pub fn checkpoints(self, folder: impl Into<PathBuf>, every: u64) -> Self {
        Self { checkpoints: Some(Checkpoints { folder: folder.into(), every }), ..self }
    }

    /// Sets the [size of the gradients' buckets](Gradients::with_bucket_bytes).
    pub fn bucket_bytes(self, bucket_bytes: usize) -> Self {
        Self { gradients: Gradients::with_bucket_bytes(bucket_bytes), ..self }
    }

    /// Trains until `limit`, and closes the group.
    ///
    /// `gradient` [adds](Backward::add) the mean gradient of one micro-batch, and must not change the state,
    /// even through a cell. `update` gets the mean over the whole batch, and changes the state in the same way
    /// on every rank. Neither may make a collective.
    ///
    /// # Errors
    ///
    /// - An error of the program's own code. The other ranks go on without this rank.
    /// - [`Mismatch`](ErrorKind::Mismatch) if the ranks differ in their samplers, limits or gradients, if
    ///   their states drift apart, or if the checkpoint has another sampler or state. A newcomer whose
    ///   sampler, limit or state does not fit the job fails alone.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) on every rank if a checkpoint cannot be read or written.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if the checkpoint is past `limit`.
    /// - The group's last error, if ten recoveries in a row have neither lost a rank nor led to a new step.
    /// - An error of [`recover`](crate::Communicator::recover), unless this rank has finished all steps. If
    ///   the job has gone on without this rank, the rank first tries to join it again as a newcomer.
    pub fn run(
        mut self,
        limit: Limit,
        mut gradient: impl FnMut(&S, &MicroBatch, &mut Backward<'_>) -> Result<(), S::Error>,
        mut update: impl FnMut(&mut S, &Gradients) -> Result<(), S::Error>,
    ) -> Result<Trained, S::Error> {
        let steps = match limit {
            Limit::Epochs(epochs) => epochs.saturating_mul(self.replica.sampler.steps_per_epoch()),
            Limit::Steps(steps) => steps,
        };
        let mut regrouping = Regrouping::new(JoinParams::of(self.comm.0.backend.place()));
        let mut setbacks = Setbacks::default();
        let outcome = loop {
            let occasion = match self.train_in_group(steps, &mut gradient, &mut update) {
                Ok(Some(occasion)) => occasion,
                Err(Stop::Group(error)) if error.is_recoverable() => {
                    if setbacks.are_too_many(self.replica.sampler.step(), self.comm.world_size()) {
                        let context = "no step has succeeded in spite of many recoveries";
                        break Err(error.context(context).into());
                    }
                    Occasion::Recovery
                }
                outcome => break outcome.map(drop),
            };
            // Even a rank that has finished regroups, since other ranks may need its state or its vote.
            let Replica { ref sampler, is_pending, is_stopped, changed_in, .. } = self.replica;
            let is_finished = is_stopped || sampler.step() >= steps && !is_pending;
            let finished_in = changed_in.filter(|_| is_finished);
            match (self.regroup(&mut regrouping, occasion, finished_in.is_none()), finished_in) {
                (Ok(()), _) => {}
                // Rank 0 may have been lost before it had saved the result.
                (Err(_), Some(group)) => {
                    break self.save_checkpoint(group ^ self.comm.rank() as u64);
                }
                (Err(error), None) => break Err(error.into()),
            }
        };
        // The last call has confirmed all earlier calls, and a rank that is lost now takes nothing with it.
        let _ = self.comm.close();
        outcome.map_err(Stop::into_error)?;
        Ok(Trained { rank: self.comm.rank(), world_size: self.comm.world_size() })
    }

    /// Trains until all ranks have finished, or until there is an occasion for another group.
    fn train_in_group(
        &mut self,
        steps: u64,
        gradient: &mut impl FnMut(&S, &MicroBatch, &mut Backward<'_>) -> Result<(), S::Error>,
        update: &mut impl FnMut(&mut S, &Gradients) -> Result<(), S::Error>,
    ) -> Result<Option<Occasion>, Stop<S::Error>> {
        let settings = format!("{steps} steps over {}", self.replica.sampler.settings());
        let group = self.replica.catch_up(&self.comm, &settings, self.checkpoints.as_ref())?;
        if let start = self.replica.sampler.step()
            && start > steps
        {
            let text = format!("a training of {steps} steps cannot resume from step {start}");
            return Err(Error::new(ErrorKind::InvalidInput, text).into());
        }
        loop {
            let step = self.replica.sampler.step();
            if self.replica.is_pending {
                self.replica.is_stopped = self.call_after_step(step >= steps)?;
                (self.replica.is_pending, self.replica.changed_in) = (false, Some(group));
            }
            let is_last = step >= steps || self.replica.is_stopped;
            // The powers of two show a fault early, and cost little in a long run.
            if self.comm.world_size() > 1 && (is_last || step.is_power_of_two()) {
                drift::compare(&self.comm, &self.replica.snapshot(&self.comm)?, step, is_last)?;
            }
            let is_due = |it: &Checkpoints| is_last || step.is_multiple_of(it.every);
            if self.comm.rank() == 0 && self.checkpoints.as_ref().is_some_and(is_due) {
                self.save_checkpoint(group)?;
            }
            // After the last step, this call is also the barrier which shows that all ranks have finished.
            if self.comm.newcomers()? > 0 {
                return Ok(Some(Occasion::Admission));
            } else if is_last {
                return Ok(None);
            }
            let Self { comm, replica, gradients, .. } = self;
            gradients.try_mean(comm, &replica.sampler, |batch, backward| {
                gradient(replica.state, batch, backward)
            })?;
            update(replica.state, gradients).map_err(|error| Stop::aborting(comm, error))?;
            replica.sampler.advance();
            (replica.is_pending, replica.changed_in) = (true, Some(group));
        }
    }

    /// Returns whether it has stopped the training.
    fn call_after_step(&mut self, is_last: bool) -> Result<bool, Stop<S::Error>> {
        let Self { comm, replica: Replica { state, sampler, .. }, after_step, .. } = self;
        let Some(after_step) = after_step else { return Ok(false) };
        let (step, epoch) = (sampler.step(), sampler.epoch());
        let ends_epoch = step.is_multiple_of(sampler.steps_per_epoch());
        let is_stopped = &Cell::new(false);
        let outcome =
            after_step(state, &Progress { comm, step, epoch, ends_epoch, is_last, is_stopped });
        outcome.map(|()| is_stopped.get()).map_err(|error| {
            // We cannot look into the program's error to see if it comes from a collective. But an abort
            // becomes the group's failure only if there was none, and any later call gives that failure. The
            // error is also the program's own if another rank has been quicker to abort with the same text.
            let ending = printable(&format!("aborted: {error:#}"));
            let is_own =
                |it: &Error| it.ranks() == [comm.rank()] || it.to_string().ends_with(&ending);
            let own = Stop::aborting(comm, error);
            match comm.barrier() {
                Err(failure) if failure.kind() == ErrorKind::Aborted && is_own(&failure) => own,
                Err(failure) if failure.is_recoverable() => Stop::Group(failure),
                _ => own,
            }
        })
    }

    /// Saves a checkpoint of the present step, unless it is step 0 or has been saved before.
    fn save_checkpoint(&self, writer: u64) -> Result<(), Stop<S::Error>> {
        let Self { comm, replica, checkpoints, .. } = self;
        let step = replica.sampler.step();
        if let Some(checkpoints) = checkpoints.as_ref().filter(|it| step > 0 && !it.has(step)) {
            let written = checkpoints.write(&replica.sampler, replica.snapshot(comm)?, writer);
            written.map_err(|fault| comm.0.backend.fail(fault))?;
        }
        Ok(())
    }

    fn regroup(
        &mut self,
        regrouping: &mut Regrouping,
        occasion: Occasion,
        may_rejoin: bool,
    ) -> Result<()> {
        regrouping.begin(&self.comm.0, occasion);
        loop {
            match block_on(poll_fn(|cx| regrouping.poll(cx))) {
                Change::Formed(comm) => {
                    self.comm = Communicator(comm);
                    return Ok(());
                }
                Change::Rejoining(error) if may_rejoin => {
                    warn!(
                        "this rank has lost its place, and will join again if the job goes on: {error}"
                    );
                    let _ = self.comm.close();
                }
                Change::Rejoining(error) | Change::Failed(error) => return Err(error),
            }
        }
    }
}
