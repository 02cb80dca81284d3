//! The rank actor, which runs a rank's async calls.
//!
//! It starts before the rank joins, on a thread of its own or on the caller's `LocalSet`, and is
//! stopped once the rank has left. If its `LocalSet` ends sooner, the uplink takes over its work.

use std::sync::Arc;

use actix::fut::wrap_future;
use actix::{Actor, ActorContext, AsyncContext, Context, Handler, Message};

use super::engine::Input;
use super::group::Group;
use super::park::block_on;

pub(super) struct RankActor;

/// The duty to drive a group's engine until its calls are done.
///
/// An actor that stops drops its mailbox and its futures without a word. So this passes itself on
/// when it is dropped undone, and no call is ever left waiting.
#[derive(Message)]
#[rtype(result = "()")]
pub(super) struct Attend {
    group: Option<Arc<Group>>,
    is_last_resort: bool,
}

impl Attend {
    pub fn new(group: Arc<Group>) -> Self {
        Self { group: Some(group), is_last_resort: false }
    }

    pub async fn run(mut self) {
        if let Some(group) = &self.group {
            group.attend().await;
        }
        self.group = None;
    }
}

impl Drop for Attend {
    fn drop(&mut self) {
        let Some(group) = self.group.take() else { return };
        if self.is_last_resort {
            // The rank has left, so there is nothing to do but refuse, which takes no time.
            group.post(Input::Cancel(group.members.own_departure()));
            block_on(group.attend());
        } else {
            group.staff.uplink.do_send(Self { group: Some(group.clone()), is_last_resort: true });
        }
    }
}

#[derive(Message)]
#[rtype(result = "()")]
pub(super) struct Stop;

impl Actor for RankActor {
    type Context = Context<Self>;
}

impl Handler<Attend> for RankActor {
    type Result = ();

    fn handle(&mut self, duty: Attend, ctx: &mut Context<Self>) {
        ctx.spawn(wrap_future(duty.run()));
    }
}

impl Handler<Stop> for RankActor {
    type Result = ();

    fn handle(&mut self, _: Stop, ctx: &mut Context<Self>) {
        ctx.stop();
    }
}
