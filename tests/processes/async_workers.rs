//! Leaving and aborting from inside a tokio runtime, whose workers must not be held up.

use allhands::{Communicator, Config, Result};
use rustix::process::Signal;

use crate::support::{Job, Program, hold};

/// Rank 1 ends with `last_act` and exits at once, while rank 0 waits for it.
fn with_rank_1(last_act: fn(Communicator)) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        let comm = Communicator::join(Config::from_env()?).await?;
        println!("joined");
        if comm.rank() == 0 {
            return comm.barrier().await;
        }
        hold();
        last_act(comm);
        println!("went on");
        std::process::exit(0)
    })
}

fn check(program: &Program, told: &str) {
    let job = Job::new("-n 2", "");
    let [mut other, mut leaver] = job.ranks(program);
    // Nothing that waits for the coordinator can end until it goes on.
    job.coordinator.signal(Signal::STOP);
    leaver.release();
    leaver.after("went on");
    assert!(leaver.is_running(), "it waited in the worker, or not at all");
    job.coordinator.signal(Signal::CONT);
    other.after(told);
    leaver.exits_with(0, "");
}

#[test]
fn a_drop_leaves_the_wait_for_its_goodbye_to_the_exit() {
    check(&Program::new(|| with_rank_1(drop)), "failed: RankLeft [1]");
}

#[test]
fn an_abort_leaves_the_wait_for_its_verdict_to_the_exit() {
    check(&Program::new(|| with_rank_1(|comm| comm.abort("disk full"))), "failed: Aborted [1]");
}
