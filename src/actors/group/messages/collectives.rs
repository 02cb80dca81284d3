//! The named collectives.

use std::ops::Range;
use std::time::Duration;

use actix::{Handler, Message};
use futures::TryFutureExt;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::named::{Arguments, Named, Turn};
use crate::actors::group::actor::Group;
use crate::actors::group::context::GroupContext;
use crate::actors::group::reply::Reply;
use crate::actors::group::values::{decode, encode, guarded, merge_all};
use crate::communicator::Ragged;
use crate::error::Result;
use crate::member_id::MemberId;
use crate::protocol::collective::Kind;
use crate::reduce::{Element, Op};

/// Defines messages that wrap a [`Named`] collective, each with the type of its result.
macro_rules! collectives {
    ($($(#[$doc:meta])* $name:ident $(<$parameter:ident>)? -> $result:ty;)*) => {$(
        $(#[$doc])*
        pub struct $name $(<$parameter>)? (Named<$result>);

        impl $(<$parameter>)? $name $(<$parameter>)? {
            /// How long to wait for the other members' calls, in place of the
            /// [call timeout](crate::Config::call_timeout).
            #[must_use]
            pub fn timeout(mut self, timeout: Duration) -> Self {
                self.0.terms.timeout = Some(timeout);
                self
            }
        }

        impl $(<$parameter: 'static>)? Message for $name $(<$parameter>)? {
            type Result = Result<$result>;
        }

        impl $(<$parameter: 'static>)? Handler<$name $(<$parameter>)?> for Group {
            type Result = Reply<$result>;

            fn handle(&mut self, call: $name $(<$parameter>)?, _: &mut GroupContext) -> Self::Result {
                call.0.submit(self)
            }
        }
    )*};
}

collectives! {
    /// Combines the members' buffers element by element, and hands the buffer back. Every member gets the
    /// same bits.
    ///
    /// Like every collective of a [`Group`], it is matched by name: it runs once each member has sent a
    /// collective of that name. Different names may be sent in any order, and calls of one name are matched
    /// oldest first. A call covers the members that are in the fleet when it starts.
    ///
    /// # Errors
    ///
    /// - [`Timeout`](crate::ErrorKind::Timeout) if some member does not call in time, and
    ///   [`Mismatch`](crate::ErrorKind::Mismatch) if the members' arguments differ. Either names the members
    ///   at fault, and fails this call alone.
    /// - The group's error if the group fails while the call runs. The call may have succeeded on other
    ///   members.
    AllReduce<B> -> B;
    /// As [`AllReduce`], into the root's buffer. The other members get their buffers back unchanged.
    Reduce<B> -> B;
    /// As [`AllReduce`], but each member gets only its part of the result, with the range of that part.
    ReduceScatter<T> -> (Range<usize>, Vec<T>);
    /// Gives each member the combination of its own buffer and those of the lower ranks.
    Scan<B> -> B;
    /// As [`Scan`], without the member's own buffer. A sum of lengths gives every member its offset.
    ExclusiveScan<B> -> B;
    /// Fills every member's buffer with a copy of the root's buffer, which has the same length.
    Broadcast<B> -> B;
    /// Gives every member all the members' parts, which may differ in length.
    AllGather<T> -> Parts<T>;
    /// As [`AllGather`], for the root alone. The other members get `None`.
    Gather<T> -> Option<Parts<T>>;
    /// Cuts the root's buffer into nearly equal parts, and gives one to each member.
    Scatter<T> -> Vec<T>;
    /// Sends a part of any length to each member, and gives the parts that this member receives.
    AllToAll<T> -> Parts<T>;
    /// Ends once every member has sent it.
    Barrier -> ();
    /// Gives every member the root's serde value.
    BroadcastValue<V> -> V;
    /// Gives every member all the members' serde values.
    AllGatherValue<V> -> Vec<(MemberId, V)>;
    /// Merges the members' serde values in the order of their ranks, and gives every member the result.
    AllReduceValue<V> -> V;
}

/// One part from each member, in the order of their ranks.
#[derive(Clone, Debug, PartialEq)]
pub struct Parts<T> {
    members: Vec<MemberId>,
    parts: Ragged<T>,
}

impl<T> Parts<T> {
    /// Each member with its part.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (MemberId, &[T])> {
        self.members.iter().copied().zip(self.parts.parts())
    }

    /// All the parts as one vector.
    pub fn into_values(self) -> Vec<T> {
        self.parts.into_values()
    }

    fn of(turn: &Turn<'_>) -> impl FnOnce(Ragged<T>) -> Self + use<T> {
        let members = turn.members.to_vec();
        |parts| Self { members, parts }
    }
}

impl<B: Send + 'static> AllReduce<B> {
    /// The buffer may be a `Vec`, an array or anything else that is `AsMut<[T]>`. It is not copied.
    pub fn new<T: Element>(name: impl AsRef<str>, mut buffer: B, op: Op) -> Self
    where
        B: AsMut<[T]>,
    {
        let arguments = Arguments::reduction(Kind::AllReduce, buffer.as_mut(), op);
        Self(arguments.run(name, move |turn| turn.comm.all_reduce(buffer, op)))
    }
}

