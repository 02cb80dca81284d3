//! The blocking handle, for training loops and other code that is not async.

use std::fmt;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::calls::{self, Collective, into_ragged, into_vec, new_vec};
use super::{Ragged, membership};
use crate::call::{Backend, Buffers, Call, Loan, Stats, crossed};
use crate::compress::Compressor;
use crate::config::Config;
use crate::error::Result;
use crate::protocol::collective::Kind;
use crate::protocol::control::Origin;
use crate::reduce::{Element, Op};
use crate::runtime::block_on;

/// `all_reduce_many` packs its slices into one buffer if they are shorter than this on average, because
/// each separate slice costs a write.
const SMALL_SLICE_BYTES: usize = 4096;
/// The most bytes that `all_reduce_many` packs.
const MAX_PACKED_BYTES: usize = 1 << 20;

/// One rank's handle to its group, whose calls run on the calling thread and on borrowed slices.
/// It has the lowest latency of the handles.
///
/// Each method is described at the [async handle](crate::Communicator), and so are sharing, errors
/// and leaving. In particular, **threads that call on their own schedule each need a
/// [`duplicate`](Self::duplicate)**. It may be used inside an async runtime, whose thread it blocks.
///
/// ```
/// use allhands::{Config, Op, blocking};
///
/// let comm = blocking::Communicator::join(Config::from_env()?)?;
/// let mut gradients = [0.5f32; 1024];
/// comm.all_reduce(&mut gradients, Op::Sum)?;
/// assert_eq!(gradients[0], 0.5 * comm.world_size() as f32);
/// comm.close()?;
/// # Ok::<(), allhands::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Communicator(pub(crate) super::Communicator);

impl Communicator {
    /// Joins the group that `config` describes, once all its ranks have arrived.
    pub fn join(config: Config) -> Result<Self> {
        block_on(super::Communicator::join(config)).map(Self)
    }

    /// Makes a whole group within this process, and returns its ranks in order, one for each thread.
    pub fn in_memory(world_size: usize) -> Result<Vec<Self>> {
        Ok(block_on(super::Communicator::in_memory(world_size))?.into_iter().map(Self).collect())
    }

    /// This rank's number in the group, from 0.
    pub fn rank(&self) -> usize {
        self.0.rank()
    }

    /// This rank's index among the ranks on its host, in the group that was joined.
    pub fn local_rank(&self) -> usize {
        self.0.local_rank()
    }

    /// The number of ranks in the group.
    pub fn world_size(&self) -> usize {
        self.0.world_size()
    }

    /// Whether this rank joined a group, even a group of one, as opposed to being alone.
    pub fn is_distributed(&self) -> bool {
        self.0.is_distributed()
    }

    /// Runs async code with this rank's async handle, and waits for it.
    ///
    /// This is the way to use async helpers, and to have several calls in flight:
    ///
    /// ```
    /// # let comm = allhands::blocking::Communicator::join(Default::default())?;
    /// let (rank, n) = (comm.rank(), comm.world_size());
    /// let from_the_left = comm.block_on(async |comm| {
    ///     let sent = comm.send([rank], (rank + 1) % n, 0);
    ///     let received = comm.receive::<usize>((rank + n - 1) % n, 0);
    ///     sent.await?;
    ///     received.await
    /// })?;
    /// assert_eq!(from_the_left, [(rank + n - 1) % n]);
    /// # Ok::<(), allhands::Error>(())
    /// ```
    pub fn block_on<F: Future>(&self, work: impl FnOnce(super::Communicator) -> F) -> F::Output {
        block_on(work(self.0.clone()))
    }

    /// Combines the ranks' buffers element by element, in place.
    #[track_caller]
    pub fn all_reduce<T: Element>(&self, buffer: &mut [T], op: Op) -> Result<()> {
        self.in_place(Collective::of(Kind::AllReduce).op(op), buffer)
    }

    /// One [`all_reduce`](Self::all_reduce) of several slices, such as a model's layers, as if they
    /// were joined end to end.
    #[track_caller]
    pub fn all_reduce_many<T: Element>(&self, buffers: &mut [&mut [T]], op: Op) -> Result<()> {
        let bytes: usize = buffers.iter().map(|buffer| size_of_val(*buffer)).sum();
        let most = MAX_PACKED_BYTES.min(buffers.len() * SMALL_SLICE_BYTES);
        if crossed("SMALL_SLICE_BYTES", bytes > most) {
            let slices = buffers.iter_mut().map(|buffer| &mut **buffer);
            let loan = Loan::default().outputs(slices);
            return self.on_loan::<T>(Collective::of(Kind::AllReduce).op(op), loan).map(drop);
        }
        let mut packed = buffers.concat();
        self.all_reduce(&mut packed, op)?;
        buffers.iter_mut().fold(&packed[..], |rest, buffer| {
            buffer.copy_from_slice(&rest[..buffer.len()]);
            &rest[buffer.len()..]
        });
        Ok(())
    }

