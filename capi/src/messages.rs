//! Sends, receives and probes. Unlike a collective, a message with a bad argument does not fail the
//! group, because no other rank depends on that message yet.
#![allow(clippy::too_many_arguments, reason = "they follow MPI")]

use std::ffi::{c_int, c_void};

use allhands::MessageStatus;
use allhands::binding::{self, Intake, Transfer, block_on};
use allhands::blocking::Communicator;

use crate::comm::{allhands_comm, allhands_comm_t, call};
use crate::error::{Failure, allhands_result_t, report};
use crate::memory::{Region, create, required};
use crate::types::{allhands_datatype_t, rank_among, with_type};

/// As a source: whichever rank sends first. It is not -1, so `rank - 1` is never mistaken for it.
pub const ALLHANDS_ANY_SOURCE: c_int = -1000;
/// As a source or a destination: nobody, as at the edge of a grid. Such a call ends at once.
pub const ALLHANDS_PROC_NULL: c_int = -1001;
/// As a receive's tag: any tag. The receive takes the sender's earliest message.
pub const ALLHANDS_ANY_TAG: u64 = u64::MAX;

/// Where a message came from, and how long it is. Pass NULL if you do not need the status.
#[repr(C)]
pub struct allhands_status_t {
    pub source: c_int,
    pub tag: u64,
    /// In elements, of the datatype that was sent.
    pub count: usize,
}

pub struct allhands_request {
    comm: allhands_comm,
    /// `None` if the peer is `ALLHANDS_PROC_NULL`.
    transfer: Option<Transfer>,
}

/// A send or a receive that goes on in the background. Its buffer is in use until `allhands_wait`.
pub type allhands_request_t = *mut allhands_request;

type Pattern = (Option<usize>, Option<u64>);

/// Sends a message. Messages with the same tag arrive in order. A send of over 64 KiB waits for its receive,
/// so two ranks that swap such messages should use `allhands_sendrecv`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_send(
    buf: *const c_void,
    count: usize,
    datatype: allhands_datatype_t,
    dest: c_int,
    tag: u64,
    comm: allhands_comm_t,
) -> allhands_result_t {
    call("allhands_send", comm, |comm| {
        let input = Region::new("buf", buf, count, datatype)?;
        let Some(to) = destination(comm, dest, tag)? else { return Ok(()) };
        with_type!(datatype, T => Ok(comm.send::<T>(input.as_ref(), to, tag)?))
    })
}

/// Receives a message of up to `count` elements. A longer message, or a message of another datatype, fails
/// the group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_recv(
    buf: *mut c_void,
    count: usize,
    datatype: allhands_datatype_t,
    source: c_int,
    tag: u64,
    comm: allhands_comm_t,
    status: *mut allhands_status_t,
) -> allhands_result_t {
    call("allhands_recv", comm, |comm| {
        let output = Region::new("buf", buf, count, datatype)?;
        tell(status, receive(comm, output, pattern(comm, source, tag)?)?);
        Ok(())
    })
}

/// Sends one message while it receives another. The buffers must not overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_sendrecv(
    sendbuf: *const c_void,
    sendcount: usize,
    sendtype: allhands_datatype_t,
    dest: c_int,
    sendtag: u64,
    recvbuf: *mut c_void,
    recvcount: usize,
    recvtype: allhands_datatype_t,
    source: c_int,
    recvtag: u64,
    comm: allhands_comm_t,
    status: *mut allhands_status_t,
) -> allhands_result_t {
    call("allhands_sendrecv", comm, |comm| {
        let input = Region::new("sendbuf", sendbuf, sendcount, sendtype)?;
        let output = Region::new("recvbuf", recvbuf, recvcount, recvtype)?;
        let pattern = pattern(comm, source, recvtag)?;
        if input.overlaps(&output) {
            return Err("sendbuf and recvbuf overlap".to_owned().into());
        }
        let sending = start_send(comm, input, dest, sendtag)?;
        // The send uses its buffer until it ends, so we wait for the send even if the receive fails.
        let (received, sent) = (receive(comm, output, pattern), finish(sending));
        tell(status, received?);
        sent.map(drop)
    })
}

/// Waits for a message, and leaves it for the next receive with its source and tag.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_probe(
    source: c_int,
    tag: u64,
    comm: allhands_comm_t,
    status: *mut allhands_status_t,
) -> allhands_result_t {
    call("allhands_probe", comm, |comm| {
        let found = pattern(comm, source, tag)?.map(|(from, tag)| comm.probe(from, tag));
        tell(status, found.transpose()?);
        Ok(())
    })
}

