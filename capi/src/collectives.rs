//! The blocking collectives.
#![allow(clippy::too_many_arguments, reason = "they follow NCCL and MPI")]

use std::ffi::{c_int, c_void};

use allhands::Op;
use allhands::binding::{Collective, Kind};
use allhands::blocking::Communicator;

use crate::arguments;
use crate::comm::{allhands_comm_t, collective};
use crate::error::{Failure, allhands_result_t};
use crate::memory::Region;
use crate::plan::Plan;
use crate::types::*;

/// Combines the ranks' buffers element by element. Every rank gets the same bits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_all_reduce(
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    count: usize,
    datatype: allhands_datatype_t,
    op: allhands_op_t,
    comm: allhands_comm_t,
) -> allhands_result_t {
    run("allhands_all_reduce", comm, |_| {
        arguments::all_reduce(sendbuf, recvbuf, count, datatype, op)
    })
}

/// Sums `buf` in place, and sends it between hosts in a lossy format. `residual` has `count` values
/// too. It starts as zeros, and carries this buffer's rounding error from one call to the next.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_all_reduce_compressed(
    buf: *mut f32,
    residual: *mut f32,
    count: usize,
    compression: allhands_compression_t,
    comm: allhands_comm_t,
) -> allhands_result_t {
    collective("allhands_all_reduce_compressed", comm, |comm| {
        let mut data = Region::new("buf", buf.cast(), count, ALLHANDS_FLOAT32)?;
        let mut residual = Region::new("residual", residual.cast(), count, ALLHANDS_FLOAT32)?;
        if data.overlaps(&residual) {
            return Err("buf and residual overlap".to_owned().into());
        }
        let call = Collective::of(Kind::AllReduce).op(Op::Sum).compression(format(compression)?);
        Ok(call.run_compressed::<f32>(comm, residual.as_mut(), data.as_mut()).map(drop)?)
    })
}

/// As `allhands_all_reduce` for `root`. The others' `recvbuf` is not used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_reduce(
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    count: usize,
    datatype: allhands_datatype_t,
    op: allhands_op_t,
    root: c_int,
    comm: allhands_comm_t,
) -> allhands_result_t {
    run("allhands_reduce", comm, |comm| {
        arguments::reduce(comm, sendbuf, recvbuf, count, datatype, op, root)
    })
}

/// Combines buffers of `recvcount` elements for each rank, and gives rank r part r of the result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_reduce_scatter(
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    recvcount: usize,
    datatype: allhands_datatype_t,
    op: allhands_op_t,
    comm: allhands_comm_t,
) -> allhands_result_t {
    run("allhands_reduce_scatter", comm, |comm| {
        arguments::reduce_scatter(comm, sendbuf, recvbuf, recvcount, datatype, op)
    })
}

/// Gives rank r the combination of the buffers of ranks 0 to r.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_scan(
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    count: usize,
    datatype: allhands_datatype_t,
    op: allhands_op_t,
    comm: allhands_comm_t,
) -> allhands_result_t {
    run("allhands_scan", comm, |_| arguments::scan(sendbuf, recvbuf, count, datatype, op))
}

/// As `allhands_scan`, without this rank's own buffer. Rank 0 gets the identity, such as 0 for a sum.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_exscan(
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    count: usize,
    datatype: allhands_datatype_t,
    op: allhands_op_t,
    comm: allhands_comm_t,
) -> allhands_result_t {
    run("allhands_exscan", comm, |_| arguments::exscan(sendbuf, recvbuf, count, datatype, op))
}

/// Fills every rank's buffer with that of `root`, which is only read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_broadcast(
    buf: *mut c_void,
    count: usize,
    datatype: allhands_datatype_t,
    root: c_int,
    comm: allhands_comm_t,
) -> allhands_result_t {
    run("allhands_broadcast", comm, |comm| arguments::broadcast(comm, buf, count, datatype, root))
}

/// Joins the ranks' buffers in rank order. `recvbuf` has `sendcount` elements for each rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_all_gather(
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    sendcount: usize,
    datatype: allhands_datatype_t,
    comm: allhands_comm_t,
) -> allhands_result_t {
    run("allhands_all_gather", comm, |comm| {
        arguments::all_gather(comm, sendbuf, recvbuf, sendcount, datatype)
    })
}

