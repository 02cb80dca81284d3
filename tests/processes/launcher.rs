//! `allhands run`

#[path = "../../examples/train.rs"]
pub mod train;

use std::io::Read;

use rustix::process::Signal;

use crate::support::{Process, Program, allhands, join};

#[test]
fn four_processes_learn_the_digits_over_tcp() {
    #[expect(clippy::redundant_closure, reason = "its type names this test")]
    let program = Program::new(|| train::main());
    let mut launcher = Process::start(program.launcher("-n 4").env("ALLHANDS_TRANSPORT", "tcp"));
    let last_epoch = launcher.after("[0] epoch 30");
    assert!(last_epoch.rsplit(' ').next().unwrap().parse::<f32>().unwrap() >= 0.96);
    launcher.exits_with(0, "[0] all 4 ranks hold the same weights");
}

#[test]
fn ranks_inherit_the_environment_and_their_lines_get_a_prefix() {
    let script = r#"printf "$WORD $ALLHANDS_RANK of $ALLHANDS_WORLD_SIZE"; echo oops >&2"#;
    let output = allhands("run -n 2 -- sh -c").arg(script).env("WORD", "hi").output().unwrap();
    let sorted = |bytes: &[u8]| {
        let mut lines: Vec<String> =
            str::from_utf8(bytes).unwrap().lines().map(Into::into).collect();
        lines.sort();
        lines
    };
    assert!(output.status.success());
    assert_eq!(sorted(&output.stdout), ["[0] hi 0 of 2", "[1] hi 1 of 2"]);
    assert_eq!(sorted(&output.stderr), ["[0] oops", "[1] oops"]);
}

#[test]
fn ranks_get_the_variables_of_torchrun() {
    let script = "echo $RANK $LOCAL_RANK of $WORLD_SIZE $LOCAL_WORLD_SIZE at $MASTER_ADDR, \
                  $OMP_NUM_THREADS threads, $TORCHELASTIC_USE_AGENT_STORE, port $MASTER_PORT";
    let mut command = allhands("run -n 2 -- sh -c");
    command.arg(script).env("OMP_NUM_THREADS", "7").env("TORCHELASTIC_USE_AGENT_STORE", "True");
    let output = String::from_utf8(command.output().unwrap().stdout).unwrap();
    let port: u16 = output.trim().rsplit(' ').next().unwrap().parse().unwrap();
    for rank in 0..2 {
        let line = format!("{rank} {rank} of 2 2 at 127.0.0.1, 7 threads, False, port {port}");
        assert!(output.contains(&line), "{output}");
    }
}

#[test]
fn the_first_failure_is_reported_and_the_others_get_to_speak() {
    let program = Program::new(|| match join()? {
        comm if comm.rank() == 2 => std::process::exit(7),
        comm if comm.rank() == 3 => loop {
            std::thread::park();
        },
        comm => comm.barrier(),
    });
    let mut launcher = Process::start(&mut program.launcher("-n 4"));
    launcher.exits_with(7, "allhands: rank 2 failed first: it exited with status 7");
    for rank in 0..2 {
        assert!(launcher.output.contains(&format!("[{rank}] failed: RankLost [2]")));
    }
}

#[test]
fn a_rank_that_dies_before_joining_ends_the_wait() {
    let program = Program::new(|| {
        if std::env::var("ALLHANDS_RANK").unwrap() == "1" {
            rustix::process::kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
        }
        join().map(drop)
    });
    let mut launcher = Process::start(&mut program.launcher("-n 2"));
    launcher.exits_with(137, "rank 1 failed first: it was killed by signal 9 (SIGKILL)");
    assert!(launcher.output.contains("[0] failed: Join [1]"), "{}", launcher.output);
}

#[test]
fn no_rank_nor_its_child_outlives_the_launcher() {
    // Each process holds the write end of a pipe, which therefore closes when the last one ends.
    let script = "trap '' INT TERM; sleep 600 & echo ready; wait";
    let signals = [(Signal::INT, Some(130)), (Signal::TERM, Some(143)), (Signal::KILL, None)];
    for (signal, code) in signals {
        let folder = tempfile::tempdir().unwrap();
        let fifo = folder.path().join("fifo");
        assert!(std::process::Command::new("mkfifo").arg(&fifo).status().unwrap().success());
        let mut command = allhands("run -n 3 -- sh -c");
        command.arg(format!("exec 9>\"$0\"; {script}")).arg(&fifo);
        let mut launcher = Process::start(&mut command);
        let mut pipe = std::fs::File::open(&fifo).unwrap();
        (0..3).for_each(|_| drop(launcher.after("ready")));
        launcher.signal(signal);
        assert_eq!(launcher.finish().code(), code);

        let (ended, has_ended) = std::sync::mpsc::channel();
        std::thread::spawn(move || ended.send(pipe.read(&mut [0]).unwrap()));
        assert_eq!(has_ended.recv_timeout(std::time::Duration::from_secs(60)), Ok(0));
    }
}

#[test]
fn a_program_that_cannot_start_is_named() {
    Process::start(&mut allhands("run -n 2 -- ./no-such-program")).exits_with(1, "no-such-program");
}

#[cfg(target_os = "linux")]
#[test]
fn bound_ranks_share_out_the_cores() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap().count() as usize;
    let cores_of_ranks = |options: &str| {
        let mut command = allhands(&format!("run {options} --no-prefix -- grep Cpus_allowed_list"));
        let lines = command.arg("/proc/self/status").output().unwrap().stdout;
        let mut lists = Vec::from_iter(str::from_utf8(&lines).unwrap().lines().map(str::to_owned));
        lists.sort();
        lists
    };
    let everywhere = cores_of_ranks("-n 1");
    assert_eq!(cores_of_ranks("-n 2"), [&everywhere[..], &everywhere].concat());
    assert_eq!(cores_of_ranks("-n 1 --bind"), everywhere);

    let crowded = cores_of_ranks(&format!("-n {} --bind", 2 * allowed));
    let sharers = Vec::from_iter(crowded.chunk_by(|a, b| a == b).map(<[_]>::len));
    assert_eq!(sharers, vec![2; allowed]);
    assert!(crowded.iter().all(|list| !list.contains(['-', ','])), "{crowded:?}");
}
