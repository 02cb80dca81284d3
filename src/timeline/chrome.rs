//! Writes a timeline in Chrome's trace format, which Perfetto opens.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufWriter, Write};
use std::time::Duration;

use serde::Serialize;
use serde_json::json;

use super::record::{Call, Ending, Lane, Timeline, Wait};

/// A call or a part of one. Its times are in microseconds.
#[derive(Serialize)]
struct Slice<'a> {
    ph: &'static str,
    name: &'a str,
    pid: u8,
    tid: usize,
    ts: f64,
    dur: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    args: Option<Details<'a>>,
}

#[derive(Serialize)]
struct Details<'a> {
    outcome: &'a str,
    source: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    waiting_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    moving_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    waited_for: Option<String>,
}

impl Timeline {
    /// Each process becomes a thread with its calls, and each event of the story becomes an instant.
    pub fn write_chrome_trace(&self, writer: impl Write) -> io::Result<()> {
        // A lane's first row has its rank as its thread's id. The other threads come after all ranks.
        let rank_of = |lane| if let Lane::Rank(rank) = lane { Some(rank) } else { None };
        let ranks =
            self.lanes.last().and_then(|&it| rank_of(it)).map_or(0, |it| it.saturating_add(1));
        let first_rows = self.lanes.iter().map(|&lane| ((lane, 0), rank_of(lane).unwrap_or(ranks)));
        let (mut threads, calls) = (BTreeMap::from_iter(first_rows), self.calls_in_rows());
        for (call, row) in &calls {
            let next = ranks.saturating_add(threads.len());
            threads.entry((call.lane, *row)).or_insert(next);
        }

        let mut writer = BufWriter::with_capacity(1 << 16, writer);
        write!(writer, r#"{{"droppedCalls":{},"traceEvents":["#, self.calls.dropped)?;
        let names = threads.iter().map(|(&(lane, row), thread)| {
            let name = if row == 0 { lane.to_string() } else { format!("{lane}, row {}", row + 1) };
            json!({"ph": "M", "name": "thread_name", "pid": 0, "tid": thread, "args": {"name": name}})
        });
        let events = self.story().into_iter().map(|it| {
            json!({"ph": "i", "s": "g", "name": it.text, "pid": 0, "tid": 0, "ts": micros(it.time)})
        });
        for (index, entry) in names.chain(events).enumerate() {
            write!(writer, "{}{entry}", if index == 0 { "" } else { ",\n" })?;
        }
        for (call, row) in calls {
            write_call(&mut writer, call, threads[&(call.lane, row)])?;
        }
        writeln!(writer, "]}}")?;
        writer.flush()
    }

    /// The calls in the order of their starts, each with the first row of its lane that is free then.
    /// Perfetto cannot show calls that overlap on one thread.
    fn calls_in_rows(&self) -> Vec<(&Call, usize)> {
        #[derive(Default)]
        struct Rows {
            free: BTreeSet<usize>,
            /// Each with the time until which it is taken.
            taken: BTreeSet<(Duration, usize)>,
        }
        let (mut calls, mut lanes) =
            (Vec::from_iter(self.calls.iter()), BTreeMap::<_, Rows>::new());
        calls.sort_by_key(|call| (call.start, call.start < call.end, Reverse(call.end)));
        Vec::from_iter(calls.into_iter().map(|call| {
            let Rows { free, taken } = lanes.entry(call.lane).or_default();
            free.extend(
                taken.extract_if(..=(call.start, usize::MAX), |_| true).map(|(_, row)| row),
            );
            let row = free.pop_first().unwrap_or(taken.len());
            taken.insert((call.end, row));
            (call, row)
        }))
    }
}

/// Writes a call's slice, and inside it a slice for its waiting and one for its moving.
fn write_call(writer: &mut impl Write, call: &Call, tid: usize) -> io::Result<()> {
    let mut write = |name: &str, start, end, args| {
        let slice =
            Slice { ph: "X", name, pid: 0, tid, ts: micros(start), dur: micros(end - start), args };
        writer.write_all(b",\n")?;
        serde_json::to_writer(&mut *writer, &slice).map_err(io::Error::from)
    };
    let &Call { start, end, wait, .. } = call;
    let outcome = match &call.ending {
        Ending::Ok => "ok",
        Ending::Failed(error) => &error.to_string(),
        Ending::Unfinished => "unfinished",
        Ending::Omitted => "not kept",
    };
    let details = Details {
        outcome,
        source: call.source.as_deref(),
        waiting_us: wait.map(|it| micros(it.duration)),
        moving_us: wait.map(|it| micros(end - start - it.duration)),
        waited_for: wait.and_then(|it| it.late).map(|lane| lane.to_string()),
    };
    write(&call.name, start, end, Some(details))?;
    if let Some(Wait { duration, .. }) = wait {
        let parts = [("waiting", start, start + duration), ("moving", start + duration, end)];
        for (name, start, end) in parts.into_iter().filter(|(_, start, end)| start < end) {
            write(name, start, end, None)?;
        }
    }
    Ok(())
}

fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1000.0
}
