//! `allhands status`: shows what each rank of a running group is doing.

use std::collections::BTreeSet;
use std::io::Write;

use futures::executor::block_on;
use futures::future::join_all;
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use crate::cli::{Outcome, say};
use crate::error::printable;
use crate::net::listing::listed_jobs;
use crate::{RankStatus, Status};

const JSON_FORMAT: u32 = 1;
const HEADINGS: [&str; 7] = ["rank", "host", "process", "state", "finished", "waited", "call"];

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
}

#[derive(Serialize)]
struct Versioned {
    format: u32,
    coordinator: String,
    #[serde(flatten)]
    status: Status,
}

pub fn run(Args { address, json }: Args) -> Outcome {
    let Some(coordinator) = address else { return show_own_jobs(json) };
    let config = crate::cli::ambient_config()?.coordinator(coordinator.clone());
    let status = block_on(Status::fetch(config))?;
    let text = if json { json_line(coordinator, status)? } else { table(&status) };
    crate::cli::stdout().write_all(text.as_bytes())?;
    Ok(0)
}

fn show_own_jobs(json: bool) -> Outcome {
    let jobs = listed_jobs();
    let answers = block_on(join_all(jobs.iter().cloned().map(Status::fetch)));
    let (mut shown, mut code) = (BTreeSet::new(), 0);
    for (config, answer) in jobs.into_iter().zip(answers) {
        let status = match answer {
            Ok(status) => status,
            Err(error) => {
                say(error);
                code = 1;
                continue;
            }
        };
        let processes = Vec::from_iter(status.ranks.iter().map(|it| (it.host.clone(), it.process)));
        // A launcher's coordinator may go unused, and several addresses may lead to the same
        // coordinator.
        if processes.is_empty() || !shown.insert(processes) {
            continue;
        }
        let coordinator = config.coordinator.unwrap_or_default();
        let text = match json {
            true => json_line(coordinator, status)?,
            false => format!("the job at {}\n{}\n", printable(&coordinator), table(&status)),
        };
        crate::cli::stdout().write_all(text.as_bytes())?;
    }
    if shown.is_empty() && code == 0 {
        say("no job of yours runs on this host; for one elsewhere, give its coordinator's address");
        return Ok(1);
    }
    Ok(code)
}

fn json_line(coordinator: String, status: Status) -> serde_json::Result<String> {
    Ok(serde_json::to_string(&Versioned { format: JSON_FORMAT, coordinator, status })? + "\n")
}

fn table(status: &Status) -> String {
    if status.ranks.is_empty() {
        return "no rank is connected\n".to_owned();
    }
    let rows: Vec<_> =
        [HEADINGS.map(str::to_owned)].into_iter().chain(status.ranks.iter().map(cells)).collect();
    let widths: [usize; HEADINGS.len()] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].width()).fold(0, usize::max)
    });
    let line = |row: &[String; HEADINGS.len()]| {
        let pad = |(cell, width): (&String, usize)| {
            format!("{cell}{}", " ".repeat(width + 2 - cell.width()))
        };
        format!("{}\n", row.iter().zip(widths).map(pad).collect::<String>().trim_end())
    };
    let failure = status.failure.iter().map(|error| format!("\nthe group has failed: {error}\n"));
    let cause = status.cause.iter().map(|cause| format!("\n{}\n", cause.replace("; ", ";\n  ")));
    rows.iter().map(line).chain(failure).chain(cause).collect()
}

fn cells(status: &RankStatus) -> [String; HEADINGS.len()] {
    [
        status.rank.map_or("-".to_owned(), |rank| rank.to_string()),
        status.host.clone(),
        status.process.to_string(),
        status.state.to_string(),
        status.finished.to_string(),
        status.waited_seconds.map(|seconds| format!("{seconds:.1} s")).unwrap_or_default(),
        match (&status.last_call, status.idle_seconds) {
            (Some(call), Some(seconds)) => format!("{seconds:.1} s ago: {call}"),
            _ => status.call.clone().unwrap_or_default(),
        },
    ]
}
