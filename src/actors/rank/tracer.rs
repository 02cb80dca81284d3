//! Connects the rank actor of a traced job to its process's [`Sender`].

use std::sync::Arc;
use std::time::Duration;

use futures::channel::mpsc::UnboundedSender;
use parking_lot::Mutex;
use tracing::warn;

use crate::config::Config;
use crate::error::Error;
use crate::net::Environment;
use crate::protocol::control::{ToCoordinator, Welcome};
use crate::protocol::trace::{Delivery, Receipt};
use crate::runtime::Clock;
use crate::trace::{Sender, TraceFile};

/// It does nothing once the process has entered the next group, whose actor then uses the sender.
pub(super) struct Tracer {
    sender: Arc<Mutex<Sender>>,
    job: u64,
    coordinator: UnboundedSender<ToCoordinator>,
    clock: Arc<dyn Clock>,
    /// The file in this rank's own settings.
    file: Option<TraceFile>,
}

impl Tracer {
    /// Returns `None` unless the job is traced.
    pub fn start(
        sender: &Arc<Mutex<Sender>>,
        welcome: &Welcome,
        config: &Config,
        env: &Environment,
        coordinator: &UnboundedSender<ToCoordinator>,
    ) -> Option<Self> {
        if !welcome.is_traced {
            if config.trace.is_some() && welcome.rank == 0 {
                warn!("no trace is written: the coordinator's process needs the setting trace too");
            }
            return None;
        }
        sender.lock().enter(welcome, u64::from_le_bytes(env.random_bytes()), env.clock.now());
        let tracer = Self {
            sender: sender.clone(),
            job: welcome.job,
            coordinator: coordinator.clone(),
            clock: env.clock.clone(),
            file: config.trace.as_deref().map(TraceFile::new),
        };
        tracer.tick();
        Some(tracer)
    }

    pub fn tick(&self) {
        self.send(self.with(Sender::poll).flatten());
    }

    pub fn hear(&self, receipt: Receipt) {
        self.send(self.with(|sender, now| sender.hear(receipt, now)).flatten());
    }

    pub fn note_handover(&self) {
        self.with(|sender, _| sender.change_coordinator());
    }

    pub fn note_failure(&self, error: &Error) {
        self.with(|sender, now| sender.note_failure(error, now));
    }

    /// Delivers the rest. If the coordinator `is_lost` with its rank, and the job ends for that, then the
    /// keeper writes the file for the last time, so that the file shows the loss.
    pub fn leave(&self, is_lost: bool) {
        if !is_lost {
            self.send(self.with(Sender::leave).unwrap_or_default());
        } else if let Some((file, (pieces, end))) =
            self.file.as_ref().zip(self.with(Sender::salvage).flatten())
        {
            // If this rank has failed to recover, others may have succeeded, and their trace goes further.
            let is_partial = self.sender.lock().has_applied_again();
            let file = if is_partial { &file.partial() } else { file };
            match file.write(&pieces, end) {
                Ok(()) if is_partial => {
                    warn!("the timeline up to the failure is in {:?}", file.path)
                }
                Ok(()) => {}
                Err(error) => warn!("{error}"),
            }
        }
    }

    fn with<T>(&self, action: impl FnOnce(&mut Sender, Duration) -> T) -> Option<T> {
        let sender = &mut *self.sender.lock();
        sender.is_in(self.job).then(|| action(sender, self.clock.now()))
    }

    fn send(&self, deliveries: impl IntoIterator<Item = Delivery>) {
        for delivery in deliveries {
            // The sender keeps what has no receipt, and delivers it to the next coordinator.
            let _ = self.coordinator.unbounded_send(ToCoordinator::Trace(delivery));
        }
    }
}
