//! Turns a method's arguments into a [`Call`], and the call's buffers back into a result. Both handles
//! use this code, so they make the same checks.

use bytemuck::{cast_slice, cast_slice_mut};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Ragged;
use crate::call::{
    Backend, Buffer, Buffers, Call, Envelope, Intake, Merge, OwnFault, Pattern, Request, Selector,
    Site,
};
use crate::compress::Compression;
use crate::error::Result;
use crate::protocol::collective::{Cut, Data, Kind, Operator, Shape};
use crate::protocol::signature::Signature;
use crate::protocol::value;
use crate::reduce::{self, Element, ElementType, Op};

/// A collective call without its buffers. The [description](Kind::describe) of its kind says which
/// of the arguments it takes.
#[allow(missing_docs, reason = "each field is the argument of that name")]
pub struct Collective {
    pub kind: Kind,
    pub op: Option<Op>,
    pub root: usize,
    pub counts: Vec<usize>,
    /// If this is set, the call's input is the residual.
    pub compression: Option<Compression>,
}

#[allow(missing_docs, reason = "each method sets the field of that name")]
impl Collective {
    #[inline]
    pub fn of(kind: Kind) -> Self {
        Self { kind, op: None, root: 0, counts: Vec::new(), compression: None }
    }

    #[inline]
    pub fn op(self, op: Op) -> Self {
        Self { op: Some(op), ..self }
    }

    #[inline]
    pub fn root(self, root: usize) -> Self {
        Self { root, ..self }
    }

    pub fn counts(self, counts: impl Into<Vec<usize>>) -> Self {
        Self { counts: counts.into(), ..self }
    }

    pub fn compression(self, compression: Compression) -> Self {
        Self { compression: Some(compression), ..self }
    }
}

/// Builds [`Call`]s for one element type and one line of the caller's source.
#[derive(Clone, Copy)]
pub(super) struct Calls {
    element: ElementType,
    rank: usize,
    size: usize,
    pub site: Site,
}

impl Calls {
    #[inline]
    pub fn of<T: Element>(rank: usize, size: usize, site: Site) -> Self {
        Self { element: ElementType::of::<T>(), rank, size, site }
    }

    /// A collective on arrays. If its arguments are wrong, the call's request is [`Request::Refused`].
    #[inline(always)]
    pub fn collective(self, collective: &Collective, input: Buffer, output: Buffer) -> Call {
        let description = collective.kind.describe();
        let len = match (description.data, description.shape) {
            (Data::UnequalArrays | Data::Values, _) => 0,
            (_, Shape::InPlace) => self.len(&output),
            _ => self.len(&input),
        };
        self.checked(collective, len as u64, Ok(input), output)
    }

    /// Makes a collective by [`Backend::repeat`] if it can.
    #[inline(always)]
    pub fn repeat<T: Element>(
        self,
        backend: &dyn Backend,
        &Collective { kind, op, root, compression, .. }: &Collective,
        input: &[T],
        output: &mut [T],
    ) -> Option<Result<()>> {
        // A call that works in place may have only an input or only an output.
        let len = if input.is_empty() { output.len() } else { input.len() } as u64;
        let signature = Signature {
            kind,
            element: self.element,
            op,
            compression,
            root: root.try_into().ok()?,
            len,
        };
        backend.repeat(signature.key(), cast_slice(input), cast_slice_mut(output), self.site)
    }

    /// As [`collective`](Self::collective), for an input that only the root has to pass.
    pub fn scatter<T: Element>(self, collective: &Collective, input: Option<Buffer>) -> Call {
        let input = self.of_root(collective, input, "data").map(Option::unwrap_or_default);
        self.checked(collective, 0, input, new_vec::<T>())
    }

    #[inline]
    pub fn without_data(self, kind: Kind) -> Call {
        self.collective(&Collective::of(kind), Buffer::default(), Buffer::default())
    }

    #[inline]
    pub fn send(self, input: Buffer, to: usize, tag: u64) -> Call {
        Call::new(Request::Send(self.envelope(to, tag)), input, Buffer::default(), self.site)
    }

