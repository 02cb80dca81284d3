//! Puts a program's `tracing` events into the history of its run.

use std::fmt::{self, Write};

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use super::recorder::Recorder;

pub(super) struct LogRecorder(pub Recorder);

impl Subscriber for LogRecorder {
    /// The library's own events follow from deeds that the history has already.
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && !metadata.target().starts_with("allhands::")
    }

    fn event(&self, event: &Event<'_>) {
        self.0.tell(|| {
            let mut line = String::new();
            event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
                let _ = match field.name() {
                    "message" => write!(line, " {value:?}"),
                    // The entry has the rank and the time already.
                    "sim.rank" | "sim.time" => Ok(()),
                    name => write!(line, " {name}={value:?}"),
                };
            });
            let place = event.metadata().file().zip(event.metadata().line());
            let place = place.map(|(file, number)| format!(" at {file}:{number}"));
            format!("logged `{}`{}", line.trim_start(), place.unwrap_or_default())
        });
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
