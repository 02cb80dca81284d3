//! The reduce-scatter and the all-gather that LightGBM calls, and from which it builds its other
//! collectives. Both work on one block of bytes for each rank.
//!
//! These callbacks return nothing, so they report a failure by throwing a C++ exception. LightGBM never
//! sees a partial result.
#![allow(unsafe_code)]

use std::ffi::{CString, c_int};
use std::iter::once;
use std::slice;

use allhands::binding::{Collective, Kind};
use allhands::{Result, blocking};
use bytemuck::{cast_slice, cast_slice_mut};

use super::library::{Library, Reducer};
use super::network::{self, Memory};
use super::refusal::{UNKNOWN_EXCHANGE, refuse};

/// Sends each block of the input to its rank, which reduces them in rank order.
///
/// # Safety
///
/// Only LightGBM may call it.
pub unsafe extern "C-unwind" fn reduce_scatter(
    input: *mut u8,
    input_len: i32,
    item_size: c_int,
    starts: *const i32,
    lens: *const i32,
    blocks: c_int,
    output: *mut u8,
    output_len: i32,
    reducer: &Reducer,
) {
    let outcome = network::call(|comm, Memory { scratch, party, .. }| {
        // SAFETY: LightGBM has a start and a length for each block.
        let lens = unsafe { block_lens(comm, starts, lens, blocks, input_len) }?;
        let len = lens[comm.rank()];
        if len > output_len as usize {
            return Err(refuse(comm, "LightGBM's output is too short for its block"));
        }
        // SAFETY: the input has that many bytes, and is not used again once the output is written.
        let input = unsafe { bytes_mut(input, input_len as usize) };
        if let Some(party) = party
            && let Some(sums) = party.reduce_scatter(comm, input, item_size as usize, &lens)?
        {
            // SAFETY: the output has room for a block.
            unsafe { bytes_mut(output, len) }.copy_from_slice(&cast_slice(&sums)[..len]);
            return Ok(());
        }
        for (rank, block) in exchange_blocks(comm, input, &lens, scratch)?.enumerate() {
            // SAFETY: the output has room for a block, and blocks are whole, aligned items.
            unsafe {
                match rank {
                    _ if len == 0 => {}
                    0 => output.copy_from_nonoverlapping(block.as_ptr(), len),
                    _ => reducer(block.as_ptr(), output, item_size, len as i32),
                }
            }
        }
        Ok(())
    });
    // SAFETY: LightGBM has called us.
    unsafe { throw_if_failed(outcome) }
}

/// # Safety
///
/// Only LightGBM may call it.
pub unsafe extern "C-unwind" fn all_gather(
    input: *const u8,
    input_len: i32,
    starts: *const i32,
    lens: *const i32,
    blocks: c_int,
    output: *mut u8,
    output_len: i32,
) {
    let outcome = network::call(|comm, Memory { scratch, recording, party }| {
        // SAFETY: LightGBM has a start and a length for each block.
        let lens = unsafe { block_lens(comm, starts, lens, blocks, output_len) }?;
        // SAFETY: the output has that many bytes, which nothing else uses during the call.
        let output = || unsafe { bytes_mut(output, output_len as usize) };
        // A replay must not read the input, since LightGBM takes the input's length from an earlier result.
        if let Some(result) = recording.replay() {
            if result.len() != output_len as usize {
                return Err(refuse(comm, UNKNOWN_EXCHANGE));
            }
            output().copy_from_slice(&result);
            return Ok(());
        }
        // The input may lie within the output.
        let len = input_len as usize;
        let ours = &mut cast_slice_mut(room(scratch, len.div_ceil(size_of::<u64>())))[..len];
        // SAFETY: the input has that many bytes.
        ours.copy_from_slice(unsafe { bytes(input, ours.len()) });
        let output = output();
        if let Some(party) = party
            && party.all_gather(comm, ours, output)?
        {
            return Ok(());
        }
        if lens.iter().all(|&len| len == ours.len()) {
            comm.all_gather_into(ours, output)?;
        } else {
            check_lens(comm, comm.all_gather_v_into(ours, output)?.into_iter().zip(lens))?;
        }
        recording.record(output);
        Ok(())
    });
    // SAFETY: LightGBM has called us.
    unsafe { throw_if_failed(outcome) }
}

