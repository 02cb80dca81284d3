//! The non-blocking collectives.
#![allow(clippy::too_many_arguments, reason = "they follow NCCL and MPI")]

use std::ffi::{c_int, c_void};

use allhands::blocking::Communicator;

use crate::arguments;
use crate::comm::{allhands_comm_t, collective};
use crate::error::{Failure, allhands_result_t};
use crate::plan::Plan;
use crate::requests::{State, allhands_request, allhands_request_t};
use crate::types::*;

/// Starts `allhands_all_reduce`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_iall_reduce(
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    count: usize,
    datatype: allhands_datatype_t,
    op: allhands_op_t,
    comm: allhands_comm_t,
    request: *mut allhands_request_t,
) -> allhands_result_t {
    start("allhands_iall_reduce", comm, request, |_| {
        arguments::all_reduce(sendbuf, recvbuf, count, datatype, op)
    })
}

/// Starts `allhands_reduce`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_ireduce(
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    count: usize,
    datatype: allhands_datatype_t,
    op: allhands_op_t,
    root: c_int,
    comm: allhands_comm_t,
    request: *mut allhands_request_t,
) -> allhands_result_t {
    start("allhands_ireduce", comm, request, |comm| {
        arguments::reduce(comm, sendbuf, recvbuf, count, datatype, op, root)
    })
}

/// Starts `allhands_reduce_scatter`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_ireduce_scatter(
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    recvcount: usize,
    datatype: allhands_datatype_t,
    op: allhands_op_t,
    comm: allhands_comm_t,
    request: *mut allhands_request_t,
) -> allhands_result_t {
    start("allhands_ireduce_scatter", comm, request, |comm| {
        arguments::reduce_scatter(comm, sendbuf, recvbuf, recvcount, datatype, op)
    })
}

/// Starts `allhands_scan`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_iscan(
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    count: usize,
    datatype: allhands_datatype_t,
    op: allhands_op_t,
    comm: allhands_comm_t,
    request: *mut allhands_request_t,
) -> allhands_result_t {
    start("allhands_iscan", comm, request, |_| {
        arguments::scan(sendbuf, recvbuf, count, datatype, op)
    })
}

/// Starts `allhands_exscan`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_iexscan(
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    count: usize,
    datatype: allhands_datatype_t,
    op: allhands_op_t,
    comm: allhands_comm_t,
    request: *mut allhands_request_t,
) -> allhands_result_t {
    start("allhands_iexscan", comm, request, |_| {
        arguments::exscan(sendbuf, recvbuf, count, datatype, op)
    })
}

/// Starts `allhands_broadcast`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_ibroadcast(
    buf: *mut c_void,
    count: usize,
    datatype: allhands_datatype_t,
    root: c_int,
    comm: allhands_comm_t,
    request: *mut allhands_request_t,
) -> allhands_result_t {
    start("allhands_ibroadcast", comm, request, |comm| {
        arguments::broadcast(comm, buf, count, datatype, root)
    })
}

/// Starts `allhands_all_gather`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_iall_gather(
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    sendcount: usize,
    datatype: allhands_datatype_t,
    comm: allhands_comm_t,
    request: *mut allhands_request_t,
) -> allhands_result_t {
    start("allhands_iall_gather", comm, request, |comm| {
        arguments::all_gather(comm, sendbuf, recvbuf, sendcount, datatype)
    })
}

/// Starts `allhands_all_gather_v`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_iall_gather_v(
    sendbuf: *const c_void,
    sendcount: usize,
    recvbuf: *mut c_void,
    recvcounts: *const usize,
    displs: *const usize,
    datatype: allhands_datatype_t,
    comm: allhands_comm_t,
    request: *mut allhands_request_t,
) -> allhands_result_t {
    start("allhands_iall_gather_v", comm, request, |comm| {
        arguments::all_gather_v(comm, sendbuf, sendcount, recvbuf, recvcounts, displs, datatype)
    })
}

/// Starts `allhands_gather`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_igather(
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    sendcount: usize,
    datatype: allhands_datatype_t,
    root: c_int,
    comm: allhands_comm_t,
    request: *mut allhands_request_t,
) -> allhands_result_t {
    start("allhands_igather", comm, request, |comm| {
        arguments::gather(comm, sendbuf, recvbuf, sendcount, datatype, root)
    })
}

/// Starts `allhands_gather_v`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_igather_v(
    sendbuf: *const c_void,
    sendcount: usize,
    recvbuf: *mut c_void,
    recvcounts: *const usize,
    displs: *const usize,
    datatype: allhands_datatype_t,
    root: c_int,
    comm: allhands_comm_t,
    request: *mut allhands_request_t,
) -> allhands_result_t {
    start("allhands_igather_v", comm, request, |comm| {
        arguments::gather_v(comm, sendbuf, sendcount, recvbuf, recvcounts, displs, datatype, root)
    })
}

/// Starts `allhands_scatter`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_iscatter(
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    recvcount: usize,
    datatype: allhands_datatype_t,
    root: c_int,
    comm: allhands_comm_t,
    request: *mut allhands_request_t,
) -> allhands_result_t {
    start("allhands_iscatter", comm, request, |comm| {
        arguments::scatter(comm, sendbuf, recvbuf, recvcount, datatype, root)
    })
}

/// Starts `allhands_scatter_v`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_iscatter_v(
    sendbuf: *const c_void,
    sendcounts: *const usize,
    displs: *const usize,
    recvbuf: *mut c_void,
    recvcount: usize,
    datatype: allhands_datatype_t,
    root: c_int,
    comm: allhands_comm_t,
    request: *mut allhands_request_t,
) -> allhands_result_t {
    start("allhands_iscatter_v", comm, request, |comm| {
        arguments::scatter_v(comm, sendbuf, sendcounts, displs, recvbuf, recvcount, datatype, root)
    })
}

/// Starts `allhands_all_to_all`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_iall_to_all(
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    count: usize,
    datatype: allhands_datatype_t,
    comm: allhands_comm_t,
    request: *mut allhands_request_t,
) -> allhands_result_t {
    start("allhands_iall_to_all", comm, request, |comm| {
        arguments::all_to_all(comm, sendbuf, recvbuf, count, datatype)
    })
}

/// Starts `allhands_all_to_all_v`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_iall_to_all_v(
    sendbuf: *const c_void,
    sendcounts: *const usize,
    sdispls: *const usize,
    recvbuf: *mut c_void,
    recvcounts: *const usize,
    rdispls: *const usize,
    datatype: allhands_datatype_t,
    comm: allhands_comm_t,
    request: *mut allhands_request_t,
) -> allhands_result_t {
    start("allhands_iall_to_all_v", comm, request, |comm| {
        arguments::all_to_all_v(
            comm, sendbuf, sendcounts, sdispls, recvbuf, recvcounts, rdispls, datatype,
        )
    })
}

/// Starts `allhands_barrier`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_ibarrier(
    comm: allhands_comm_t,
    request: *mut allhands_request_t,
) -> allhands_result_t {
    start("allhands_ibarrier", comm, request, |_| Ok(arguments::barrier()))
}

unsafe fn start(
    name: &'static str,
    handle: allhands_comm_t,
    request: *mut allhands_request_t,
    plan: impl FnOnce(&Communicator) -> Result<Plan, Failure>,
) -> allhands_result_t {
    collective(name, handle, |comm| {
        allhands_request::create(&*handle, request, || {
            let (started, remainder) = plan(comm)?.start(comm)?;
            Ok(Some(State::Collective(started, Box::new((name, remainder)))))
        })
    })
}