    /// Sums the ranks' buffers in place, and sends them between hosts in the compressor's lossy
    /// format.
    #[track_caller]
    pub fn all_reduce_compressed(
        &self,
        buffer: &mut [f32],
        compressor: &mut Compressor,
    ) -> Result<()> {
        compressor.prepare(buffer.len());
        let sum = Collective::of(Kind::AllReduce).op(Op::Sum).compression(compressor.compression);
        let loan = Loan::default().residual(&mut compressor.residual).output(buffer);
        self.on_loan::<f32>(sum, loan).map(drop)
    }

    /// Combines the ranks' buffers into the buffer of `root`. The other ranks' buffers stay unchanged.
    #[track_caller]
    pub fn reduce<T: Element>(&self, buffer: &mut [T], op: Op, root: usize) -> Result<()> {
        self.in_place(Collective::of(Kind::Reduce).op(op).root(root), buffer)
    }

    /// Combines the ranks' buffers, and returns this rank's part of the result.
    #[track_caller]
    pub fn reduce_scatter<T: Element>(&self, buffer: &[T], op: Op) -> Result<Vec<T>> {
        self.collect(Collective::of(Kind::ReduceScatter).op(op), buffer).map(into_vec)
    }

    /// As [`reduce_scatter`](Self::reduce_scatter), into an `output` of exactly the part's length.
    #[track_caller]
    pub fn reduce_scatter_into<T: Element>(
        &self,
        buffer: &[T],
        output: &mut [T],
        op: Op,
    ) -> Result<()> {
        self.filling(Collective::of(Kind::ReduceScatter).op(op), buffer, output)
    }

    /// Gives rank r the combination of the buffers of ranks 0 to r, in place.
    #[track_caller]
    pub fn scan<T: Element>(&self, buffer: &mut [T], op: Op) -> Result<()> {
        self.in_place(Collective::of(Kind::Scan).op(op), buffer)
    }

    /// As [`scan`](Self::scan), without this rank's own buffer. Rank 0 gets the operator's identity.
    #[track_caller]
    pub fn exclusive_scan<T: Element>(&self, buffer: &mut [T], op: Op) -> Result<()> {
        self.in_place(Collective::of(Kind::ExclusiveScan).op(op), buffer)
    }

    /// Fills every rank's buffer with a copy of the root's buffer.
    #[track_caller]
    pub fn broadcast<T: Element>(&self, buffer: &mut [T], root: usize) -> Result<()> {
        self.in_place(Collective::of(Kind::Broadcast).root(root), buffer)
    }

    /// Joins the ranks' parts, which must have the same length, in rank order.
    #[track_caller]
    pub fn all_gather<T: Element>(&self, part: &[T]) -> Result<Vec<T>> {
        self.collect(Collective::of(Kind::AllGather), part).map(into_vec)
    }

    /// As [`all_gather`](Self::all_gather), into an `output` of exactly the right length.
    #[track_caller]
    pub fn all_gather_into<T: Element>(&self, part: &[T], output: &mut [T]) -> Result<()> {
        self.filling(Collective::of(Kind::AllGather), part, output)
    }

    /// Joins the ranks' parts, of any lengths, in rank order.
    #[track_caller]
    pub fn all_gather_v<T: Element>(&self, part: &[T]) -> Result<Ragged<T>> {
        self.collect(Collective::of(Kind::AllGatherV), part).map(into_ragged)
    }

    /// As [`all_gather_v`](Self::all_gather_v), into the start of an `output` that is long enough.
    /// Returns the length of each rank's part.
    #[track_caller]
    pub fn all_gather_v_into<T: Element>(
        &self,
        part: &[T],
        output: &mut [T],
    ) -> Result<Vec<usize>> {
        let loan = Loan::default().input(part).output(output);
        Ok(self.on_loan::<T>(Collective::of(Kind::AllGatherV), loan)?.counts::<T>())
    }