impl<B: Send + 'static> Reduce<B> {
    /// All members must name the same root.
    pub fn new<T: Element>(name: impl AsRef<str>, mut buffer: B, op: Op, root: MemberId) -> Self
    where
        B: AsMut<[T]>,
    {
        let arguments = Arguments::reduction(Kind::Reduce, buffer.as_mut(), op).root(root);
        Self(arguments.run(name, move |turn| turn.comm.reduce(buffer, op, turn.root)))
    }
}

impl<T: Element> ReduceScatter<T> {
    /// The buffer is only read, so it may be an `Arc<[T]>`.
    pub fn new(name: impl AsRef<str>, buffer: impl AsRef<[T]> + Send + 'static, op: Op) -> Self {
        let arguments = Arguments::reduction(Kind::ReduceScatter, buffer.as_ref(), op);
        Self(arguments.run(name, move |Turn { comm, .. }| {
            let (len, rank, size) = (buffer.as_ref().len(), comm.rank(), comm.world_size());
            let start = len / size * rank + rank.min(len % size);
            comm.reduce_scatter(buffer, op).map_ok(move |part| (start..start + part.len(), part))
        }))
    }
}

impl<B: Send + 'static> Scan<B> {
    /// Any operator but [`Op::Average`] will do.
    pub fn new<T: Element>(name: impl AsRef<str>, mut buffer: B, op: Op) -> Self
    where
        B: AsMut<[T]>,
    {
        let arguments = Arguments::reduction(Kind::Scan, buffer.as_mut(), op);
        Self(arguments.run(name, move |turn| turn.comm.scan(buffer, op)))
    }
}

impl<B: Send + 'static> ExclusiveScan<B> {
    /// Any operator but [`Op::Average`] will do.
    pub fn new<T: Element>(name: impl AsRef<str>, mut buffer: B, op: Op) -> Self
    where
        B: AsMut<[T]>,
    {
        let arguments = Arguments::reduction(Kind::ExclusiveScan, buffer.as_mut(), op);
        Self(arguments.run(name, move |turn| turn.comm.exclusive_scan(buffer, op)))
    }
}

impl<B: Send + 'static> Broadcast<B> {
    /// All members must name the same root.
    pub fn new<T: Element>(name: impl AsRef<str>, mut buffer: B, root: MemberId) -> Self
    where
        B: AsMut<[T]>,
    {
        let arguments = Arguments::equal_arrays(Kind::Broadcast, buffer.as_mut()).root(root);
        Self(arguments.run(name, move |turn| turn.comm.broadcast(buffer, turn.root)))
    }
}

impl<T: Element> AllGather<T> {
    /// The part is only read, so it may be an `Arc<[T]>`.
    pub fn new(name: impl AsRef<str>, part: impl AsRef<[T]> + Send + 'static) -> Self {
        let arguments = Arguments::arrays::<T>(Kind::AllGather);
        Self(arguments.run(name, |turn| turn.comm.all_gather_v(part).map_ok(Parts::of(&turn))))
    }
}

impl<T: Element> Gather<T> {
    /// All members must name the same root.
    pub fn new(
        name: impl AsRef<str>,
        part: impl AsRef<[T]> + Send + 'static,
        root: MemberId,
    ) -> Self {
        Self(Arguments::arrays::<T>(Kind::Gather).root(root).run(name, |turn| {
            let label = Parts::of(&turn);
            turn.comm.gather_v(part, turn.root).map_ok(|parts| parts.map(label))
        }))
    }
}

