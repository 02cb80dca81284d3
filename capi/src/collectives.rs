//! The collectives.
#![allow(clippy::too_many_arguments, reason = "they follow NCCL and MPI")]

use std::ffi::{c_int, c_void};

use allhands::Op;
use allhands::binding::{Collective, Kind};
use allhands::blocking::Communicator;

use crate::comm::{allhands_comm_t, collective};
use crate::error::{Failure, allhands_result_t};
use crate::memory::{Parts, Region, run};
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
    collective("allhands_all_reduce", comm, |comm| {
        let call = Collective::of(Kind::AllReduce).op(operator(op)?);
        in_place(comm, call, sendbuf, recvbuf, count, datatype)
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
    collective("allhands_reduce", comm, |comm| {
        let root = rank_among(comm.world_size(), "root", root)?;
        let call = Collective::of(Kind::Reduce).op(operator(op)?).root(root);
        if comm.rank() == root {
            return in_place(comm, call, sendbuf, recvbuf, count, datatype);
        }
        run(comm, call, &[Region::new("sendbuf", sendbuf, count, datatype)?], &mut []).map(drop)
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
    collective("allhands_reduce_scatter", comm, |comm| {
        let input = Region::new("sendbuf", sendbuf, for_all(comm, recvcount), datatype)?;
        let output = Region::new("recvbuf", recvbuf, recvcount, datatype)?;
        let call = Collective::of(Kind::ReduceScatter).op(operator(op)?);
        run(comm, call, &[input], &mut [output]).map(drop)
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
    collective("allhands_scan", comm, |comm| {
        let call = Collective::of(Kind::Scan).op(operator(op)?);
        in_place(comm, call, sendbuf, recvbuf, count, datatype)
    })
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
    collective("allhands_exscan", comm, |comm| {
        let call = Collective::of(Kind::ExclusiveScan).op(operator(op)?);
        in_place(comm, call, sendbuf, recvbuf, count, datatype)
    })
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
    collective("allhands_broadcast", comm, |comm| {
        let root = rank_among(comm.world_size(), "root", root)?;
        let data = &mut [Region::new("buf", buf, count, datatype)?][..];
        let (inputs, outputs) = data.split_at_mut(usize::from(comm.rank() == root));
        run(comm, Collective::of(Kind::Broadcast).root(root), inputs, outputs).map(drop)
    })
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
    collective("allhands_all_gather", comm, |comm| {
        let input = Region::new("sendbuf", sendbuf, sendcount, datatype)?;
        let output = Region::new("recvbuf", recvbuf, for_all(comm, sendcount), datatype)?;
        run(comm, Collective::of(Kind::AllGather), &[input], &mut [output]).map(drop)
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
    collective("allhands_all_gather_v", comm, |comm| {
        let input = Region::new("sendbuf", sendbuf, sendcount, datatype)?;
        let output = Parts::new("recvbuf", recvbuf, recvcounts, displs, comm, datatype)?;
        into_parts(comm, Collective::of(Kind::AllGatherV), &[input], output)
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
    collective("allhands_gather", comm, |comm| {
        let root = rank_among(comm.world_size(), "root", root)?;
        let total = if comm.rank() == root { for_all(comm, sendcount) } else { 0 };
        let input = Region::new("sendbuf", sendbuf, sendcount, datatype)?;
        let output = Region::new("recvbuf", recvbuf, total, datatype)?;
        run(comm, Collective::of(Kind::Gather).root(root), &[input], &mut [output]).map(drop)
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
    collective("allhands_gather_v", comm, |comm| {
        let root = rank_among(comm.world_size(), "root", root)?;
        let inputs = [Region::new("sendbuf", sendbuf, sendcount, datatype)?];
        if comm.rank() != root {
            return run(comm, Collective::of(Kind::GatherV).root(root), &inputs, &mut []).map(drop);
        }
        let output = Parts::new("recvbuf", recvbuf, recvcounts, displs, comm, datatype)?;
        into_parts(comm, Collective::of(Kind::GatherV).root(root), &inputs, output)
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
    collective("allhands_scatter", comm, |comm| {
        let root = rank_among(comm.world_size(), "root", root)?;
        let total = if comm.rank() == root { for_all(comm, recvcount) } else { 0 };
        let input = Region::new("sendbuf", sendbuf, total, datatype)?;
        let output = Region::new("recvbuf", recvbuf, recvcount, datatype)?;
        let counts = run(comm, Collective::of(Kind::Scatter).root(root), &[input], &mut [output])?;
        check_count(root, counts[0], recvcount)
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
    collective("allhands_scatter_v", comm, |comm| {
        let root = rank_among(comm.world_size(), "root", root)?;
        let Parts { counts, regions } = match comm.rank() == root {
            true => Parts::new("sendbuf", sendbuf, sendcounts, displs, comm, datatype)?,
            false => Parts::default(),
        };
        let output = Region::new("recvbuf", recvbuf, recvcount, datatype)?;
        let call = Collective::of(Kind::ScatterV).counts(counts).root(root);
        let counts = run(comm, call, &regions, &mut [output])?;
        check_count(root, counts[0], recvcount)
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
    collective("allhands_all_to_all", comm, |comm| {
        let input = Region::new("sendbuf", sendbuf, for_all(comm, count), datatype)?;
        let output = Region::new("recvbuf", recvbuf, for_all(comm, count), datatype)?;
        run(comm, Collective::of(Kind::AllToAll), &[input], &mut [output]).map(drop)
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
    collective("allhands_all_to_all_v", comm, |comm| {
        let input = Parts::new("sendbuf", sendbuf, sendcounts, sdispls, comm, datatype)?;
        let output = Parts::new("recvbuf", recvbuf, recvcounts, rdispls, comm, datatype)?;
        let call = Collective::of(Kind::AllToAllV).counts(input.counts);
        into_parts(comm, call, &input.regions, output)
    })
}

/// Returns once every rank has called it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_barrier(comm: allhands_comm_t) -> allhands_result_t {
    collective("allhands_barrier", comm, |comm| Ok(comm.barrier()?))
}

/// Copies `sendbuf` to `recvbuf`, and then makes a call that works in place on `recvbuf`.
#[inline]
unsafe fn in_place(
    comm: &Communicator,
    call: Collective,
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    count: usize,
    datatype: allhands_datatype_t,
) -> Result<(), Failure> {
    let input = Region::new("sendbuf", sendbuf, count, datatype)?;
    let mut output = Region::new("recvbuf", recvbuf, count, datatype)?;
    output.fill_from(&input);
    run(comm, call, &[], &mut [output]).map(drop)
}

fn into_parts(
    comm: &Communicator,
    call: Collective,
    inputs: &[Region],
    output: Parts,
) -> Result<(), Failure> {
    let Parts { counts, mut regions } = output.disjoint()?;
    let received = run(comm, call, inputs, &mut regions)?;
    (0..counts.len()).try_for_each(|rank| check_count(rank, received[rank], counts[rank]))
}

fn check_count(rank: usize, sent: usize, expected: usize) -> Result<(), Failure> {
    match sent == expected {
        true => Ok(()),
        false => Err(format!("rank {rank} sent {sent} elements, not {expected}").into()),
    }
}

/// The number of elements in a buffer that has `count` for each rank. If that overflows, the result
/// saturates, and [`Region::new`] refuses it.
fn for_all(comm: &Communicator, count: usize) -> usize {
    count.saturating_mul(comm.world_size())
}
