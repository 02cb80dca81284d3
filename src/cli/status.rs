//! `allhands status`

use std::io::Write;

use crate::{RankStatus, Status};
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use crate::cli::Outcome;

const JSON_FORMAT: u32 = 1;
const HEADINGS: [&str; 7] = ["rank", "host", "process", "state", "finished", "waited", "call"];

/// It needs the group's ALLHANDS_TOKEN and TLS settings, if it has any.
#[derive(clap::Args)]
pub struct Args {
    /// The coordinator's host and port
    #[arg(value_name = "ADDR", env = "ALLHANDS_COORDINATOR")]
    address: String,

    /// Print one JSON object in place of the table
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Versioned {
    format: u32,
    #[serde(flatten)]
    status: Status,
}

pub fn run(Args { address, json }: Args) -> Outcome {
    let status = futures::executor::block_on(Status::fetch(
        crate::cli::ambient_config()?.coordinator(address),
    ))?;
    let text = match json {
        true => serde_json::to_string(&Versioned { format: JSON_FORMAT, status })? + "\n",
        false => table(&status),
    };
    std::io::stdout().write_all(text.as_bytes())?;
    Ok(0)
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
    rows.iter().map(line).chain(failure).collect()
}

fn cells(status: &RankStatus) -> [String; HEADINGS.len()] {
    [
        status.rank.map_or("-".to_owned(), |rank| rank.to_string()),
        status.host.clone(),
        status.process.to_string(),
        status.state.to_string(),
        status.finished.to_string(),
        status.waited_seconds.map(|seconds| format!("{seconds:.1} s")).unwrap_or_default(),
        status.call.clone().unwrap_or_default(),
    ]
}
