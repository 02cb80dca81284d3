//! `allhands run --trace`, the setting behind it, and `allhands status --watch`.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use allhands::Op;
use rustix::process::Signal;

use crate::support::{Job, PATIENCE, Process, Program, allhands, hold, join, variables};

/// Waits until the trace has this text, and returns the trace.
fn await_text(file: &Path, text: &str) -> String {
    let start = Instant::now();
    loop {
        let trace = std::fs::read_to_string(file).unwrap_or_default();
        if trace.contains(text) {
            return trace;
        }
        assert!(start.elapsed() < PATIENCE, "no {text:?} in {trace}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn a_job_that_is_stopped_leaves_a_trace_with_the_call_in_which_it_was_stuck() {
    let program = Program::new(|| {
        let comm = join()?;
        comm.all_reduce(&mut [1u8], Op::Sum)?;
        match comm.rank() {
            0 => comm.barrier(),
            _ => loop {
                std::thread::park();
            },
        }
    });
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("trace.json");
    let mut launcher =
        Process::start(program.launcher("-n 2 --trace trace.json").current_dir(&folder));
    await_text(&file, "barrier()");
    launcher.signal(Signal::INT);
    launcher.exits_with(130, "stopped by");
    let trace: serde_json::Value = serde_json::from_str(&await_text(&file, "")).unwrap();
    let is_call = |it: &&serde_json::Value| it["tid"] == 0 && it["args"]["source"].is_string();
    let calls = Vec::from_iter(trace["traceEvents"].as_array().unwrap().iter().filter(is_call));
    let [sum, barrier] = calls[..] else { panic!("{trace}") };
    assert!(sum["args"]["outcome"] == "ok" && barrier["args"]["outcome"] != "ok", "{trace}");
    assert_eq!(folder.path().read_dir().unwrap().count(), 1, "a draft is left");
}

#[test]
fn a_path_that_cannot_be_written_is_refused_before_any_rank_joins() {
    let program = Program::new(|| join()?.close());
    let folder = tempfile::tempdir().unwrap();
    for path in [&folder.path().join("missing/trace.html"), folder.path()] {
        let mut hosting = program.command();
        hosting.envs(variables("COORDINATOR=127.0.0.1:1 WORLD_SIZE=2 HOST_COORDINATOR=1"));
        for mut command in [program.launcher("-n 2"), allhands("coordinator -n 2"), hosting] {
            let mut process = Process::start(command.env("ALLHANDS_TRACE", path));
            process.exits_with(1, &format!("cannot write the trace to {path:?}"));
            assert!(!process.output.contains("joined"));
        }
    }
}

#[test]
fn only_the_coordinators_own_path_is_written_and_losing_its_folder_fails_no_job() {
    let program = Program::new(|| {
        let comm = join()?;
        hold();
        comm.barrier()?;
        comm.close()
    });
    let folder = tempfile::tempdir().unwrap();
    let [own, theirs] = ["own/trace.html", "theirs.html"].map(|it| folder.path().join(it));
    std::fs::create_dir(own.parent().unwrap()).unwrap();
    let mut coordinator = allhands("coordinator -n 1");
    coordinator.env("ALLHANDS_TRACE", &own);
    let mut job = Job::under(coordinator, "");
    let mut rank =
        Process::start(job.configure(program.command(), "").env("ALLHANDS_TRACE", &theirs));
    assert!(await_text(&own, "group 1 forms").starts_with("<!"));
    std::fs::rename(own.parent().unwrap(), folder.path().join("moved")).unwrap();
    rank.release();
    rank.exits_with(0, "");
    job.coordinator.exits_with(0, "cannot write the trace");
    assert!(!theirs.exists());
}

#[test]
fn a_watch_follows_a_recovery_and_ends_quietly_when_its_reader_leaves() {
    let program = Program::new(|| {
        let comm = join()?;
        if comm.rank() == 2 {
            hold();
        }
        comm.barrier().unwrap_err();
        let _next = comm.recover()?;
        hold();
        Ok(())
    });
    let job = Job::new("-n 3", "");
    let [_first, _second, third] = job.ranks(&program);
    let mut command = job.configure(allhands("status --watch"), "");
    let mut watch = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut next_table = || lines.by_ref().take_while(|it| !it.is_empty()).collect::<Vec<_>>();
    let table = next_table();
    assert!(table.len() == 4 && table[0].starts_with("rank  host"), "{table:?}");
    drop(third);
    let start = Instant::now();
    while let table = next_table()
        && (table.len() != 3 || !table[0].starts_with("rank  host"))
    {
        assert!(start.elapsed() < PATIENCE, "{table:?}");
    }
    drop(lines);
    let output = watch.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}
