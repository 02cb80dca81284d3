//! `recover` and `admit` between processes.

use rustix::process::Signal;

use crate::support::{Job, Program, TRANSPORTS, check_sum, finish_in, hold, join, note};

fn sum_until_failure(comm: &allhands::blocking::Communicator) {
    note(std::iter::repeat(comm).try_for_each(check_sum));
}

#[test]
fn the_survivors_of_any_rank_go_on_with_dense_ranks() {
    let program = Program::new(|| {
        let old = join()?;
        sum_until_failure(&old);
        let new = old.recover()?;
        assert_eq!(new.origins()[new.rank()].finished, old.stats().calls);
        assert!(old.barrier().is_err() && old.recover().is_err());
        finish_in(new)
    });
    for (transport, victim) in TRANSPORTS.into_iter().zip([0, 2]) {
        let mut job = Job::new("-n 4", &format!("TRANSPORT={transport}"));
        let mut ranks = Vec::from(job.ranks::<4>(&program));
        ranks.remove(victim).signal(Signal::KILL);
        let origins: Vec<usize> = (0..4).filter(|&rank| rank != victim).collect();
        for (rank, survivor) in ranks.iter_mut().enumerate() {
            survivor.exits_with(0, &format!("rank {rank} of 3, from {origins:?}"));
        }
        job.coordinator.exits_with(0, "");
    }
}

#[test]
fn a_rank_that_does_not_call_in_time_is_dropped() {
    let program = Program::new(|| {
        let comm = join()?;
        sum_until_failure(&comm);
        if comm.rank() == 1 {
            hold();
        }
        finish_in(comm.recover()?)
    });
    let job = Job::new("-n 4", "RECOVERY_TIMEOUT=3s");
    let [mut first, mut late, mut third, victim] = job.ranks(&program);
    victim.signal(Signal::KILL);
    for survivor in [&mut first, &mut third] {
        survivor.exits_with(0, "of 2, from [0, 2]");
    }
    late.release();
    assert!(late.after("failed: ").contains("cannot form the next group"));
}

#[test]
fn a_second_failure_during_recovery_is_survived() {
    let program = Program::new(|| {
        let comm = join()?;
        sum_until_failure(&comm);
        if comm.rank() >= 2 {
            hold();
        }
        finish_in(comm.recover()?)
    });
    let job = Job::new("-n 5", "LIVENESS_TIMEOUT=2s RECOVERY_TIMEOUT=1h");
    let [mut first, applicant, mut slow, undecided, victim] = job.ranks(&program);
    victim.signal(Signal::KILL);
    job.await_states(&["recovering", "recovering", "failed", "failed", "lost"]);
    applicant.signal(Signal::KILL);
    undecided.signal(Signal::STOP);
    job.await_states(&["recovering", "lost", "failed", "lost", "lost"]);
    slow.release();
    for survivor in [&mut first, &mut slow] {
        survivor.exits_with(0, "of 2, from [0, 2]");
    }
}

#[test]
fn a_rank_that_thaws_after_being_dropped_is_told_and_may_join_afresh() {
    let program = Program::new(|| {
        let old = join()?;
        sum_until_failure(&old);
        let comm = match old.recover() {
            Ok(comm) => comm,
            Err(error) => {
                note(Err(error));
                return finish_in(join()?);
            }
        };
        println!("recovered");
        while comm.newcomers()? == 0 {
            check_sum(&comm)?;
        }
        finish_in(comm.admit()?)
    });
    for transport in TRANSPORTS {
        let job = Job::new("-n 3", &format!("TRANSPORT={transport} LIVENESS_TIMEOUT=2s"));
        let [mut frozen, mut second, mut third] = job.ranks(&program);
        frozen.signal(Signal::STOP);
        second.after("recovered");
        frozen.signal(Signal::CONT);
        assert!(frozen.after("noted: Join").contains("this rank was dropped"));
        frozen.exits_with(0, "rank 2 of 3, from [0, 1]");
        for survivor in [&mut second, &mut third] {
            survivor.exits_with(0, "of 3, from [0, 1]");
        }
    }
}

