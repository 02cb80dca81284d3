//! Turns a method's arguments into a [`Call`], and its buffers back into a result. Both handles use
//! these, so they check the same things.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Ragged;
use crate::call::{
    Backend, Buffer, Buffers, Call, Envelope, Intake, Merge, OwnFault, Pattern, Request, Selector,
    Site,
};
use crate::compress::Compression;
use crate::error::Result;
use crate::protocol::signature::{Kind, Signature};
use crate::protocol::value;
use crate::reduce::{self, Element, ElementType, Op};

/// Describes calls on elements of one type, made from one source line.
#[derive(Clone, Copy)]
pub(super) struct Calls {
    element: ElementType,
    rank: usize,
    size: usize,
    site: Site,
}

/// A collective being put together. Its first fault makes it a refusal.
struct Draft {
    calls: Calls,
    signature: Signature,
    fault: Option<String>,
}

impl Calls {
    #[inline]
    pub fn of<T: Element>(rank: usize, size: usize, site: Site) -> Self {
        Self { element: ElementType::of::<T>(), rank, size, site }
    }

    #[inline(always)]
    pub fn all_reduce(self, data: Buffer, op: Op) -> Call {
        self.sized(Kind::AllReduce, &data).op(op).in_place(data)
    }

    pub fn all_reduce_compressed(
        self,
        residual: Buffer,
        data: Buffer,
        op: Op,
        compression: Compression,
    ) -> Call {
        let (used, len) = (self.len(&residual), self.len(&data));
        let mut draft = self.sized(Kind::AllReduce, &data).op(op);
        draft.signature.compression = Some(compression);
        let misfit = || format!("the compressor belongs to a buffer of {used} values, not {len}");
        draft.require(used == len, misfit).with_buffers(residual, data)
    }

    pub fn reduce(self, data: Buffer, op: Op, root: usize) -> Call {
        self.sized(Kind::Reduce, &data).op(op).root(root).in_place(data)
    }

    pub fn reduce_scatter(self, input: Buffer, output: Buffer, op: Op) -> Call {
        self.sized(Kind::ReduceScatter, &input).op(op).with_buffers(input, output)
    }

    /// `kind` is one of the two scans.
    pub fn scan(self, kind: Kind, data: Buffer, op: Op) -> Call {
        let no_average = || "a scan cannot take an average".to_owned();
        self.sized(kind, &data).require(op != Op::Average, no_average).op(op).in_place(data)
    }

    #[inline(always)]
    pub fn broadcast(self, data: Buffer, root: usize) -> Call {
        self.sized(Kind::Broadcast, &data).root(root).in_place(data)
    }

    #[inline(always)]
    pub fn all_gather(self, part: Buffer, output: Buffer) -> Call {
        self.sized(Kind::AllGather, &part).holds_all(&part, &output).with_buffers(part, output)
    }

    pub fn all_gather_v(self, part: Buffer, output: Buffer) -> Call {
        self.draft(Kind::AllGatherV, 0).with_buffers(part, output)
    }

    pub fn gather(self, part: Buffer, output: Buffer, root: usize) -> Call {
        let draft = self.sized(Kind::Gather, &part).root(root);
        if self.rank == root { draft.holds_all(&part, &output) } else { draft }
            .with_buffers(part, output)
    }

    pub fn gather_v(self, part: Buffer, output: Buffer, root: usize) -> Call {
        self.draft(Kind::GatherV, 0).root(root).with_buffers(part, output)
    }

    pub fn scatter(self, data: Option<Buffer>, output: Buffer, root: usize) -> Call {
        let draft = self.draft(Kind::Scatter, 0).root(root);
        let draft =
            draft.require(self.rank != root || data.is_some(), || "the root passed no data".into());
        draft.with_buffers(data.unwrap_or_default(), output)
    }

    pub fn scatter_v(self, data: Option<(Buffer, &[usize])>, output: Buffer, root: usize) -> Call {
        self.draft(Kind::ScatterV, 0).scatters(data, output, root)
    }

    pub fn all_to_all(self, input: Buffer, output: Buffer) -> Call {
        let (len, size) = (self.len(&input), self.size);
        let uneven = || format!("{len} elements do not make {size} equal parts");
        self.sized(Kind::AllToAll, &input)
            .require(len % size == 0, uneven)
            .with_buffers(input, output)
    }

