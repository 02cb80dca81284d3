//! Standard output and error that are paused, full or non-blocking.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::time::Duration;

use tracing::level_filters::LevelFilter;

use crate::support::{Job, Process, Program, allhands, check_sum, join, sum_once};

/// Makes the pipe non-blocking, and fills it with zeros.
fn fill(pipe: &mut (impl Write + AsFd)) {
    rustix::io::ioctl_fionbio(&*pipe, true).unwrap();
    while pipe.write(&[0; 4096]).is_ok() {}
}

fn read_after_filling(mut pipe: impl Read) -> String {
    let mut text = String::new();
    pipe.read_to_string(&mut text).unwrap();
    text.trim_start_matches('\0').to_owned()
}

/// `command`, with a shell's redirection such as `2>/dev/full`.
fn redirected(command: &Command, redirection: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("exec \"$@\" {redirection}"), "sh"]);
    shell.arg(command.get_program()).args(command.get_args());
    shell.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell
}

/// A named pipe that is full, as it is once `less` has shown its first page.
struct PausedReader {
    folder: tempfile::TempDir,
    filler: File,
}

impl PausedReader {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("log");
        assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
        let mut filler = File::options().read(true).write(true).open(path).unwrap();
        fill(&mut filler);
        Self { folder, filler }
    }

    /// `command`, with this pipe as its standard error, and with much to log there.
    fn of(&self, command: &Command) -> Command {
        let mut command = redirected(command, "2>\"$FOLDER/log\"");
        command.env("FOLDER", self.folder.path()).env("RUST_LOG", "allhands=debug");
        command
    }

    /// Reads until the command has exited.
    fn resume(self) -> String {
        let reader = File::open(self.folder.path().join("log")).unwrap();
        drop(self.filler);
        read_after_filling(reader)
    }
}

fn sum_and_say_so() -> allhands::Result<()> {
    let comm = join()?;
    check_sum(&comm)?;
    comm.close().inspect(|()| println!("finished"))
}

#[test]
fn a_paused_reader_of_the_launchers_log_stops_no_job_and_misses_nothing() {
    #[expect(clippy::redundant_closure, reason = "its type names this test")]
    let program = Program::new(|| sum_and_say_so());
    let reader = PausedReader::new();
    let mut launcher = Process::start(&mut reader.of(&program.launcher("-n 2")));
    (0..2).for_each(|_| drop(launcher.after("finished")));
    let log = reader.resume();
    assert!(log.contains("1 of 2 ranks have arrived"), "{log}");
    launcher.exits_with(0, "");
}

#[test]
fn a_rank_that_waits_for_a_paused_reader_is_not_timed_out() {
    let program = Program::new(|| {
        let comm = join()?;
        match comm.rank() {
            // The launcher and the pipes cannot hold all of this.
            0 => eprint!("{}", "a line of a long report\n".repeat(100_000)),
            _ => println!("waiting"),
        }
        comm.barrier()?;
        comm.close()
    });
    let reader = PausedReader::new();
    let mut command = reader.of(&program.launcher("-n 2"));
    let mut launcher =
        Process::start(command.env("RUST_LOG", "warn").env("ALLHANDS_CALL_TIMEOUT", "4s"));
    launcher.after("waiting");
    std::thread::sleep(Duration::from_secs(6));
    assert_eq!(reader.resume().matches("a line of a long report").count(), 100_000);
    launcher.exits_with(0, "");
}

#[test]
fn a_paused_reader_of_the_coordinators_log_stops_no_job_and_misses_nothing() {
    #[expect(clippy::redundant_closure, reason = "its type names this test")]
    let program = Program::new(|| sum_once());
    let reader = PausedReader::new();
    let mut job = Job::under(reader.of(&allhands("coordinator -n 2")), "");
    job.ranks::<2>(&program).iter_mut().for_each(|rank| rank.exits_with(0, ""));
    let log = reader.resume();
    assert!(log.contains("1 of 2 ranks have arrived"), "{log}");
    job.coordinator.exits_with(0, "");
}

