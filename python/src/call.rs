//! One call on a handle, from checking its arguments to raising its error.

use std::cell::Cell;

use allhands::binding::{self, ForeignLine};
use allhands::{Communicator, ErrorKind, blocking};
use pyo3::prelude::*;

use crate::errors::exception;
use crate::reported_failure::ReportedFailure;
use crate::waiting;

thread_local! {
    /// Set while this thread runs a merge function. That function runs inside a call, so any call that
    /// it made would wait for the outer call for ever.
    pub static IS_MERGING: Cell<bool> = const { Cell::new(false) };
}

pub struct Call<'a> {
    pub py: Python<'a>,
    pub name: &'a str,
    pub line: &'static ForeignLine,
    pub comm: blocking::Communicator,
    pub world_rank: usize,
    pub reported: &'a ReportedFailure,
}

impl Call<'_> {
    /// Returns the argument if it is valid, and otherwise [refuses](Self::refuse) the call.
    #[inline(always)]
    pub fn accept<T>(&self, argument: Result<T, String>) -> PyResult<T> {
        argument.map_err(|reason| self.refuse(&reason))
    }

    /// Fails the group, and returns the exception to raise. Otherwise this rank's next call could pair
    /// up with the call that the other ranks are making now. A group of one rank cannot get out of
    /// step, so it does not fail.
    #[cold]
    pub fn refuse(&self, reason: &str) -> PyErr {
        let Self { py, name, line, comm, .. } = self;
        if comm.world_size() > 1 {
            self.reported.note_own_fault();
            let reason = format!("{reason} ({name} at {})", line.0);
            py.detach(|| binding::refuse(binding::asynchronous(comm), reason));
        }
        exception(*py, ErrorKind::InvalidInput, &format!("{name}: {reason}"), &[self.world_rank])
    }

    pub fn check_not_merging(&self) -> PyResult<()> {
        if IS_MERGING.get() {
            Err(self.refuse("a merge function cannot make calls"))
        } else {
            Ok(())
        }
    }

    /// Makes the call on this thread.
    #[inline(always)]
    pub fn run<T: Send>(
        self,
        call: impl FnOnce(&blocking::Communicator) -> allhands::Result<T> + Send,
    ) -> PyResult<T> {
        self.check_not_merging()?;
        let outcome = waiting::for_call(self.py, self.comm, call);
        self.reported.raise(self.py, outcome)
    }

    /// Waits for a future that aborting the group would not end, such as a recovery. An interrupt drops
    /// the future, and then aborts the group.
    pub fn wait<T: Send, F: Future<Output = allhands::Result<T>> + Send>(
        self,
        start: impl FnOnce(&Communicator) -> F,
    ) -> PyResult<T> {
        let outcome = waiting::for_future(self.py, start(binding::asynchronous(&self.comm)));
        if let Err(interrupt) = &outcome {
            let (comm, reason) = (self.comm, waiting::interruption(interrupt));
            self.py.detach(move || comm.abort(reason));
        }
        self.reported.raise(self.py, outcome)
    }
}
