//! Waiting for the calls that have been left running, and testing them.

use std::ffi::c_int;
use std::slice;

use allhands::binding::{self, Started};
use allhands::{Communicator, MessageStatus};

use crate::comm::{allhands_comm, refusing};
use crate::error::{Failure, allhands_result_t, report};
use crate::memory::{required, store};
use crate::plan::Remainder;
use crate::status::{allhands_status_t, tell};

pub struct allhands_request {
    comm: allhands_comm,
    /// `None` if the peer is `ALLHANDS_PROC_NULL`.
    started: Option<Started>,
    /// For a collective, the name of the function that has started it, and the rest of its plan.
    collective: Option<Box<(&'static str, Remainder)>>,
}

/// A call that has been started, and goes on whatever the program does. A function that fails to start a
/// call sets its request to NULL. The call's buffers are in use until a wait or a test has freed the
/// request, but its arrays of counts and displacements are not. Only one thread at a time may use a request.
pub type allhands_request_t = *mut allhands_request;

impl allhands_request {
    #[inline]
    pub fn new(
        comm: &allhands_comm,
        started: Option<Started>,
        collective: Option<Box<(&'static str, Remainder)>>,
    ) -> Self {
        Self { comm: comm.clone(), started, collective }
    }

    /// The call and its group, if it has one. It fails in a forked child.
    #[inline]
    fn call(&self) -> Result<Option<(&Started, &Communicator)>, Failure> {
        let comm = binding::asynchronous(self.comm.get()?);
        Ok(self.started.as_ref().map(|started| (started, comm)))
    }

    #[inline]
    fn outcome(&self) -> Result<Option<MessageStatus>, Failure> {
        match (&self.started, self.collective.as_deref()) {
            (None, _) => Ok(None),
            (Some(started), None) => Ok(started.status()?),
            (Some(started), Some((name, remainder))) => match remainder.check(started) {
                Ok(()) => Ok(None),
                Err(failure) => Err(refusing(name, self.comm.get()?, failure)),
            },
        }
    }
}

/// Waits until a request has finished or failed. It frees `*request`, and sets it to NULL. The status of a
/// collective has the source `ALLHANDS_PROC_NULL`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_wait(
    request: *mut allhands_request_t,
    status: *mut allhands_status_t,
) -> allhands_result_t {
    report("allhands_wait", || wait(required("request", request.as_mut())?, status))
}

/// Does the work that needs no waiting. If the request has then finished or failed, it sets `*flag` to 1
/// and acts as `allhands_wait`. Otherwise it sets `*flag` to 0. A test does not count as waiting, so a loop
/// of tests never times out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_test(
    request: *mut allhands_request_t,
    flag: *mut c_int,
    status: *mut allhands_status_t,
) -> allhands_result_t {
    report("allhands_test", || {
        let place = required("request", request.as_mut())?;
        let call = required("*request", place.as_ref())?.call()?;
        let is_finished = call.is_none_or(|(started, comm)| started.test(comm));
        store("flag", flag, || Ok(is_finished.into()))?;
        if is_finished { wait(place, status) } else { Ok(()) }
    })
}

/// As `allhands_wait` for each of `count` requests, but it skips those that are NULL. It frees them all,
/// and returns the first error. `statuses` is NULL or has `count` entries.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_waitall(
    count: usize,
    requests: *mut allhands_request_t,
    statuses: *mut allhands_status_t,
) -> allhands_result_t {
    report("allhands_waitall", || {
        let mut outcome = Ok(());
        for (index, place) in list(count, requests)?.iter_mut().enumerate() {
            let status = if statuses.is_null() { statuses } else { statuses.add(index) };
            tell(status, None);
            if !place.is_null() {
                outcome = outcome.and(wait(place, status));
            }
        }
        outcome
    })
}

/// Waits until one of `count` requests has finished or failed, sets `*index` to its position, and acts as
/// `allhands_wait` on it. If several have, it takes the first. It skips the requests that are NULL, and sets
/// `*index` to -1 if all are. The requests may belong to different groups.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_waitany(
    count: usize,
    requests: *mut allhands_request_t,
    index: *mut c_int,
    status: *mut allhands_status_t,
) -> allhands_result_t {
    report("allhands_waitany", || {
        store("index", index, || Ok(-1))?;
        let requests = list(count, requests)?;
        let Some(chosen) = first_to_finish(requests)? else {
            tell(status, None);
            return Ok(());
        };
        store("index", index, || Ok(chosen as c_int))?;
        wait(&mut requests[chosen], status)
    })
}

unsafe fn first_to_finish(requests: &[allhands_request_t]) -> Result<Option<usize>, Failure> {
    let (mut positions, mut calls) = (Vec::new(), Vec::new());
    for (position, request) in requests.iter().enumerate() {
        match request.as_ref().map(allhands_request::call).transpose()? {
            None => {}
            Some(Some(call)) if !call.0.is_finished() => {
                positions.push(position);
                calls.push(call);
            }
            Some(_) => return Ok(Some(position)),
        }
    }
    Ok(Started::wait_any(&calls).map(|index| positions[index]))
}

#[inline]
unsafe fn wait(
    place: &mut allhands_request_t,
    status: *mut allhands_status_t,
) -> Result<(), Failure> {
    if let Some((started, comm)) = required("*request", place.as_ref())?.call()? {
        started.wait(comm, None);
    }
    tell(status, Box::from_raw(std::mem::take(place)).outcome()?);
    Ok(())
}

unsafe fn list<'a>(
    count: usize,
    requests: *mut allhands_request_t,
) -> Result<&'a mut [allhands_request_t], String> {
    match count {
        0 => Ok(&mut []),
        _ if c_int::try_from(count).is_err() => Err(format!("there cannot be {count} requests")),
        _ if requests.is_null() => Err("requests is NULL".to_owned()),
        _ => Ok(slice::from_raw_parts_mut(requests, count)),
    }
}
