//! The federated hub's actor, which answers each call once every party has made it.

mod job;
mod jobs;
mod party;
mod round;
mod succession;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, AsyncContext, Context, Handler, Message};
use bytes::Bytes;
use tokio::time::Instant;

use crate::call::OwnFault;
use crate::protocol::grpc::membership::Placement;
use crate::runtime::RunningTime;
use jobs::Jobs;
pub(crate) use jobs::{Joined, runs_without, stopped};
use party::answer;
pub(crate) use party::{Caller, Connection, Intent, Rules, STOCK_PING_DELAY, Timeouts, Waiter};
pub(crate) use round::{Outcome, Payload, RoundRequest};

/// What the gRPC services tell the actor. Every caller's rank is in range.
pub(crate) enum HubMessage {
    Join {
        caller: Caller,
        sequence: u64,
        timeouts: Timeouts,
        intent: Intent,
        waiter: Waiter<Joined>,
    },
    Place(Caller, Waiter<Arc<Placement>>),
    Newcomers(Waiter<usize>),
    Call(Caller, RoundRequest, Waiter<Outcome>),
    Close(Caller, Waiter<()>),
    Leave(Caller),
    Abort {
        caller: Caller,
        fault: OwnFault,
        sealed_reason: Bytes,
    },
    SealedReason(Caller, Waiter<Bytes>),
    /// A request was too large to read. The waiter always gets an error.
    Refuse {
        connection: Arc<Connection>,
        reason: String,
        waiter: Waiter<()>,
    },
    Stop,
}

impl Message for HubMessage {
    type Result = ();
}

/// Started by the hub's server, on the thread that serves the connections, and dropped with it.
/// After [`HubMessage::Stop`] it only refuses.
pub(crate) struct HubActor {
    jobs: Jobs,
    tick: Duration,
    start: Instant,
    time: RunningTime,
}

impl HubActor {
    pub fn new(rules: Rules) -> Self {
        let tick = (rules.liveness_timeout / 20).min(Duration::from_millis(100));
        let time = RunningTime::new(2 * tick, Duration::ZERO);
        Self { jobs: Jobs::new(rules), tick, start: Instant::now(), time }
    }

    fn on_tick(&mut self, context: &mut Context<Self>) {
        self.time.advance(self.start.elapsed());
        self.jobs.tick(self.time.total);
        // An interval would make up for missed ticks in a burst.
        context.run_later(self.tick, Self::on_tick);
    }
}

impl Actor for HubActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        self.on_tick(context);
    }
}

impl Handler<HubMessage> for HubActor {
    type Result = ();

    fn handle(&mut self, message: HubMessage, _: &mut Context<Self>) {
        match message {
            HubMessage::Join { caller, sequence, timeouts, intent, waiter } => {
                answer([waiter], self.jobs.join(caller, sequence, timeouts, intent));
            }
            HubMessage::Place(caller, waiter) => self.jobs.place(&caller, waiter),
            HubMessage::Newcomers(waiter) => answer([waiter], Ok(self.jobs.newcomers())),
            HubMessage::Call(caller, request, waiter) => self.jobs.call(caller, request, waiter),
            HubMessage::Close(caller, waiter) => self.jobs.close(&caller, waiter),
            HubMessage::Leave(caller) => self.jobs.leave(&caller),
            HubMessage::Abort { caller, fault, sealed_reason } => {
                self.jobs.abort(&caller, &fault, sealed_reason);
            }
            HubMessage::SealedReason(caller, waiter) => {
                answer([waiter], Ok(self.jobs.sealed_reason(&caller)));
            }
            HubMessage::Refuse { connection, reason, waiter } => {
                answer([waiter], Err(self.jobs.refuse(&connection, &reason)));
            }
            HubMessage::Stop => self.jobs.stop(),
        }
    }
}
