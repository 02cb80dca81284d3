//! The `allhands` command. Results go to standard output; logs and progress to standard error.
//!
//! It is public only for the binary and the Python package, and may change in any release.

mod bench;
#[cfg(feature = "federated")]
mod certs;
mod coordinator;
#[cfg(feature = "federated")]
mod hub;
mod launch;
mod progress;
mod run;
#[cfg(feature = "sim")]
mod sim;
mod sketch;
mod status;

use std::ffi::OsString;
use std::io::{IsTerminal, LineWriter, Write};

use clap::builder::RangedU64ValueParser;
use clap::{CommandFactory, Parser, Subcommand};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

use crate::Config;
use crate::config::{MAX_WORLD_SIZE, ambient_variables};
use crate::runtime::log::{self, Log};
use crate::runtime::stdio::{Stream, unless_reader_left};

/// A subcommand's exit status, or the error to print before exiting with 1.
type Outcome<T = u8> = Result<T, Box<dyn std::error::Error>>;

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
    /// Show what each rank of a running group is doing
    Status(status::Args),
    /// Measure a collective's time and bus bandwidth
    Bench(bench::Args),
    /// Run groups over faulty links in virtual time, and check the promises
    #[cfg(feature = "sim")]
    Sim(sim::Args),
    /// Print the quantile cuts of a table
    Sketch(Box<sketch::Args>),
    /// Run the server of a federated group, for allhands parties and XGBoost workers
    #[cfg(feature = "federated")]
    Hub(hub::Args),
    /// Write a CA and certificates for a group or a hub, or sign a party's own request
    #[cfg(feature = "federated")]
    Certs(certs::Args),
}

/// Runs a command line, and returns its exit status. `own_command` is the command that starts
/// `allhands` again. It is needed if the running executable is another program, such as Python.
pub fn run(line: impl IntoIterator<Item = OsString>, own_command: Option<Vec<OsString>>) -> u8 {
    let outcome = match Cli::try_parse_from(line) {
        Ok(Cli { command }) => run_command(command, own_command),
        Err(wrong_usage) if wrong_usage.use_stderr() => wrong_usage.exit(),
        Err(help) => show_help(&help),
    };
    let code = outcome.unwrap_or_else(|error| {
        say(error);
        1
    });
    // If the log cannot be written, only the exit status can report the failure.
    if log::flush() { code } else { code.max(1) }
}

/// Prints the help or the version. clap would ignore a write that fails.
fn show_help(help: &clap::Error) -> Outcome {
    // Only clap knows which styles a terminal supports.
    let is_terminal = std::io::stdout().is_terminal();
    unless_reader_left(if is_terminal { help.print() } else { write!(stdout(), "{help}") })?;
    Ok(0)
}

fn run_command(command: Command, own_command: Option<Vec<OsString>>) -> Outcome {
    let is_server = matches!(command, Command::Coordinator(_));
    #[cfg(feature = "federated")]
    let is_server = is_server || matches!(command, Command::Hub(_));
    let level = if is_server { LevelFilter::INFO } else { LevelFilter::WARN };
    // Simulated ranks would log a great many warnings.
    #[cfg(feature = "sim")]
    let level = if matches!(command, Command::Sim(_)) { LevelFilter::ERROR } else { level };
    log_to_stderr(level);
    match command {
        Command::Run(args) => run::run(args),
        Command::Coordinator(args) => coordinator::run(args),
        Command::Status(args) => status::run(args),
        Command::Bench(args) => bench::run(args, own_command),
        #[cfg(feature = "sim")]
        Command::Sim(args) => sim::run(args),
        Command::Sketch(args) => sketch::run(*args),
        #[cfg(feature = "federated")]
        Command::Hub(args) => hub::run(args),
        #[cfg(feature = "federated")]
        Command::Certs(args) => certs::run(args),
    }
}

/// Logs from level `default` up, or as `RUST_LOG` says. Only the first call has an effect.
pub fn log_to_stderr(default: LevelFilter) {
    let _ = tracing_subscriber::fmt()
        .with_env_filter(
            EnvFilter::builder().with_default_directive(default.into()).from_env_lossy(),
        )
        .with_writer(|| Log)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .try_init();
}

/// Standard output, for results. Callers must end every line, so that the line is written and any
/// error is seen.
fn stdout() -> impl Write {
    LineWriter::new(Stream::Out)
}

/// Adds a line of our own to the log, without waiting for it to be read.
fn say(message: impl std::fmt::Display) {
    let _ = Log.write_all(format!("allhands: {message}\n").as_bytes());
}

/// The parser of every `-n`.
fn world_size() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=MAX_WORLD_SIZE as u64)
}

/// Exits with a usage error if `--min-ranks` could never be met.
fn check_min_ranks(min_ranks: Option<usize>, world_size: usize) {
    if min_ranks > Some(world_size) {
        usage_error(format_args!("--min-ranks must not be more than -n, which is {world_size}"));
    }
}

/// Prints a usage error and exits, as clap does.
fn usage_error(text: impl std::fmt::Display) -> ! {
    Cli::command().error(clap::error::ErrorKind::ArgumentConflict, text).exit()
}

/// The settings in our environment, except the settings that would make us a rank of some group.
fn ambient_config() -> crate::Result<Config> {
    Config::from_variables(ambient_variables())
}

/// The parser of every size in bytes.
fn parse_bytes(text: &str) -> Result<usize, String> {
    Ok(crate::quantity::bytes(text).ok_or("a size looks like 8, 4K, 16M or 1G")? as usize)
}

/// Runs a subcommand's async part on this thread.
fn block_on<T>(work: impl Future<Output = Outcome<T>>) -> Outcome<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}
