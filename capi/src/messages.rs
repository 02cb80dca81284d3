//! Sends, receives and probes. Unlike a collective, a message with a bad argument does not fail the
//! group, because no other rank depends on that message yet.
#![allow(clippy::too_many_arguments, reason = "they follow MPI")]

use std::ffi::{c_int, c_void};

use allhands::MessageStatus;
use allhands::binding::{self, Posted, Started};
use allhands::blocking::Communicator;

use crate::comm::{allhands_comm_t, call};
use crate::error::{Failure, allhands_result_t};
use crate::memory::Region;
use crate::requests::{State, allhands_request, allhands_request_t};
use crate::status::*;
use crate::types::{allhands_datatype_t, rank_among, with_type};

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
        let received = receive(comm, output, pattern);
        let sent = sending.map(|it| {
            it.wait(binding::asynchronous(comm), None);
            it.status()
        });
        tell(status, received?);
        Ok(sent.transpose().map(drop)?)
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

/// Starts `allhands_send`.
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
    start("allhands_isend", comm, request, |comm| {
        Ok(start_send(comm, Region::new("buf", buf, count, datatype)?, dest, tag)?
            .map(State::Message))
    })
}

/// Starts `allhands_recv`.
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
    start("allhands_irecv", comm, request, |comm| {
        let mut output = Region::new("buf", buf, count, datatype)?;
        let Some(pattern) = pattern(comm, source, tag)? else { return Ok(None) };
        let comm = binding::asynchronous(comm);
        let posted =
            with_type!(datatype, T => Posted::receive::<T>(comm, output.lend_mut(), pattern));
        Ok(Some(posted.map_or_else(State::Message, State::Posted)))
    })
}

#[inline(always)]
fn destination(comm: &Communicator, dest: c_int, tag: u64) -> Result<Option<usize>, String> {
    match (dest, tag) {
        (_, ALLHANDS_ANY_TAG) => Err("only a receive can have ALLHANDS_ANY_TAG".to_owned()),
        (ALLHANDS_PROC_NULL, _) => Ok(None),
        _ => rank_among(comm.world_size(), "dest", dest).map(Some),
    }
}

#[inline(always)]
fn pattern(comm: &Communicator, source: c_int, tag: u64) -> Result<Option<Pattern>, String> {
    let from = match source {
        ALLHANDS_PROC_NULL => return Ok(None),
        ALLHANDS_ANY_SOURCE => None,
        _ => Some(rank_among(comm.world_size(), "source", source)?),
    };
    Ok(Some((from, (tag != ALLHANDS_ANY_TAG).then_some(tag))))
}

#[inline(always)]
fn receive(
    comm: &Communicator,
    mut output: Region,
    pattern: Option<Pattern>,
) -> Result<Option<MessageStatus>, Failure> {
    let Some((from, tag)) = pattern else { return Ok(None) };
    with_type!(output.datatype, T => {
        Ok(Some(comm.receive_any_into::<T>(output.as_mut(), from, tag)?))
    })
}

/// The input must stay valid until the send has finished.
#[inline(always)]
unsafe fn start_send(
    comm: &Communicator,
    input: Region,
    dest: c_int,
    tag: u64,
) -> Result<Option<Started>, Failure> {
    let Some(to) = destination(comm, dest, tag)? else { return Ok(None) };
    let comm = binding::asynchronous(comm);
    with_type!(input.datatype, T => Ok(Started::send_slice::<T>(comm, input.lend(), to, tag)))
}

#[inline(always)]
unsafe fn start(
    name: &str,
    handle: allhands_comm_t,
    request: *mut allhands_request_t,
    make: impl FnOnce(&Communicator) -> Result<Option<State>, Failure>,
) -> allhands_result_t {
    call(name, handle, |comm| allhands_request::create(&*handle, request, || make(comm)))
}
