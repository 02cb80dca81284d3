//! Measures how soon the survivors of each kind of fault have their error.
//!
//! It runs a coordinator and three ranks, which are this program again. Rank 1 prints the time and
//! commits the fault, and the others print the time of their error.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, UNIX_EPOCH};

use allhands::blocking::Communicator;
use allhands::{Config, ErrorKind};
use rustix::process::{Pid, Signal, getpid, kill_process};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const RUNS: u32 = 10;
const FAULTS: [(&str, ErrorKind); 5] = [
    ("killed rank", ErrorKind::RankLost),
    ("aborted rank", ErrorKind::Aborted),
    ("mismatch without a frame", ErrorKind::Mismatch),
    ("killed coordinator", ErrorKind::CoordinatorLost),
    ("frozen rank", ErrorKind::RankLost),
];

fn main() -> Result<()> {
    if let Ok(fault) = std::env::var("FAULT") {
        return be_a_rank(FAULTS[fault.parse::<usize>()?]);
    }
    for (fault, (name, _)) in FAULTS.iter().enumerate() {
        let delays = (0..RUNS).map(|run| delay(fault, run)).collect::<Result<Vec<f64>>>()?;
        println!("{name}: {:.2} s at worst", delays.into_iter().fold(0.0, f64::max));
    }
    Ok(())
}

struct Process(Child);

impl Process {
    fn start(command: &mut Command) -> Result<Self> {
        Ok(Self(command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?))
    }

    /// The last word of its first line.
    fn word(&mut self) -> Result<String> {
        let mut line = String::new();
        BufReader::new(self.0.stdout.as_mut().ok_or("no output")?).read_line(&mut line)?;
        Ok(line.split_whitespace().last().ok_or("a process ended without a word")?.to_owned())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn delay(fault: usize, run: u32) -> Result<f64> {
    let mut coordinator =
        Process::start(Command::new(env!("CARGO_BIN_EXE_allhands")).args(["coordinator", "-n3"]))?;
    let mut command = Command::new(std::env::current_exe()?);
    command.env("ALLHANDS_COORDINATOR", coordinator.word()?).env("FAULT", fault.to_string());
    command.env("COORDINATOR_ID", coordinator.0.id().to_string()).env("RUN", run.to_string());
    let start = |rank: usize| Process::start(command.env("ALLHANDS_RANK", rank.to_string()));
    let mut ranks = (0..3).map(start).collect::<Result<Vec<_>>>()?;
    let times =
        ranks.iter_mut().map(|rank| Ok(rank.word()?.parse()?)).collect::<Result<Vec<f64>>>()?;
    Ok(times[0].max(times[2]) - times[1])
}

fn be_a_rank((fault, expected): (&str, ErrorKind)) -> Result<()> {
    let tell_time = || UNIX_EPOCH.elapsed().map(|time| println!("{}", time.as_secs_f64()));
    let comm = Communicator::join(Config::from_env()?)?;
    comm.barrier()?;
    if comm.rank() != 1 {
        assert_eq!(comm.broadcast(&mut [0u8], 1).map_err(|error| error.kind()), Err(expected));
        return Ok(tell_time()?);
    }
    // So that the runs fall at all points between two heartbeats.
    std::thread::sleep(Duration::from_millis(25) * std::env::var("RUN")?.parse()?);
    let coordinator = Pid::from_raw(std::env::var("COORDINATOR_ID")?.parse()?).ok_or("no id")?;
    tell_time()?;
    match fault {
        "killed rank" => kill_process(getpid(), Signal::KILL)?,
        "aborted rank" => comm.abort("on purpose"),
        "killed coordinator" => kill_process(coordinator, Signal::KILL)?,
        "frozen rank" => kill_process(getpid(), Signal::STOP)?,
        _ => comm.broadcast(&mut [0u8], 0)?,
    }
    Ok(())
}