    pub fn all_to_all_v(self, input: Buffer, counts: &[usize], output: Buffer) -> Call {
        self.draft(Kind::AllToAllV, 0).with_parts(input, counts, output)
    }

    #[inline]
    pub fn barrier(self) -> Call {
        self.draft(Kind::Barrier, 0).in_place(Buffer::default())
    }

    pub fn newcomers(self, count: Buffer) -> Call {
        self.sized(Kind::Newcomers, &count).op(Op::Max).in_place(count)
    }

    pub fn admit(self) -> Call {
        self.draft(Kind::Admit, 0).in_place(Buffer::default())
    }

    pub fn send(self, input: Buffer, to: usize, tag: u64) -> Call {
        let request =
            Request::Send(Envelope { peer: to, tag, element: self.element, ticket: None });
        Call::new(request, input, Buffer::default(), self.site)
    }

    pub fn receive(self, output: Buffer, from: usize, tag: u64) -> Call {
        let request =
            Request::Receive(Envelope { peer: from, tag, element: self.element, ticket: None });
        Call::new(request, Buffer::default(), output, self.site)
    }

    pub fn receive_any(self, output: Buffer, pattern: Pattern, intake: Intake) -> Call {
        let selector = Box::new(Selector { pattern, element: self.element, intake, ticket: None });
        Call::new(Request::ReceiveAny(selector), Buffer::default(), output, self.site)
    }

    pub fn broadcast_value<V: Serialize + DeserializeOwned>(
        self,
        value: Option<V>,
        root: usize,
    ) -> Call {
        let encoded = match value {
            _ if self.rank != root => Ok(Vec::new()),
            Some(value) => value::encode(&value),
            None => Err("the root passed no value".to_owned()),
        };
        let (draft, bytes) = self.valued::<V>(Kind::BroadcastValue, encoded);
        draft.root(root).in_place(bytes)
    }

    pub fn all_gather_value<V: Serialize + DeserializeOwned>(self, value: V) -> Call {
        let (draft, bytes) = self.valued::<V>(Kind::AllGatherValue, value::encode(&value));
        draft.with_buffers(bytes, new_vec::<u8>())
    }

    pub fn gather_value<V: Serialize + DeserializeOwned>(self, value: V, root: usize) -> Call {
        let (draft, bytes) = self.valued::<V>(Kind::GatherValue, value::encode(&value));
        draft.root(root).with_buffers(bytes, new_vec::<u8>())
    }

    pub fn scatter_value<V: Serialize + DeserializeOwned>(
        self,
        values: Option<Vec<V>>,
        root: usize,
    ) -> Call {
        let encoded: Result<Vec<_>, _> = match values {
            _ if self.rank != root => Ok(Vec::new()),
            Some(values) if values.len() == self.size => values.iter().map(value::encode).collect(),
            Some(values) => {
                Err(format!("there are {} values for {} ranks", values.len(), self.size))
            }
            None => Err("the root passed no values".to_owned()),
        };
        let counts: Vec<usize> = encoded.iter().flatten().map(Vec::len).collect();
        let (draft, bytes) = self.valued::<V>(Kind::ScatterValue, encoded.map(|it| it.concat()));
        draft.scatters(Some((bytes, &counts)), new_vec::<u8>(), root)
    }

    pub fn all_reduce_value<V: Serialize + DeserializeOwned>(
        self,
        value: V,
        mut merge: impl FnMut(V, V) -> V + Send + 'static,
    ) -> Call {
        let (draft, bytes) = self.valued::<V>(Kind::AllReduceValue, value::encode(&value));
        let mut call = draft.in_place(bytes);
        call.buffers.merge = Some(Merge(Box::new(move |lower, higher| {
            value::encode(&merge(value::decode(lower)?, value::decode(higher)?))
        })));
        call
    }

    fn valued<V>(self, kind: Kind, encoded: Result<Vec<u8>, String>) -> (Draft, Buffer) {
        let draft = Draft {
            fault: encoded.as_ref().err().cloned(),
            ..self.draft(kind, value::fingerprint::<V>())
        };
        (draft, Buffer::resizable(encoded.unwrap_or_default()))
    }

    /// A call for which all ranks pass buffers of the same length.
    #[inline]
    fn sized(self, kind: Kind, buffer: &Buffer) -> Draft {
        self.draft(kind, self.len(buffer) as u64)
    }

    #[inline]
    fn draft(self, kind: Kind, len: u64) -> Draft {
        Draft { calls: self, signature: Signature::new(kind, self.element, len), fault: None }
    }

