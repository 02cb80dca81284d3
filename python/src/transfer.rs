//! A send, a receive or a collective that goes on in the background.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allhands::MessageStatus;
use allhands::binding::{self, MessageId};
use futures::future::Shared;
use futures::{FutureExt, TryFutureExt};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::array::CopiedOutput;
use crate::collective::Conversion;
use crate::fork_guard::ForkGuard;
use crate::handle::Handle;
use crate::waiting;

/// A message's source, its tag, and its length in bytes.
pub type Status = (usize, u64, usize);

pub fn summary(MessageStatus { source, tag, bytes, .. }: MessageStatus) -> Status {
    (source, tag, bytes)
}

#[pyclass(frozen, weakref, module = "allhands._native")]
pub struct Transfer {
    outcome: ForkGuard<Shared<binding::Transfer>>,
    handle: Py<Handle>,
    /// `None` for a collective.
    message: Option<MessageId>,
    /// The output to write back, if the call works on a copy. The first wait that sees the call
    /// finished takes it.
    copied_output: Mutex<Option<CopiedOutput>>,
    written_back: PyOnceLock<()>,
    /// Makes the call's result into a Python object. It is set when a call with a result finishes, and
    /// is taken when `result` is first called.
    conversion: Arc<Mutex<Option<Conversion>>>,
    result: PyOnceLock<Py<PyAny>>,
}

impl Transfer {
    pub fn new(
        handle: &Bound<'_, Handle>,
        call: binding::Transfer,
        message: Option<MessageId>,
    ) -> Self {
        message.iter().for_each(MessageId::ignore_polls);
        Self {
            outcome: ForkGuard::new(call.shared()),
            handle: handle.clone().unbind(),
            message,
            copied_output: Mutex::default(),
            written_back: PyOnceLock::new(),
            conversion: Arc::default(),
            result: PyOnceLock::new(),
        }
    }

    pub fn with_result(
        handle: &Bound<'_, Handle>,
        call: impl Future<Output = allhands::Result<(MessageStatus, Conversion)>> + Send + 'static,
        message: Option<MessageId>,
    ) -> Self {
        let conversion = Arc::<Mutex<_>>::default();
        let slot = conversion.clone();
        let call = call.map_ok(move |(status, conversion)| {
            *slot.lock() = Some(conversion);
            status
        });
        Self { conversion, ..Self::new(handle, call.boxed(), message) }
    }

    pub fn writing_back(self, output: Option<CopiedOutput>) -> Self {
        Self { copied_output: Mutex::new(output), ..self }
    }
}

#[pymethods]
impl Transfer {
    /// Waits for the call, and returns the message's status, which for a collective is all zeros. Returns
    /// `None` if the call has not finished within `timeout` seconds.
    fn status(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<Status>> {
        let handle = self.handle.get();
        let Some(outcome) = self.outcome.get(py)? else {
            // The transfer was dropped when the rank left its group. `comm` raises the error that says
            // so.
            return handle.comm(py).map(|_| None);
        };
        let timeout =
            timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let is_waiting = timeout != Some(Duration::ZERO);
        let _awaiting = is_waiting.then(|| match &self.message {
            Some(message) => (Some(message.awaiting()), None),
            None => (None, handle.comm(py).map(|it| binding::awaiting(&it)).ok()),
        });
        let outcome = waiting::until(py, deadline, outcome);
        if let Err(interrupt) = &outcome {
            handle.abort_group(py, &waiting::interruption(interrupt))?;
        }
        let Some(status) = handle.reported().raise(py, outcome.map(Option::transpose))? else {
            return Ok(None);
        };
        self.written_back.get_or_try_init(py, || {
            let output = self.copied_output.lock().take();
            output.map_or(Ok(()), |output| output.write_back(py))
        })?;
        Ok(Some(summary(status)))
    }

    /// Waits for the call, and returns what the blocking call would have returned.
    fn result(&self, py: Python<'_>) -> PyResult<&Py<PyAny>> {
        self.status(py, None)?;
        self.result.get_or_try_init(py, || {
            let conversion = self.conversion.lock().take();
            conversion.map_or_else(|| Ok(py.None()), |convert| convert(py))
        })
    }

    /// If this transfer is a receive, asks that it be cancelled and returns true.
    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        let Some(message) = self.message.clone().filter(MessageId::is_receive) else {
            return Ok(false);
        };
        binding::cancel(&self.handle.get().comm(py)?, message);
        Ok(true)
    }

    /// Drops an unfinished call's future, which would keep the rank in its group. A finished call no
    /// longer does that, so its outcome is kept.
    fn leave(&self, py: Python<'_>) -> PyResult<()> {
        if self.outcome.get(py)?.is_some_and(|outcome| outcome.now_or_never().is_none()) {
            py.detach(|| drop(self.outcome.take()));
        }
        Ok(())
    }
}