    #[inline(always)]
    pub fn envelope(self, peer: usize, tag: u64) -> Envelope {
        Envelope { peer, tag, element: self.element }
    }

    #[inline]
    pub fn receive(self, output: Buffer, from: usize, tag: u64) -> Call {
        self.receive_any(output, (Some(from), Some(tag)), Intake::Exact)
    }

    #[inline]
    pub fn receive_any(self, output: Buffer, pattern: Pattern, intake: Intake) -> Call {
        let selector = Selector { pattern, element: self.element, intake };
        Call::new(Request::Receive(selector), Buffer::default(), output, self.site)
    }

    pub fn broadcast_value<V: Serialize + DeserializeOwned>(
        self,
        value: Option<V>,
        root: usize,
    ) -> Call {
        let collective = Collective::of(Kind::BroadcastValue).root(root);
        let value = self.of_root(&collective, value, "value");
        let encoded = value.and_then(|it| it.as_ref().map_or(Ok(Vec::new()), value::encode));
        self.on_values::<V>(&collective, encoded)
    }

    pub fn all_gather_value<V: Serialize + DeserializeOwned>(self, value: V) -> Call {
        self.on_values::<V>(&Collective::of(Kind::AllGatherValue), value::encode(&value))
    }

    pub fn gather_value<V: Serialize + DeserializeOwned>(self, value: V, root: usize) -> Call {
        self.on_values::<V>(&Collective::of(Kind::GatherValue).root(root), value::encode(&value))
    }

    pub fn scatter_value<V: Serialize + DeserializeOwned>(
        self,
        values: Option<Vec<V>>,
        root: usize,
    ) -> Call {
        let collective = Collective::of(Kind::ScatterValue).root(root);
        let encode = |values: Option<Vec<V>>| match values {
            Some(values) if values.len() != self.size => {
                Err(format!("there are {} values for {} ranks", values.len(), self.size))
            }
            values => values.iter().flatten().map(value::encode).collect(),
        };
        let parts: Result<Vec<_>, _> = self.of_root(&collective, values, "values").and_then(encode);
        let counts = Vec::from_iter(parts.iter().flatten().map(Vec::len));
        self.on_values::<V>(&collective.counts(counts), parts.map(|parts| parts.concat()))
    }

    pub fn all_reduce_value<V: Serialize + DeserializeOwned>(
        self,
        value: V,
        mut merge: impl FnMut(V, V) -> V + Send + 'static,
    ) -> Call {
        let collective = Collective::of(Kind::AllReduceValue);
        let mut call = self.on_values::<V>(&collective, value::encode(&value));
        call.buffers.merge = Some(Merge(Box::new(move |lower, higher| {
            value::encode(&merge(value::decode(lower)?, value::decode(higher)?))
        })));
        call
    }

    fn on_values<V>(self, collective: &Collective, encoded: Result<Vec<u8>, String>) -> Call {
        let (input, output) = match encoded.map(Buffer::resizable) {
            Ok(bytes) if collective.kind.describe().shape == Shape::InPlace => {
                (Ok(Buffer::default()), bytes)
            }
            bytes => (bytes, new_vec::<u8>()),
        };
        self.checked(collective, value::fingerprint::<V>(), input, output)
    }

    /// What the root has passed, or `None` on the other ranks, whose argument is ignored.
    fn of_root<A>(
        self,
        collective: &Collective,
        argument: Option<A>,
        name: &str,
    ) -> Result<Option<A>, String> {
        match argument {
            _ if self.rank != collective.root => Ok(None),
            None => Err(format!("the root passed no {name}")),
            argument => Ok(argument),
        }
    }

