//! A send, a receive or a collective that goes on in the background.

use std::time::Duration;

use allhands::MessageStatus;
use allhands::binding::{self, ElementType, ForeignLine, Started};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::array::{CopiedOutput, with_type};
use crate::collective::convert;
use crate::handle::Handle;

/// A message's source, its tag, and its length in bytes.
pub type Status = (usize, u64, usize);

pub fn summary(MessageStatus { source, tag, bytes, .. }: MessageStatus) -> Status {
    (source, tag, bytes)
}

#[pyclass(frozen, weakref, module = "allhands._native")]
pub struct Transfer {
    started: Started,
    handle: Py<Handle>,
    /// The line that started the call.
    line: &'static ForeignLine,
    number: ElementType,
    /// The output to write back, if the call works on a copy. The first wait that sees the call
    /// finished takes it, and the lock holds up other waits until it has been written.
    copied_output: Option<(Mutex<Option<CopiedOutput>>, PyOnceLock<()>)>,
    result: PyOnceLock<Py<PyAny>>,
}

impl Transfer {
    #[inline]
    pub fn new(
        handle: &Bound<'_, Handle>,
        line: &'static ForeignLine,
        started: Started,
        number: ElementType,
        copied_output: Option<CopiedOutput>,
    ) -> Self {
        let copied_output = copied_output.map(|it| (Mutex::new(Some(it)), PyOnceLock::new()));
        let (handle, result) = (handle.clone().unbind(), PyOnceLock::new());
        Self { started, handle, line, number, copied_output, result }
    }

    /// Works on the call on this thread, and says whether it has finished within `timeout` seconds.
    fn drive(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let limit = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
        self.handle.get().call_at(py, "wait", self.line)?.run(|comm| {
            let comm = binding::asynchronous(comm);
            Ok(match limit {
                Some(Duration::ZERO) => self.started.test(comm),
                limit => self.started.wait(comm, limit),
            })
        })
    }
}

#[pymethods]
impl Transfer {
    /// Waits for the call, and returns the message's status, which for a collective is all zeros. Returns
    /// `None` if the call has not finished within `timeout` seconds.
    #[inline]
    pub fn status(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<Status>> {
        let handle = self.handle.get();
        handle.member.comm.check_ours(py)?;
        if !self.started.is_finished() && !self.drive(py, timeout)? {
            return Ok(None);
        }
        // A thread without the GIL may have just ended the call. Attaching releases the arrays that it
        // has dropped, so that the caller may resize them.
        Python::attach(|_| ());
        let status = handle.reported().raise(py, Ok(self.started.status()))?;
        if let Some((output, written_back)) = &self.copied_output {
            written_back.get_or_try_init(py, || {
                let output = output.lock().take();
                output.map_or(Ok(()), |output| output.write_back(py))
            })?;
        }
        Ok(Some(status.map(summary).unwrap_or_default()))
    }

    /// Waits for the call, and returns what the blocking call would have returned.
    fn result(&self, py: Python<'_>) -> PyResult<&Py<PyAny>> {
        self.status(py, None)?;
        let reported = self.handle.get().reported();
        self.result.get_or_try_init(py, || {
            with_type!(self.number, T => convert(py, reported.raise(py, Ok(self.started.outcome::<T>()))?))
        })
    }

    /// If this transfer is a receive, asks that it be cancelled and returns true.
    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.started.cancel(&self.handle.get().comm(py)?))
    }

    /// Does nothing, since a transfer does not keep its rank in the group.
    fn leave(&self) {}
}
