//! The async handle.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing::{Level, Span, enabled};

use super::calls::{self, Calls, Collective, new_vec};
use super::rank::Placement;
use super::{Ragged, join, polling};
use crate::call::{
    Backend, Buffer, Buffers, Call, ForeignLine, OwnFault, Place, Site, Stats, await_with,
};
use crate::compress::Compressor;
use crate::config::Config;
use crate::error::Result;
#[cfg(doc)]
use crate::error::{Error, ErrorKind};
use crate::protocol::collective::Kind;
use crate::reduce::{Element, Op};

/// One rank's handle to its group, for async code on any executor.
///
/// Every rank must make the same collective calls in the same order. A method queues its call at once,
/// so what counts is the order of the method calls, and not the order of the `.await`s. Several calls
/// may be in flight. A call whose future is dropped still runs, and keeps its place in the order.
///
/// Calls own their buffers. A call that writes to a buffer takes anything that is `AsMut<[T]>`, and hands
/// it back. A call that only reads takes anything that is `AsRef<[T]>`, such as an `Arc<[T]>` that other
/// calls and tasks are reading too.
///
/// # Sharing
///
/// Clones are the same rank in the same group. **Give each task that calls on its own schedule a
/// [`duplicate`](Self::duplicate)**: calls of the same shape from two tasks could otherwise pair up
/// crosswise, which no check can detect.
///
/// # Errors
///
/// A failure anywhere in the group becomes an [`Error`] on every rank, which names the ranks at
/// fault; later calls fail at once with the same cause. A collective with a bad argument, such as
/// a root that does not exist, fails the whole group with [`ErrorKind::InvalidInput`]. To go on
/// with the ranks that are left, call [`recover`](Self::recover).
///
/// # Leaving
///
/// Dropping the last clone (and the last future) leaves the group: the other ranks can finish every call
/// that this rank finished. So that the process can exit safely afterwards, that drop blocks for a
/// moment, 10 seconds at worst. In a tokio runtime it blocks for 0.1 s at worst, and the process's exit
/// waits for the rest.
///
/// Dropping the communicator during a panic aborts the group, with the panic's message. To learn that
/// message, the first communicator adds a panic hook, which also calls the previous hook.
#[derive(Clone)]
pub struct Communicator {
    pub(crate) backend: Arc<dyn Backend>,
    rank: usize,
    world_size: usize,
    is_distributed: bool,
    /// The source line of the program that calls through a binding, such as a line of Python.
    pub(crate) line: Option<&'static ForeignLine>,
}

impl Communicator {
    pub(crate) fn new(backend: Arc<dyn Backend>, is_distributed: bool) -> Self {
        crate::runtime::note_panics();
        let Place { rank, size: world_size, .. } = *backend.place();
        Self { rank, world_size, backend, is_distributed, line: None }
    }

    /// Joins the group that `config` describes, once all its ranks have arrived. It works on any executor.
    ///
    /// The future of a call of up to 256 KiB runs the call on the thread that polls it, and waits there for
    /// the other ranks for up to 0.1 ms. A thread of the communicator takes over a call that needs longer,
    /// and runs larger calls and calls that nobody polls.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`] for a bad setting, and [`ErrorKind::Join`] if this rank is refused or
    /// the group is not complete within the join timeout.
    pub async fn join(config: Config) -> Result<Self> {
        let (backend, is_distributed) = join::join(config, Placement::OwnThread).await?;
        Ok(Self::new(backend, is_distributed))
    }

    /// As [`join`](Self::join), but all calls run on the caller's thread, between its other tasks. That
    /// saves two thread switches for each call that is large or has to wait. It needs a tokio `LocalSet` or an actix system.
    pub async fn join_local(config: Config) -> Result<Self> {
        let (backend, is_distributed) = join::join(config, Placement::CallersThread).await?;
        Ok(Self::new(backend, is_distributed))
    }

