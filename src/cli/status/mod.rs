//! `allhands status`: shows what each rank of a running group is doing.

mod table;

use std::collections::BTreeSet;
use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use futures::executor::block_on;
use futures::future::join_all;
use serde::Serialize;

use crate::cli::{Outcome, say};
use crate::error::printable;
use crate::net::listing::listed_jobs;
use crate::runtime::stdio::unless_reader_left;
use crate::{Config, Status};
use table::table;

const JSON_FORMAT: u32 = 1;
const WATCH_PERIOD: Duration = Duration::from_secs(1);
/// Moves the cursor to the top of a terminal, and clears the screen.
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";
const NO_JOB: &str =
    "no job of yours runs on this host; for one elsewhere, give its coordinator's address";

/// Without an address, it shows each of your jobs that has a process on this host. With one, it needs
/// the group's ALLHANDS_TOKEN and TLS settings, if it has any.
#[derive(clap::Args)]
pub struct Args {
    /// The coordinator's host and port
    #[arg(value_name = "ADDR", env = "ALLHANDS_COORDINATOR")]
    address: Option<String>,

    /// Print a line of JSON for each job, in place of its table
    #[arg(long)]
    json: bool,

    /// Show the status again every second, until the job has ended
    #[arg(long)]
    watch: bool,
}

#[derive(Serialize)]
struct Versioned {
    format: u32,
    coordinator: String,
    #[serde(flatten)]
    status: Status,
}

/// What one look at the jobs has found.
#[derive(Default)]
struct Look {
    /// The tables or the lines of JSON.
    text: String,
    /// Why coordinators have not answered, or that there is no job.
    problems: Vec<String>,
    /// Whether there was a coordinator to ask.
    has_asked: bool,
}

pub fn run(args: Args) -> Outcome {
    let named = |address| crate::cli::ambient_config().map(|it| it.coordinator(address));
    let named = args.address.map(named).transpose()?;
    named.iter().try_for_each(Config::validate)?;
    if args.watch {
        return watch(named.as_ref(), args.json);
    }
    let Look { text, problems, .. } = look(named.as_ref(), args.json)?;
    crate::cli::stdout().write_all(text.as_bytes())?;
    problems.iter().for_each(say);
    Ok(u8::from(!problems.is_empty()))
}

/// Asks the `named` coordinator, or else the coordinators of the user's jobs.
fn look(named: Option<&Config>, json: bool) -> Outcome<Look> {
    let jobs = named.map_or_else(listed_jobs, |config| vec![config.clone()]);
    let answers = block_on(join_all(jobs.iter().cloned().map(Status::fetch)));
    let mut look = Look { has_asked: !jobs.is_empty(), ..Look::default() };
    let mut shown = BTreeSet::new();
    for (config, answer) in jobs.into_iter().zip(answers) {
        let status = match answer {
            Ok(status) => status,
            Err(error) => {
                look.problems.push(error.to_string());
                continue;
            }
        };
        let processes = Vec::from_iter(status.ranks.iter().map(|it| (it.host.clone(), it.process)));
        // A launcher's coordinator may go unused, and several addresses may lead to the same
        // coordinator.
        if named.is_none() && (processes.is_empty() || !shown.insert(processes)) {
            continue;
        }
        let coordinator = config.coordinator.unwrap_or_default();
        look.text += &match named {
            _ if json => {
                serde_json::to_string(&Versioned { format: JSON_FORMAT, coordinator, status })?
                    + "\n"
            }
            Some(_) => table(&status),
            None => format!("the job at {}\n{}\n", printable(&coordinator), table(&status)),
        };
    }
    if look.text.is_empty() && look.problems.is_empty() {
        look.problems.push(NO_JOB.to_owned());
    }
    Ok(look)
}

/// Looks again and again. A job has no coordinator while a deputy takes over, or before it has started.
/// So this goes on for as long as a process here lists a job, and otherwise for the liveness timeout.
fn watch(named: Option<&Config>, json: bool) -> Outcome {
    let redraws = !json && std::io::stdout().is_terminal();
    let patience = crate::cli::ambient_config()?.liveness_timeout;
    let (mut last_sign, mut has_shown, mut said) = (Instant::now(), false, Vec::new());
    loop {
        let Look { text, mut problems, has_asked } = look(named, json)?;
        // A job that is ending is listed for a moment with no ranks.
        problems.retain(|it| !(has_shown && it == NO_JOB));
        let is_listed = named.is_none() && has_asked;
        if is_listed || !text.is_empty() {
            last_sign = Instant::now();
        } else if has_shown && !has_asked || last_sign.elapsed() > patience {
            say(if has_shown { "the job has ended, or is out of reach" } else { "found no job" });
            return Ok(u8::from(!has_shown));
        }
        if !text.is_empty() {
            let before = match named {
                _ if redraws => CLEAR_SCREEN,
                Some(_) if has_shown && !json => "\n",
                _ => "",
            };
            if let Err(error) = crate::cli::stdout().write_all([before, &text].concat().as_bytes())
            {
                return Ok(unless_reader_left(Err(error)).map(|()| 0)?);
            }
            has_shown = true;
        }
        // A problem is said once, unless redrawing has just wiped it out.
        let is_wiped = redraws && !text.is_empty();
        problems.iter().filter(|&it| is_wiped || !said.contains(it)).for_each(say);
        said = problems;
        std::thread::sleep(WATCH_PERIOD);
    }
}
