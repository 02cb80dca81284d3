//! The calls that change who is in a group.

use futures::Stream;
use futures::future::OptionFuture;

use super::Communicator;
use super::calls::Collective;
use crate::call::{Buffer, Buffers, Call, Occasion, Place};
use crate::error::Result;
use crate::protocol::collective::Kind;
use crate::protocol::control::Origin;
use crate::protocol::event::Event;
use crate::reduce::Op;

impl Communicator {
    /// After a failure, forms a new group with the other survivors, and returns its communicator.
    /// Call it for errors that [are recoverable](crate::Error::is_recoverable).
    ///
    /// The survivors keep their order and are numbered from 0. [`origins`](Self::origins) gives their
    /// old numbers. **They may have finished different numbers of calls**, so bring their state into
    /// line before going on. This handle and its sub-groups stay failed.
    ///
    /// If the coordinator is lost, a survivor starts a new coordinator. That needs more than half of
    /// the ranks. If this call fails or is dropped, it may be made again, and never leads to a second
    /// group. A rank that drops the call just as the next group forms loses its place in that group.
    ///
    /// A rank that does not call `recover` within the [recovery
    /// timeout](crate::Config::recovery_timeout) is dropped from the group. So is the rank at one end
    /// of a link that stays lost. Newcomers are taken only to make up
    /// [`min_ranks`](crate::Config::min_ranks). If the group has not failed, this call fails it. Unlike
    /// a collective, the call does nothing until it is awaited.
    ///
    /// ```
    /// use allhands::{Communicator, Op};
    /// use futures::future::try_join_all;
    ///
    /// # futures::executor::block_on(async {
    /// let mut group = Communicator::in_memory(3).await?;
    /// group.remove(0).abort("disk full");
    /// try_join_all(group.into_iter().map(async |comm| {
    ///     assert!(comm.barrier().await.unwrap_err().is_recoverable());
    ///     let next = comm.recover().await?;
    ///     assert_eq!(next.origins()[next.rank()].rank, comm.rank());
    ///     assert_eq!(next.all_reduce([1], Op::Sum).await?, [2]);
    ///     next.close().await
    /// }))
    /// .await
    /// # }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// - [`Join`](crate::ErrorKind::Join) if this rank was dropped, is in a minority, or too few are
    ///   left. It may still [`join`](Self::join) as a newcomer.
    /// - [`CoordinatorLost`](crate::ErrorKind::CoordinatorLost) if no coordinator answers in time.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) in a sub-group, or with XGBoost's federated
    ///   server or workers.
    pub fn recover(&self) -> impl Future<Output = Result<Self>> + Send + use<> {
        self.clone().regroup(Occasion::Recovery)
    }

    /// How many ranks have dialled the running group and wait to be [admitted](Self::admit).
    ///
    /// It is a collective that costs as much as a barrier, and every rank gets the same answer.
    /// News of a newcomer takes up to a quarter of a second.
    #[track_caller]
    pub fn newcomers(&self) -> impl Future<Output = Result<usize>> + Send + use<> {
        self.submit(self.count_newcomers(), |buffers, _| Ok(into_count(buffers)))
    }

    /// Forms a new group of these ranks and all who wait for admission, and returns its
    /// communicator. Every member must call it and await it.
    ///
    /// The newcomers get the highest ranks, and their [`join`](Self::join) returns. This handle and
    /// its sub-groups are closed. A member that is lost meanwhile is missing from
    /// [`origins`](Self::origins); if the call fails, [`recover`](Self::recover).
    #[track_caller]
    pub fn admit(&self) -> impl Future<Output = Result<Self>> + Send + use<> {
        let call = self.calls::<u8>().without_data(Kind::Admit);
        // A sub-group can have no successor. It skips the collective, so `regroup` refuses before
        // anything is sent.
        let Place { welcome, federation, .. } = self.backend.place();
        let can_regroup = welcome.is_some() || federation.is_some();
        let agreement = can_regroup.then(|| self.submit(call, |_, _| Ok(())));
        let old = self.clone();
        async move {
            OptionFuture::from(agreement).await.transpose()?;
            old.regroup(Occasion::Admission).await
        }
    }

    /// Where each rank was in the group that this group took over from, indexed by its present rank.
    ///
    /// Ranks beyond the end of the list are newcomers. The list is empty in a group that started afresh,
    /// and in sub-groups.
    pub fn origins(&self) -> &[Origin] {
        let Place { welcome, federation, .. } = self.backend.place();
        let federated = federation.as_ref().map(|it| &it.origins[..]);
        welcome.as_ref().map(|it| it.origins.list()).or(federated).unwrap_or_default()
    }

    /// This party's own [`federated_min_rows`](crate::Config::federated_min_rows), or `None` if the
    /// group is not federated.
    pub(crate) fn federated_min_rows(&self) -> Option<usize> {
        self.backend.place().federation.as_ref().map(|it| it.min_rows)
    }

    /// What happens to the group that was joined, and to the groups that take over from it.
    ///
    /// The stream begins with the present group, and ends when this rank has left for good. It tells
    /// of a failure even while no call is being made. In a federated group it is empty.
    pub fn events(&self) -> impl Stream<Item = Event> + Send + Unpin + use<> {
        self.backend.events(true)
    }

    #[track_caller]
    pub(super) fn count_newcomers(&self) -> Call {
        let (largest, count) =
            (Collective::of(Kind::Newcomers).op(Op::Max), [self.backend.newcomers()]);
        self.calls::<usize>().collective(&largest, Buffer::default(), Buffer::owned(count))
    }

    pub(crate) async fn regroup(self, occasion: Occasion) -> Result<Self> {
        Ok(Self::new(self.backend.regroup(occasion).await?, self.is_distributed()))
    }
}

pub(super) fn into_count(buffers: Buffers) -> usize {
    buffers.output.into_inner::<[usize; 1]>()[0]
}
