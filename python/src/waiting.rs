//! Waits without the GIL for a call, a future or a thread. An exception from a signal handler, such as
//! `KeyboardInterrupt`, ends any of these waits.
//!
//! Python runs its handlers only when asked to, so a waiting thread wakes now and then to ask.

use std::cell::Cell;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use allhands::{binding, blocking};
use futures::channel::oneshot;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

const SIGNAL_PERIOD: Duration = Duration::from_millis(50);

fn run_signal_handlers() -> PyResult<()> {
    Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(()))
}

/// Why a rank aborts when `exception` has ended its wait.
pub fn interruption(exception: &PyErr) -> String {
    let name = Python::attach(|py| exception.get_type(py).name().map(|name| name.to_string()));
    format!("it was interrupted by {}", name.as_deref().unwrap_or("an exception"))
}

/// Makes a blocking call. The call borrows memory, and so must run to its end. An interrupt therefore
/// aborts the group, which makes the call end.
#[inline(always)]
pub fn for_call<T: Send>(
    py: Python<'_>,
    comm: blocking::Communicator,
    call: impl FnOnce(&blocking::Communicator) -> T + Send,
) -> PyResult<T> {
    // Returning a large outcome through each layer would copy it several times.
    let mut outcome = None;
    py.detach(|| for_detached_call(comm, |comm| outcome = Some(call(comm))))?;
    Ok(outcome.expect("the call has returned"))
}

/// As [`for_call`], on a thread that has already released the GIL.
#[inline(always)]
pub fn for_detached_call<T>(
    comm: blocking::Communicator,
    call: impl FnOnce(&blocking::Communicator) -> T,
) -> PyResult<T> {
    let state = Rc::new((comm, Cell::new(None)));
    let shared = state.clone();
    let check = move || {
        let (comm, raised) = &*shared;
        if let Err(exception) = run_signal_handlers() {
            let first = raised.take().unwrap_or(exception);
            comm.abort(interruption(&first));
            raised.set(Some(first));
        }
    };
    let outcome = binding::watching(SIGNAL_PERIOD, check, || call(&state.0));
    state.1.take().map_or(Ok(outcome), Err)
}

/// Waits for a future. An interrupt drops the future, so that must be safe at any point.
pub fn for_future<T: Send>(py: Python<'_>, future: impl Future<Output = T> + Send) -> PyResult<T> {
    py.detach(|| {
        let mut future = pin!(future);
        loop {
            if let Some(outcome) = binding::block_until(Some(SIGNAL_PERIOD), &mut future) {
                return Ok(outcome);
            }
            run_signal_handlers()?;
        }
    })
}

/// Waits for work that blocks and cannot be cut short. The work runs on a new thread, which goes on
/// alone after an interrupt. If the system cannot start a thread, the work runs on the calling thread.
pub fn for_thread<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    let (finished, outcome) = oneshot::channel();
    py.detach(|| binding::spawn_or_run(|| drop(finished.send(work()))));
    for_future(py, outcome)?.map_err(|_| PyRuntimeError::new_err("a thread of allhands panicked"))
}
