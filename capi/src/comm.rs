//! The communicator handle of the C API, and the checks and error reporting that all calls on it share.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use allhands::binding::{self, ForeignLine};
use allhands::blocking::Communicator;

use crate::error::{Failure, allhands_result_t, report};
use crate::memory::required;
use crate::process::{forks, watch_for_forks};

static UNKNOWN_LINE: ForeignLine = ForeignLine("an unknown C line");

#[derive(Clone)]
pub struct allhands_comm {
    /// Shared, so that a request can have a clone cheaply.
    inner: Arc<Communicator>,
    forks: u32,
}

/// One rank's handle to its group. Threads may share it, but those that make collective calls on their
/// own schedule each need a duplicate.
pub type allhands_comm_t = *mut allhands_comm;

impl allhands_comm {
    pub fn new(comm: &Communicator) -> Self {
        watch_for_forks();
        let inner = binding::called_from(binding::asynchronous(comm).clone(), &UNKNOWN_LINE);
        Self { inner: Arc::new(inner), forks: forks() }
    }

    /// Fails in a forked child, which has none of the rank's threads and shares the rank's rings with
    /// the parent.
    #[inline]
    pub fn get(&self) -> Result<&Communicator, Failure> {
        if self.forks == forks() { Ok(&self.inner) } else { Err(Failure::Forked) }
    }
}

/// Runs `work` on a handle, as the body of the exported function `name`. A panic aborts the group.
#[inline(always)]
pub unsafe fn call(
    name: &str,
    comm: allhands_comm_t,
    work: impl FnOnce(&Communicator) -> Result<(), Failure>,
) -> allhands_result_t {
    report(name, || {
        let comm = required("comm", comm.as_ref())?.get()?;
        catch_unwind(AssertUnwindSafe(|| work(comm))).unwrap_or_else(|panic| {
            comm.abort(format_args!("{name} panicked"));
            resume_unwind(panic)
        })
    })
}

/// As [`call`], except that a bad argument fails the group. Otherwise this rank's next call could pair
/// up with the call that the other ranks are making now.
#[inline(always)]
pub unsafe fn collective(
    name: &str,
    comm: allhands_comm_t,
    work: impl FnOnce(&Communicator) -> Result<(), Failure>,
) -> allhands_result_t {
    call(name, comm, |comm| work(comm).map_err(|failure| refusing(name, comm, failure)))
}

/// Fails the group if `failure` is a bad argument, and returns the failure to report.
#[cold]
pub fn refusing(name: &str, comm: &Communicator, failure: Failure) -> Failure {
    match failure {
        Failure::Invalid(reason) if comm.world_size() > 1 => {
            binding::refuse(binding::asynchronous(comm), format!("{reason} ({name})")).into()
        }
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use allhands::ErrorKind;

    use super::*;
    use crate::error::allhands_last_error_message;

    #[test]
    fn a_panic_becomes_a_code_and_aborts_the_group() {
        let group = Communicator::in_memory(2).unwrap();
        let mut handle = allhands_comm::new(&group[1]);
        // SAFETY: the handle is live, and the message stays valid until this thread's next error.
        let (code, message) = unsafe {
            let code = call("allhands_test", &mut handle, |_| panic!("no {}", "way"));
            (code, CStr::from_ptr(allhands_last_error_message()))
        };
        assert_eq!(code, allhands_result_t::ALLHANDS_ERROR_INTERNAL);
        assert_eq!(message, c"allhands_test panicked: no way");
        let error = group[0].barrier().unwrap_err();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Aborted, &[1][..]));
    }
}
