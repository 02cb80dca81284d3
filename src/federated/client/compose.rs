//! Builds every collective from the server's four methods: `Allreduce`, `Broadcast`, `Allgather` and
//! `AllgatherV`.

use bytes::{Bytes, BytesMut};

use super::session::{Server, Session};
use super::widen::Widening;
use crate::call::{Buffer, Buffers, Merge, OwnFault, Received, crossed};
use crate::error::{Error, ErrorKind};
use crate::protocol::collective::{Kind, Shape};
use crate::protocol::grpc::{MAX_MESSAGE_BYTES, Method, Reduction};
use crate::protocol::signature::Signature;
use crate::reduce::{self, ElementType, Op};

/// Leaves room in a message for the fields beside the payload.
const MAX_PAYLOAD_BYTES: usize = MAX_MESSAGE_BYTES - 256;
/// The memory of a request and its reply is kept for the next round, unless either is larger than
/// this.
const MAX_KEPT_BYTES: usize = 32 << 20;

/// Why a call ended early.
pub(super) enum Stop {
    /// The server knows of this failure, or cannot be told.
    Failed(Error),
    /// A fault of our own, which the server has not been told yet.
    Own(OwnFault),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<OwnFault> for Stop {
    fn from(fault: OwnFault) -> Self {
        Self::Own(fault)
    }
}

/// One collective under way.
pub(super) struct Composer<'a> {
    pub session: &'a mut Session,
    pub signature: Signature,
    /// What the hub compares between parties.
    pub purpose: String,
    /// The buffers for the request and for the reply. A buffer's memory is used again once its last
    /// message has been dropped.
    pub spare: &'a mut [BytesMut; 2],
}