#[test]
fn a_paused_reader_of_a_ranks_log_stops_no_job_and_misses_nothing() {
    let program = Program::new(|| {
        // The Python package sets up its log in this way.
        allhands::cli::log_to_stderr(LevelFilter::WARN);
        sum_and_say_so()
    });
    let (reader, job) = (PausedReader::new(), Job::new("-n 2", ""));
    let mut rank = Process::start(&mut reader.of(&job.configure(program.command(), "RANK=0")));
    job.rank(&program, 1).exits_with(0, "finished");
    rank.after("finished");
    let log = reader.resume();
    assert!(log.contains("all_reduce"), "{log}");
    rank.exits_with(0, "");
}

#[cfg(feature = "federated")]
#[test]
fn a_paused_reader_of_the_hubs_log_stops_no_job_and_cannot_keep_the_hub_running() {
    #[expect(clippy::redundant_closure, reason = "its type names this test")]
    let program = Program::new(|| sum_once());
    let reader = PausedReader::new();
    let mut hub = Process::start(&mut reader.of(&allhands("hub -n 1 --listen 127.0.0.1:0")));
    let mut party = program.command();
    party.env("FEDERATED_SERVER_ADDRESS", hub.after("listening on "));
    Process::start(party.env("FEDERATED_WORLD_SIZE", "1").env("FEDERATED_RANK", "0"))
        .exits_with(0, "joined");
    hub.signal(rustix::process::Signal::TERM);
    hub.exits_with(1, "");
}

#[cfg(target_os = "linux")]
#[test]
fn every_command_reports_a_full_disk() {
    let (folder, job) = (tempfile::tempdir().unwrap(), Job::new("-n 1", ""));
    let status = format!("status {}", job.address);
    let certs = format!("certs --group --out {}", folder.path().display());
    let mut commands = vec![
        "--help",
        "--version",
        "run -n 2 -- echo result",
        "coordinator -n 1",
        &status,
        "bench -n 1 --sizes 8",
        "sketch examples/data/penguins.csv",
    ];
    commands.extend(cfg!(feature = "sim").then_some("sim --seeds 1"));
    if cfg!(feature = "federated") {
        commands.extend(["hub -n 1 --listen 127.0.0.1:0", &certs]);
    }
    for command in commands {
        Process::start(&mut redirected(&allhands(command), ">/dev/full"))
            .exits_with(1, "cannot write to standard output: No space left");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_job_outlasts_a_full_disk_and_the_status_tells_of_the_loss() {
    let launch = |script: &str, redirection: &str| {
        Process::start(&mut redirected(allhands("run -n 1 -- sh -c").arg(script), redirection))
    };
    launch("seq 100000 && echo went on >&2", ">/dev/full").exits_with(1, "[0] went on");
    launch("seq 100000 >&2 && echo went on", "2>/dev/full").exits_with(1, "[0] went on");
    launch("echo result; exit 7", ">/dev/full").exits_with(7, "output was lost");
}

#[cfg(target_os = "linux")]
#[test]
fn a_log_that_a_full_disk_has_lost_shows_in_the_status() {
    #[expect(clippy::redundant_closure, reason = "its type names this test")]
    let program = Program::new(|| sum_once());
    let mut coordinator = redirected(&allhands("coordinator -n 1"), "2>/dev/full");
    coordinator.env_remove("RUST_LOG");
    let mut job = Job::under(coordinator, "");
    job.rank(&program, 0).exits_with(0, "joined");
    job.coordinator.exits_with(1, "");
}

#[test]
fn a_reader_that_has_left_ends_the_ranks_that_write_to_it() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = allhands("run -n 2 -- yes").stdout(writer).output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && !log.contains("lost:"), "{log}");
}

#[test]
fn a_non_blocking_pipe_gets_all_the_output() {
    let commands = ["run -n 1 -- seq 30000", "sketch examples/data/penguins.csv", "--help"];
    let started = commands.map(|command| {
        let (reader, mut writer) = std::io::pipe().unwrap();
        fill(&mut writer);
        (command, reader, allhands(command).stdin(Stdio::null()).stdout(writer).spawn().unwrap())
    });
    // This gives the commands time to find their pipes full. They must pass however long it is.
    std::thread::sleep(Duration::from_millis(500));
    for (command, reader, mut child) in started {
        let output = read_after_filling(reader);
        assert!(child.wait().unwrap().success(), "{command}");
        assert!(output.as_bytes() == allhands(command).output().unwrap().stdout, "{command}");
    }
}