    /// Joins the ranks' parts, which must have the same length, at `root`. The others get `None`.
    #[track_caller]
    pub fn gather<T: Element>(&self, part: &[T], root: usize) -> Result<Option<Vec<T>>> {
        let buffers = self.collect(Collective::of(Kind::Gather).root(root), part)?;
        Ok((self.rank() == root).then(|| into_vec(buffers)))
    }

    /// As [`gather`](Self::gather), into an `output` of exactly the right length. Only the root's
    /// `output` is used, so the other ranks may pass an empty slice.
    #[track_caller]
    pub fn gather_into<T: Element>(&self, part: &[T], output: &mut [T], root: usize) -> Result<()> {
        self.filling(Collective::of(Kind::Gather).root(root), part, output)
    }

    /// Joins the ranks' parts, of any lengths, at `root`. The others get `None`.
    #[track_caller]
    pub fn gather_v<T: Element>(&self, part: &[T], root: usize) -> Result<Option<Ragged<T>>> {
        let buffers = self.collect(Collective::of(Kind::GatherV).root(root), part)?;
        Ok((self.rank() == root).then(|| into_ragged(buffers)))
    }

    /// Returns this rank's part of the root's buffer. What the others pass is ignored.
    #[track_caller]
    pub fn scatter<T: Element>(&self, buffer: Option<&[T]>, root: usize) -> Result<Vec<T>> {
        self.take_part(Collective::of(Kind::Scatter).root(root), buffer)
    }

    /// As [`scatter`](Self::scatter), with the root's `counts[r]` elements in the part for rank r.
    #[track_caller]
    pub fn scatter_v<T: Element>(
        &self,
        buffer: Option<&[T]>,
        counts: &[usize],
        root: usize,
    ) -> Result<Vec<T>> {
        self.take_part(Collective::of(Kind::ScatterV).counts(counts).root(root), buffer)
    }

    /// Sends part r of `world_size` equal parts to rank r, and returns the parts received.
    #[track_caller]
    pub fn all_to_all<T: Element>(&self, buffer: &[T]) -> Result<Vec<T>> {
        self.collect(Collective::of(Kind::AllToAll), buffer).map(into_vec)
    }

    /// As [`all_to_all`](Self::all_to_all), into an `output` of the same length.
    #[track_caller]
    pub fn all_to_all_into<T: Element>(&self, buffer: &[T], output: &mut [T]) -> Result<()> {
        self.filling(Collective::of(Kind::AllToAll), buffer, output)
    }

    /// As [`all_to_all`](Self::all_to_all), with `counts[r]` elements in the part for rank r.
    #[track_caller]
    pub fn all_to_all_v<T: Element>(&self, buffer: &[T], counts: &[usize]) -> Result<Ragged<T>> {
        self.collect(Collective::of(Kind::AllToAllV).counts(counts), buffer).map(into_ragged)
    }

