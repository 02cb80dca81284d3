//! Writes a timeline as one web page, which holds its own style, script and data.

use std::collections::HashMap;
use std::io::{self, Write};
use std::time::Duration;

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

impl Timeline {
    pub fn write_html(&self, mut writer: impl Write) -> io::Result<()> {
        // Only a `<` can end a script element or change how it is parsed. In JSON, that character
        // occurs only within strings, where it can be escaped. The script never treats a text as markup.
        let data = self.page_data().to_string().replace('<', r"\u003c");
        [BEFORE_DATA, &data, AFTER_DATA]
            .iter()
            .try_for_each(|it| writer.write_all(it.as_bytes()))?;
        writer.flush()
    }

    /// What `layout.js` reads. A time is in nanoseconds, and a lane is an index into `lanes`.
    fn page_data(&self) -> Value {
        let index = |lane: &Lane| self.lanes.partition_point(|it| it < lane);
        // Calls are many and their texts repeat, so a call is an array that refers to `texts`.
        let (mut texts, mut known) = (Vec::new(), HashMap::new());
        let mut intern = |text: String| {
            *known.entry(text).or_insert_with_key(|text| {
                texts.push(text.clone());
                texts.len() - 1
            })
        };
        let calls = Vec::from_iter(self.calls.iter().map(|call| {
            let (kind, outcome) = match &call.ending {
                Ending::Ok => ("call", "ok".to_owned()),
                Ending::Failed(error) => ("error", format!("{error:?}")),
                Ending::Unfinished => ("unfinished", "unfinished".to_owned()),
            };
            let source = call.source.clone().unwrap_or_default();
            let texts = [kind.to_owned(), call.name.clone(), source, outcome].map(&mut intern);
            json!([index(&call.lane), nanos(call.start), nanos(call.end - call.start), texts])
        }));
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
            "texts": texts, "calls": calls, "memberships": Value::from_iter(memberships),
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
