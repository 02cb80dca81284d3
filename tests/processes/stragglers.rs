//! Live ranks that do not make the call that the others are waiting in, and `allhands status`.

use allhands::Op;

use crate::support::{Job, Process, Program, allhands, hold, join, reserved_address};

#[test]
fn a_straggler_is_warned_of_and_then_named() {
    let program = Program::new(|| {
        tracing_subscriber::fmt().with_ansi(false).init();
        let comm = join()?;
        (0..41).try_for_each(|_| comm.barrier())?;
        if comm.rank() == 2 {
            hold();
        }
        comm.all_reduce(&mut [1], Op::Sum)
    });
    let mut job = Job::new("-n 4", "CALL_TIMEOUT=4s HOST=b");
    let [mut first, second, mut late, last] = job.ranks(&program);
    let whom = format!("s for rank 2 (host b, process {}), which last finished #40", late.id());
    for log in [&mut job.coordinator, &mut first] {
        let warning =
            format!("{whom}; to look, run `allhands status` on host b, over ssh if need be");
        assert!(log.after("all_reduce #41: waiting").ends_with(&warning), "{}", log.output);
    }
    for mut waiter in [first, second, last] {
        assert!(waiter.after("failed: Timeout [2]").ends_with(&whom), "{}", waiter.output);
    }
    late.release();
    late.exits_with(1, "failed: Timeout [2]");
}

#[test]
fn a_chain_of_waits_is_followed_to_its_start() {
    let program = Program::new(|| match join()? {
        comm if comm.rank() == 0 => comm.barrier(),
        comm if comm.rank() == 1 => comm.receive::<u8>(2, 7).map(drop),
        comm => {
            hold();
            comm.close()
        }
    });
    let job = Job::new("-n 3", "CALL_TIMEOUT=3s");
    let [mut first, mut second, _late] = job.ranks(&program);
    for waiter in [&mut first, &mut second] {
        waiter.after("failed: Timeout [2]");
    }
}

#[test]
fn calls_that_exchange_no_frame_are_shown_with_their_lines() {
    let program = Program::new(|| {
        let comm = join()?;
        println!("lines {} {}", line!() + 2, line!() + 3);
        match comm.rank() {
            0 => comm.broadcast(&mut [0u8], 1),
            _ => comm.broadcast(&mut [0u8], 0),
        }
    });
    let job = Job::new("-n 2", "");
    for mut rank in job.ranks::<2>(&program) {
        let lines = rank.after("lines ");
        let error = rank.after("failed: Mismatch [0, 1]");
        for (rank, line) in lines.split(' ').enumerate() {
            let call = format!(
                "rank {rank} called broadcast(1 x u8, root {}) at {}:{line}",
                1 - rank,
                file!()
            );
            assert!(error.contains(&call), "no {call:?} in {error}");
        }
    }
}

#[test]
fn status_shows_each_ranks_host_state_and_call() {
    let program = Program::new(|| {
        let comm = join()?;
        comm.barrier()?;
        if comm.rank() == 1 {
            hold();
        }
        comm.all_reduce(&mut [1.0f32; 3], Op::Sum)?;
        comm.close()
    });
    let mut job = Job::new("-n 2", "TOKEN=secret");
    let mut waiter = job.rank_with(&program, 0, "HOST=a");
    job.await_states(&["joining"]);
    let mut late = job.rank_with(&program, 1, "HOST=b\x1b[2J");
    let status = job.await_states(&["in_call", "computing"]);
    assert_eq!(
        (&status["format"], &status["ranks"][0]["process"]),
        (&1.into(), &waiter.id().into())
    );
    // The first call seen may have been the barrier.
    let table = std::iter::repeat_with(|| job.configure(allhands("status"), "").output().unwrap());
    let mut tables = table.map(|output| String::from_utf8(output.stdout).unwrap()).take(1000);
    let table =
        tables.find(|table| table.contains("#1 all_reduce(3 x f32, Sum) at tests/")).unwrap();
    let rows: Vec<Vec<&str>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
    assert_eq!(
        rows[0],
        ["rank", "host", "process", "state", "finished", "waiting", "waited", "call"]
    );
    assert_eq!(rows[2][..3], ["1", "b\\u{1b}[2J", &late.id().to_string()]);

    Process::start(allhands("status").arg(&job.address)).exits_with(1, "ALLHANDS_TOKEN");
    late.release();
    for process in [&mut waiter, &mut late, &mut job.coordinator] {
        process.exits_with(0, "");
    }
}

#[test]
fn a_rank_says_that_it_cannot_reach_its_coordinator_and_keeps_trying() {
    let program = Program::new(|| {
        tracing_subscriber::fmt().with_ansi(false).init();
        join()?.close()
    });
    let (address, _reservation) = reserved_address();
    let mut rank = Process::start(program.command().env("ALLHANDS_COORDINATOR", &address));
    assert!(rank.after("cannot reach the coordinator at").contains("refused"));
    let _job = Job::new(&format!("-n 1 --listen {address}"), "");
    rank.exits_with(0, "joined");
}