/// As `allhands_send`, in the background. After an error, `*request` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_isend(
    buf: *const c_void,
    count: usize,
    datatype: allhands_datatype_t,
    dest: c_int,
    tag: u64,
    comm: allhands_comm_t,
    request: *mut allhands_request_t,
) -> allhands_result_t {
    call("allhands_isend", comm, |comm| {
        start(comm, request, || {
            start_send(comm, Region::new("buf", buf, count, datatype)?, dest, tag)
        })
    })
}

/// As `allhands_recv`, in the background. After an error, `*request` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_irecv(
    buf: *mut c_void,
    count: usize,
    datatype: allhands_datatype_t,
    source: c_int,
    tag: u64,
    comm: allhands_comm_t,
    request: *mut allhands_request_t,
) -> allhands_result_t {
    call("allhands_irecv", comm, |comm| {
        start(comm, request, || {
            let output = Region::new("buf", buf, count, datatype)?;
            let Some(pattern) = pattern(comm, source, tag)? else { return Ok(None) };
            let comm = binding::asynchronous(comm);
            with_type!(datatype, T => Ok(Some(binding::receive::<T, _>(comm, output, pattern, Intake::AtMost).0)))
        })
    })
}

/// Waits until a request has finished or failed. It frees `*request`, and sets it to NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_wait(
    request: *mut allhands_request_t,
    status: *mut allhands_status_t,
) -> allhands_result_t {
    report("allhands_wait", || {
        let place = required("request", request.as_mut())?;
        required("*request", place.as_ref())?.comm.get()?;
        let request = Box::from_raw(std::mem::take(place));
        tell(status, finish(request.transfer)?);
        Ok(())
    })
}

fn destination(comm: &Communicator, dest: c_int, tag: u64) -> Result<Option<usize>, String> {
    match (dest, tag) {
        (_, ALLHANDS_ANY_TAG) => Err("only a receive can have ALLHANDS_ANY_TAG".to_owned()),
        (ALLHANDS_PROC_NULL, _) => Ok(None),
        _ => rank_among(comm.world_size(), "dest", dest).map(Some),
    }
}

fn pattern(comm: &Communicator, source: c_int, tag: u64) -> Result<Option<Pattern>, String> {
    let from = match source {
        ALLHANDS_PROC_NULL => return Ok(None),
        ALLHANDS_ANY_SOURCE => None,
        _ => Some(rank_among(comm.world_size(), "source", source)?),
    };
    Ok(Some((from, (tag != ALLHANDS_ANY_TAG).then_some(tag))))
}

fn receive(
    comm: &Communicator,
    mut output: Region,
    pattern: Option<Pattern>,
) -> Result<Option<MessageStatus>, Failure> {
    let Some(pattern) = pattern else { return Ok(None) };
    with_type!(output.datatype, T => {
        Ok(Some(binding::receive_now::<T>(comm, output.as_mut(), pattern, Intake::AtMost)?))
    })
}

fn start_send(
    comm: &Communicator,
    input: Region,
    dest: c_int,
    tag: u64,
) -> Result<Option<Transfer>, Failure> {
    let Some(to) = destination(comm, dest, tag)? else { return Ok(None) };
    let comm = binding::asynchronous(comm);
    with_type!(input.datatype, T => Ok(Some(binding::send::<T, _>(comm, input, to, tag).0)))
}

unsafe fn start(
    comm: &Communicator,
    place: *mut allhands_request_t,
    make: impl FnOnce() -> Result<Option<Transfer>, Failure>,
) -> Result<(), Failure> {
    create("request", place, || {
        Ok(allhands_request { comm: allhands_comm::new(comm), transfer: make()? })
    })
}

fn finish(transfer: Option<Transfer>) -> Result<Option<MessageStatus>, Failure> {
    Ok(transfer.map(block_on).transpose()?)
}

unsafe fn tell(status: *mut allhands_status_t, found: Option<MessageStatus>) {
    let (source, tag, count) = found.map_or((ALLHANDS_PROC_NULL, ALLHANDS_ANY_TAG, 0), |it| {
        (it.source as c_int, it.tag, it.len)
    });
    if !status.is_null() {
        status.write(allhands_status_t { source, tag, count });
    }
}
