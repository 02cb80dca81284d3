//! How the uplink sees a rank into its groups and out of them.

use std::sync::Arc;
use std::time::Duration;

use actix::fut::wrap_future;
use actix::{ActorContext, ActorFutureExt, AsyncContext, Context};
use futures::channel::oneshot;
use futures::future::join_all;

use super::{ABANDON_TIMEOUT, DRAIN_TIMEOUT, Stage, Uplink};
use crate::actors::engine::Input;
use crate::actors::group::Group;
use crate::actors::switchboard::Order;
use crate::error::{Error, Result};
use crate::protocol::control::{GroupId, MessageBytes, Report, ToCoordinator, WORLD};
use crate::transport::Link;

impl Uplink {
    pub(super) fn closed(&mut self, group: GroupId, outcome: Result<()>) {
        if let Some(closer) = self.closers.remove(&group) {
            let _ = closer.send(outcome);
        }
    }

    pub(super) fn open(
        &mut self,
        group: Arc<Group>,
        closer: oneshot::Sender<Result<()>>,
        ctx: &mut Context<Self>,
    ) {
        let id = group.members.group;
        if id != WORLD {
            self.tell(ToCoordinator::Open {
                group: id,
                members: group.members.world_ranks.clone(),
            });
        }
        match self.bulletin.failure.get() {
            Some(error) => {
                group.post(Input::Cancel(error.clone()));
                let _ = closer.send(Err(error.clone()));
            }
            None => drop(self.closers.insert(id, closer)),
        }
        if self.stage != Stage::Member {
            Self::leave(group.clone(), ctx);
        }
        self.switchboard.do_send(Order::Open(group.clone()));
        self.groups.insert(id, group);
    }

    /// The engine is driven here, since the rank actor may share a thread with the `drop` that is
    /// waiting for it.
    fn leave(group: Arc<Group>, ctx: &mut Context<Self>) {
        group.post(Input::Leave { wait: false });
        ctx.spawn(wrap_future(async move { group.attend().await }));
    }

    pub(super) fn depart(&mut self, wait: bool, ctx: &mut Context<Self>) {
        let stage = if wait { Stage::Closing } else { Stage::Leaving };
        if self.stage >= stage {
            return;
        }
        self.stage = stage;
        for (&id, group) in &self.groups {
            if wait {
                group.request(Input::Leave { wait: id == WORLD });
            } else {
                Self::leave(group.clone(), ctx);
            }
        }
        if !wait {
            self.cancel_after(ABANDON_TIMEOUT, None, ctx);
        }
    }

    pub(super) fn left(
        &mut self,
        id: GroupId,
        message_bytes: MessageBytes,
        wait: bool,
        error: Option<Error>,
    ) {
        let Some(group) = self.groups.remove(&id) else { return };
        self.switchboard.do_send(Order::Forget(id));
        self.audit.forget(id);
        let wait = wait && error.is_none();
        if !wait {
            self.closed(id, error.map_or(Ok(()), Err));
        }
        let report = Report { message_bytes, ..group.report() };
        match id {
            WORLD if self.stage == Stage::Closing => self.held_leave = Some((report, wait)),
            _ => self.tell(ToCoordinator::Leave { report, wait }),
        }
    }

    pub(super) fn drain(&mut self, links: Vec<Box<dyn Link>>, ctx: &mut Context<Self>) {
        let env = self.env.clone();
        let limit =
            if self.bulletin.failure.get().is_some() { Duration::ZERO } else { DRAIN_TIMEOUT };
        let drained =
            async move { env.timeout(limit, join_all(links.into_iter().map(Link::close))).await };
        self.draining += 1;
        ctx.spawn(wrap_future(drained).map(|_, uplink: &mut Self, ctx| {
            uplink.draining -= 1;
            uplink.advance(ctx);
        }));
    }

    /// Takes the next step of departing, if its time has come. Every handler ends with this.
    pub(super) fn advance(&mut self, ctx: &mut Context<Self>) {
        if self.stage == Stage::Member || !self.groups.is_empty() {
            return;
        }
        if let Some((report, wait)) = self.held_leave.take() {
            self.tell(ToCoordinator::Leave { report, wait });
        }
        if self.stage == Stage::Leaving || self.stage == Stage::Closing && self.closers.is_empty() {
            self.stage = Stage::SaidGoodbye;
            self.tell(ToCoordinator::Goodbye);
        }
        if self.stage == Stage::SaidGoodbye && !self.is_connected && self.draining == 0 {
            ctx.stop();
        }
    }
}
