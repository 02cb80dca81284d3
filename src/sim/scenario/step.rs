//! The calls of a scenario, each with the result that plain arithmetic says it must have.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use futures::future::{try_join, try_join_all};
use serde::Deserialize;

use crate::{Communicator, Compression, Compressor, Op, Result, blocking};

/// The number of messages in a burst.
const BURST: usize = 32;
/// The most `u32`s that a message may have and still be sent without waiting for its receiver.
const MAX_EAGER_LEN: usize = 16 * 1024;
/// Values are encoded a number at a time, so longer values would only slow the simulator down.
const MAX_VALUE_LEN: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, strum::VariantArray)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    AllGatherV,
    Gather,
    Scatter,
    AllToAll,
    Barrier,
    /// Each rank sends to the next, and receives from the one before.
    SendReceive,
    /// An all-reduce among the even ranks, and one among the odd.
    Split,
    /// Three all-reduces in flight at once.
    Pipeline,
    /// Takes in any newcomers.
    Admit,
    /// Each rank sends many small messages to the next, which asks for them only after a barrier.
    Burst,
    /// Two duplicates of the group, which neighbouring ranks close in opposite orders.
    CrossedCloses,
    /// A duplicate that is closed with a receive and a large send that nothing matches.
    Unmatched,
    /// A compressed sum, in the format that the root's number picks.
    Compressed,
    Scan,
    ExclusiveScan,
    GatherV,
    ScatterV,
    AllToAllV,
    BroadcastValue,
    AllGatherValue,
    GatherValue,
    ScatterValue,
    AllReduceValue,
    /// Each rank sends two messages to the root, which takes them with wildcards for source and tag.
    ReceiveAny,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Step {
    pub kind: Kind,
    /// The length of the largest buffer, in `u32`s.
    pub len: usize,
    /// The root, which is taken modulo the group's size, since that size can change.
    pub root: usize,
    /// How long each rank computes first.
    pub compute: Duration,
}

/// Makes the inputs of one step in one group. They differ for each step, group and rank, so data
/// from the wrong step, group or rank gives a wrong result.
#[derive(Clone, Copy)]
pub(super) struct Numbers(pub u32);

impl Numbers {
    fn times(self, factor: usize, places: Range<usize>) -> impl Iterator<Item = u32> {
        places.map(move |place| self.0.wrapping_add(place as u32).wrapping_mul(factor as u32))
    }

    pub fn of(self, rank: usize, places: Range<usize>) -> Vec<u32> {
        self.times(rank + 1, places).collect()
    }

    fn sum(self, size: usize, places: Range<usize>) -> impl Iterator<Item = u32> {
        self.times(size * (size + 1) / 2, places)
    }

    /// The numbers of every rank at that rank's `places`, joined in rank order.
    fn joined(
        self,
        size: usize,
        places: impl Fn(usize) -> Range<usize>,
    ) -> impl Iterator<Item = u32> {
        (0..size).flat_map(move |rank| self.times(rank + 1, places(rank)))
    }

    /// Has every rank send an array and then a value to `root`, which takes them with wildcards.
    async fn receive_any(self, comm: &Communicator, root: usize, len: usize) -> Result<bool> {
        let (rank, size) = (comm.rank(), comm.world_size());
        let sends =
            try_join(comm.send(self.of(rank, 0..len), root, 4), comm.send_value(&rank, root, 5));
        let receives = async {
            let (mut is_right, mut senders) = (true, BTreeSet::new());
            let count = if rank == root { size } else { 0 };
            for _ in 0..count {
                let (message, status) = comm.receive_any::<u32>(None, Some(4)).await?;
                is_right &=
                    senders.insert(status.source) && message == self.of(status.source, 0..len);
            }
            for _ in 0..count {
                let found = comm.probe(None, None).await?;
                let taken = comm.receive_value(Some(found.source), None).await?;
                is_right &= senders.remove(&found.source) && taken == (found.source, found);
            }
            Ok(is_right)
        };
        let (_, is_right) = try_join(sends, receives).await?;
        // A wildcard could otherwise take the message of a later step.
        comm.barrier().await.map(|()| is_right)
    }

