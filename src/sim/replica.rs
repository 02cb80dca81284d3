//! One simulated process of a service.

use actix::{Actor, Addr, AsyncContext, Context};
use futures::FutureExt;

use crate::Result;
use crate::actors::Group;
use crate::communicator::rank::{JoinParams, Placement};

/// One process in a run of [`Sim::run_fleet`](super::Sim::run_fleet).
pub struct Replica {
    index: usize,
    params: JoinParams,
}

impl Replica {
    pub(super) fn new(index: usize, mut params: JoinParams) -> Self {
        params.placement = Placement::CallersThread;
        Self { index, params }
    }

    /// The number by which faults and outcomes name this process.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Stands for [`Group::join`]. The process may leave and join again, and then has a new id.
    pub async fn join(&self) -> Result<Addr<Group>> {
        let mut params = self.params.afresh();
        params.hosted = Default::default();
        Group::join_beside(params, ()).await
    }

    /// Stands for `actor.start()`. The actor freezes and crashes with this process. Its handlers cannot
    /// return a `ResponseFuture`, which actix runs outside the process, but can return a `ResponseActFuture`.
    pub fn start<A: Actor<Context = Context<A>>>(&self, actor: A) -> Addr<A> {
        let context = Context::new();
        let address = context.address();
        self.params.env.spawner.spawn(context.into_future(actor).boxed_local());
        address
    }
}
