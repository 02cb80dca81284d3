//! Writes a status as a table of the ranks, with what holds the job up under it.

use unicode_width::UnicodeWidthStr;

use crate::{RankStatus, Status};

const HEADINGS: [&str; 8] =
    ["rank", "host", "process", "state", "finished", "waiting", "waited", "call"];

pub fn table(status: &Status) -> String {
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
    rows.iter().map(line).chain(failure).chain(straggler(status)).chain(cause).collect()
}

fn straggler(status: &Status) -> Option<String> {
    let (rank, seconds) = status.straggler.zip(status.recent_seconds)?;
    let own = status.ranks.iter().find(|it| it.rank == Some(rank))?;
    let others = status.ranks.iter().filter(|it| it.rank != own.rank);
    let shares = Vec::from_iter(others.filter_map(|it| it.waiting_share));
    let mean = percent(shares.iter().sum::<f64>() / shares.len() as f64);
    let RankStatus { host, process, waiting_share, .. } = own;
    Some(format!(
        "\nthe straggler is rank {rank} (host {host}, process {process}):\n  in the last \
         {seconds:.0} s it waited {} of the time, and the others {mean} on average\n",
        percent((*waiting_share)?)
    ))
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

fn cells(status: &RankStatus) -> [String; HEADINGS.len()] {
    [
        status.rank.map_or("-".to_owned(), |rank| rank.to_string()),
        status.host.clone(),
        status.process.to_string(),
        status.state.to_string(),
        status.finished.to_string(),
        status.waiting_share.map(percent).unwrap_or_default(),
        status.waited_seconds.map(|seconds| format!("{seconds:.1} s")).unwrap_or_default(),
        match (&status.last_call, status.idle_seconds) {
            (Some(call), Some(seconds)) => format!("{seconds:.1} s ago: {call}"),
            _ => status.call.clone().unwrap_or_default(),
        },
    ]
}