    async fn all_reduce(self, comm: &Communicator, len: usize) -> Result<bool> {
        let sums = comm.all_reduce(self.of(comm.rank(), 0..len), Op::Sum).await?;
        Ok(self.sum(comm.world_size(), 0..len).eq(sums))
    }
}

impl Step {
    /// As [`perform`](Self::perform), on borrowed slices where the step has such a form.
    pub fn perform_blocking(self, comm: &blocking::Communicator, numbers: Numbers) -> Result<bool> {
        let (rank, size, len) = (comm.rank(), comm.world_size(), self.len);
        let (root, part, mut ours) =
            (self.root % size, len.div_ceil(size), numbers.of(rank, 0..len));
        Ok(match self.kind {
            Kind::AllReduce => {
                comm.all_reduce(&mut ours, Op::Sum).map(|()| numbers.sum(size, 0..len).eq(ours))?
            }
            Kind::Broadcast => {
                comm.broadcast(&mut ours, root).map(|()| ours == numbers.of(root, 0..len))?
            }
            Kind::AllGather => {
                numbers.joined(size, |_| 0..part).eq(comm.all_gather(&ours[..part])?)
            }
            Kind::Scan => {
                comm.scan(&mut ours, Op::Sum).map(|()| numbers.sum(rank + 1, 0..len).eq(ours))?
            }
            _ => comm.block_on(async |comm| self.perform(&comm, numbers).await)?,
        })
    }

