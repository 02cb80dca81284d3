//! What `allhands run` passes on from its ranks, and what it says itself.

use std::io::{Read, Write};
use std::process::Stdio;

use rustix::process::{Signal, getpid, kill_process};

use crate::support::{Process, Program, allhands, check_sum, finish_in, hold, join, note};

fn variable(name: &str) -> String {
    std::env::var(format!("ALLHANDS_{name}")).unwrap()
}

#[test]
fn an_unfinished_line_is_shown_while_its_rank_waits() {
    // The shell gives up by itself, so that output that is held back fails the test without a hang.
    let script = r"(sleep 60; kill $$) >&- 2>&- &
                   printf 'loading'; read _; printf ' done\n\r1%%'; read _; printf '\r2%%'";
    let mut command = allhands("run -n 1 -- sh -c");
    command.arg(script).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut launcher = command.spawn().unwrap();
    for expected in ["[0] loading", " done\n\r[0] 1%", "\r[0] 2%\n"] {
        let mut shown = vec![0; expected.len()];
        launcher.stdout.as_mut().unwrap().read_exact(&mut shown).unwrap();
        assert_eq!(str::from_utf8(&shown), Ok(expected));
        let _ = writeln!(launcher.stdin.as_ref().unwrap());
    }
    assert!(launcher.wait().unwrap().success());
}

#[test]
fn without_the_prefix_a_sketch_gives_the_same_json_as_alone() {
    let sketch = "sketch examples/data/penguins.csv --json";
    let mut launched = allhands("run -n 2 --no-prefix --");
    launched.arg(env!("CARGO_BIN_EXE_allhands")).args(sketch.split(' '));
    let [launched, alone] = [launched, allhands(sketch)].map(|mut it| it.output().unwrap().stdout);
    assert_eq!(launched, alone);
    let cuts: allhands::sketch::Cuts = serde_json::from_slice(&launched).unwrap();
    assert_eq!(cuts.column(0), [0.0, 1.0, 2.0]);
}

#[test]
fn ranks_share_the_cores_and_python_does_not_buffer() {
    let mut command = allhands("run -n 2 -- sh -c");
    command.arg("echo $OMP_NUM_THREADS threads, $PYTHONUNBUFFERED.");
    command.env_remove("OMP_NUM_THREADS").env_remove("PYTHONUNBUFFERED");
    let share = (std::thread::available_parallelism().unwrap().get() / 2).max(1);
    Process::start(&mut command).exits_with(0, &format!("[1] {share} threads, 1."));
    Process::start(command.env("PYTHONUNBUFFERED", "")).exits_with(0, "threads, .");
}

#[test]
fn survivors_that_are_stopped_learn_of_min_ranks() {
    let program = Program::new(|| {
        let comm = join()?;
        if comm.rank() == 1 {
            // Its failure is seen only once the others have recovered, however slow they are.
            comm.abort("disk full");
            drop(comm);
            let fifo = std::env::var("FIFO").unwrap();
            std::fs::read(fifo).unwrap();
            std::process::exit(7);
        }
        note(std::iter::repeat(&comm).try_for_each(check_sum));
        let comm = comm.recover()?;
        if comm.rank() == 0 {
            std::fs::write(std::env::var("FIFO").unwrap(), "").unwrap();
            hold();
        }
        comm.barrier()
    });
    let folder = tempfile::tempdir().unwrap();
    let fifo = folder.path().join("fifo");
    assert!(std::process::Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    let mut launcher = Process::start(program.launcher("-n 3").env("FIFO", fifo));
    launcher.after("allhands: stopping rank 0, [2] (now rank 1), as a rank has failed");
    launcher.after("allhands: [1] failed first: it exited with status 7");
    launcher.exits_with(7, "the others had recovered, but without --min-ranks");
}

#[test]
fn a_frozen_rank_ends_the_job_without_min_ranks_even_if_the_others_recover() {
    let program = Program::new(|| {
        let comm = join()?;
        if comm.rank() == 1 {
            kill_process(getpid(), Signal::STOP).unwrap();
        }
        note(std::iter::repeat(&comm).try_for_each(check_sum));
        comm.recover()?.close()
    });
    let mut launcher =
        Process::start(program.launcher("-n 3").env("ALLHANDS_LIVENESS_TIMEOUT", "2s"));
    launcher.after("as it was silent for the liveness timeout");
    launcher.exits_with(128 + 9, "the others had recovered, but without --min-ranks");
}

#[test]
fn a_kill_is_explained_and_a_renumbered_process_has_one_name() {
    let program = Program::new(|| {
        let comm = join()?;
        if comm.rank() == 1 {
            kill_process(getpid(), Signal::STOP).unwrap();
        }
        note(std::iter::repeat(&comm).try_for_each(check_sum));
        let comm = comm.recover()?;
        if comm.rank() == 1 {
            std::process::exit(7);
        }
        comm.barrier()
    });
    let mut command = program.launcher("-n 3 --min-ranks 2");
    let mut launcher = Process::start(command.env("ALLHANDS_LIVENESS_TIMEOUT", "2s"));
    launcher.after("allhands: killing rank 1, as it was silent for the liveness timeout");
    launcher.after("allhands: the job goes on in a group of 2: rank 0, [2] (now rank 1)");
    launcher.after("allhands: [2] (now rank 1) failed first: it exited with status 7");
    launcher.exits_with(7, "allhands: the group's error: rank 1 (");
    assert!(launcher.output.contains("was killed by the launcher"), "{}", launcher.output);
}

#[test]
fn a_job_that_begins_again_says_so() {
    let program = Program::new(|| match join()? {
        comm if variable("RESTART_COUNT") == "0" => std::process::exit(comm.rank() as i32 + 1),
        comm => finish_in(comm),
    });
    let mut launcher = Process::start(&mut program.launcher("-n 2 --restarts 2"));
    launcher.exits_with(0, "allhands: every rank died, so the job begins again");
}
