//! Processes that stop without dying, or die and leave forked children.

use std::time::Duration;

use rustix::process::Signal;

use crate::support::{Job, Process, Program, TRANSPORTS, check_sum, finish_in, hold, join, note};

#[test]
fn a_stopped_rank_is_lost() {
    let program = Program::new(|| {
        let comm = join()?;
        loop {
            check_sum(&comm)?;
        }
    });
    for transport in TRANSPORTS {
        let job = Job::new("-n 3", &format!("TRANSPORT={transport} LIVENESS_TIMEOUT=2s"));
        let [mut first, frozen, mut last] = job.ranks(&program);
        frozen.signal(Signal::STOP);
        for survivor in [&mut first, &mut last] {
            let text = format!("process {}) was lost: it was silent for 2s", frozen.id());
            assert!(survivor.after("failed: RankLost [1]").ends_with(&text), "{}", survivor.output);
        }
    }
}

#[test]
fn a_rank_may_compute_for_ten_liveness_timeouts() {
    let program = Program::new(|| {
        let comm = join()?;
        check_sum(&comm)?;
        if comm.rank() == 1 {
            std::thread::sleep(Duration::from_secs(10));
        }
        check_sum(&comm)?;
        comm.close()
    });
    let jobs = TRANSPORTS
        .map(|transport| Job::new("-n 3", &format!("TRANSPORT={transport} LIVENESS_TIMEOUT=1s")));
    let mut ranks = jobs.each_ref().map(|job| job.ranks::<3>(&program));
    ranks.iter_mut().flatten().for_each(|rank| rank.exits_with(0, ""));
}

#[test]
fn a_killed_or_stopped_coordinator_is_lost() {
    let program = Program::new(|| {
        let comm = join()?;
        comm.receive::<u8>(1 - comm.rank(), 0).map(drop)
    });
    for (signal, why) in
        [(Signal::KILL, "the coordinator was lost"), (Signal::STOP, "silent for 2s")]
    {
        let job = Job::new("-n 2", "LIVENESS_TIMEOUT=2s");
        let mut ranks = job.ranks::<2>(&program);
        job.coordinator.signal(signal);
        for rank in &mut ranks {
            assert!(rank.after("failed: CoordinatorLost []").contains(why), "{}", rank.output);
        }
    }
}

#[test]
fn a_coordinator_that_was_paused_blames_nobody_and_lets_the_group_recover() {
    let program = Program::new(|| {
        let comm = join()?;
        note(comm.receive::<u8>(1 - comm.rank(), 0).map(drop));
        hold();
        finish_in(comm.recover()?)
    });
    let mut job = Job::new("-n 2", "LIVENESS_TIMEOUT=2s");
    let mut ranks = job.ranks::<2>(&program);
    job.coordinator.signal(Signal::STOP);
    ranks.iter_mut().for_each(|rank| drop(rank.after("noted: CoordinatorLost []")));
    job.coordinator.signal(Signal::CONT);
    let cause = job.coordinator.after("the group has failed: ");
    assert!(cause.starts_with("the coordinator was paused for"), "{cause}");
    ranks.iter_mut().for_each(Process::release);
    ranks.iter_mut().for_each(|rank| rank.exits_with(0, "of 2, from [0, 1]"));
    job.coordinator.exits_with(0, "");
}

/// Starts a child that lives until the test drops our standard input.
#[allow(unsafe_code)]
fn fork_an_idle_child() {
    // SAFETY: the child makes only system calls, which is all that is allowed after a fork.
    unsafe {
        if libc::fork() == 0 {
            // Our output must end when we do.
            libc::close(1);
            libc::close(2);
            libc::read(0, [0u8].as_mut_ptr().cast(), 1);
            libc::_exit(0);
        }
    }
}

#[test]
fn a_forked_child_does_not_hide_its_parents_death() {
    let program = Program::new(|| {
        let comm = join()?;
        check_sum(&comm)?;
        if comm.rank() == 1 {
            fork_an_idle_child();
            println!("forked");
            hold();
        }
        check_sum(&comm)
    });
    for transport in TRANSPORTS {
        // Nothing but a closed socket could end this in time.
        let job = Job::new("-n 3", &format!("TRANSPORT={transport} LIVENESS_TIMEOUT=1h"));
        let [mut first, mut parent, mut last] = job.ranks(&program);
        parent.after("forked");
        parent.signal(Signal::KILL);
        for survivor in [&mut first, &mut last] {
            survivor.after("failed: RankLost [1]");
        }
    }
}

#[test]
fn a_forked_child_does_not_hold_up_close() {
    let program = Program::new(|| {
        let comm = join()?;
        check_sum(&comm)?;
        fork_an_idle_child();
        comm.close()
    });
    for transport in TRANSPORTS {
        // Nothing but a proper goodbye could end this in time.
        let mut job = Job::new("-n 2", &format!("TRANSPORT={transport} LIVENESS_TIMEOUT=1h"));
        let mut ranks = job.ranks::<2>(&program);
        ranks.iter_mut().for_each(|rank| rank.await_end());
        job.coordinator.exits_with(0, "");
        ranks.iter_mut().for_each(|rank| rank.exits_with(0, ""));
    }
}