    /// Makes a whole group within this process, and returns its ranks in order.
    pub async fn in_memory(world_size: usize) -> Result<Vec<Self>> {
        Ok(join::in_memory(world_size).await?.into_iter().map(|it| Self::new(it, true)).collect())
    }

    /// This rank's number in the group, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// This rank's index among the ranks on its host, in the group that was joined. It is 0 for a
    /// federated party.
    pub fn local_rank(&self) -> usize {
        self.backend.place().local_rank
    }

    /// The number of ranks in the group.
    pub fn world_size(&self) -> usize {
        self.world_size
    }

    /// Whether this rank joined a group, even a group of one, as opposed to being alone.
    pub fn is_distributed(&self) -> bool {
        self.is_distributed
    }

    /// Combines the ranks' buffers element by element. Every rank gets the same bits.
    #[track_caller]
    pub fn all_reduce<T: Element, B: AsMut<[T]> + Send + 'static>(
        &self,
        buffer: B,
        op: Op,
    ) -> impl Future<Output = Result<B>> + Send + use<T, B> {
        self.in_place(Collective::of(Kind::AllReduce).op(op), buffer)
    }

    /// Sums the ranks' buffers, and sends them between hosts in the compressor's lossy format.
    ///
    /// A value is rounded twice, however many ranks there are, and every rank gets the same bits. NaN
    /// and the infinities are preserved. Ranks on the same host add their values without compression,
    /// so a group that has only one host compresses nothing. All ranks must use the same format, and a
    /// compressor must always be used with buffers of the same length. A federated group does not
    /// support this call.
    #[track_caller]
    pub fn all_reduce_compressed<B: AsMut<[f32]> + Send + 'static>(
        &self,
        mut buffer: B,
        mut compressor: Compressor,
    ) -> impl Future<Output = Result<(B, Compressor)>> + Send + use<B> {
        compressor.prepare(buffer.as_mut().len());
        let Compressor { compression, residual } = compressor;
        let (residual, data) = (Buffer::owned(residual), Buffer::owned(buffer));
        let sum = Collective::of(Kind::AllReduce).op(Op::Sum).compression(compression);
        let call = self.calls::<f32>().collective(&sum, residual, data);
        self.submit(call, move |buffers, backend| {
            let (residual, buffer) = both(buffers, backend)?;
            Ok((buffer, Compressor { compression, residual }))
        })
    }

    /// Combines the ranks' buffers into the buffer of `root`. The other ranks get their buffers back
    /// unchanged.
    #[track_caller]
    pub fn reduce<T: Element, B: AsMut<[T]> + Send + 'static>(
        &self,
        buffer: B,
        op: Op,
        root: usize,
    ) -> impl Future<Output = Result<B>> + Send + use<T, B> {
        self.in_place(Collective::of(Kind::Reduce).op(op).root(root), buffer)
    }

    /// Combines the ranks' buffers, and gives each rank its part of the result.
    ///
    /// The parts are consecutive and in rank order. Each has `len / world_size` elements, and the
    /// first `len % world_size` have one more.
    #[track_caller]
    pub fn reduce_scatter<T: Element, B: AsRef<[T]> + Send + 'static>(
        &self,
        buffer: B,
        op: Op,
    ) -> impl Future<Output = Result<Vec<T>>> + Send + use<T, B> {
        self.submit(self.collecting(Collective::of(Kind::ReduceScatter).op(op), buffer), output)
    }

    /// As [`reduce_scatter`](Self::reduce_scatter), into an `output` of exactly the part's length. Hands
    /// back both buffers.
    #[track_caller]
    pub fn reduce_scatter_into<T, B, O>(
        &self,
        buffer: B,
        output: O,
        op: Op,
    ) -> impl Future<Output = Result<(B, O)>> + Send + use<T, B, O>
    where
        T: Element,
        B: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    {
        self.submit(self.filling(Collective::of(Kind::ReduceScatter).op(op), buffer, output), both)
    }

    /// Gives rank r the combination of the buffers of ranks 0 to r, element by element. Any operator
    /// but [`Op::Average`] will do.
    #[track_caller]
    pub fn scan<T: Element, B: AsMut<[T]> + Send + 'static>(
        &self,
        buffer: B,
        op: Op,
    ) -> impl Future<Output = Result<B>> + Send + use<T, B> {
        self.in_place(Collective::of(Kind::Scan).op(op), buffer)
    }

    /// As [`scan`](Self::scan), without this rank's own buffer. Rank 0 gets the operator's identity,
    /// such as 0 for a sum, so a sum of lengths gives every rank its offset.
    #[track_caller]
    pub fn exclusive_scan<T: Element, B: AsMut<[T]> + Send + 'static>(
        &self,
        buffer: B,
        op: Op,
    ) -> impl Future<Output = Result<B>> + Send + use<T, B> {
        self.in_place(Collective::of(Kind::ExclusiveScan).op(op), buffer)
    }

    /// Fills every rank's buffer with a copy of the root's buffer. All the buffers must have the same
    /// length.
    #[track_caller]
    pub fn broadcast<T: Element, B: AsMut<[T]> + Send + 'static>(
        &self,
        buffer: B,
        root: usize,
    ) -> impl Future<Output = Result<B>> + Send + use<T, B> {
        self.in_place(Collective::of(Kind::Broadcast).root(root), buffer)
    }

    /// Joins the ranks' parts, which must have the same length, in rank order.
    #[track_caller]
    pub fn all_gather<T: Element, B: AsRef<[T]> + Send + 'static>(
        &self,
        part: B,
    ) -> impl Future<Output = Result<Vec<T>>> + Send + use<T, B> {
        self.submit(self.collecting(Collective::of(Kind::AllGather), part), output)
    }

    /// As [`all_gather`](Self::all_gather), into an `output` of exactly the right length. Hands
    /// back both buffers.
    #[track_caller]
    pub fn all_gather_into<T, B, O>(
        &self,
        part: B,
        output: O,
    ) -> impl Future<Output = Result<(B, O)>> + Send + use<T, B, O>
    where
        T: Element,
        B: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    {
        self.submit(self.filling(Collective::of(Kind::AllGather), part, output), both)
    }

    /// Joins the ranks' parts, of any lengths, in rank order.
    #[track_caller]
    pub fn all_gather_v<T: Element, B: AsRef<[T]> + Send + 'static>(
        &self,
        part: B,
    ) -> impl Future<Output = Result<Ragged<T>>> + Send + use<T, B> {
        self.submit(self.collecting(Collective::of(Kind::AllGatherV), part), ragged)
    }

    /// As [`all_gather_v`](Self::all_gather_v), into the start of an `output` that is long enough.
    /// Hands back both buffers, and the length of each rank's part.
    #[track_caller]
    pub fn all_gather_v_into<T, B, O>(
        &self,
        part: B,
        output: O,
    ) -> impl Future<Output = Result<(B, O, Vec<usize>)>> + Send + use<T, B, O>
    where
        T: Element,
        B: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    {
        let call = self.filling(Collective::of(Kind::AllGatherV), part, output);
        self.submit(call, |buffers, backend| {
            let counts = buffers.counts::<T>();
            both(buffers, backend).map(|(part, output)| (part, output, counts))
        })
    }

    /// Joins the ranks' parts, which must have the same length, at `root`. The others get `None`.
    #[track_caller]
    pub fn gather<T: Element, B: AsRef<[T]> + Send + 'static>(
        &self,
        part: B,
        root: usize,
    ) -> impl Future<Output = Result<Option<Vec<T>>>> + Send + use<T, B> {
        let call = self.collecting(Collective::of(Kind::Gather).root(root), part);
        self.submit(call, move |buffers, backend| {
            Ok((backend.place().rank == root).then(|| calls::into_vec(buffers)))
        })
    }

    /// As [`gather`](Self::gather), into an `output` of exactly the right length. Only the root's
    /// `output` is used, so the other ranks may pass an empty buffer. Hands back both buffers.
    #[track_caller]
    pub fn gather_into<T, B, O>(
        &self,
        part: B,
        output: O,
        root: usize,
    ) -> impl Future<Output = Result<(B, O)>> + Send + use<T, B, O>
    where
        T: Element,
        B: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    {
        self.submit(self.filling(Collective::of(Kind::Gather).root(root), part, output), both)
    }

    /// Joins the ranks' parts, of any lengths, at `root`. The others get `None`.
    #[track_caller]
    pub fn gather_v<T: Element, B: AsRef<[T]> + Send + 'static>(
        &self,
        part: B,
        root: usize,
    ) -> impl Future<Output = Result<Option<Ragged<T>>>> + Send + use<T, B> {
        let call = self.collecting(Collective::of(Kind::GatherV).root(root), part);
        self.submit(call, move |buffers, backend| {
            (backend.place().rank == root).then(|| ragged(buffers, backend)).transpose()
        })
    }

    /// Gives each rank its part of the root's buffer, cut as by
    /// [`reduce_scatter`](Self::reduce_scatter). What the others pass is ignored.
    #[track_caller]
    pub fn scatter<T: Element, B: AsRef<[T]> + Send + 'static>(
        &self,
        buffer: Option<B>,
        root: usize,
    ) -> impl Future<Output = Result<Vec<T>>> + Send + use<T, B> {
        let scatter = Collective::of(Kind::Scatter).root(root);
        self.submit(self.calls::<T>().scatter::<T>(&scatter, buffer.map(Buffer::read_only)), output)
    }

    /// As [`scatter`](Self::scatter), with `counts[r]` elements in the part for rank r. Only the
    /// root's counts are used.
    #[track_caller]
    pub fn scatter_v<T: Element, B: AsRef<[T]> + Send + 'static>(
        &self,
        buffer: Option<B>,
        counts: &[usize],
        root: usize,
    ) -> impl Future<Output = Result<Vec<T>>> + Send + use<T, B> {
        let scatter = Collective::of(Kind::ScatterV).counts(counts).root(root);
        self.submit(self.calls::<T>().scatter::<T>(&scatter, buffer.map(Buffer::read_only)), output)
    }

    /// Cuts each rank's buffer into `world_size` equal parts and sends part r to rank r. Returns
    /// the parts received, in rank order.
    #[track_caller]
    pub fn all_to_all<T: Element, B: AsRef<[T]> + Send + 'static>(
        &self,
        buffer: B,
    ) -> impl Future<Output = Result<Vec<T>>> + Send + use<T, B> {
        self.submit(self.collecting(Collective::of(Kind::AllToAll), buffer), output)
    }

    /// As [`all_to_all`](Self::all_to_all), into an `output` of the same length. Hands back both buffers.
    #[track_caller]
    pub fn all_to_all_into<T, B, O>(
        &self,
        buffer: B,
        output: O,
    ) -> impl Future<Output = Result<(B, O)>> + Send + use<T, B, O>
    where
        T: Element,
        B: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    {
        self.submit(self.filling(Collective::of(Kind::AllToAll), buffer, output), both)
    }

    /// As [`all_to_all`](Self::all_to_all), with `counts[r]` elements in the part for rank r.
    #[track_caller]
    pub fn all_to_all_v<T: Element, B: AsRef<[T]> + Send + 'static>(
        &self,
        buffer: B,
        counts: &[usize],
    ) -> impl Future<Output = Result<Ragged<T>>> + Send + use<T, B> {
        self.submit(self.collecting(Collective::of(Kind::AllToAllV).counts(counts), buffer), ragged)
    }

    /// Finishes once every rank has called it.
    #[track_caller]
    pub fn barrier(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.submit(self.calls::<u8>().without_data(Kind::Barrier), |_, _| Ok(()))
    }

    /// Gives every rank the root's value. What the others pass is ignored.
    ///
    /// Any serde value will do, up to 2 GiB once encoded. Ranks must use types of the same name.
    #[track_caller]
    pub fn broadcast_value<V: Serialize + DeserializeOwned + 'static>(
        &self,
        value: Option<V>,
        root: usize,
    ) -> impl Future<Output = Result<V>> + Send + use<V> {
        self.submit(self.calls::<u8>().broadcast_value(value, root), calls::into_value)
    }

    /// Gives every rank all the ranks' values, in rank order.
    #[track_caller]
    pub fn all_gather_value<V: Serialize + DeserializeOwned + 'static>(
        &self,
        value: V,
    ) -> impl Future<Output = Result<Vec<V>>> + Send + use<V> {
        self.submit(self.calls::<u8>().all_gather_value(value), calls::into_values)
    }

    /// Gives `root` all the ranks' values, in rank order. The others get `None`.
    #[track_caller]
    pub fn gather_value<V: Serialize + DeserializeOwned + 'static>(
        &self,
        value: V,
        root: usize,
    ) -> impl Future<Output = Result<Option<Vec<V>>>> + Send + use<V> {
        self.submit(self.calls::<u8>().gather_value(value, root), move |buffers, backend| {
            (backend.place().rank == root).then(|| calls::into_values(buffers, backend)).transpose()
        })
    }

    /// The root passes one value for each rank, and rank r gets value r. What other ranks pass is ignored.
    #[track_caller]
    pub fn scatter_value<V: Serialize + DeserializeOwned + 'static>(
        &self,
        values: Option<Vec<V>>,
        root: usize,
    ) -> impl Future<Output = Result<V>> + Send + use<V> {
        self.submit(self.calls::<u8>().scatter_value(values, root), calls::into_value)
    }

    /// Merges the ranks' values along a tree, and gives every rank the same result.
    ///
    /// `merge` gets the values of two adjacent ranges of ranks, the lower range first. So it should be
    /// associative, but need not commute. It must not call this communicator. If it panics, the group
    /// is aborted.
    #[track_caller]
    pub fn all_reduce_value<V, F>(
        &self,
        value: V,
        merge: F,
    ) -> impl Future<Output = Result<V>> + Send + use<V, F>
    where
        V: Serialize + DeserializeOwned + 'static,
        F: FnMut(V, V) -> V + Send + 'static,
    {
        self.submit(self.calls::<u8>().all_reduce_value(value, merge), calls::into_value)
    }

    /// Splits the group into one sub-group for each `color`, with its ranks ordered by `key` and
    /// then by their rank here.
    ///
    /// A sub-group's calls run independently of this group's calls, in no fixed order with them. A
    /// failure in either group fails both groups, but a rank may leave one group and stay in the other.
    #[track_caller]
    pub fn split(
        &self,
        color: usize,
        key: usize,
    ) -> impl Future<Output = Result<Self>> + Send + use<> {
        self.sub_group(Some((color, key)))
    }

    /// A sub-group with the same ranks as this group, for a task that calls on its own schedule.
    #[track_caller]
    pub fn duplicate(&self) -> impl Future<Output = Result<Self>> + Send + use<> {
        self.sub_group(None)
    }

    /// This rank's counts of calls, bytes and waiting time in this group, and its last calls. It can
    /// be read at any time, also after a failure.
    pub fn stats(&self) -> Stats {
        self.backend.stats()
    }

    /// Fails every rank's calls, in every sub-group too, with [`ErrorKind::Aborted`] and this text.
    /// It blocks until the coordinator has heard, 2 seconds at worst, so the process may then exit.
    /// In a tokio runtime it blocks for 0.1 s at worst, and the process's exit waits for the rest.
    pub fn abort(&self, reason: impl fmt::Display) {
        self.backend.fail(OwnFault::aborted(reason));
    }

    /// Leaves the group after the calls made so far, and waits until every rank has left. A send or
    /// receive that is still unmatched fails once its peer closes too. Closing a sub-group does not
    /// wait for ranks that are themselves waiting in another group, so any order will do.
    ///
    /// It returns the group's error, if any, even if none of this rank's calls had failed with that
    /// error. Closing the group that was joined also leaves its sub-groups and ends its threads. Later
    /// calls fail.
    pub fn close(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.backend.close()
    }

    #[track_caller]
    #[inline]
    pub(super) fn calls<T: Element>(&self) -> Calls {
        Calls::of::<T>(self.rank, self.world_size, self.site())
    }

    #[track_caller]
    #[inline]
    fn site(&self) -> Site {
        Site { location: Location::caller(), foreign: self.line }
    }

    #[track_caller]
    #[inline(always)]
    fn in_place<T: Element, B: AsMut<[T]> + Send + 'static>(
        &self,
        collective: Collective,
        data: B,
    ) -> impl Future<Output = Result<B>> + Send + use<T, B> {
        let call =
            self.calls::<T>().collective(&collective, Buffer::default(), Buffer::owned(data));
        self.submit(call, output)
    }

    /// A call that reads `input` and makes a new vector.
    #[track_caller]
    #[inline(always)]
    fn collecting<T: Element>(
        &self,
        collective: Collective,
        input: impl AsRef<[T]> + Send + 'static,
    ) -> Call {
        self.calls::<T>().collective(&collective, Buffer::read_only(input), new_vec::<T>())
    }

    /// A call that reads `input` and fills the caller's `output`.
    #[track_caller]
    #[inline(always)]
    fn filling<T: Element>(
        &self,
        collective: Collective,
        input: impl AsRef<[T]> + Send + 'static,
        output: impl AsMut<[T]> + Send + 'static,
    ) -> Call {
        self.calls::<T>().collective(&collective, Buffer::read_only(input), Buffer::owned(output))
    }

    #[track_caller]
    fn sub_group(
        &self,
        choice: Option<(usize, usize)>,
    ) -> impl Future<Output = Result<Self>> + Send + use<> {
        let (parent, split) = (self.clone(), self.backend.split(choice, self.site()));
        async move {
            let backend = await_with(split, || parent.backend.awaiting(None)).await?;
            Ok(Self::new(backend, parent.is_distributed))
        }
    }

    /// Queues `call` now. The future keeps the rank in its group, and makes a result with `finish`.
    pub(super) fn submit<R, F>(
        &self,
        mut call: Call,
        finish: F,
    ) -> impl Future<Output = Result<R>> + Send + use<R, F>
    where
        F: FnOnce(Buffers, &dyn Backend) -> Result<R> + Send + 'static,
    {
        call.buffers.caller = enabled!(Level::DEBUG).then(|| Box::new(Span::current()));
        let (is_small, backend) = (call.is_small(), self.backend.clone());
        let ticket = backend.start(call);
        if !is_small {
            backend.hand_over(&ticket);
        }
        async move {
            polling::until_finished(&*backend, &ticket, is_small).await;
            finish(*ticket.take()?, &*backend)
        }
    }
}

pub(super) fn output<B: 'static>(buffers: Buffers, _: &dyn Backend) -> Result<B> {
    Ok(buffers.output.into_inner())
}

fn both<B: 'static, O: 'static>(buffers: Buffers, _: &dyn Backend) -> Result<(B, O)> {
    Ok((buffers.input.into_inner(), buffers.output.into_inner()))
}

fn ragged<T: Element>(buffers: Buffers, _: &dyn Backend) -> Result<Ragged<T>> {
    Ok(calls::into_ragged(buffers))
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, world_size, .. } = self;
        write!(f, "Communicator {{ rank: {rank}, world_size: {world_size}, .. }}")
    }
}
