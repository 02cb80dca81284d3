//! Rank 0 as the coordinator, as under another project's launcher.

use std::time::{Duration, Instant};

use allhands::blocking::Communicator;
use allhands::{Config, Status};
use futures::executor::block_on;
use rustix::process::Signal;

use crate::support::{
    Job, PATIENCE, Process, Program, allhands, await_states, check_sum, finish_in, hold, join,
    reserved_address,
};

fn start(program: &Program, address: &str, rank: usize, size: usize) -> Process {
    start_on(&format!("host-{}", rank % 2), program, address, rank, size)
}

fn start_on(host: &str, program: &Program, address: &str, rank: usize, size: usize) -> Process {
    let mut command = program.command();
    command.env("PMI_RANK", rank.to_string()).env("PMI_SIZE", size.to_string());
    command.env("ALLHANDS_COORDINATOR", address).env("ALLHANDS_HOST", host);
    // No test may pass by waiting this out.
    Process::start(command.env("ALLHANDS_RECOVERY_TIMEOUT", "1h"))
}

fn launch<const N: usize>(program: &Program, address: &str) -> [Process; N] {
    let mut ranks = std::array::from_fn(|rank| start(program, address, rank, N));
    ranks.iter_mut().for_each(|rank| drop(rank.after("joined")));
    ranks
}

#[test]
fn rank_0_hands_its_coordinator_over_and_exits_while_the_others_go_on() {
    let program = Program::new(|| {
        let comm = join()?;
        assert_eq!(comm.local_rank(), comm.rank() / 2);
        let others = comm.split(comm.rank().min(1), 0)?;
        if comm.rank() == 0 {
            return Ok(());
        }
        hold();
        check_sum(&others)?;
        comm.close()
    });
    let (address, _reservation) = reserved_address();
    let mut ranks = launch::<3>(&program, &address);
    ranks[0].exits_with(0, "");
    await_ranks(&address, 3);
    await_states(
        || allhands(&format!("status --json {address}")),
        &["left", "computing", "computing"],
    );
    ranks[1..].iter_mut().for_each(Process::release);
    ranks.iter_mut().for_each(|rank| rank.exits_with(0, ""));
}

#[test]
fn the_death_of_rank_0_names_it_whoever_hosts() {
    let program = Program::new(|| {
        let comm = join()?;
        loop {
            check_sum(&comm)?;
        }
    });
    let ((address, _reservation), mut job) = (reserved_address(), Job::new("-n 3", ""));
    for address in [&address, &job.address] {
        let [host, mut second, mut third] = launch(&program, address);
        host.signal(Signal::KILL);
        for survivor in [&mut second, &mut third] {
            assert!(
                survivor
                    .after("failed: RankLost [0]")
                    .contains(&format!("process {}) was lost", host.id()))
            );
        }
    }
    job.coordinator.exits_with(1, "rank 0 (host host-0");
}

#[test]
fn rank_0_logs_a_warning_once_and_a_long_close_is_warned_of() {
    let program = Program::new(|| {
        tracing_subscriber::fmt().with_ansi(false).init();
        let comm = Communicator::join(Config::from_env()?.call_timeout(Duration::from_secs(4)))?;
        println!("joined");
        if comm.rank() == 1 {
            hold();
            comm.barrier()?;
            hold();
        } else {
            comm.barrier()?;
        }
        comm.close()
    });
    let (address, _reservation) = reserved_address();
    let [mut host, mut late] = launch(&program, &address);
    for call in ["barrier #0", "close"] {
        assert!(host.after(&format!("{call}: waiting")).contains("s for rank 1 (host"));
        late.release();
    }
    host.exits_with(0, "");
    assert_eq!(host.output.matches("barrier #0: waiting").count(), 1, "{}", host.output);
}

/// Goes on through failures until the group has `size` ranks, and takes newcomers in.
fn persevere_until(size: usize) -> allhands::Result<()> {
    let mut comm = join()?;
    while comm.origins().is_empty() || comm.world_size() != size {
        comm = match check_sum(&comm).and_then(|()| comm.newcomers()) {
            Ok(0) => continue,
            Ok(_) => comm.admit()?,
            Err(_) => comm.recover()?,
        };
        println!("now rank {} of {}", comm.rank(), comm.world_size());
    }
    finish_in(comm)
}

fn await_ranks(address: &str, count: usize) {
    let (config, deadline) = (Config::default().coordinator(address), Instant::now() + PATIENCE);
    while !block_on(Status::fetch(config.clone())).is_ok_and(|status| status.ranks.len() == count) {
        assert!(Instant::now() < deadline, "no status leads from {address}");
    }
}

#[test]
fn the_survivors_take_over_from_rank_0_and_from_the_next() {
    let program = Program::new(|| persevere_until(2));
    let (address, _reservation) = reserved_address();
    let [first, mut second, mut third, mut fourth] = launch(&program, &address);
    first.signal(Signal::KILL);
    second.after("now rank 0 of 3");
    third.after("now rank 1 of 3");
    fourth.after("now rank 2 of 3");
    await_ranks(&address, 3);
    second.signal(Signal::KILL);
    third.exits_with(0, "rank 0 of 2, from [1, 2]");
    fourth.exits_with(0, "rank 1 of 2, from [1, 2]");
}

#[test]
fn a_restarted_rank_0_joins_those_who_took_over() {
    let program = Program::new(|| persevere_until(3));
    let (address, _reservation) = reserved_address();
    let [first, mut second, mut third] = launch(&program, &address);
    first.signal(Signal::KILL);
    second.after("now rank 0 of 2");
    start(&program, &address, 0, 3).exits_with(0, "rank 2 of 3, from [0, 1]");
    second.exits_with(0, "rank 0 of 3");
    third.exits_with(0, "rank 1 of 3");
}

#[test]
fn a_minority_is_told_at_once_if_the_rest_have_died_on_its_host() {
    let program = Program::new(|| persevere_until(1));
    let (address, _reservation) = reserved_address();
    let [mut first, mut second] = [0, 1].map(|rank| start_on("one", &program, &address, rank, 2));
    first.after("joined");
    second.after("joined");
    first.signal(Signal::KILL);
    assert!(second.after("failed: Join [0]").contains("a minority must not go on"));
}

#[test]
fn rank_0_hosts_the_next_job_once_its_heir_has_freed_the_address() {
    let program = Program::new(|| {
        let comm = join()?;
        if comm.rank() == 1 {
            hold();
        }
        drop(comm);
        println!("left");
        hold();
        finish_in(join()?)
    });
    let (address, _reservation) = reserved_address();
    let [mut first, mut second] = [0, 1].map(|rank| start_on("one", &program, &address, rank, 2));
    first.after("left");
    await_ranks(&address, 2);
    first.release();
    await_ranks(&address, 3);
    (0..2).for_each(|_| second.release());
    first.exits_with(0, "rank 0 of 2");
    second.exits_with(0, "rank 1 of 2");
}