impl Composer<'_> {
    pub async fn run(&mut self, buffers: &mut Buffers) -> Result<(), Stop> {
        let Buffers { input, output, part_bytes, merge, received, .. } = buffers;
        let (rank, size) = (self.session.rank, self.session.size);
        let root = self.signature.root as usize;
        let (description, is_root) = (self.signature.kind.describe(), rank == root);
        let unit = self.signature.element.size();
        let data = match description.shape {
            _ if !description.reads(is_root) => Bytes::new(),
            Shape::InPlace => self.stage(output)?,
            _ => self.stage(input)?,
        };
        let result = match self.signature.kind {
            Kind::AllReduce | Kind::Reduce | Kind::Newcomers => self.all_reduce(data).await?,
            Kind::ReduceScatter => even_part(&self.all_reduce(data).await?, rank, size, unit),
            Kind::Broadcast => self.broadcast(data, output.len()).await?,
            Kind::BroadcastValue => self.broadcast_unsized(data, is_root).await?,
            Kind::Scatter => {
                let whole = self.broadcast_unsized(data, is_root).await?;
                join_parts(&[even_part(&whole, rank, size, unit)], received)
            }
            Kind::AllGather | Kind::Gather => self.all_gather(data).await?,
            // As an all-to-all in which only the root has anything to send.
            Kind::ScatterV | Kind::ScatterValue => {
                part_bytes.resize(size, 0);
                join_parts(&self.all_to_all_v(data, part_bytes).await?[root..=root], received)
            }
            Kind::Scan => self.reduce_first(data, rank + 1).await?,
            Kind::ExclusiveScan => self.reduce_first(data, rank).await?,
            Kind::AllGatherV | Kind::AllGatherValue | Kind::GatherV | Kind::GatherValue => {
                let (all, counts) = self.all_gather_v(&[data.len() as u64], data).await?;
                *received = Received::Parts(counts);
                all
            }
            Kind::AllReduceValue => {
                let (all, counts) = self.all_gather_v(&[data.len() as u64], data).await?;
                let values = split(all, &counts);
                merge_all(values, merge.take().expect("this call comes with its merge")).await?
            }
            Kind::AllToAll => {
                let all = self.all_gather(data).await?;
                let inputs = (0..size).map(|sender| even_part(&all, sender, size, unit));
                Vec::from_iter(inputs.map(|it| even_part(&it, rank, size, unit))).concat().into()
            }
            Kind::AllToAllV => join_parts(&self.all_to_all_v(data, part_bytes).await?, received),
            Kind::Barrier => return self.all_gather(Bytes::from_static(&[0])).await.map(drop),
            Kind::Split | Kind::Duplicate | Kind::Admit => {
                unreachable!("new groups are refused unqueued")
            }
        };
        if description.writes(is_root) {
            output.resize(result.len()).map_err(OwnFault::invalid)?;
            let fill = |piece: &mut [u8], at| piece.copy_from_slice(&result[at..][..piece.len()]);
            output.change_pieces(result.len(), fill);
        }
        buffers.finish_reduction(&self.signature, rank, size);
        Ok(())
    }

    /// Copies the caller's bytes for a request. The connection may outlive a borrowed buffer, and a
    /// retry needs the bytes again.
    fn stage(&mut self, buffer: &Buffer) -> Result<Bytes, OwnFault> {
        check_len(buffer.len())?;
        let bytes = &mut self.spare[0];
        bytes.reserve(buffer.len());
        while bytes.len() < buffer.len() {
            bytes.extend_from_slice(buffer.piece(bytes.len(), buffer.len() - bytes.len()));
        }
        Ok(bytes.split().freeze())
    }

    /// Takes part in one round, and checks that the reply has `expected` bytes.
    async fn round(&mut self, method: Method, data: Bytes, expected: usize) -> Result<Bytes, Stop> {
        check_len(data.len().max(expected))?;
        let is_huge = data.len().max(expected) > MAX_KEPT_BYTES;
        let reply = self.session.exchange(method, &self.purpose, data, &mut self.spare[1]).await?;
        if crossed("MAX_KEPT_BYTES", is_huge) {
            *self.spare = Default::default();
        }
        if reply.len() == expected {
            return Ok(reply);
        }
        let (method, got) = (method.name(), reply.len());
        let reason = format!("{method} returned {got} bytes where {expected} were expected");
        Err(OwnFault { kind: ErrorKind::Mismatch, reason }.into())
    }

    async fn all_reduce(&mut self, data: Bytes) -> Result<Bytes, Stop> {
        let element = self.signature.element;
        let op: Op = self.signature.op.expect("a reduction has an operator");
        let method = |element| {
            Method::Allreduce(Reduction::new(element, op).expect("Product is refused unqueued"))
        };
        // The schema has no bf16, and XGBoost's server hangs on any type of 16 bits.
        let is_stock = self.session.connect().await? == Server::Stock;
        match Widening::of(element).filter(|_| is_stock || element == ElementType::Bf16) {
            Some(Widening { wide, widen, narrow }) => {
                Ok(narrow(&self.round(method(wide), widen(&data), 2 * data.len()).await?))
            }
            None => self.round(method(element), data.clone(), data.len()).await,
        }
    }

    async fn broadcast(&mut self, data: Bytes, len: usize) -> Result<Bytes, Stop> {
        self.round(Method::Broadcast { root: self.signature.root as i32 }, data, len).await
    }

    /// Broadcasts the length of the root's data, and then the data.
    async fn broadcast_unsized(&mut self, data: Bytes, is_root: bool) -> Result<Bytes, Stop> {
        let len = if is_root { pack_counts(&[data.len() as u64]) } else { Bytes::new() };
        let len = unpack_counts(&self.broadcast(len, size_of::<u64>()).await?);
        self.broadcast(data, total(&len)).await
    }

    async fn all_gather(&mut self, data: Bytes) -> Result<Bytes, Stop> {
        let expected = data.len() * self.session.size;
        self.round(Method::Allgather, data, expected).await
    }

    /// Gathers every party's byte counts, and then the parts that they count. `ours` has the counts of
    /// the parts of `data`. Returns all the bytes and all the counts, in rank order.
    async fn all_gather_v(&mut self, ours: &[u64], data: Bytes) -> Result<(Bytes, Vec<u64>), Stop> {
        let counts = unpack_counts(&self.all_gather(pack_counts(ours)).await?);
        let (element, rank) = (self.signature.element, self.session.rank);
        let are_whole = counts.iter().all(|count| count.is_multiple_of(element.size() as u64));
        if are_whole && counts[rank * ours.len()..][..ours.len()] == *ours {
            return Ok((self.round(Method::AllgatherV, data, total(&counts)).await?, counts));
        }
        let reason = format!("the parties' byte counts are not those of lists of {element}");
        Err(OwnFault { kind: ErrorKind::Mismatch, reason }.into())
    }

    /// Gathers every party's buffer, and reduces the first `count` buffers. If `count` is 0, the
    /// result has the right length but no meaning.
    async fn reduce_first(&mut self, data: Bytes, count: usize) -> Result<Bytes, Stop> {
        let (len, all) = (data.len(), self.all_gather(data).await?);
        let op = self.signature.op.expect("a reduction has an operator");
        let mut result = all[..len].to_vec();
        reduce::combine(self.signature.element, op, &mut result, &all[len..len * count.max(1)]);
        Ok(result.into())
    }

    /// Gathers everything that anybody sends, and returns each party's part for us.
    async fn all_to_all_v(&mut self, data: Bytes, part_bytes: &[u64]) -> Result<Vec<Bytes>, Stop> {
        let (all, counts) = self.all_gather_v(part_bytes, data).await?;
        let parts = split(all, &counts);
        Ok(parts.into_iter().skip(self.session.rank).step_by(self.session.size).collect())
    }
}

