//! Processes that die or exit, and what the others see.

use std::time::Duration;

use allhands::Op;
use rustix::process::Signal;

use crate::support::{Job, Program, TRANSPORTS, hold, join};

#[test]
fn a_killed_rank_is_named_by_every_survivor() {
    let program = Program::new(|| {
        let (comm, mut buffer) = (join()?, vec![0u8; 4 << 20]);
        comm.all_reduce(&mut buffer, Op::Max)?;
        println!("under way");
        loop {
            comm.all_reduce(&mut buffer, Op::Max)?;
        }
    });
    for (transport, victim) in TRANSPORTS.into_iter().zip([0, 2]) {
        let mut job = Job::new("-n 4", &format!("TRANSPORT={transport} HOST=node-7"));
        let mut ranks = Vec::from(job.ranks::<4>(&program));
        let mut dead = ranks.remove(victim);
        dead.after("under way");
        dead.signal(Signal::KILL);
        let name = format!("rank {victim} (host node-7, process {}) was lost", dead.id());
        for survivor in &mut ranks {
            assert!(survivor.after(&format!("failed: RankLost [{victim}]")).contains(&name));
        }
        job.coordinator.exits_with(1, &name);
    }
}

#[test]
fn a_rank_that_exits_without_leaving_is_lost() {
    let program = Program::new(|| match join()? {
        comm if comm.rank() == 1 => std::process::exit(0),
        comm => comm.barrier(),
    });
    let job = Job::new("-n 2", "");
    let [mut survivor, _quitter] = job.ranks(&program);
    survivor.exits_with(1, "failed: RankLost [1]");
}

#[test]
fn an_abort_outlives_its_process() {
    let program = Program::new(|| match join()? {
        comm if comm.rank() == 1 => {
            comm.abort("disk full");
            std::process::abort()
        }
        comm => comm.barrier(),
    });
    let job = Job::new("-n 2", "");
    let [mut survivor, _quitter] = job.ranks(&program);
    assert!(survivor.after("failed: Aborted [1]").ends_with("aborted: disk full"));
}

#[test]
fn rank_0_may_broadcast_and_exit_while_another_rank_is_2_seconds_late() {
    let program = Program::new(|| {
        let comm = join()?;
        if comm.rank() == 2 {
            hold();
            std::thread::sleep(Duration::from_secs(2));
        }
        let mut buffer = [comm.rank() as u8 + 1; 50_000];
        comm.broadcast(&mut buffer, 0)?;
        assert_eq!(buffer, [1; 50_000]);
        Ok(())
    });
    for transport in TRANSPORTS {
        let mut job = Job::new("-n 3", &format!("TRANSPORT={transport}"));
        let [mut root, mut prompt, mut late] = job.ranks(&program);
        root.exits_with(0, "");
        late.release();
        for process in [&mut prompt, &mut late, &mut job.coordinator] {
            process.exits_with(0, "");
        }
    }
}

#[test]
fn a_joiner_that_is_killed_leaves_no_ghost() {
    let program = Program::new(|| {
        let comm = join()?;
        assert_eq!(comm.all_gather(&[comm.rank()])?, [0, 1]);
        comm.close()
    });
    let mut job = Job::new("-n 2", "");
    let ghost = job.rank(&program, 0);
    job.coordinator.after("1 of 2 ranks have arrived");
    drop(ghost);
    job.coordinator.after("has gone again");
    job.ranks::<2>(&program).iter_mut().for_each(|rank| rank.exits_with(0, ""));
    job.coordinator.exits_with(0, "");
}
