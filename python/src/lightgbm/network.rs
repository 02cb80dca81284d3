//! The group that this thread has lent to LightGBM, and what has gone wrong in it.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use allhands::binding::{self, ForeignLine};
use allhands::{Error, blocking};
use pyo3::prelude::*;

use crate::handle::Handle;
use crate::waiting;

thread_local! {
    static NETWORK: Cell<Option<Network>> = const { Cell::new(None) };
}

struct Network {
    handle: Py<Handle>,
    /// Where the block began.
    line: &'static ForeignLine,
    /// Kept from call to call. Words, so that LightGBM's numbers are aligned.
    scratch: Vec<u64>,
    /// The group's error, or the interrupt that ended a wait.
    failure: Option<PyResult<Error>>,
}

pub fn begin(handle: Py<Handle>, line: &'static ForeignLine) -> Result<(), String> {
    if let Some(earlier) = NETWORK.take() {
        NETWORK.set(Some(earlier));
        return Err("this thread is in a LightGBM network already".to_owned());
    }
    NETWORK.set(Some(Network { handle, line, scratch: Vec::new(), failure: None }));
    Ok(())
}

pub fn end(py: Python<'_>) -> PyResult<()> {
    let Some(Network { handle, failure: Some(failure), .. }) = NETWORK.take() else {
        return Ok(());
    };
    handle.get().reported().raise(py, failure.map(Err))
}

/// Makes calls for LightGBM, which has let go of the GIL. The `Err` is the text that it must stop with.
pub fn call(
    calls: impl FnOnce(&blocking::Communicator, &mut Vec<u64>) -> allhands::Result<()>,
) -> Result<(), String> {
    let mut network =
        NETWORK.take().ok_or("allhands: this thread is not in a network, or is waiting in one")?;
    let outcome = network.call(calls);
    NETWORK.set(Some(network));
    outcome
}

impl Network {
    fn call(
        &mut self,
        calls: impl FnOnce(&blocking::Communicator, &mut Vec<u64>) -> allhands::Result<()>,
    ) -> Result<(), String> {
        let comm = self.handle.get().comm_if_usable();
        let comm = comm.ok_or("allhands: this process has left the group, or is a forked child")?;
        let outcome = waiting::for_detached_call(binding::called_from(comm, self.line), |comm| {
            catch_unwind(AssertUnwindSafe(|| calls(comm, &mut self.scratch))).unwrap_or_else(|_| {
                Err(binding::refuse(binding::asynchronous(comm), "it panicked".to_owned()))
            })
        });
        let Some(failure) = outcome.map(Result::err).transpose() else { return Ok(()) };
        Err(match self.failure.get_or_insert(failure) {
            Ok(error) => error.to_string(),
            Err(interrupt) => waiting::interruption(interrupt),
        })
    }
}