#[test]
fn a_group_forms_again_through_a_restarted_coordinator() {
    let program = Program::new(|| {
        let comm = join()?;
        sum_until_failure(&comm);
        finish_in(comm.recover()?)
    });
    // On an address of its own, no other test can take the port in between.
    let job = Job::new("-n 3 --listen 127.0.0.9:0", "");
    let mut ranks = job.ranks::<3>(&program);
    drop(job.coordinator);
    ranks.iter_mut().for_each(|rank| drop(rank.after("noted: CoordinatorLost")));
    let mut restarted = Job::new(&format!("-n 3 --listen {}", job.address), "");
    ranks.iter_mut().for_each(|rank| rank.exits_with(0, "of 3, from [0, 1, 2]"));
    restarted.coordinator.exits_with(0, "");
}

#[test]
fn a_coordinator_that_is_restarted_too_late_sends_newcomers_on_and_ends_with_the_group() {
    let program = Program::new(|| {
        let mut comm = join()?;
        if comm.origins().is_empty() {
            sum_until_failure(&comm);
            comm = comm.recover()?;
            println!("recovered");
            while comm.newcomers()? == 0 {}
            comm = comm.admit()?;
        }
        finish_in(comm)
    });
    let job = Job::new("-n 2 --listen 127.0.0.11:0", "LIVENESS_TIMEOUT=2s");
    let mut ranks = job.ranks::<2>(&program);
    drop(job.coordinator);
    ranks.iter_mut().for_each(|rank| drop(rank.after("recovered")));
    let mut restarted = Job::new(&format!("-n 2 --listen {}", job.address), "");
    restarted.rank(&program, 1).exits_with(0, "rank 2 of 3, from [0, 1]");
    ranks.iter_mut().for_each(|rank| rank.exits_with(0, "of 3, from [0, 1]"));
    restarted.coordinator.exits_with(0, "");
}

#[test]
fn too_few_survivors_wait_for_a_replacement_or_give_up() {
    let program = Program::new(|| {
        let comm = join()?;
        if !comm.origins().is_empty() {
            return finish_in(comm);
        }
        sum_until_failure(&comm);
        finish_in(comm.recover()?)
    });
    let job = Job::new("-n 3 --min-ranks 3", "");
    let [mut first, victim, mut last] = job.ranks(&program);
    victim.signal(Signal::KILL);
    job.await_states(&["recovering", "lost", "recovering"]);
    job.rank(&program, 1).exits_with(0, "rank 2 of 3, from [0, 2]");
    for survivor in [&mut first, &mut last] {
        survivor.exits_with(0, "of 3, from [0, 2]");
    }

    let mut job = Job::new("-n 2", "MIN_RANKS=2 RECOVERY_TIMEOUT=2s");
    let [mut survivor, victim] = job.ranks(&program);
    victim.signal(Signal::KILL);
    assert!(survivor.after("failed: Join [1]").contains("needs 2 ranks, but has only 1"));
    job.coordinator.exits_with(1, "");
}

#[test]
fn newcomers_wait_whatever_rank_they_ask_for_until_the_members_admit_them() {
    let program = Program::new(|| {
        let comm = join()?;
        if !comm.origins().is_empty() {
            return finish_in(comm);
        }
        while comm.newcomers()? < 2 {}
        println!("seen at call {}", comm.stats().calls);
        hold();
        check_sum(&comm)?;
        finish_in(comm.admit()?)
    });
    let mut job = Job::new("-n 2", "");
    let mut members = job.ranks::<2>(&program);
    let mut newcomers = [0, 77].map(|rank| job.rank(&program, rank));
    let [first, second] = members.each_mut().map(|member| member.after("seen at call"));
    assert_eq!(first, second);
    job.await_states(&["computing", "computing", "newcomer", "newcomer"]);
    job.rank_with(&program, 1, "JOIN_TIMEOUT=1s").exits_with(1, "did not admit this rank");
    members.iter_mut().for_each(|member| member.release());
    members
        .iter_mut()
        .chain(&mut newcomers)
        .for_each(|rank| rank.exits_with(0, "of 4, from [0, 1]"));
    job.coordinator.exits_with(0, "");
}