    /// Returns once every rank has called it.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.in_place::<u8>(Collective::of(Kind::Barrier), &mut [])
    }

    /// Gives every rank the root's value. What the others pass is ignored.
    #[track_caller]
    pub fn broadcast_value<V: Serialize + DeserializeOwned>(
        &self,
        value: Option<V>,
        root: usize,
    ) -> Result<V> {
        let buffers = self.run(self.0.calls::<u8>().broadcast_value(value, root))?;
        calls::into_value(buffers, self.backend())
    }

    /// Gives every rank all the ranks' values, in rank order.
    #[track_caller]
    pub fn all_gather_value<V: Serialize + DeserializeOwned>(&self, value: V) -> Result<Vec<V>> {
        let buffers = self.run(self.0.calls::<u8>().all_gather_value(value))?;
        calls::into_values(buffers, self.backend())
    }

    /// Gives `root` all the ranks' values, in rank order. The others get `None`.
    #[track_caller]
    pub fn gather_value<V: Serialize + DeserializeOwned>(
        &self,
        value: V,
        root: usize,
    ) -> Result<Option<Vec<V>>> {
        let buffers = self.run(self.0.calls::<u8>().gather_value(value, root))?;
        (self.rank() == root).then(|| calls::into_values(buffers, self.backend())).transpose()
    }

    /// The root passes one value for each rank, and rank r gets value r. What other ranks pass is ignored.
    #[track_caller]
    pub fn scatter_value<V: Serialize + DeserializeOwned>(
        &self,
        values: Option<Vec<V>>,
        root: usize,
    ) -> Result<V> {
        let buffers = self.run(self.0.calls::<u8>().scatter_value(values, root))?;
        calls::into_value(buffers, self.backend())
    }

    /// Merges the ranks' values along a tree. The value of the lower ranks is the first argument of
    /// `merge`.
    #[track_caller]
    pub fn all_reduce_value<V, F>(&self, value: V, merge: F) -> Result<V>
    where
        V: Serialize + DeserializeOwned,
        F: FnMut(V, V) -> V + Send + 'static,
    {
        let buffers = self.run(self.0.calls::<u8>().all_reduce_value(value, merge))?;
        calls::into_value(buffers, self.backend())
    }

    /// Splits the group into one sub-group for each `color`, with its ranks ordered by `key`.
    #[track_caller]
    pub fn split(&self, color: usize, key: usize) -> Result<Self> {
        block_on(self.0.split(color, key)).map(Self)
    }

    /// A sub-group with the same ranks as this group, for a thread that calls on its own schedule.
    #[track_caller]
    pub fn duplicate(&self) -> Result<Self> {
        block_on(self.0.duplicate()).map(Self)
    }

    /// This rank's counts of calls, bytes and waiting time in this group, and its last calls.
    pub fn stats(&self) -> Stats {
        self.0.stats()
    }

    /// After a failure, forms a new group with the other survivors, and returns its communicator.
    pub fn recover(&self) -> Result<Self> {
        block_on(self.0.recover()).map(Self)
    }

    /// How many ranks wait for admission. It is a collective, with the same answer on every rank.
    #[track_caller]
    pub fn newcomers(&self) -> Result<usize> {
        self.run(self.0.count_newcomers()).map(membership::into_count)
    }

    /// Forms a new group of these ranks and the newcomers, and returns its communicator.
    #[track_caller]
    pub fn admit(&self) -> Result<Self> {
        block_on(self.0.admit()).map(Self)
    }

    /// Where each rank was in the group that this group took over from. Newcomers have no entry.
    pub fn origins(&self) -> &[Origin] {
        self.0.origins()
    }

    /// Fails every rank's calls with this text.
    pub fn abort(&self, reason: impl fmt::Display) {
        self.0.abort(reason);
    }

    /// Leaves the group, waits until every rank has, and returns the group's error, if any.
    pub fn close(&self) -> Result<()> {
        block_on(self.0.close())
    }

    #[inline]
    pub(super) fn backend(&self) -> &dyn Backend {
        &*self.0.backend
    }

    /// Runs a call that borrows nothing.
    pub(super) fn run(&self, call: Call) -> Result<Buffers> {
        self.backend().run(call).map(|buffers| *buffers)
    }

    #[track_caller]
    #[inline(always)]
    fn on_loan<T: Element>(&self, collective: Collective, loan: Loan<'_>) -> Result<Box<Buffers>> {
        let calls = self.0.calls::<T>();
        loan.run(
            #[inline(always)]
            |input, output| self.backend().run(calls.collective(&collective, input, output)),
        )
    }

    #[track_caller]
    #[inline(always)]
    fn in_place<T: Element>(&self, collective: Collective, data: &mut [T]) -> Result<()> {
        self.filling(collective, &[], data)
    }

    /// Runs a call that reads `input` and fills the caller's `output`.
    #[track_caller]
    #[inline(always)]
    fn filling<T: Element>(
        &self,
        collective: Collective,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        match self.0.calls::<T>().repeat(self.backend(), &collective, input, output) {
            Some(outcome) => outcome,
            None => {
                self.on_loan::<T>(collective, Loan::default().input(input).output(output)).map(drop)
            }
        }
    }

    /// Runs a call that reads `input` and makes a new vector.
    #[track_caller]
    #[inline(always)]
    fn collect<T: Element>(&self, collective: Collective, input: &[T]) -> Result<Buffers> {
        let calls = self.0.calls::<T>();
        let run =
            |input, _| self.backend().run(calls.collective(&collective, input, new_vec::<T>()));
        Loan::default().input(input).run(run).map(|buffers| *buffers)
    }

    /// Runs a scatter, and returns this rank's part of the root's `data`.
    #[track_caller]
    fn take_part<T: Element>(&self, scatter: Collective, data: Option<&[T]>) -> Result<Vec<T>> {
        let (calls, loan) = (self.0.calls::<T>(), Loan::default().input(data.unwrap_or_default()));
        let run =
            |input, _| self.backend().run(calls.scatter::<T>(&scatter, data.and(Some(input))));
        loan.run(run).map(|buffers| into_vec(*buffers))
    }
}