/// Merges neighbours level by level, which is the order of the tree that other groups use. The
/// merges run on another thread, since the driver's thread must answer the hub's pings however long
/// a merge takes.
async fn merge_all(mut values: Vec<Bytes>, mut merge: Merge) -> Result<Bytes, OwnFault> {
    let merged = tokio::task::spawn_blocking(move || {
        while values.len() > 1 {
            let level = values.chunks(2).map(|pair| match pair {
                [lower, higher] => merge.apply(lower, higher).map(Bytes::from),
                _ => Ok(pair[0].clone()),
            });
            values = level.collect::<Result<_, _>>()?;
        }
        Ok(values.swap_remove(0))
    });
    merged
        .await
        .unwrap_or_else(|error| Err(OwnFault::invalid(format!("it could not merge: {error}"))))
}

fn check_len(len: usize) -> Result<(), OwnFault> {
    if len <= MAX_PAYLOAD_BYTES {
        return Ok(());
    }
    Err(OwnFault::invalid(format!(
        "{len} bytes exceed the {MAX_PAYLOAD_BYTES} that a message can hold"
    )))
}

fn pack_counts(counts: &[u64]) -> Bytes {
    Bytes::copy_from_slice(bytemuck::cast_slice(counts))
}

fn unpack_counts(bytes: &[u8]) -> Vec<u64> {
    bytemuck::pod_collect_to_vec(bytes)
}

/// The sum of `counts`. They come from other parties, so an absurd sum saturates, and is then
/// refused as too long.
fn total(counts: &[u64]) -> usize {
    counts.iter().fold(0, |sum, &count| sum.saturating_add(count as usize))
}

fn split(mut whole: Bytes, counts: &[u64]) -> Vec<Bytes> {
    counts.iter().map(|&count| whole.split_to(count as usize)).collect()
}

/// Joins the parts of a result, and notes their lengths for the caller.
fn join_parts(parts: &[Bytes], received: &mut Received) -> Bytes {
    *received = Received::Parts(parts.iter().map(|part| part.len() as u64).collect());
    match parts {
        [only] => only.clone(),
        _ => parts.concat().into(),
    }
}

/// Cuts `whole` into `count` parts of whole units, and returns part `index`. The parts are as equal
/// as possible, and the longer parts come first.
fn even_part(whole: &Bytes, index: usize, count: usize, unit: usize) -> Bytes {
    let units = whole.len() / unit;
    let bound = |index: usize| (index * (units / count) + index.min(units % count)) * unit;
    whole.slice(bound(index)..bound(index + 1))
}
