//! Kills ranks at random while their group recovers, admits their replacements, and checks sums.

use std::time::Duration;

use allhands::blocking::Communicator;
use allhands::{ErrorKind, Op, Result};

use crate::support::{Job, Process, Program, join};

const SLOTS: usize = 5;

/// Checks sums of many lengths until there are newcomers. They depend on the processes in the group
/// and on the call, so a stale frame would show.
fn work(comm: &Communicator) -> Result<Communicator> {
    let id = u64::from(std::process::id());
    let total: u64 = comm.all_gather(&[id])?.iter().sum();
    for round in 1.. {
        let len = [1, 1000, 20_000, 150_000][round as usize % 4];
        let mut sums: Vec<u64> = (0..len).map(|index| id * (round + index)).collect();
        comm.all_reduce(&mut sums, Op::Sum)?;
        assert!(sums.into_iter().eq((0..len).map(|index| total * (round + index))), "a wrong sum");
        if round == 4 {
            println!("working in a group of {}", comm.world_size());
        }
        if round >= 4 && comm.newcomers()? > 0 {
            break;
        }
    }
    comm.admit()
}

fn endure() -> Result<()> {
    let mut comm = join()?;
    loop {
        comm = match work(&comm) {
            Err(error) if error.kind() == ErrorKind::RankLost => comm.recover()?,
            other => other?,
        };
    }
}

fn soak(program: &Program, kills: usize) {
    let mut rng = fastrand::Rng::with_seed(kills as u64);
    // Three of the five may die at once only if the coordinator sees some of them die on its own host.
    let job = Job::new(&format!("-n {SLOTS} --min-ranks 2"), "HOST=host-0");
    // Two hosts, so that groups use both transports and the two-level algorithm.
    let start = |slot: usize| job.rank_with(program, slot, &format!("HOST=host-{}", slot % 2));
    let mut ranks: [Process; SLOTS] = std::array::from_fn(start);
    let mut killed = 0;
    while killed < kills {
        ranks
            .iter_mut()
            .for_each(|rank| drop(rank.after(&format!("working in a group of {SLOTS}"))));
        // Later kills of a burst land in the recovery, the admission, or the replacement's start.
        for _ in 0..rng.usize(1..=3).min(kills - killed) {
            std::thread::sleep(Duration::from_micros(1 << rng.u32(..19)));
            let slot = rng.usize(..SLOTS);
            assert!(ranks[slot].is_running(), "{}", ranks[slot].output);
            ranks.iter_mut().for_each(Process::skip_output);
            ranks[slot].signal(rustix::process::Signal::KILL);
            ranks[slot] = start(slot);
            killed += 1;
        }
    }
    ranks.iter_mut().for_each(|rank| drop(rank.after(&format!("working in a group of {SLOTS}"))));
}

#[test]
fn a_group_outlasts_15_kills() {
    #[expect(clippy::redundant_closure, reason = "its type names this test")]
    soak(&Program::new(|| endure()), 15);
}

#[test]
#[ignore = "takes a minute or two"]
fn a_group_outlasts_200_kills() {
    #[expect(clippy::redundant_closure, reason = "its type names this test")]
    soak(&Program::new(|| endure()), 200);
}