impl<T: Element> Scatter<T> {
    /// All members must name the same root. What the other members pass as the buffer is ignored.
    pub fn new(name: impl AsRef<str>, buffer: Option<Vec<T>>, root: MemberId) -> Self {
        let (arguments, lacks_data) =
            (Arguments::arrays::<T>(Kind::Scatter).root(root), buffer.is_none());
        let mut call = arguments.run(name, |turn| turn.comm.scatter(buffer, turn.root));
        call.lacks_data = lacks_data;
        Self(call)
    }
}

impl<T: Element> AllToAll<T> {
    /// The members are known only when the call starts. So `append_part` is then called for each member,
    /// with that member, all members, and the vector to which it must append that member's part. It runs on
    /// the group's thread. If it panics, the group fails and recovers.
    pub fn new(
        name: impl AsRef<str>,
        mut append_part: impl FnMut(MemberId, &[MemberId], &mut Vec<T>) + Send + 'static,
    ) -> Self {
        Self(Arguments::arrays::<T>(Kind::AllToAll).run(name, move |turn| {
            let mut buffer = Vec::new();
            let count = |&member: &MemberId| {
                let before = buffer.len();
                append_part(member, turn.members, &mut buffer);
                buffer.len().saturating_sub(before)
            };
            let counts = guarded("making the parts of an all-to-all", || {
                turn.members.iter().map(count).collect()
            });
            let counts: Vec<usize> =
                counts.inspect_err(|error| turn.world.abort(error)).unwrap_or_default();
            turn.comm.all_to_all_v(buffer, &counts).map_ok(Parts::of(&turn))
        }))
    }
}

impl Barrier {
    /// The name is all that the members must agree on.
    pub fn new(name: impl AsRef<str>) -> Self {
        // The sequencer's decision already shows that every member has called.
        Self(Arguments::none(Kind::Barrier).run(name, |_| async { Ok(()) }))
    }
}

// The engine moves these values as bytes. A value that one member cannot read then fails only that call.

impl<V: Serialize + DeserializeOwned + 'static> BroadcastValue<V> {
    /// All members must name the same root. What the other members pass as the value is ignored.
    pub fn new(name: impl AsRef<str>, value: Option<V>, root: MemberId) -> Self {
        let encoded = value.as_ref().map_or(Ok(Vec::new()), encode);
        let mut call =
            Arguments::values::<V>(Kind::BroadcastValue, &encoded).root(root).run(name, |turn| {
                let bytes = turn.comm.broadcast_bytes(encoded.unwrap_or_default(), turn.root);
                async { decode(&bytes.await?) }
            });
        call.lacks_data = value.is_none();
        Self(call)
    }
}

impl<V: Serialize + DeserializeOwned + 'static> AllGatherValue<V> {
    /// The members must use types of the same name.
    pub fn new(name: impl AsRef<str>, value: V) -> Self {
        Self(gather_values(Kind::AllGatherValue, name, &value, Ok))
    }
}

impl<V: Serialize + DeserializeOwned + 'static> AllReduceValue<V> {
    /// Each member runs `merge` on all the values, on its group's thread.
    pub fn new(
        name: impl AsRef<str>,
        value: V,
        merge: impl FnMut(V, V) -> V + Send + 'static,
    ) -> Self {
        let merge = |values: Vec<(MemberId, V)>| {
            merge_all(values.into_iter().map(|it| it.1).collect(), merge)
        };
        Self(gather_values(Kind::AllReduceValue, name, &value, merge))
    }
}

fn gather_values<V: Serialize + DeserializeOwned + 'static, R>(
    kind: Kind,
    name: impl AsRef<str>,
    value: &V,
    finish: impl FnOnce(Vec<(MemberId, V)>) -> Result<R> + Send + 'static,
) -> Named<R> {
    let encoded = encode(value);
    Arguments::values::<V>(kind, &encoded).run(name, |turn| {
        let parts = turn.comm.all_gather_v(encoded.unwrap_or_default()).map_ok(Parts::of(&turn));
        async {
            let read = |(member, bytes)| match decode(bytes) {
                Ok(value) => Ok((member, value)),
                Err(error) => {
                    Err(error.context(format_args!("from member {member}")).with_members([member]))
                }
            };
            let parts = parts.await?;
            finish(parts.iter().map(read).collect::<Result<_>>()?)
        }
    })
}
