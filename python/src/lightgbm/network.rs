//! The group that this thread has lent to LightGBM, and what has gone wrong in it.

use std::cell::Cell;
use std::mem::replace;
use std::panic::{AssertUnwindSafe, catch_unwind};

use allhands::binding::{self, ForeignLine};
use allhands::{Error, blocking};
use pyo3::prelude::*;

use super::federated::Party;
use super::recording::Recording;
use crate::handle::Handle;
use crate::waiting;

thread_local! {
    static NETWORK: Cell<Option<Network>> = const { Cell::new(None) };
}

struct Network {
    handle: Py<Handle>,
    /// The line of Python at which the `network` block began.
    line: &'static ForeignLine,
    memory: Memory,
    /// The group's error, or the interrupt that ended a wait.
    failure: Option<PyResult<Error>>,
}

/// What the callbacks keep from call to call.
pub struct Memory {
    /// This buffer holds words and not bytes, so that LightGBM's numbers are aligned in it.
    pub scratch: Vec<u64>,
    pub recording: Recording,
    /// This is `None` unless the group is federated.
    pub party: Option<Party>,
}

pub fn begin(
    handle: Py<Handle>,
    line: &'static ForeignLine,
    party: Option<Party>,
) -> Result<(), String> {
    if let Some(earlier) = NETWORK.take() {
        NETWORK.set(Some(earlier));
        return Err("this thread is in a LightGBM network already".to_owned());
    }
    let memory = Memory { scratch: Vec::new(), recording: Recording::default(), party };
    NETWORK.set(Some(Network { handle, line, memory, failure: None }));
    Ok(())
}

pub fn end(py: Python<'_>) -> PyResult<()> {
    let Some(Network { handle, failure: Some(failure), .. }) = NETWORK.take() else {
        return Ok(());
    };
    handle.get().reported().raise(py, failure.map(Err))
}

/// Returns the recording that this thread's network had until now.
pub fn swap_recording(recording: Recording) -> Result<Recording, String> {
    let mut network = NETWORK.take().ok_or("this thread is not in a LightGBM network")?;
    let earlier = replace(&mut network.memory.recording, recording);
    NETWORK.set(Some(network));
    Ok(earlier)
}

/// Runs `calls` on this thread's network for LightGBM, which has released the GIL. An `Err` holds the text
/// of the exception with which LightGBM must stop.
pub fn call(
    calls: impl FnOnce(&blocking::Communicator, &mut Memory) -> allhands::Result<()>,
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
        calls: impl FnOnce(&blocking::Communicator, &mut Memory) -> allhands::Result<()>,
    ) -> Result<(), String> {
        let comm = self.handle.get().comm_if_usable();
        let comm = comm.ok_or("allhands: this process has left the group, or is a forked child")?;
        let outcome = waiting::for_detached_call(binding::called_from(comm, self.line), |comm| {
            catch_unwind(AssertUnwindSafe(|| calls(comm, &mut self.memory))).unwrap_or_else(|_| {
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
