//! Reports a member's figures through the `metrics` crate. `docs/services.md` lists them.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use metrics::{counter, gauge, histogram};
use tracing::{Span, debug, warn};

use crate::call::Stats;
use crate::error::Error;
use crate::net::Environment;
use crate::net::recorder::Recording;
use crate::runtime::Clock;

/// The least time between two warnings of errors that nobody receives. A full queue may fail thousands.
const WARNING_PERIOD: Duration = Duration::from_secs(1);

thread_local!(static NEXT_WARNING: Cell<Duration> = const { Cell::new(Duration::ZERO) });

/// Times one request or collective.
pub(super) struct Timer {
    kind: &'static str,
    span: Span,
    clock: Arc<dyn Clock>,
    recording: Recording,
    pub began: Duration,
}

impl Timer {
    pub fn start(kind: &'static str, name: &str, span: Span, env: &Environment) -> Self {
        let recording = Recording::begin(&env.recorder, format_args!("{kind} {name:?}"));
        Self { kind, span, clock: env.clock.clone(), recording, began: env.clock.now() }
    }

    /// `has_receiver` says whether the program is told of the outcome.
    pub fn stop(&self, error: Option<&Error>, has_receiver: bool) {
        let (now, outcome) = (self.clock.now(), if error.is_some() { "error" } else { "ok" });
        self.recording.end(error);
        counter!("allhands_calls_total", "kind" => self.kind, "outcome" => outcome).increment(1);
        histogram!("allhands_call_seconds", "kind" => self.kind).record(now - self.began);
        match error {
            Some(error) if !has_receiver && now >= NEXT_WARNING.get() => {
                NEXT_WARNING.set(now + WARNING_PERIOD);
                warn!(parent: &self.span, "{error}");
            }
            Some(error) => debug!(parent: &self.span, %error, "failed"),
            None => debug!(parent: &self.span, "finished"),
        }
    }
}

/// How many of one handle's bytes have been reported.
#[derive(Default)]
pub(super) struct Traffic {
    sent: u64,
    received: u64,
}

impl Traffic {
    pub fn report(&mut self, Stats { bytes_sent, bytes_received, .. }: Stats) {
        counter!("allhands_sent_bytes_total").increment(bytes_sent - self.sent);
        counter!("allhands_received_bytes_total").increment(bytes_received - self.received);
        (self.sent, self.received) = (bytes_sent, bytes_received);
    }
}

pub(super) fn note_members(count: usize) {
    gauge!("allhands_members").set(count as f64);
}

pub(super) fn note_regrouping(cause: &'static str, time: Duration) {
    counter!("allhands_regroupings_total", "cause" => cause).increment(1);
    histogram!("allhands_regrouping_seconds", "cause" => cause).record(time);
}
