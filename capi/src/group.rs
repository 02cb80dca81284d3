//! Joining a group, changing it and leaving it.

use std::ffi::{CStr, c_char, c_int};

use allhands::Config;
use allhands::blocking::Communicator;

use crate::comm::{allhands_comm, allhands_comm_t, call, collective};
use crate::error::{allhands_result_t, report};
use crate::memory::{create, required, store};
use crate::process::{log_to_stderr, without_sigpipe};
use crate::types::rank_among;

/// Joins the group that the `ALLHANDS_*` variables or the launcher's variables describe, once all its ranks
/// have arrived. Without such variables, the rank is alone. After an error, `*comm` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_comm_join(comm: *mut allhands_comm_t) -> allhands_result_t {
    report("allhands_comm_join", || {
        log_to_stderr();
        let join = || Communicator::join(Config::from_env()?);
        create("comm", comm, || Ok(allhands_comm::new(&without_sigpipe(join)?)))
    })
}

/// This rank's number in the group, from 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_comm_rank(
    comm: allhands_comm_t,
    rank: *mut c_int,
) -> allhands_result_t {
    call("allhands_comm_rank", comm, |comm| store("rank", rank, || Ok(comm.rank() as c_int)))
}

/// The number of ranks in the group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_comm_size(
    comm: allhands_comm_t,
    size: *mut c_int,
) -> allhands_result_t {
    call("allhands_comm_size", comm, |comm| store("size", size, || Ok(comm.world_size() as c_int)))
}

/// This rank's index among those on its host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_comm_local_rank(
    comm: allhands_comm_t,
    rank: *mut c_int,
) -> allhands_result_t {
    call("allhands_comm_local_rank", comm, |comm| {
        store("rank", rank, || Ok(comm.local_rank() as c_int))
    })
}

/// Makes one sub-group for each `color`, with its ranks ordered by `key` and then by their rank here.
/// Neither may be negative. A failure in a group or in a sub-group fails both.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_comm_split(
    comm: allhands_comm_t,
    color: c_int,
    key: c_int,
    newcomm: *mut allhands_comm_t,
) -> allhands_result_t {
    collective("allhands_comm_split", comm, |comm| {
        create("newcomm", newcomm, || match (color.try_into(), key.try_into()) {
            (Ok(color), Ok(key)) => Ok(allhands_comm::new(&comm.split(color, key)?)),
            _ => Err(format!("color is {color} and key is {key}, but neither may be negative"))?,
        })
    })
}

/// Makes a sub-group of the same ranks, for a thread that calls on its own schedule.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_comm_dup(
    comm: allhands_comm_t,
    newcomm: *mut allhands_comm_t,
) -> allhands_result_t {
    collective("allhands_comm_dup", comm, |comm| {
        create("newcomm", newcomm, || Ok(allhands_comm::new(&comm.duplicate()?)))
    })
}

/// After a failure, forms a new group with the other survivors. It frees `*comm`, and puts the new
/// handle there; after an error it does neither. The survivors keep their order and are numbered from 0.
/// They may have finished different numbers of calls, so bring their state into line before going on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_comm_recover(comm: *mut allhands_comm_t) -> allhands_result_t {
    replace("allhands_comm_recover", comm, Communicator::recover)
}

/// How many ranks wait for `allhands_comm_admit`. It is a collective, with one answer for all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_comm_newcomers(
    comm: allhands_comm_t,
    count: *mut c_int,
) -> allhands_result_t {
    collective("allhands_comm_newcomers", comm, |comm| {
        store("count", count, || Ok(comm.newcomers()? as c_int))
    })
}

/// Forms a new group of these ranks and the newcomers, as `allhands_comm_recover` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_comm_admit(comm: *mut allhands_comm_t) -> allhands_result_t {
    replace("allhands_comm_admit", comm, Communicator::admit)
}

/// The number that `rank` had in the group that this one took over from, or -1 if it had none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_comm_origin(
    comm: allhands_comm_t,
    rank: c_int,
    old_rank: *mut c_int,
) -> allhands_result_t {
    call("allhands_comm_origin", comm, |comm| {
        let origin = comm.origins().get(rank_among(comm.world_size(), "rank", rank)?);
        store("old_rank", old_rank, || Ok(origin.map_or(-1, |origin| origin.rank as c_int)))
    })
}

/// Fails every rank's calls with this text, which may be NULL. Any thread may call it. It ends no
/// process, and does not free the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_comm_abort(
    comm: allhands_comm_t,
    reason: *const c_char,
) -> allhands_result_t {
    call("allhands_comm_abort", comm, |comm| {
        let reason = if reason.is_null() { c"no reason was given" } else { CStr::from_ptr(reason) };
        comm.abort(reason.to_string_lossy());
        Ok(())
    })
}

/// Leaves the group, waits until every rank has, and returns the group's error, if any. It frees the
/// handle in either case. A rank that exits without closing looks dead to the other ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allhands_comm_close(comm: allhands_comm_t) -> allhands_result_t {
    report("allhands_comm_close", || {
        required("comm", comm.as_ref())?.get()?;
        Ok(Box::from_raw(comm).get()?.close()?)
    })
}

unsafe fn replace(
    name: &str,
    place: *mut allhands_comm_t,
    make: fn(&Communicator) -> allhands::Result<Communicator>,
) -> allhands_result_t {
    report(name, || {
        let old = *required("comm", place.as_ref())?;
        let next = make(required("*comm", old.as_ref())?.get()?)?;
        drop(Box::from_raw(old));
        create("comm", place, || Ok(allhands_comm::new(&next)))
    })
}
