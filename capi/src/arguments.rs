//! Checks the arguments of each collective, for its blocking form and its non-blocking form alike. The
//! functions have the names and the arguments of the exported functions.
#![allow(clippy::too_many_arguments, reason = "they follow NCCL and MPI")]

use std::ffi::{c_int, c_void};

use allhands::binding::{Collective, Kind};
use allhands::blocking::Communicator;

use crate::error::Failure;
use crate::memory::{Parts, Region};
use crate::plan::{Plan, Regions};
use crate::types::*;

#[inline(always)]
pub unsafe fn all_reduce(
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    count: usize,
    datatype: allhands_datatype_t,
    op: allhands_op_t,
) -> Result<Plan, Failure> {
    in_place(Collective::of(Kind::AllReduce).op(operator(op)?), sendbuf, recvbuf, count, datatype)
}

#[inline(always)]
pub unsafe fn reduce(
    comm: &Communicator,
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    count: usize,
    datatype: allhands_datatype_t,
    op: allhands_op_t,
    root: c_int,
) -> Result<Plan, Failure> {
    let root = rank_among(comm.world_size(), "root", root)?;
    let call = Collective::of(Kind::Reduce).op(operator(op)?).root(root);
    if comm.rank() == root {
        return in_place(call, sendbuf, recvbuf, count, datatype);
    }
    Ok(Plan::new(call, datatype, Region::new("sendbuf", sendbuf, count, datatype)?, Regions::None))
}

#[inline(always)]
pub unsafe fn reduce_scatter(
    comm: &Communicator,
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    recvcount: usize,
    datatype: allhands_datatype_t,
    op: allhands_op_t,
) -> Result<Plan, Failure> {
    let input = Region::new("sendbuf", sendbuf, for_all(comm, recvcount), datatype)?;
    let output = Region::new("recvbuf", recvbuf, recvcount, datatype)?;
    Ok(Plan::new(Collective::of(Kind::ReduceScatter).op(operator(op)?), datatype, input, output))
}

#[inline(always)]
pub unsafe fn scan(
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    count: usize,
    datatype: allhands_datatype_t,
    op: allhands_op_t,
) -> Result<Plan, Failure> {
    in_place(Collective::of(Kind::Scan).op(operator(op)?), sendbuf, recvbuf, count, datatype)
}

#[inline(always)]
pub unsafe fn exscan(
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    count: usize,
    datatype: allhands_datatype_t,
    op: allhands_op_t,
) -> Result<Plan, Failure> {
    in_place(
        Collective::of(Kind::ExclusiveScan).op(operator(op)?),
        sendbuf,
        recvbuf,
        count,
        datatype,
    )
}

#[inline(always)]
pub unsafe fn broadcast(
    comm: &Communicator,
    buf: *mut c_void,
    count: usize,
    datatype: allhands_datatype_t,
    root: c_int,
) -> Result<Plan, Failure> {
    let root = rank_among(comm.world_size(), "root", root)?;
    let (call, data) =
        (Collective::of(Kind::Broadcast).root(root), Region::new("buf", buf, count, datatype)?);
    Ok(match comm.rank() == root {
        true => Plan::new(call, datatype, data, Regions::None),
        false => Plan::new(call, datatype, Regions::None, data),
    })
}

#[inline(always)]
pub unsafe fn all_gather(
    comm: &Communicator,
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    sendcount: usize,
    datatype: allhands_datatype_t,
) -> Result<Plan, Failure> {
    let input = Region::new("sendbuf", sendbuf, sendcount, datatype)?;
    let output = Region::new("recvbuf", recvbuf, for_all(comm, sendcount), datatype)?;
    Ok(Plan::new(Collective::of(Kind::AllGather), datatype, input, output))
}

#[inline(always)]
pub unsafe fn all_gather_v(
    comm: &Communicator,
    sendbuf: *const c_void,
    sendcount: usize,
    recvbuf: *mut c_void,
    recvcounts: *const usize,
    displs: *const usize,
    datatype: allhands_datatype_t,
) -> Result<Plan, Failure> {
    let input = Region::new("sendbuf", sendbuf, sendcount, datatype)?;
    let output = Parts::new("recvbuf", recvbuf, recvcounts, displs, comm, datatype)?;
    into_parts(Collective::of(Kind::AllGatherV), datatype, input, output)
}

#[inline(always)]
pub unsafe fn gather(
    comm: &Communicator,
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    sendcount: usize,
    datatype: allhands_datatype_t,
    root: c_int,
) -> Result<Plan, Failure> {
    let root = rank_among(comm.world_size(), "root", root)?;
    let total = if comm.rank() == root { for_all(comm, sendcount) } else { 0 };
    let input = Region::new("sendbuf", sendbuf, sendcount, datatype)?;
    let output = Region::new("recvbuf", recvbuf, total, datatype)?;
    Ok(Plan::new(Collective::of(Kind::Gather).root(root), datatype, input, output))
}

