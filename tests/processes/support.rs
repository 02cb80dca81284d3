//! Starts processes for the tests, and makes sure that none is left behind.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use allhands::blocking::Communicator;
use allhands::{Config, Result};
use rustix::process::{Pid, Signal};

/// Turns a hang into a failed test.
const PATIENCE: Duration = Duration::from_secs(120);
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
        while self.next_line().is_some() {}
        self.child.wait().unwrap()
    }

    #[track_caller]
    pub fn exits_with(&mut self, code: i32, text: &str) {
        assert_eq!(self.finish().code(), Some(code), "{}", self.output);
        assert!(self.output.contains(text), "no {text:?} in:\n{}", self.output);
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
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

/// `allhands coordinator`, and a way to start ranks for it.
pub struct Job {
    pub coordinator: Process,
    settings: Vec<(String, String)>,
}

impl Job {
    /// `settings` are for the ranks, as in `TRANSPORT=tcp CALL_TIMEOUT=1s`.
    pub fn new(options: &str, settings: &str) -> Self {
        let mut coordinator = Process::start(&mut allhands(&format!("coordinator {options}")));
        let address = coordinator.after("listening on ");
        let settings = format!("COORDINATOR={address} {settings}");
        let settings = settings.split_whitespace().map(|setting| {
            let (name, value) = setting.split_once('=').unwrap();
            (format!("ALLHANDS_{name}"), value.to_owned())
        });
        Self { coordinator, settings: settings.collect() }
    }

    pub fn rank(&self, program: &Program, rank: usize) -> Process {
        let mut command = program.command();
        Process::start(command.envs(self.settings.clone()).env("ALLHANDS_RANK", rank.to_string()))
    }

    /// Starts ranks `0..N`, and waits until they have joined.
    pub fn ranks<const N: usize>(&self, program: &Program) -> [Process; N] {
        let mut ranks = std::array::from_fn(|rank| self.rank(program, rank));
        ranks.iter_mut().for_each(|rank| drop(rank.after("joined")));
        ranks
    }
}
