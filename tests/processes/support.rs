//! Starts processes for the tests, and makes sure that none is left behind.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use allhands::blocking::Communicator;
use allhands::{Config, Op, Result};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, waitid};

/// Turns a hang into a failed test.
pub const PATIENCE: Duration = Duration::from_secs(120);
const IS_RANK: &str = "TEST_IS_A_RANK";

pub const TRANSPORTS: [&str; 2] = ["shm", "tcp"];

/// What the ranks of a test do.
pub struct Program(Vec<String>);

impl Program {
    /// A rank is this executable, running the same test again. So this must be the test's first
    /// statement: in a rank it runs `work` and exits.
    pub fn new(work: impl FnOnce() -> Result<()>) -> Self {
        let (_, path) = std::any::type_name_of_val(&work).split_once("::").unwrap();
        if std::env::var_os(IS_RANK).is_some() {
            let outcome = work();
            if let Err(error) = &outcome {
                println!("failed: {:?} {:?} {error}", error.kind(), error.ranks());
            }
            std::process::exit(outcome.is_err().into());
        }
        let executable = std::env::current_exe().unwrap().to_str().unwrap().to_owned();
        let test = path.trim_end_matches("::{{closure}}");
        let options = ["--exact", test, "--nocapture", "--quiet", "--include-ignored"];
        Self([executable].into_iter().chain(options.map(String::from)).collect())
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.0[0]);
        command.args(&self.0[1..]).env(IS_RANK, "1");
        command
    }

    /// `allhands run` with these options, on this program.
    pub fn launcher(&self, options: &str) -> Command {
        let mut command = allhands(&format!("run {options} --"));
        command.args(&self.0).env(IS_RANK, "1");
        command
    }
}

pub fn allhands(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_allhands"));
    command.args(arguments.split_whitespace());
    command
}

/// Joins the group in the environment, and says so.
pub fn join() -> Result<Communicator> {
    let comm = Communicator::join(Config::from_env()?)?;
    println!("joined as process {}", std::process::id());
    Ok(comm)
}

/// Checks a sum to which every rank adds, large enough to need every link that a group has.
pub fn check_sum(comm: &Communicator) -> Result<()> {
    let (mut sums, size) = (vec![comm.rank() + 1; 50_000], comm.world_size());
    comm.all_reduce(&mut sums, Op::Sum)?;
    assert!(sums.iter().all(|&sum| sum == size * (size + 1) / 2), "a wrong sum");
    Ok(())
}

/// Joins, checks a sum and closes.
pub fn sum_once() -> Result<()> {
    let comm = join()?;
    check_sum(&comm)?;
    comm.close()
}

/// Joins, and once released has rank 0 open the first link. Then checks a sum and closes.
pub fn dial_from_rank_0() -> Result<()> {
    let comm = join()?;
    hold();
    comm.broadcast(&mut [0u8], 0)?;
    check_sum(&comm)?;
    comm.close()
}

/// Prints an error that the rank means to survive.
pub fn note(outcome: Result<()>) {
    let error = outcome.unwrap_err();
    println!("noted: {:?} {:?} {error}", error.kind(), error.ranks());
}

/// Prints who is in a new group, checks that it works, and closes it.
pub fn finish_in(comm: Communicator) -> Result<()> {
    check_sum(&comm)?;
    let origins: Vec<usize> = comm.origins().iter().map(|origin| origin.rank).collect();
    println!("rank {} of {}, from {origins:?}", comm.rank(), comm.world_size());
    comm.close()
}

/// In a rank, waits for [`Process::release`].
pub fn hold() {
    std::io::stdin().read_line(&mut String::new()).unwrap();
}

/// A running process, which is killed when this is dropped.
pub struct Process {
    child: Child,
    lines: Receiver<String>,
    /// Its standard output and error so far.
    pub output: String,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let (reader, writer) = std::io::pipe().unwrap();
        command.stdin(Stdio::piped()).stdout(writer.try_clone().unwrap()).stderr(writer);
        let child = command.spawn().unwrap();
        // The command would hold the pipe open.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let (sender, lines) = channel();
        std::thread::spawn(move || {
            BufReader::new(reader)
                .lines()
                .map_while(|line| line.ok())
                .try_for_each(|l| sender.send(l))
        });
        Self { child, lines, output: String::new() }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Waits for a line with `text` in it, and returns what follows that text.
    #[track_caller]
    pub fn after(&mut self, text: &str) -> String {
        while let Some(line) = self.next_line() {
            if let Some((_, rest)) = line.split_once(text) {
                return rest.to_owned();
            }
        }
        panic!("no {text:?} in:\n{}", self.output)
    }

    /// Waits until it has ended, and so has everything else that holds its output open.
    #[track_caller]
    pub fn finish(&mut self) -> ExitStatus {
        self.await_end();
        self.child.wait().unwrap()
    }