    #[inline]
    fn len(self, buffer: &Buffer) -> usize {
        buffer.len() / self.element.size()
    }
}

impl Draft {
    #[inline]
    fn require(mut self, holds: bool, fault: impl FnOnce() -> String) -> Self {
        if !holds {
            self.fault.get_or_insert_with(fault);
        }
        self
    }

    #[inline]
    fn op(mut self, op: Op) -> Self {
        let element = self.calls.element;
        self.signature.op = Some(op);
        self.require(reduce::kernel(element, op).is_some(), || {
            format!("{op:?} is not defined for {element}")
        })
    }

    #[inline]
    fn root(mut self, root: usize) -> Self {
        let size = self.calls.size;
        self.signature.root = root as u32;
        self.require(root < size, || {
            format!("there is no rank {root} to be the root of a group of {size}")
        })
    }

    /// The caller's own output must fit a part from every rank exactly.
    #[inline(always)]
    fn holds_all(self, part: &Buffer, output: &Buffer) -> Self {
        let (needed, len) = (self.calls.len(part) * self.calls.size, self.calls.len(output));
        self.require(output.is_resizable() || len == needed, || {
            format!("the output has {len} elements, not {needed}")
        })
    }

    /// Only the root's data counts.
    fn scatters(self, data: Option<(Buffer, &[usize])>, output: Buffer, root: usize) -> Call {
        let (is_root, draft) = (self.calls.rank == root, self.root(root));
        match data.filter(|_| is_root) {
            Some((input, counts)) => draft.with_parts(input, counts, output),
            None => draft.require(!is_root, || "the root passed no data".into()).in_place(output),
        }
    }

    /// The input has `counts[r]` elements for rank r.
    fn with_parts(self, input: Buffer, counts: &[usize], output: Buffer) -> Call {
        let (len, size, unit) =
            (self.calls.len(&input), self.calls.size, self.calls.element.size());
        let total: u128 = counts.iter().map(|&count| count as u128).sum();
        let mut call = self
            .require(counts.len() == size, || {
                format!("there are {} counts for {size} ranks", counts.len())
            })
            .require(total == len as u128, || {
                format!("the counts add up to {total}, but there are {len} elements")
            })
            .with_buffers(input, output);
        call.buffers.sizes = counts.iter().map(|count| count.saturating_mul(unit) as u64).collect();
        call
    }

    #[inline]
    fn in_place(self, data: Buffer) -> Call {
        self.with_buffers(Buffer::default(), data)
    }

    #[inline]
    fn with_buffers(self, input: Buffer, output: Buffer) -> Call {
        let request = match self.fault {
            None => Request::Collective(self.signature),
            Some(reason) => Request::Refused { kind: self.signature.kind, reason },
        };
        Call::new(request, input, output, self.calls.site)
    }
}

/// An output that the back end allocates.
pub(super) fn new_vec<T: Element>() -> Buffer {
    Buffer::resizable(Vec::<T>::new())
}

pub(super) fn into_vec<T: Element>(buffers: Buffers) -> Vec<T> {
    buffers.output.into_inner()
}

/// How many elements came from each of `size` ranks.
pub(super) fn received_counts<T: Element>(buffers: &Buffers, size: usize) -> Vec<usize> {
    let sizes = &buffers.sizes[buffers.sizes.len() - size..];
    sizes.iter().map(|&bytes| bytes as usize / size_of::<T>()).collect()
}

pub(super) fn into_ragged<T: Element>(buffers: Buffers, size: usize) -> Ragged<T> {
    let counts = received_counts::<T>(&buffers, size);
    Ragged::new(into_vec(buffers), &counts)
}

pub(super) fn into_value<V: DeserializeOwned>(
    buffers: Buffers,
    backend: &dyn Backend,
) -> Result<V> {
    decode(&into_vec(buffers), backend)
}

pub(super) fn into_values<V: DeserializeOwned>(
    buffers: Buffers,
    backend: &dyn Backend,
) -> Result<Vec<V>> {
    into_ragged(buffers, backend.place().size).parts().map(|bytes| decode(bytes, backend)).collect()
}

/// A rank that cannot read a value is out of step with those that can, so the group fails.
pub(super) fn decode<V: DeserializeOwned>(bytes: &[u8], backend: &dyn Backend) -> Result<V> {
    value::decode(bytes).map_err(|reason| backend.fail(OwnFault::invalid(reason)))
}
