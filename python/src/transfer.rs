//! A send or receive that goes on in the background.

use std::time::{Duration, Instant};

use allhands::binding::{self, ReceiveId};
use futures::FutureExt;
use futures::future::Shared;
use pyo3::prelude::*;

use crate::fork_guard::ForkGuard;
use crate::handle::Handle;
use crate::waiting;

#[pyclass(frozen, weakref, module = "allhands._native")]
pub struct Transfer {
    outcome: ForkGuard<Shared<binding::Transfer>>,
    handle: Py<Handle>,
    receive: Option<ReceiveId>,
}

impl Transfer {
    pub fn new(
        handle: &Bound<'_, Handle>,
        call: binding::Transfer,
        receive: Option<ReceiveId>,
    ) -> Self {
        Self { outcome: ForkGuard::new(call.shared()), handle: handle.clone().unbind(), receive }
    }
}

#[pymethods]
impl Transfer {
    /// The sender's rank, if it finished within `timeout` seconds.
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<usize>> {
        let handle = self.handle.get();
        let Some(outcome) = self.outcome.get(py)? else {
            // It was let go as the rank left, which this reports.
            return handle.comm(py).map(|_| None);
        };
        let timeout =
            timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let outcome = waiting::until(py, deadline, outcome);
        if let Err(interrupt) = &outcome {
            handle.abort(py, &waiting::interruption(interrupt))?;
        }
        handle.reported().raise(py, outcome.map(Option::transpose))
    }

    /// Asks that a receive be cancelled, and says whether this is one.
    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        let Some(receive) = self.receive.clone() else { return Ok(false) };
        binding::cancel(&self.handle.get().comm(py)?, receive);
        Ok(true)
    }

    /// Stops keeping the rank in its group, unless the outcome is known and so holds nothing.
    fn leave(&self, py: Python<'_>) -> PyResult<()> {
        if self.outcome.get(py)?.is_some_and(|outcome| outcome.now_or_never().is_none()) {
            py.detach(|| drop(self.outcome.take()));
        }
        Ok(())
    }
}
