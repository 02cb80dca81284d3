//! Rank 0 as the coordinator, as under another project's launcher.

use std::time::Duration;

use allhands::Config;
use allhands::blocking::Communicator;
use rustix::process::Signal;

use crate::support::{
    Job, Process, Program, allhands, await_states, check_sum, hold, join, reserved_address,
};

fn launch<const N: usize>(program: &Program, address: &str) -> [Process; N] {
    let mut ranks = std::array::from_fn(|rank| {
        let mut command = program.command();
        command.env("PMI_RANK", rank.to_string()).env("PMI_SIZE", N.to_string());
        Process::start(
            command
                .env("ALLHANDS_COORDINATOR", address)
                .env("ALLHANDS_HOST", format!("host-{}", rank % 2)),
        )
    });
    ranks.iter_mut().for_each(|rank| drop(rank.after("joined")));
    ranks
}

#[test]
fn rank_0_serves_until_the_others_have_left() {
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
