//! Writes a timeline as one web page, which holds its own style, script and data.

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};

use super::record::{Ending, Lane, Membership, Milestone, Timeline};

/// The page up to its data. The policy in `head.html` forbids it to load anything.
const BEFORE_DATA: &str = concat!(
    include_str!("page/head.html"),
    "<style>\n",
    include_str!("page/style.css"),
    "</style>\n",
    include_str!("page/body.html"),
    r#"<script type="application/json" id="data">"#,
);
const AFTER_DATA: &str = concat!(
    "</script>\n<script type=\"module\">\n",
    include_str!("page/layout.js"),
    include_str!("page/chart.js"),
    include_str!("page/controls.js"),
    "</script>\n",
);

/// A call's lane, start and length, the indices of its kind, name, source and outcome among the page's
/// texts, and how long and for which lane it waited. Calls are many and their texts repeat, so a call is
/// a short array.
type PageCall = (usize, u64, u64, [usize; 4], Option<(u64, Option<usize>)>);

impl Timeline {
    pub fn write_html(&self, mut writer: impl Write) -> io::Result<()> {
        #[derive(Serialize)]
        struct Data {
            texts: Vec<Arc<str>>,
            calls: Vec<PageCall>,
            #[serde(flatten)]
            rest: Value,
        }
        let (texts, calls) = self.page_calls();
        // Only a `<` can end a script element or change how it is parsed. In JSON, that character
        // occurs only within strings, where it can be escaped. The script never treats a text as markup.
        let data = Data { texts, calls, rest: self.page_data() };
        let data = serde_json::to_string(&data)?.replace('<', r"\u003c");
        [BEFORE_DATA, &data, AFTER_DATA]
            .iter()
            .try_for_each(|it| writer.write_all(it.as_bytes()))?;
        writer.flush()
    }

    fn page_calls(&self) -> (Vec<Arc<str>>, Vec<PageCall>) {
        let (mut texts, mut known) = (Vec::new(), HashMap::<Arc<str>, _>::new());
        let mut intern = |text: &str| {
            known.get(text).copied().unwrap_or_else(|| {
                texts.push(Arc::<str>::from(text));
                *known.entry(text.into()).or_insert(texts.len() - 1)
            })
        };
        let calls = Vec::from_iter(self.calls.iter().map(|call| {
            let (kind, outcome) = match &call.ending {
                Ending::Ok => ("call", "ok"),
                Ending::Failed(error) => ("error", &*format!("{error:?}")),
                Ending::Unfinished => ("unfinished", "unfinished"),
                Ending::Omitted => ("omitted", ""),
            };
            let source = call.source.as_deref().unwrap_or_default();
            let texts = [kind, &call.name, source, outcome].map(&mut intern);
            let wait =
                call.wait.map(|it| (nanos(it.duration), it.late.map(|it| self.index_of(it))));
            (self.index_of(call.lane), nanos(call.start), nanos(call.end - call.start), texts, wait)
        }));
        (texts, calls)
    }

    fn index_of(&self, lane: Lane) -> usize {
        self.lanes.partition_point(|&it| it < lane)
    }

    /// The rest of what `layout.js` reads. A time is in nanoseconds, and a lane is an index into `lanes`.
    fn page_data(&self) -> Value {
        let index = |lane: &Lane| self.index_of(*lane);
        let memberships =
            self.memberships.iter().map(|Membership { lane, start, end, group, rank }| {
                json!({
                    "lane": index(lane), "start": nanos(*start), "end": nanos(*end), "rank": rank,
                    "group": group.number, "size": group.size,
                    "coordinator": group.coordinator.as_ref().map(index),
                })
            });
        let faults = self.faults.iter().map(|fault| {
            json!({
                "lanes": Vec::from_iter(fault.lanes.iter().map(index)), "start": nanos(fault.start),
                "end": nanos(fault.end.unwrap_or(Duration::MAX).min(self.duration)),
                "kind": fault.condition.to_string(), "text": fault.text,
            })
        });
        let marks = self.marks.iter().map(|mark| {
            let text = match &mark.milestone {
                Milestone::Failed(text) | Milestone::Panicked(text) => text,
                _ => "",
            };
            let kind = <&str>::from(&mark.milestone);
            json!({"lane": index(&mark.lane), "start": nanos(mark.time), "kind": kind, "text": text})
        });
        let story = self.story().into_iter().map(|event| {
            json!({
                "lanes": Vec::from_iter(event.lanes.iter().map(index)), "start": nanos(event.time),
                "end": nanos(event.until), "topic": <&str>::from(event.topic), "text": event.text,
            })
        });
        json!({
            "title": self.title, "note": self.note, "duration": nanos(self.duration),
            "lanes": Value::from_iter(self.lanes.iter().map(Lane::to_string)),
            "memberships": Value::from_iter(memberships),
            "faults": Value::from_iter(faults), "marks": Value::from_iter(marks),
            "story": Value::from_iter(story),
            "dropped": {
                "calls": self.calls.dropped, "memberships": self.memberships.dropped,
                "starts and ends of processes": self.marks.dropped,
            },
        })
    }
}

fn nanos(time: Duration) -> u64 {
    time.as_nanos() as u64
}