/// As `allhands_all_gather`, for parts of any lengths. Rank r's part has `recvcounts[r]` elements, and
/// starts at element `displs[r]`. Where `displs` is NULL, here and in the other calls, parts lie end to end.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_all_gather_v(
    sendbuf: *const c_void,
    sendcount: usize,
    recvbuf: *mut c_void,
    recvcounts: *const usize,
    displs: *const usize,
    datatype: allhands_datatype_t,
    comm: allhands_comm_t,
) -> allhands_result_t {
    run("allhands_all_gather_v", comm, |comm| {
        arguments::all_gather_v(comm, sendbuf, sendcount, recvbuf, recvcounts, displs, datatype)
    })
}

/// As `allhands_all_gather` for `root`. The others' `recvbuf` is not used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_gather(
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    sendcount: usize,
    datatype: allhands_datatype_t,
    root: c_int,
    comm: allhands_comm_t,
) -> allhands_result_t {
    run("allhands_gather", comm, |comm| {
        arguments::gather(comm, sendbuf, recvbuf, sendcount, datatype, root)
    })
}

/// As `allhands_all_gather_v` for `root`. The others' `recvbuf`, `recvcounts` and `displs` are not used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_gather_v(
    sendbuf: *const c_void,
    sendcount: usize,
    recvbuf: *mut c_void,
    recvcounts: *const usize,
    displs: *const usize,
    datatype: allhands_datatype_t,
    root: c_int,
    comm: allhands_comm_t,
) -> allhands_result_t {
    run("allhands_gather_v", comm, |comm| {
        arguments::gather_v(comm, sendbuf, sendcount, recvbuf, recvcounts, displs, datatype, root)
    })
}

/// Gives rank r part r of the root's `sendbuf`, which has `recvcount` elements for each rank. The others'
/// `sendbuf` is not used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_scatter(
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    recvcount: usize,
    datatype: allhands_datatype_t,
    root: c_int,
    comm: allhands_comm_t,
) -> allhands_result_t {
    run("allhands_scatter", comm, |comm| {
        arguments::scatter(comm, sendbuf, recvbuf, recvcount, datatype, root)
    })
}

/// As `allhands_scatter`, with the `sendcounts[r]` elements from `displs[r]` for rank r. Only the root's
/// `sendbuf`, `sendcounts` and `displs` are used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_scatter_v(
    sendbuf: *const c_void,
    sendcounts: *const usize,
    displs: *const usize,
    recvbuf: *mut c_void,
    recvcount: usize,
    datatype: allhands_datatype_t,
    root: c_int,
    comm: allhands_comm_t,
) -> allhands_result_t {
    run("allhands_scatter_v", comm, |comm| {
        arguments::scatter_v(comm, sendbuf, sendcounts, displs, recvbuf, recvcount, datatype, root)
    })
}

/// Sends part r to rank r, and receives part r from it. Both buffers have `count` elements for each rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_all_to_all(
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    count: usize,
    datatype: allhands_datatype_t,
    comm: allhands_comm_t,
) -> allhands_result_t {
    run("allhands_all_to_all", comm, |comm| {
        arguments::all_to_all(comm, sendbuf, recvbuf, count, datatype)
    })
}

/// As `allhands_all_to_all`, for parts of any lengths.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_all_to_all_v(
    sendbuf: *const c_void,
    sendcounts: *const usize,
    sdispls: *const usize,
    recvbuf: *mut c_void,
    recvcounts: *const usize,
    rdispls: *const usize,
    datatype: allhands_datatype_t,
    comm: allhands_comm_t,
) -> allhands_result_t {
    run("allhands_all_to_all_v", comm, |comm| {
        arguments::all_to_all_v(
            comm, sendbuf, sendcounts, sdispls, recvbuf, recvcounts, rdispls, datatype,
        )
    })
}

/// Returns once every rank has called it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_barrier(comm: allhands_comm_t) -> allhands_result_t {
    run("allhands_barrier", comm, |_| Ok(arguments::barrier()))
}

#[inline(always)]
unsafe fn run(
    name: &str,
    comm: allhands_comm_t,
    plan: impl FnOnce(&Communicator) -> Result<Plan, Failure>,
) -> allhands_result_t {
    collective(name, comm, |comm| plan(comm)?.run(comm))
}
