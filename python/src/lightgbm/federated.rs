//! Turns LightGBM's exchanges into sums, which are the only calls that a federated group masks.
//!
//! LightGBM makes a small all-reduce by gathering every rank's value and adding the values itself. The
//! callback is not told their type, but each size has only one use in the `data` learner. The sum is
//! returned as rank 0's value, with zeros for the other ranks.
//!
//! Only the best splits are really gathered, since each party finds them from summed histograms alone.
//! Any other exchange is refused, so that a later release of LightGBM cannot show a party's input.

use std::mem::take;

use allhands::{Op, Result, blocking};
use bytemuck::{bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};

use super::refusal::{UNKNOWN_EXCHANGE, refuse};

const WORD: usize = size_of::<f64>();

/// LightGBM's exchanges on a party of a federated group.
pub struct Party {
    /// libstdc++ stores the members of a `std::tuple` from last to first, and libc++ from first to last.
    reverses_tuples: bool,
    /// LightGBM exchanges its best splits right after its histograms, and at no other time.
    awaits_splits: bool,
}

impl Party {
    pub fn new(reverses_tuples: bool) -> Self {
        Self { reverses_tuples, awaits_splits: false }
    }

    /// Returns this party's block of the summed histograms, or `None` if the items are best splits.
    /// Two parties reduce their splits in this way if `max_cat_threshold` is several hundred.
    pub fn reduce_scatter(
        &mut self,
        comm: &blocking::Communicator,
        input: &mut [u8],
        item_size: usize,
        lens: &[usize],
    ) -> Result<Option<Vec<f64>>> {
        if item_size != WORD {
            return if self.awaits_splits { Ok(None) } else { Err(refuse(comm, UNKNOWN_EXCHANGE)) };
        }
        // The blocks travel in equal slots, each with its length at the end.
        let words = lens.iter().max().map_or(0, |len| len.div_ceil(WORD));
        let mut slots = vec![0.0; lens.len() * (words + 1)];
        let mut rest = &*input;
        for (slot, &len) in slots.chunks_mut(words + 1).zip(lens) {
            let block = rest.split_off(..len).expect("the blocks fill the input");
            cast_slice_mut(slot)[..len].copy_from_slice(block);
            slot[words] = len as f64;
        }
        // LightGBM sends its best splits from this buffer too, and does not overwrite the room that it
        // leaves for their categories. That room would carry pieces of this party's own histograms.
        input.fill(0);
        let sums = comm.reduce_scatter(&slots, Op::Sum)?;
        if sums[words].round() != (lens[comm.rank()] * lens.len()) as f64 {
            return Err(refuse(comm, "the parties' columns, bins or parameters differ"));
        }
        self.awaits_splits = true;
        Ok(Some(sums))
    }

    /// Fills `output` so that it adds up to the sum of the parties' inputs. Returns `false` if the
    /// input holds best splits, which the caller must gather.
    pub fn all_gather(
        &mut self,
        comm: &blocking::Communicator,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<bool> {
        let has_splits = take(&mut self.awaits_splits);
        let sum = match input.len() {
            _ if output.len() != input.len() * comm.world_size() => None,
            // The number of rows in a class.
            4 => Some(sum(comm, [pod_read_unaligned::<i32>(input)])?),
            // A sum of labels or weights, or an initial score.
            8 => Some(sum(comm, [pod_read_unaligned::<f64>(input)])?),
            24 => Some(self.sum_root(comm, input)?),
            _ => None,
        };
        let Some(sum) = sum else {
            return if has_splits { Ok(false) } else { Err(refuse(comm, UNKNOWN_EXCHANGE)) };
        };
        output.fill(0);
        output[..sum.len()].copy_from_slice(&sum);
        Ok(true)
    }

    /// Sums a `std::tuple<int32_t, double, double>` of the rows, gradients and Hessians of a tree's root.
    fn sum_root(&self, comm: &blocking::Communicator, tuple: &[u8]) -> Result<Vec<u8>> {
        let count = if self.reverses_tuples { 2 } else { 0 };
        let mut words: [f64; 3] = pod_read_unaligned(tuple);
        words[count] = pod_read_unaligned::<i32>(&tuple[count * WORD..][..4]).into();
        comm.all_reduce(&mut words, Op::Sum)?;
        let rows = [words[count].round() as i32, 0];
        words[count] = pod_read_unaligned(bytes_of(&rows));
        Ok(cast_slice(&words).to_vec())
    }
}

fn sum<T: allhands::Element + bytemuck::Pod>(
    comm: &blocking::Communicator,
    mut value: [T; 1],
) -> Result<Vec<u8>> {
    comm.all_reduce(&mut value, Op::Sum)?;
    Ok(cast_slice(&value).to_vec())
}
