//! The `allhands` command. Results go to standard output; logs and progress to standard error.

mod bench;
mod coordinator;
mod launch;
mod run;
mod sketch;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::builder::RangedU64ValueParser;
use clap::{Parser, Subcommand};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

/// A subcommand's exit status, or the error to print before exiting with 1.
type Outcome<T = ExitCode> = Result<T, Box<dyn std::error::Error>>;

/// Collective communication across threads, processes and hosts.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a program as a group of processes on this host
    Run(run::Args),
    /// Run the coordinator alone, for ranks that you start yourself
    Coordinator(coordinator::Args),
    /// Measure a collective's time and bus bandwidth
    Bench(bench::Args),
    /// Print the quantile cuts of a table
    Sketch(Box<sketch::Args>),
}

fn main() -> ExitCode {
    let command = Cli::parse().command;
    let is_server = matches!(command, Command::Coordinator(_));
    log_to_stderr(if is_server { LevelFilter::INFO } else { LevelFilter::WARN });
    let outcome = match command {
        Command::Run(args) => run::run(args),
        Command::Coordinator(args) => coordinator::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Sketch(args) => sketch::run(&args),
    };
    outcome.unwrap_or_else(|error| {
        say(error);
        ExitCode::FAILURE
    })
}

fn log_to_stderr(default: LevelFilter) {
    tracing_subscriber::fmt()
        .with_env_filter(
            EnvFilter::builder().with_default_directive(default.into()).from_env_lossy(),
        )
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .init();
}

/// Prints a line of our own to standard error. Unlike `eprintln!`, it survives a closed pipe.
fn say(message: impl std::fmt::Display) {
    use std::io::Write;
    let _ = std::io::stderr().write_all(format!("allhands: {message}\n").as_bytes());
}

/// The parser of every `-n`.
fn world_size() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=65_536)
}

/// Runs a subcommand's async part on this thread.
fn block_on<T>(work: impl Future<Output = Outcome<T>>) -> Outcome<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// Raises our limit on open files as far as is allowed, since each rank takes a few. Returns the
/// limit as it was.
fn allow_many_files() -> rustix::process::Rlimit {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    // If this is refused, the old limit may still be enough.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    limit
}
