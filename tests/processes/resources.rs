//! Memory, threads, descriptors and processor time, which only a process of its own can measure.
#![cfg(target_os = "linux")]

use std::time::Duration;

use allhands::Op;
use allhands::blocking::Communicator;

use crate::support::{Job, Process, Program, TRANSPORTS, allhands, hold, join, with_file_limit};

/// A figure from `/proc/self/status`.
fn status(key: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

fn peak_kib() -> usize {
    status("VmHWM:")
}

fn run_on_each_transport(program: &Program, options: &str) {
    for transport in TRANSPORTS {
        let mut launcher =
            Process::start(program.launcher(options).env("ALLHANDS_TRANSPORT", transport));
        launcher.exits_with(0, "joined");
        println!("{transport}:\n{}", launcher.output);
    }
}

#[test]
fn a_hundred_thousand_small_calls_run_in_flat_memory() {
    let program = Program::new(|| {
        let comm = join()?;
        let calls = |count: usize| {
            // A loaded machine can take minutes over these, and only silence counts as a hang.
            let mut indices = (0..count).inspect(|index| {
                if index % 10_000 == 0 {
                    println!("call {index}")
                }
            });
            indices.try_for_each(|index| match index % 8 {
                0 => comm.all_reduce(&mut [index; 5], Op::Sum),
                1 => comm.all_gather_v(&vec![0u8; index % 7]).map(drop),
                2 => comm.all_gather_value(index.to_string()).map(drop),
                3 => comm.block_on(|comm| comm.barrier()),
                4 => comm.send(&[index], 1 - comm.rank(), index as u64),
                5 => comm.receive::<usize>(1 - comm.rank(), index as u64 - 1).map(drop),
                _ => comm.broadcast(&mut [index], index % 2),
            })
        };
        // With only these, a root never has to wait.
        let broadcasts = |count| (0..count).try_for_each(|_| comm.broadcast(&mut [0], 0));
        calls(10_000).and_then(|()| broadcasts(10_000))?;
        let before = peak_kib();
        calls(100_000).and_then(|()| broadcasts(100_000))?;
        assert!(peak_kib() < before + 1024, "grew from {before} to {} KiB", peak_kib());
        comm.close()
    });
    run_on_each_transport(&program, "-n 2");
}

fn all_reduce_in_little_memory(bytes: usize) -> allhands::Result<()> {
    let comm = join()?;
    let mut buffer = vec![1u32; bytes / 4];
    comm.all_reduce(&mut buffer, Op::Sum)?;
    assert!(buffer.iter().all(|&sum| sum as usize == comm.world_size()));
    let extra_kib = peak_kib() - bytes / 1024;
    println!("the whole process took {extra_kib} KiB beyond the buffer");
    assert!(extra_kib < 32 * 1024);
    comm.close()
}

#[test]
fn a_large_all_reduce_needs_no_second_buffer() {
    run_on_each_transport(&Program::new(|| all_reduce_in_little_memory(128 << 20)), "-n 3");
}

#[test]
#[ignore = "needs gigabytes"]
fn a_huge_all_reduce_needs_no_second_buffer() {
    run_on_each_transport(&Program::new(|| all_reduce_in_little_memory(1 << 30)), "-n 4");
}

#[test]
fn joining_and_closing_100_times_leaks_no_thread_or_descriptor() {
    let program = Program::new(|| {
        let cycle = || {
            let comm = join()?;
            comm.duplicate()?.all_reduce(&mut [0; 100], Op::Sum)?;
            comm.close()?;
            Communicator::in_memory(2).map(drop)
        };
        let held = || (status("Threads:"), std::fs::read_dir("/proc/self/fd").unwrap().count());
        // tokio opens one pipe, for signals, that lasts as long as the process.
        cycle()?;
        let before = held();
        (0..100).try_for_each(|_| cycle())?;
        // The kernel may list a thread for a moment after it has been joined.
        let is_clean = (0..1000).any(|_| {
            std::thread::sleep(Duration::from_millis(10));
            held().0 <= before.0 && held().1 <= before.1
        });
        assert!(is_clean, "{before:?} became {:?}", held());
        Ok(())
    });
    run_on_each_transport(&program, "-n 2");
}

#[test]
fn a_waiting_rank_uses_under_2_percent_of_a_core() {
    let program = Program::new(|| {
        let comm = join()?;
        // The driver task stands by during these calls, and must then go to sleep beside the receive.
        let handle = allhands::binding::asynchronous(&comm);
        (0..100).try_for_each(|_| comm.block_on(|it| it.barrier()))?;
        let _unattended = handle.receive::<u8>(1 - comm.rank(), 0);
        println!("linked");
        if comm.rank() == 1 {
            hold();
        }
        comm.barrier()
    });
    for transport in TRANSPORTS {
        let job = Job::new("-n 2", &format!("TRANSPORT={transport}"));
        let [mut waiting, mut late] = job.ranks(&program);
        waiting.after("linked");
        let ticks = || -> u64 {
            let stat = std::fs::read_to_string(format!("/proc/{}/stat", waiting.id())).unwrap();
            let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
            fields.skip(11).take(2).map(|field| field.parse::<u64>().unwrap()).sum()
        };
        let before = ticks();
        std::thread::sleep(Duration::from_secs(3));
        // A tick is 1% of a second.
        assert!(ticks() - before < 2 * 3, "{} ticks in 3 s", ticks() - before);
        late.release();
        waiting.exits_with(0, "");
    }
}

#[test]
fn a_group_of_256_processes_fits_in_1024_descriptors() {
    let program = Program::new(|| {
        let (comm, mut count) = (join()?, [1; 1000]);
        comm.all_reduce(&mut count, Op::Sum)?;
        assert_eq!(count, [256; 1000]);
        comm.close()
    });
    Process::start(&mut with_file_limit(1024, &program.launcher("-n 256")))
        .exits_with(0, "[255] joined");
}

#[test]
fn a_coordinator_warns_of_a_limit_on_files_that_its_ranks_would_pass() {
    let coordinator = allhands("coordinator -n 100");
    let advice =
        Process::start(&mut with_file_limit(200, &coordinator)).after("may open 200 files");
    assert!(advice.contains("needs 132, and 232 for them to recover"), "{advice}");
}