    /// As [`finish`](Self::finish), but leaves its standard input open.
    #[track_caller]
    pub fn await_end(&mut self) {
        while self.next_line().is_some() {}
    }

    #[track_caller]
    pub fn exits_with(&mut self, code: i32, text: &str) {
        assert_eq!(self.finish().code(), Some(code), "{}", self.output);
        assert!(self.output.contains(text), "no {text:?} in:\n{}", self.output);
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Makes [`after`](Self::after) pass over what has been printed so far.
    pub fn skip_output(&mut self) {
        self.lines.try_iter().for_each(|line| self.output += &format!("{line}\n"));
    }

    pub fn signal(&self, signal: Signal) {
        let pid = Pid::from_child(&self.child);
        rustix::process::kill_process(pid, signal).unwrap();
        // On a loaded machine, some of its threads may run on for a while after the signal is sent.
        if signal == Signal::STOP {
            let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            waitid(WaitId::Pid(pid), options).unwrap();
        }
    }

    pub fn release(&mut self) {
        writeln!(self.child.stdin.as_ref().unwrap()).unwrap();
    }

    #[track_caller]
    fn next_line(&mut self) -> Option<String> {
        match self.lines.recv_timeout(PATIENCE) {
            Err(RecvTimeoutError::Timeout) => panic!("it hangs, after:\n{}", self.output),
            line => line.ok().inspect(|line| self.output += &format!("{line}\n")),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Turns `TRANSPORT=tcp CALL_TIMEOUT=1s` into variables.
pub fn variables(settings: &str) -> impl Iterator<Item = (String, &str)> {
    settings.split_whitespace().map(|setting| {
        let (name, value) = setting.split_once('=').unwrap();
        (format!("ALLHANDS_{name}"), value)
    })
}

/// `command`, with room for only this many open files.
pub fn with_file_limit(limit: usize, command: &Command) -> Command {
    let mut limited = Command::new("sh");
    limited.args(["-c", &format!("ulimit -n {limit} && exec \"$@\""), "sh"]);
    limited.arg(command.get_program()).args(command.get_args());
    limited.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    limited
}

/// Runs `allhands status --json` until the ranks are in these states, and returns its JSON.
#[track_caller]
pub fn await_states(command: impl Fn() -> Command, states: &[&str]) -> serde_json::Value {
    let start = Instant::now();
    loop {
        let status: serde_json::Value =
            serde_json::from_slice(&command().output().unwrap().stdout).unwrap();
        if status["ranks"].as_array().unwrap().iter().map(|rank| &rank["state"]).eq(states) {
            return status;
        }
        assert!(start.elapsed() < PATIENCE, "never {states:?}: {status}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A free port for a process to listen on later, at another loopback address than the listener's.
/// No other test is given it while the listener is kept.
pub fn reserved_port() -> (u16, TcpListener) {
    let reservation = TcpListener::bind("127.0.0.4:0").unwrap();
    (reservation.local_addr().unwrap().port(), reservation)
}

/// A [`reserved_port`] with an address to use it at.
pub fn reserved_address() -> (String, TcpListener) {
    let (port, reservation) = reserved_port();
    (format!("127.0.0.10:{port}"), reservation)
}

/// `allhands coordinator`, and a way to start ranks for it.
pub struct Job {
    pub coordinator: Process,
    pub address: String,
    settings: String,
}

impl Job {
    /// `settings` are for the coordinator and the ranks, as [`variables`] takes them.
    pub fn new(options: &str, settings: &str) -> Self {
        Self::under(allhands(&format!("coordinator {options}")), settings)
    }

    pub fn under(mut coordinator: Command, settings: &str) -> Self {
        let mut coordinator = Process::start(coordinator.envs(variables(settings)));
        let address = coordinator.after("listening on ");
        Self { coordinator, settings: format!("COORDINATOR={address} {settings}"), address }
    }

    /// `command`, with the job's settings and then these.
    pub fn configure(&self, mut command: Command, settings: &str) -> Command {
        command.envs(variables(&self.settings).chain(variables(settings)));
        command
    }

    pub fn rank(&self, program: &Program, rank: usize) -> Process {
        self.rank_with(program, rank, "")
    }

    pub fn rank_with(&self, program: &Program, rank: usize, settings: &str) -> Process {
        Process::start(&mut self.configure(program.command(), &format!("RANK={rank} {settings}")))
    }

    #[track_caller]
    pub fn await_states(&self, states: &[&str]) -> serde_json::Value {
        await_states(|| self.configure(allhands("status --json"), ""), states)
    }

    /// Starts ranks `0..N`, and waits until they have joined.
    pub fn ranks<const N: usize>(&self, program: &Program) -> [Process; N] {
        let mut ranks = std::array::from_fn(|rank| self.rank(program, rank));
        ranks.iter_mut().for_each(|rank| drop(rank.after("joined")));
        ranks
    }
}