/// The lengths of blocks that lie end to end and fill `total` bytes, as all of LightGBM's do.
///
/// # Safety
///
/// `starts` and `lens` must have `blocks` entries.
unsafe fn block_lens(
    comm: &blocking::Communicator,
    starts: *const i32,
    lens: *const i32,
    blocks: c_int,
    total: i32,
) -> Result<Vec<usize>> {
    if blocks as usize != comm.world_size() {
        return Err(refuse(comm, "LightGBM has another number of machines; do not set `machines`"));
    }
    // SAFETY: as promised, and there is at least one block.
    let [starts, lens] =
        [starts, lens].map(|it| unsafe { slice::from_raw_parts(it, blocks as usize) });
    let end = starts.iter().zip(lens).try_fold(0, |end: i32, (&start, &len)| {
        end.checked_add(len).filter(|_| start == end && len >= 0)
    });
    if end != Some(total) {
        return Err(refuse(comm, "LightGBM's blocks do not fill its buffer, whose limit is 2 GiB"));
    }
    Ok(lens.iter().map(|&len| len as usize).collect())
}

/// Sends block r to rank r, and returns the blocks that this rank received, in rank order.
///
/// The blocks travel in equal slots, each with its length at the end. That saves the round in which
/// `all_to_all_v` exchanges lengths, and the longest block sets the time anyway.
fn exchange_blocks<'a>(
    comm: &blocking::Communicator,
    mut input: &[u8],
    lens: &[usize],
    scratch: &'a mut Vec<u64>,
) -> Result<impl Iterator<Item = &'a [u8]> + use<'a>> {
    let words = lens.iter().max().map_or(0, |len| len.div_ceil(size_of::<u64>()));
    let (outgoing, incoming) =
        room(scratch, 2 * lens.len() * (words + 1)).split_at_mut(lens.len() * (words + 1));
    for (slot, &len) in outgoing.chunks_mut(words + 1).zip(lens) {
        let block = input.split_off(..len).expect("the blocks fill the input");
        cast_slice_mut(slot)[..len].copy_from_slice(block);
        slot[words] = len as u64;
    }
    Collective::of(Kind::AllToAll).run(comm, once(&*outgoing), once(&mut *incoming))?;
    let (slots, len) = (incoming.chunks(words + 1), lens[comm.rank()]);
    check_lens(comm, slots.clone().map(|slot| (slot[words] as usize, len)))?;
    Ok(slots.map(move |slot| &cast_slice(slot)[..len]))
}

/// Fails unless every rank sent as many bytes as expected. `lens` has `(sent, expected)` for each rank.
fn check_lens(
    comm: &blocking::Communicator,
    lens: impl Iterator<Item = (usize, usize)>,
) -> Result<()> {
    let Some((rank, (sent, expected))) = lens.enumerate().find(|(_, (a, b))| a != b) else {
        return Ok(());
    };
    let problem = format!("rank {rank} sent {sent} bytes where LightGBM expected {expected}");
    Err(refuse(comm, &format!("{problem}; the ranks' columns, bins or parameters differ")))
}

fn room(scratch: &mut Vec<u64>, words: usize) -> &mut [u64] {
    scratch.resize(scratch.len().max(words), 0);
    &mut scratch[..words]
}

/// # Safety
///
/// Unless `len` is 0, `start` must point to that many bytes, which stay as they are.
unsafe fn bytes<'a>(start: *const u8, len: usize) -> &'a [u8] {
    // SAFETY: as promised.
    if len == 0 { &[] } else { unsafe { slice::from_raw_parts(start, len) } }
}

/// # Safety
///
/// Unless `len` is 0, `start` must point to that many bytes, which nothing else uses.
unsafe fn bytes_mut<'a>(start: *mut u8, len: usize) -> &'a mut [u8] {
    // SAFETY: as promised.
    if len == 0 { &mut [] } else { unsafe { slice::from_raw_parts_mut(start, len) } }
}

/// # Safety
///
/// As for [`Library::throw`].
unsafe fn throw_if_failed(outcome: Result<(), String>) {
    if let Err(text) = outcome {
        let library = Library::opened().expect("only an opened library has these callbacks");
        // SAFETY: as promised.
        unsafe { library.throw(&CString::new(text).unwrap_or_default()) }
    }
}
