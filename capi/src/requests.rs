//! Waiting for the calls that have been left running, and testing them.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::slice;

use allhands::binding::{self, Posted, Started};
use allhands::{Communicator, MessageStatus};

use crate::comm::{allhands_comm, refusing};
use crate::error::{Failure, allhands_result_t, report};
use crate::memory::{required, store};
use crate::plan::Remainder;
use crate::status::{allhands_status_t, tell};

pub struct allhands_request {
    comm: allhands_comm,
    state: State,
}

pub enum State {
    Posted(Posted),
    Received(MessageStatus),
    Message(Started),
    /// With the name of the function that has started it, and the rest of its plan.
    Collective(Started, Box<(&'static str, Remainder)>),
}

/// Stands for every request that has finished as it was started. It points to nothing.
const FINISHED: allhands_request_t = std::ptr::dangling_mut();

/// A call that has been started, and goes on whatever the program does. A function that fails to start a
/// call sets its request to NULL. The call's buffers are in use until a wait or a test has freed the
/// request, but its arrays of counts and displacements are not. Only one thread at a time may use a request.
pub type allhands_request_t = *mut allhands_request;

impl allhands_request {
    /// Stores a request for the call that `start` starts. That returns `None` if the call has finished.
    #[inline(always)]
    pub unsafe fn create(
        comm: &allhands_comm,
        place: *mut allhands_request_t,
        start: impl FnOnce() -> Result<Option<State>, Failure>,
    ) -> Result<(), Failure> {
        let new = |state| Box::into_raw(Box::new(Self { comm: comm.clone(), state }));
        store("request", place, || Ok(start()?.map_or(FINISHED, new)))
    }

    /// Comes before anything that can fail.
    #[inline(always)]
    pub unsafe fn clear(place: *mut allhands_request_t) {
        if !place.is_null() {
            place.write(null_mut());
        }
    }

    #[inline(always)]
    fn outcome(&self) -> Result<Option<MessageStatus>, Failure> {
        match &self.state {
            State::Posted(_) => unreachable!("it has been collected"),
            State::Received(status) => Ok(Some(*status)),
            State::Message(started) => Ok(started.status()?),
            State::Collective(started, plan) => match plan.1.check(started) {
                Ok(()) => Ok(None),
                Err(failure) => Err(refusing(plan.0, self.comm.get()?, failure)),
            },
        }
    }
}

/// The call of a request and its group, unless the call is known to have succeeded. It fails in a forked child.
#[inline(always)]
unsafe fn unfinished<'a>(
    request: allhands_request_t,
    may_wait: bool,
) -> Result<Option<(&'a Started, &'a Communicator)>, Failure> {
    if request == FINISHED {
        return Ok(None);
    }
    let allhands_request { comm, state } = required("*request", request.as_mut())?;
    let comm = binding::asynchronous(comm.get()?);
    if let State::Posted(posted) = state {
        *state = posted.collect(comm, may_wait).map_or_else(State::Message, State::Received);
    }
    Ok(match state {
        State::Message(started) | State::Collective(started, _) => Some((started, comm)),
        State::Posted(_) | State::Received(_) => None,
    })
}

/// Waits until a request has finished or failed. It frees `*request`, and sets it to NULL. Only a receive
/// has a status. For other calls, the status has the source `ALLHANDS_PROC_NULL`.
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
        let call = unfinished(*place, false)?;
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
/// `allhands_wait` on it. If several have, they take turns: the search begins after the position that this
/// thread was last given. It skips the requests that are NULL, and sets `*index` to -1 if all are. The requests
/// may belong to different groups.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_waitany(
    count: usize,
    requests: *mut allhands_request_t,
    index: *mut c_int,
    status: *mut allhands_status_t,
) -> allhands_result_t {
    thread_local!(static NEXT: Cell<usize> = const { Cell::new(0) });
    report("allhands_waitany", || {
        store("index", index, || Ok(-1))?;
        let requests = list(count, requests)?;
        let Some(chosen) = first_to_finish(requests, NEXT.get())? else {
            tell(status, None);
            return Ok(());
        };
        NEXT.set(chosen + 1);
        store("index", index, || Ok(chosen as c_int))?;
        wait(&mut requests[chosen], status)
    })
}

unsafe fn first_to_finish(
    requests: &[allhands_request_t],
    start: usize,
) -> Result<Option<usize>, Failure> {
    let (mut positions, mut calls) = (Vec::new(), Vec::new());
    let pending = requests.iter().enumerate().filter(|(_, it)| !it.is_null());
    let later = pending.clone().filter(|(position, _)| *position >= start);
    for (position, &request) in later.chain(pending.filter(|(position, _)| *position < start)) {
        let Some(call) = unfinished(request, false)?.filter(|(started, _)| !started.is_finished())
        else {
            return Ok(Some(position));
        };
        positions.push(position);
        calls.push(call);
    }
    Ok(Started::wait_any(&calls).map(|index| positions[index]))
}

#[inline(always)]
unsafe fn wait(
    place: &mut allhands_request_t,
    status: *mut allhands_status_t,
) -> Result<(), Failure> {
    if let Some((started, comm)) = unfinished(*place, true)? {
        started.wait(comm, None);
    }
    match std::mem::take(place) {
        request if request == FINISHED => tell(status, None),
        request => tell(status, Box::from_raw(request).outcome()?),
    }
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