    /// Makes the calls, and says whether their results are right.
    pub async fn perform(self, comm: &Communicator, numbers: Numbers) -> Result<bool> {
        let (rank, size, len) = (comm.rank(), comm.world_size(), self.len);
        let (root, part) = (self.root % size, len.div_ceil(size));
        let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);
        let ours = |len| numbers.of(rank, 0..len);
        let our_part = rank * part..(rank + 1) * part;
        // Parts of unequal lengths, of which some are empty.
        let uneven = |rank: usize| 0..part * (rank % 3);
        let uneven_part = |rank| numbers.of(rank, uneven(rank));
        let value = |rank| numbers.of(rank, 0..part.min(MAX_VALUE_LEN) * (rank % 3));
        let values = || Vec::from_iter((0..size).map(value));
        Ok(match self.kind {
            Kind::AllReduce => numbers.all_reduce(comm, len).await?,
            Kind::Reduce => {
                let result = comm.reduce(ours(len), Op::Sum, root).await?;
                if rank == root {
                    numbers.sum(size, 0..len).eq(result)
                } else {
                    result == ours(len)
                }
            }
            Kind::ReduceScatter => numbers
                .sum(size, our_part)
                .eq(comm.reduce_scatter(ours(size * part), Op::Sum).await?),
            Kind::Broadcast => comm.broadcast(ours(len), root).await? == numbers.of(root, 0..len),
            Kind::AllGather => {
                numbers.joined(size, |_| 0..part).eq(comm.all_gather(ours(part)).await?)
            }
            Kind::AllGatherV => {
                comm.all_gather_v(uneven_part(rank)).await?.parts().eq((0..size).map(uneven_part))
            }
            Kind::GatherV => match comm.gather_v(uneven_part(rank), root).await? {
                Some(all) => rank == root && all.parts().eq((0..size).map(uneven_part)),
                None => rank != root,
            },
            Kind::ScatterV => {
                let counts = Vec::from_iter((0..size).map(|rank| uneven(rank).len()));
                let all = (rank == root).then(|| Vec::from_iter(numbers.joined(size, uneven)));
                comm.scatter_v(all, &counts, root).await? == uneven_part(rank)
            }
            Kind::AllToAllV => {
                let places = |from, to| to..to + uneven(from + 2 * to).len();
                let counts = Vec::from_iter((0..size).map(|to| places(rank, to).len()));
                let parts = (0..size).flat_map(|to| numbers.of(rank, places(rank, to)));
                let all = comm.all_to_all_v(Vec::from_iter(parts), &counts).await?;
                all.parts().eq((0..size).map(|from| numbers.of(from, places(from, rank))))
            }
            Kind::Scan => numbers.sum(rank + 1, 0..len).eq(comm.scan(ours(len), Op::Sum).await?),
            Kind::ExclusiveScan => {
                numbers.sum(rank, 0..len).eq(comm.exclusive_scan(ours(len), Op::Sum).await?)
            }
            Kind::BroadcastValue => {
                comm.broadcast_value(Some(value(rank)), root).await? == value(root)
            }
            Kind::AllGatherValue => comm.all_gather_value(value(rank)).await? == values(),
            Kind::GatherValue => {
                comm.gather_value(value(rank), root).await? == (rank == root).then(values)
            }
            Kind::ScatterValue => {
                comm.scatter_value((rank == root).then(values), root).await? == value(rank)
            }
            Kind::AllReduceValue => {
                let join = |lower: Vec<u32>, higher| [lower, higher].concat();
                comm.all_reduce_value(value(rank), join).await? == values().concat()
            }
            Kind::ReceiveAny => numbers.receive_any(comm, root, part).await?,
            Kind::Gather => match comm.gather(ours(part), root).await? {
                Some(all) => rank == root && numbers.joined(size, |_| 0..part).eq(all),
                None => rank != root,
            },
            Kind::Scatter => {
                comm.scatter(Some(ours(size * part)), root).await? == numbers.of(root, our_part)
            }
            Kind::AllToAll => numbers
                .joined(size, |_| our_part.clone())
                .eq(comm.all_to_all(ours(size * part)).await?),
            Kind::Barrier | Kind::Admit => comm.barrier().await.map(|()| true)?,
            Kind::SendReceive => {
                let (_, message) =
                    try_join(comm.send(ours(len), right, 0), comm.receive::<u32>(left, 0)).await?;
                message == numbers.of(left, 0..len)
            }
            Kind::Split => {
                let half = comm.split(rank % 2, 0).await?;
                let is_right = half.rank() == rank / 2
                    && Numbers(numbers.0 ^ (rank % 2) as u32).all_reduce(&half, len).await?;
                half.close().await.map(|()| is_right)?
            }
            Kind::Burst => {
                let piece = len.div_ceil(BURST).min(MAX_EAGER_LEN);
                let places = |index| index * piece..(index + 1) * piece;
                let send = |index| comm.send(numbers.of(rank, places(index)), right, 1);
                try_join_all((0..BURST).map(send)).await?;
                comm.barrier().await?;
                let messages =
                    try_join_all((0..BURST).map(|_| comm.receive::<u32>(left, 1))).await?;
                messages.concat() == numbers.of(left, 0..BURST * piece)
            }
            Kind::CrossedCloses => {
                let twins = [comm.duplicate().await?, comm.duplicate().await?];
                twins[rank % 2].close().await?;
                twins[1 - rank % 2].close().await.map(|()| true)?
            }
            Kind::Unmatched => {
                let twin = comm.duplicate().await?;
                let receive = twin.receive::<u32>(right, 2);
                let send = twin.send(ours(MAX_EAGER_LEN + 1), root, 3);
                twin.close().await?;
                receive.await.is_err() && (rank == root || send.await.is_err())
            }
            Kind::Compressed => {
                use Compression::*;
                let (compression, steps) =
                    [(Bf16, 128.0), (Int8, 127.0), (Int4, 7.0)][self.root % 3];
                // Each rank's input runs from -1 to 1.
                let floats =
                    |rank| numbers.of(rank, 0..len).into_iter().map(|it| it as i8 as f32 / 128.0);
                let buffer = Vec::from_iter(floats(rank));
                let (sums, _) =
                    comm.all_reduce_compressed(buffer, Compressor::new(compression)).await?;
                let mut errors = sums.clone();
                for rank in 0..size {
                    errors.iter_mut().zip(floats(rank)).for_each(|(error, term)| *error -= term);
                }
                let bits: Vec<u32> = bytemuck::cast_vec(sums);
                comm.broadcast(bits.clone(), root).await? == bits
                    && errors.iter().all(|error| error.abs() <= 1.1 * size as f32 / steps)
            }
            Kind::Pipeline => {
                let calls = (0..3).map(|index| Numbers(numbers.0 ^ index).all_reduce(comm, len));
                try_join_all(calls).await?.into_iter().all(|is_right| is_right)
            }
        })
    }
}