#[inline(always)]
pub unsafe fn gather_v(
    comm: &Communicator,
    sendbuf: *const c_void,
    sendcount: usize,
    recvbuf: *mut c_void,
    recvcounts: *const usize,
    displs: *const usize,
    datatype: allhands_datatype_t,
    root: c_int,
) -> Result<Plan, Failure> {
    let root = rank_among(comm.world_size(), "root", root)?;
    let call = Collective::of(Kind::GatherV).root(root);
    let input = Region::new("sendbuf", sendbuf, sendcount, datatype)?;
    if comm.rank() != root {
        return Ok(Plan::new(call, datatype, input, Regions::None));
    }
    let output = Parts::new("recvbuf", recvbuf, recvcounts, displs, comm, datatype)?;
    into_parts(call, datatype, input, output)
}

#[inline(always)]
pub unsafe fn scatter(
    comm: &Communicator,
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    recvcount: usize,
    datatype: allhands_datatype_t,
    root: c_int,
) -> Result<Plan, Failure> {
    let root = rank_among(comm.world_size(), "root", root)?;
    let total = if comm.rank() == root { for_all(comm, recvcount) } else { 0 };
    let input = Region::new("sendbuf", sendbuf, total, datatype)?;
    let output = Region::new("recvbuf", recvbuf, recvcount, datatype)?;
    Ok(Plan::new(Collective::of(Kind::Scatter).root(root), datatype, input, output)
        .expecting(root, vec![recvcount]))
}

#[inline(always)]
pub unsafe fn scatter_v(
    comm: &Communicator,
    sendbuf: *const c_void,
    sendcounts: *const usize,
    displs: *const usize,
    recvbuf: *mut c_void,
    recvcount: usize,
    datatype: allhands_datatype_t,
    root: c_int,
) -> Result<Plan, Failure> {
    let root = rank_among(comm.world_size(), "root", root)?;
    let Parts { counts, regions } = match comm.rank() == root {
        true => Parts::new("sendbuf", sendbuf, sendcounts, displs, comm, datatype)?,
        false => Parts::default(),
    };
    let output = Region::new("recvbuf", recvbuf, recvcount, datatype)?;
    let call = Collective::of(Kind::ScatterV).counts(counts).root(root);
    Ok(Plan::new(call, datatype, Regions::Many(regions), output).expecting(root, vec![recvcount]))
}

#[inline(always)]
pub unsafe fn all_to_all(
    comm: &Communicator,
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    count: usize,
    datatype: allhands_datatype_t,
) -> Result<Plan, Failure> {
    let input = Region::new("sendbuf", sendbuf, for_all(comm, count), datatype)?;
    let output = Region::new("recvbuf", recvbuf, for_all(comm, count), datatype)?;
    Ok(Plan::new(Collective::of(Kind::AllToAll), datatype, input, output))
}

#[inline(always)]
pub unsafe fn all_to_all_v(
    comm: &Communicator,
    sendbuf: *const c_void,
    sendcounts: *const usize,
    sdispls: *const usize,
    recvbuf: *mut c_void,
    recvcounts: *const usize,
    rdispls: *const usize,
    datatype: allhands_datatype_t,
) -> Result<Plan, Failure> {
    let input = Parts::new("sendbuf", sendbuf, sendcounts, sdispls, comm, datatype)?;
    let output = Parts::new("recvbuf", recvbuf, recvcounts, rdispls, comm, datatype)?;
    into_parts(
        Collective::of(Kind::AllToAllV).counts(input.counts),
        datatype,
        Regions::Many(input.regions),
        output,
    )
}

#[inline(always)]
pub fn barrier() -> Plan {
    Plan::new(Collective::of(Kind::Barrier), ALLHANDS_UINT8, Regions::None, Regions::None)
}

/// A call that works in place if `sendbuf` is `recvbuf`.
#[inline(always)]
unsafe fn in_place(
    call: Collective,
    sendbuf: *const c_void,
    recvbuf: *mut c_void,
    count: usize,
    datatype: allhands_datatype_t,
) -> Result<Plan, Failure> {
    let input = Region::new("sendbuf", sendbuf, count, datatype)?;
    let output = Region::new("recvbuf", recvbuf, count, datatype)?;
    let input = if input.has_same_start(&output) { Regions::None } else { input.into() };
    Ok(Plan::new(call, datatype, input, output))
}

fn into_parts(
    call: Collective,
    datatype: allhands_datatype_t,
    inputs: impl Into<Regions>,
    output: Parts,
) -> Result<Plan, Failure> {
    let Parts { counts, regions } = output.disjoint()?;
    Ok(Plan::new(call, datatype, inputs, Regions::Many(regions)).expecting(0, counts))
}

/// The number of elements in a buffer that has `count` for each rank. If that overflows, the result
/// saturates, and [`Region::new`] refuses it.
#[inline]
fn for_all(comm: &Communicator, count: usize) -> usize {
    count.saturating_mul(comm.world_size())
}
