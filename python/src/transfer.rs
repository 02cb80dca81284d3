//! A send, a receive or a collective that goes on in the background.

use std::sync::Arc;
use std::time::Duration;

use allhands::binding::{self, ElementType, ForeignLine, Started};
use allhands::{ErrorKind, MessageStatus};
use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::array::{CopiedOutput, Lent, convert, with_type};
use crate::callback;
use crate::handle::Handle;

type PendingCopy = Mutex<Option<Box<CopiedOutput>>>;

/// A message's source, its tag, and its length in bytes.
pub type Status = (usize, u64, usize);

pub fn summary(MessageStatus { source, tag, bytes, .. }: MessageStatus) -> Status {
    (source, tag, bytes)
}

/// A send or receive that runs in the background.
///
/// Leave its array alone until it has finished.
// Users get this class itself, since a wrapper in Python would take as long as a small message does.
// Its comments are therefore its docstrings.
#[pyclass(frozen, weakref, module = "allhands")]
pub struct Transfer {
    /// `None` for a send that finished at once.
    started: Option<Started>,
    /// A running send's array.
    lent: Option<Arc<Lent>>,
    /// The status of a send, which the crate does not keep. For any other call it is all zeros.
    sent: Status,
    handle: Py<Handle>,
    /// The line that started the call.
    line: &'static ForeignLine,
    number: ElementType,
    /// The output to write back, if the call works on a copy. The first wait that sees the call
    /// finished takes it, and the lock holds up other waits until it has been written.
    copied_output: Option<(PendingCopy, PyOnceLock<()>)>,
    /// The `MessageStatus` that `wait` fills in.
    status: Option<Py<PyAny>>,
    result: PyOnceLock<Py<PyAny>>,
}

impl Transfer {
    #[inline(always)]
    pub fn new(
        handle: &Bound<'_, Handle>,
        line: &'static ForeignLine,
        started: Option<Started>,
        number: ElementType,
        copied_output: Option<Box<CopiedOutput>>,
    ) -> Self {
        let copied_output = copied_output.map(|it| (Mutex::new(Some(it)), PyOnceLock::new()));
        let (handle, result) = (handle.clone().unbind(), PyOnceLock::new());
        let (lent, sent, status) = Default::default();
        Self { started, lent, sent, handle, line, number, copied_output, status, result }
    }

    #[inline(always)]
    pub fn of_send(
        handle: &Bound<'_, Handle>,
        line: &'static ForeignLine,
        running: Option<(Started, Arc<Lent>)>,
        sent: Status,
    ) -> Self {
        let (started, lent) = running.unzip();
        Self { lent, sent, ..Self::new(handle, line, started, ElementType::U8, None) }
    }

    #[inline(always)]
    pub fn reporting_to(self, status: Option<Py<PyAny>>) -> Self {
        Self { status, ..self }
    }

    /// Works on the call on this thread, and says whether it has finished within `timeout` seconds.
    fn drive(&self, py: Python<'_>, started: &Started, timeout: Option<f64>) -> PyResult<bool> {
        let limit = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
        self.handle.get().call_at(py, "wait", self.line)?.run(|comm| {
            let comm = binding::asynchronous(comm);
            Ok(match limit {
                Some(Duration::ZERO) => started.test(comm),
                limit => started.wait(comm, limit),
            })
        })
    }
}

#[pymethods]
impl Transfer {
    /// wait(timeout: float | None = None) -> bool
    ///
    /// Whether the call finished within `timeout` seconds. Raises the call's error, if any.
    #[pyo3(signature = (timeout = None))]
    pub fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let Some(found) = self.status(py, timeout)? else { return Ok(false) };
        if let Some(status) = &self.status {
            callback::call(&status.bind(py).getattr(intern!(py, "_fill"))?, (found,))?;
        }
        Ok(true)
    }

    /// cancel() -> bool
    ///
    /// Cancels a receive that no message has matched, and says whether it is cancelled.
    ///
    /// If the receive is cancelled, its array is free, `wait` raises `CancelledError`, and the
    /// message goes to a later receive. Otherwise the receive has finished when this returns. A
    /// call that is not a receive just goes on.
    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        let comm = self.handle.get().comm(py)?;
        let Some(started) = self.started.as_ref().filter(|it| it.cancel(&comm)) else {
            return Ok(false);
        };
        self.drive(py, started, None)?;
        match started.status() {
            Err(error) if error.kind() == ErrorKind::Cancelled => Ok(true),
            _ => self.wait(py, None).map(|_| false),
        }
    }

    /// For the package's own use. As `wait`, but returns the message's source, tag and length in bytes,
    /// or else `None`. For a collective, all three are zero.
    #[inline(always)]
    fn status(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<Status>> {
        let handle = self.handle.get();
        handle.member.comm.check_ours(py)?;
        let Some(started) = &self.started else { return Ok(Some(self.sent)) };
        if !started.is_finished() && !self.drive(py, started, timeout)? {
            return Ok(None);
        }
        self.lent.iter().for_each(|array| array.release_after(started));
        // A thread without the GIL may have just ended the call. Attaching releases the arrays that it
        // has dropped, so that the caller may resize them.
        Python::attach(|_| ());
        let status = handle.reported().raise(py, Ok(started.status()))?;
        if let Some((output, written_back)) = &self.copied_output {
            written_back.get_or_try_init(py, || {
                let output = output.lock().take();
                output.map_or(Ok(()), |output| output.write_back(py))
            })?;
        }
        Ok(Some(status.map_or(self.sent, summary)))
    }

    /// Waits for the call, and returns what the blocking call would have returned.
    #[pyo3(name = "_result")]
    fn result(&self, py: Python<'_>) -> PyResult<&Py<PyAny>> {
        self.status(py, None)?;
        let reported = self.handle.get().reported();
        self.result.get_or_try_init(py, || {
            let Some(started) = &self.started else { return Ok(py.None()) };
            with_type!(self.number, T => convert(py, reported.raise(py, Ok(started.outcome::<T>()))?))
        })
    }
}