    /// Checks a collective's arguments and builds its call. `len` goes into the [`Signature`]. If a
    /// check fails, or if `input` is an error, the call's request is [`Request::Refused`].
    #[inline(always)]
    fn checked(
        self,
        collective @ &Collective { kind, op, root, compression, .. }: &Collective,
        len: u64,
        input: Result<Buffer, String>,
        output: Buffer,
    ) -> Call {
        let checked = match input {
            Ok(input) => self.check(collective, &input, &output).map(|()| input),
            refusal => refusal,
        };
        let element = self.element;
        let signature = Signature { kind, element, op, compression, root: root as u32, len };
        let (request, input) = match checked {
            Ok(input) => (Request::Collective(signature), input),
            Err(reason) => (Request::Refused { kind, reason }, Buffer::default()),
        };
        let mut call = Call::new(request, input, output, self.site);
        if kind.describe().cut(self.rank == root) == Some(Cut::ByCounts) {
            let bytes = |count: &usize| count.saturating_mul(element.size()) as u64;
            call.buffers.part_bytes = collective.counts.iter().map(bytes).collect();
        }
        call
    }

    /// Returns the first fault in a collective's arguments.
    #[inline(always)]
    fn check(self, collective: &Collective, input: &Buffer, output: &Buffer) -> Result<(), String> {
        let (Self { element, size, .. }, root, counts) =
            (self, collective.root, &collective.counts);
        let (description, is_root) = (collective.kind.describe(), self.rank == root);
        let (len, room) = (|| self.len(input), || self.len(output));
        let is_cut_by_counts = description.cut(is_root) == Some(Cut::ByCounts);
        let total = || counts.iter().map(|&count| count as u128).sum::<u128>();
        // The caller's own output must fit a result of equal parts exactly.
        let has_own_output = description.data == Data::EqualArrays
            && description.writes(is_root)
            && !output.is_resizable();
        let result_len = || match description.shape {
            Shape::InPlace if input.len() == 0 => room(),
            Shape::Gather => len() * size,
            Shape::InPlace | Shape::Exchange(_) => len(),
            Shape::Scatter(_) => len() / size + usize::from(self.rank < len() % size),
        };
        Err(match collective.op {
            Some(Op::Average) if description.operator != Operator::OverAll => {
                "a scan cannot take an average".to_owned()
            }
            Some(op) if reduce::kernel(element, op).is_none() => {
                format!("{op:?} is not defined for {element}")
            }
            _ if root >= size => {
                format!("there is no rank {root} to be the root of a group of {size}")
            }
            _ if collective.compression.is_some() && len() != room() => {
                format!("the compressor belongs to a buffer of {} values, not {}", len(), room())
            }
            _ if description.shape == Shape::Exchange(Cut::Evenly) && len() % size != 0 => {
                format!("{} elements do not make {size} equal parts", len())
            }
            _ if has_own_output && room() != result_len() => {
                format!("the output has {} elements, not {}", room(), result_len())
            }
            _ if is_cut_by_counts && counts.len() != size => {
                format!("there are {} counts for {size} ranks", counts.len())
            }
            _ if is_cut_by_counts && total() != len() as u128 => {
                format!("the counts add up to {}, but there are {} elements", total(), len())
            }
            _ => return Ok(()),
        })
    }

    #[inline]
    fn len(self, buffer: &Buffer) -> usize {
        buffer.len() / self.element.size()
    }
}

/// An output that the back end allocates.
pub(super) fn new_vec<T: Element>() -> Buffer {
    Buffer::resizable(Vec::<T>::new())
}

pub(super) fn into_vec<T: Element>(buffers: Buffers) -> Vec<T> {
    buffers.output.into_inner()
}

pub(super) fn into_ragged<T: Element>(buffers: Buffers) -> Ragged<T> {
    let counts = buffers.counts::<T>();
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
    into_ragged(buffers).parts().map(|bytes| decode(bytes, backend)).collect()
}

/// A rank that cannot read a value is out of step with the ranks that can, so the group fails.
fn decode<V: DeserializeOwned>(bytes: &[u8], backend: &dyn Backend) -> Result<V> {
    value::decode(bytes).map_err(|reason| backend.fail(OwnFault::invalid(reason)))
}
