//! Where ranks listen, what they advertise, and what they say when that is wrong.

use std::net::TcpListener;

use crate::support::{
    Job, Process, Program, dial_from_rank_0, hold, join, reserved_port, sum_once, with_file_limit,
};

#[test]
fn ranks_on_ipv4_and_ipv6_share_a_group() {
    #[expect(clippy::redundant_closure, reason = "its type names this test")]
    let program = Program::new(|| sum_once());
    if TcpListener::bind("[::1]:0").is_err() {
        return eprintln!("skipped: this host has no IPv6 loopback");
    }
    let job = Job::new("-n 2", "TRANSPORT=tcp");
    let mut ranks = [job.rank(&program, 0), job.rank_with(&program, 1, "BIND=::1")];
    ranks.iter_mut().for_each(|rank| rank.exits_with(0, ""));
}

#[test]
fn a_place_where_a_rank_cannot_listen_is_named_with_its_setting() {
    let program = Program::new(|| join().map(drop));
    let (job, taken) = (Job::new("-n 2", ""), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = taken.local_addr().unwrap().port();
    for (settings, text) in [
        (
            format!("PORTS={port}"),
            format!("ports {port} to {port} of 127.0.0.1 are all in use; widen ALLHANDS_PORTS"),
        ),
        ("BIND=192.0.2.1".into(), "cannot listen on 192.0.2.1:0 (see ALLHANDS_BIND)".into()),
    ] {
        job.rank_with(&program, 0, &settings).exits_with(1, &text);
    }
}

#[test]
fn a_wrong_address_is_named_and_another_job_that_answers_there_is_unharmed() {
    #[expect(clippy::redundant_closure, reason = "its type names this test")]
    let program = Program::new(|| dial_from_rank_0());
    let (port, _reservation) = reserved_port();
    let start = |settings: &str| {
        let job = Job::new("-n 2", "TRANSPORT=tcp");
        let mut ranks = [
            job.rank(&program, 0),
            job.rank_with(&program, 1, &format!("PORTS={port} {settings}")),
        ];
        ranks.iter_mut().for_each(|rank| drop(rank.after("joined")));
        (ranks, job)
    };
    let (mut bystanders, _job) = start("BIND=127.0.0.5");
    for (host, why) in
        [("127.0.0.5", "another rank or another job answered"), ("127.0.0.7", "Connection refused")]
    {
        let (mut ranks, _job) = start(&format!("BIND=127.0.0.6 ADVERTISE={host}"));
        ranks.iter_mut().for_each(Process::release);
        for rank in &mut ranks {
            let error = rank.after("failed: LinkLost [0, 1]");
            assert!(
                error.contains(&format!("{host}:{port}: {why}"))
                    && error.contains("ALLHANDS_ADVERTISE"),
                "{error}"
            );
        }
    }
    bystanders.iter_mut().for_each(Process::release);
    bystanders.iter_mut().for_each(|rank| rank.exits_with(0, ""));
}

#[test]
fn a_rank_without_descriptors_says_so_whether_it_dials_or_is_dialled() {
    let program = Program::new(|| {
        let comm = join()?;
        let hoard = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok());
        let _hoard: Vec<_> = hoard.take(comm.rank() * 1000).collect();
        println!("ready");
        hold();
        comm.broadcast(&mut [0u8], std::env::var("ALLHANDS_TEST_ROOT").unwrap().parse().unwrap())?;
        comm.close()
    });
    for root in 0..2 {
        let job = Job::new("-n 2", &format!("LIVENESS_TIMEOUT=2s TEST_ROOT={root}"));
        let short = job.configure(program.command(), "RANK=1");
        let mut ranks = [job.rank(&program, 0), Process::start(&mut with_file_limit(64, &short))];
        ranks.iter_mut().for_each(|rank| drop(rank.after("ready")));
        ranks.iter_mut().for_each(Process::release);
        ranks.iter_mut().for_each(|rank| rank.exits_with(1, "raise the limit on open files"));
    }
}

#[test]
fn a_coordinator_without_descriptors_says_so() {
    let program = Program::new(|| join().map(drop));
    let command = with_file_limit(24, &crate::support::allhands("coordinator -n 20"));
    let mut job = Job::under(command, "");
    let mut ranks: Vec<Process> = (0..20).map(|rank| job.rank(&program, rank)).collect();
    for process in ranks.iter_mut().chain([&mut job.coordinator]) {
        process.exits_with(1, "cannot take another rank: Too many open files");
    }
}
