//! Builds every collective from XGBoost's four methods: `Allreduce`, `Broadcast`, `Allgather` and
//! `AllgatherV`. The server reads all the data, so this is only for a party that trusts the server.

use bytes::Bytes;

use super::parts::{check_len, even_range, merge_all};
use super::session::{Server, Session};
use super::stop::Stop;
use super::transcript::Source;
use super::widen::Widening;
use crate::call::{Buffer, Buffers, OwnFault, Received};
use crate::error::ErrorKind;
use crate::protocol::collective::{Kind, Shape};
use crate::protocol::grpc::{Method, Reduction};
use crate::protocol::signature::Signature;
use crate::reduce::{self, ElementType, Op};

/// One collective under way.
pub(super) struct Composer<'a> {
    pub session: &'a mut Session,
    pub signature: Signature,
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
            Kind::Barrier | Kind::Admit => {
                return self.all_gather(Bytes::from_static(&[0])).await.map(drop);
            }
            Kind::Split | Kind::Duplicate => unreachable!("sub-groups are refused unqueued"),
        };
        if description.writes(is_root) {
            output.resize(result.len()).map_err(OwnFault::invalid)?;
            output.write_at(0, &result);
        }
        Ok(())
    }

    /// Copies the caller's bytes for a request. The connection may outlive a borrowed buffer, and a
    /// retry needs the bytes again.
    fn stage(&mut self, buffer: &Buffer) -> Result<Bytes, OwnFault> {
        check_len(buffer.len())?;
        let bytes = &mut self.session.request;
        bytes.reserve(buffer.len());
        buffer.pieces(0..buffer.len()).for_each(|piece| bytes.extend_from_slice(piece));
        Ok(bytes.split().freeze())
    }

    /// Takes part in one round, and checks that the reply has `expected` bytes.
    async fn round(&mut self, method: Method, data: Bytes, expected: usize) -> Result<Bytes, Stop> {
        check_len(data.len().max(expected))?;
        let reply = self.session.exchange(method, data).await?;
        self.session.transcript.record(&self.session.purpose, Source::Server, || &reply)?;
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

/// Part `index` of `count` even parts of `whole`, whose elements have `unit` bytes.
fn even_part(whole: &Bytes, index: usize, count: usize, unit: usize) -> Bytes {
    let elements = even_range(whole.len() / unit, index, count);
    whole.slice(elements.start * unit..elements.end * unit)
}
