//! Writes a timeline in Chrome's trace format, which Perfetto opens.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use serde_json::json;

use super::record::{Ending, Lane, Timeline};

impl Timeline {
    /// Each process becomes a thread with its calls, and each event of the story becomes an instant.
    pub fn write_chrome_trace(&self, writer: impl Write) -> io::Result<()> {
        let thread = |lane| if let Lane::Rank(rank) = lane { rank } else { self.lanes.len() - 1 };
        let names = self.lanes.iter().map(|&lane| {
            let args = json!({"name": lane.to_string()});
            json!({"ph": "M", "name": "thread_name", "pid": 0, "tid": thread(lane), "args": args})
        });
        let calls = self.calls.iter().map(|call| {
            let outcome = match &call.ending {
                Ending::Ok => "ok".to_owned(),
                Ending::Failed(error) => error.to_string(),
                Ending::Unfinished => "unfinished".to_owned(),
            };
            json!({
                "ph": "X", "name": call.name, "pid": 0, "tid": thread(call.lane),
                "ts": micros(call.start), "dur": micros(call.end - call.start),
                "args": {"outcome": outcome, "source": call.source},
            })
        });
        let events = self.story().into_iter().map(|it| {
            json!({"ph": "i", "s": "g", "name": it.text, "pid": 0, "tid": 0, "ts": micros(it.time)})
        });

        let mut writer = BufWriter::new(writer);
        write!(writer, r#"{{"droppedCalls":{},"traceEvents":["#, self.calls.dropped)?;
        for (index, entry) in names.chain(calls).chain(events).enumerate() {
            write!(writer, "{}{entry}", if index == 0 { "" } else { ",\n" })?;
        }
        writeln!(writer, "]}}")?;
        writer.flush()
    }
}

fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1000.0
}
