//! The program that every rank of a scenario runs.

use std::cell::RefCell;
use std::time::Duration;

use super::blame::Witness;
use super::journal::{Journal, Membership};
use super::misdeed::Deed;
use super::step::{Kind, Numbers};
use super::{Report, Retries, Scenario};
use crate::protocol::signature::mix;
use crate::runtime::Clock;
use crate::sim::world::Node;
use crate::{Communicator, Error, Op, Result, blocking};

/// A rank gives up after this many groups, since a lasting fault can make one group after another
/// fail.
const MAX_GROUPS: usize = 12;
/// How far a straggler goes past the call timeout.
const STRAGGLE: Duration = Duration::from_secs(5);

impl Scenario {
    /// Runs the scenario, and checks every result and error from outside.
    ///
    /// # Errors
    ///
    /// As [`Sim::run`](crate::sim::Sim::run).
    pub fn check(&self) -> Result<Report> {
        let workload = Workload { scenario: self, journal: RefCell::new(Journal::default()) };
        let run = self.sim.run_staged(async |node, comm| workload.run(node, comm).await)?;
        let mut violations = workload.journal.into_inner().violations;
        violations.extend(run.deadlock.clone());
        Ok(Report { run, violations })
    }
}

struct Workload<'a> {
    scenario: &'a Scenario,
    journal: RefCell<Journal>,
}

enum Ending {
    Done,
    Left,
    Newcomers,
}

impl Workload<'_> {
    async fn run(&self, node: Node, joined: Result<Communicator>) -> Result<()> {
        let mut comm = joined.inspect_err(|error| self.judge(&node, None, error))?;
        let mut membership = self.journal.borrow_mut().enter(&node, &comm, None);
        for group in 1.. {
            let ending = self.work(&node, &comm, membership).await;
            self.journal.borrow_mut().check_deadlocks(&node, &comm);
            let next = match ending {
                Ok(Ending::Done) => break,
                Ok(Ending::Left) => return Ok(()),
                Ok(Ending::Newcomers) => comm.admit().await,
                Err(error) => Err(error),
            };
            let next = match next.inspect_err(|error| self.judge(&node, Some(membership), error)) {
                Err(_) if self.scenario.recovers && group < MAX_GROUPS => {
                    self.recover(&node, &comm, membership).await?
                }
                next => next?,
            };
            let past = (membership, comm.stats().calls);
            membership = self.journal.borrow_mut().enter(&node, &next, Some(past));
            comm = next;
        }
        self.journal.borrow_mut().closing.insert(node.id);
        comm.close().await.inspect_err(|error| self.judge(&node, Some(membership), error))?;
        self.journal.borrow_mut().note_close(&node, membership);
        Ok(())
    }

    async fn recover(
        &self,
        node: &Node,
        comm: &Communicator,
        membership: Membership,
    ) -> Result<Communicator> {
        let Retries { mut patience, mut after_errors } = self.scenario.retries;
        loop {
            let limit = patience.take().map(|most| node.world.lock().fabric.agenda.up_to(most));
            let give_up = async {
                node.sleep(limit.unwrap_or(self.scenario.sim.time_limit)).await;
                self.journal.borrow_mut().impatient.insert(node.id);
            };
            let outcome = tokio::select! {
                biased;
                outcome = comm.recover() => outcome,
                () = give_up => continue,
            };
            match outcome.inspect_err(|error| self.judge(node, Some(membership), error)) {
                Err(_) if after_errors > 0 => after_errors -= 1,
                outcome => return outcome,
            }
        }
    }

    async fn work(
        &self,
        node: &Node,
        comm: &Communicator,
        membership: Membership,
    ) -> Result<Ending> {
        let (rank, size) = (comm.rank(), comm.world_size());
        for (number, &step) in self.scenario.steps.iter().enumerate().skip(membership.first_step) {
            self.journal.borrow_mut().reach(number);
            node.sleep(step.compute).await;
            let numbers = Numbers(mix(membership.job, number as u64) as u32);
            let deed = if size > 1 { self.commit_misdeed(node, number, membership) } else { None };
            let is_right = match deed {
                Some(Deed::Leave) => return Ok(Ending::Left),
                // Neither of these wrong calls may return `Ok`.
                Some(Deed::WrongOperator) => comm
                    .all_reduce(numbers.of(rank, 0..step.len), Op::BitXor)
                    .await
                    .map(|_| false)?,
                Some(Deed::WrongCall) => {
                    comm.broadcast(vec![0i32; step.len], (rank + 1) % size).await.map(|_| false)?
                }
                Some(Deed::Abort) => {
                    comm.abort("as the scenario says");
                    true
                }
                Some(Deed::Straggle) => {
                    node.sleep(self.scenario.sim.config.call_timeout + STRAGGLE).await;
                    true
                }
                None => true,
            };
            if is_right && step.kind == Kind::Admit && comm.newcomers().await? > 0 {
                return Ok(Ending::Newcomers);
            }
            let perform = async || match self.scenario.sim.main_threads.get(node.id) {
                Some(thread) if thread.is_blocking => {
                    step.perform_blocking(&blocking::Communicator(comm.clone()), numbers)
                }
                _ => step.perform(comm, numbers).await,
            };
            if !(is_right && perform().await?) {
                let what = format!("got Ok with a wrong result at step {number}, {:?}", step.kind);
                self.journal.borrow_mut().object(node, &what);
            }
        }
        Ok(Ending::Done)
    }

    /// The misdeed that this process is to commit at `step`, unless it has committed it before.
    fn commit_misdeed(&self, node: &Node, step: usize, membership: Membership) -> Option<Deed> {
        let misdeeds = &self.scenario.misdeeds;
        let &misdeed = misdeeds.iter().find(|it| (it.rank, it.step) == (node.id, step))?;
        self.journal.borrow_mut().commit(misdeed, membership).then_some(misdeed.deed)
    }

    fn judge(&self, node: &Node, membership: Option<Membership>, error: &Error) {
        let mut journal = self.journal.borrow_mut();
        let struck = node.world.lock().fabric.script.struck().cloned().collect();
        let witness = Witness {
            rank: node.id,
            membership,
            struck,
            journal: &journal,
            sim: &self.scenario.sim,
        };
        if !witness.is_just(error) {
            journal.object(node, &format!("got an error that no fault explains: {error:?}"));
        }
        journal.troubled.insert(node.id);
    }
}
