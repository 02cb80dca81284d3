//! What the hub knows of one party: who it is, whether it lives, and what it waits for.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::{Notify, oneshot};

use super::round::{Outcome, RoundRequest};
use crate::error::Result;
use crate::protocol::grpc::membership::{Placement, Predecessor};

/// Between calls, the gRPC library in XGBoost's workers reads its socket only every 5 seconds, so
/// a worker that is computing answers pings that much later.
pub(crate) const STOCK_PING_DELAY: Duration = Duration::from_secs(6);

/// The channel for the answer to a request. It is closed once the request has been cancelled.
pub(crate) type Waiter<T> = oneshot::Sender<Result<T>>;

/// A connection to the hub. The task that serves the connection updates this struct, and the hub's
/// actor reads it on each tick.
#[derive(Debug, Default)]
pub(crate) struct Connection {
    /// The other end's address and the name in its certificate, for the log.
    pub peer: String,
    /// Rises with each connection that is accepted, so a newer connection has a higher number.
    pub number: u64,
    /// A count that grows with every sign of life.
    pub pulse: Arc<AtomicU64>,
    pub closed: AtomicBool,
    /// Tells the task to close the connection, because its party has moved to a new connection.
    /// Otherwise half a request or an unsent reply on a silent connection would go on taking up the
    /// hub's memory.
    pub abandoned: Notify,
}

/// Who sent a request.
#[derive(Clone)]
pub(crate) struct Caller {
    /// The rank in the party's settings. Its rank in its present group is [`Party::rank`].
    pub rank: usize,
    /// The token of an allhands party. A stock worker has none, and is known by its connection.
    pub token: Option<u64>,
    pub connection: Arc<Connection>,
}

impl Caller {
    pub(super) fn is(&self, other: &Self) -> bool {
        self.token == other.token
            && (self.token.is_some() || Arc::ptr_eq(&self.connection, &other.connection))
    }
}

/// The settings that the hub's logic goes by.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rules {
    pub world_size: usize,
    pub liveness_timeout: Duration,
    pub call_timeout: Duration,
    /// How long a stock worker makes no call before gRPC closes its connection.
    pub idle_timeout: Duration,
    pub max_message_bytes: usize,
}

/// How long a party lets others keep it waiting.
#[derive(Clone, Copy)]
pub(crate) struct Timeouts {
    /// How long it waits for ranks that have not arrived.
    pub join: Duration,
    /// How long it waits for ranks that have arrived to make a call.
    pub call: Duration,
}

/// What a party asks for when it joins.
#[derive(Clone)]
pub(crate) enum Intent {
    /// To start a job. Stock workers can ask for nothing else.
    Found,
    /// To enter the running job if there is one, and otherwise to start a job.
    Enter,
    /// To be in the group that takes over from its earlier group.
    Succeed(Predecessor),
    /// To keep the place that it has in such a group.
    Stay,
}

/// Whether the hub has decided which group a party belongs to.
pub(super) enum Standing {
    Placed(Arc<Placement>),
    Newcomer,
    Applicant(Application),
}

/// A survivor's request for a place in the next group.
pub(super) struct Application {
    pub predecessor: Predecessor,
    /// The party's rank in the earlier group.
    pub earlier_rank: usize,
    /// When the hub stops waiting for the other survivors.
    pub deadline: Duration,
    /// Whether the hub had given this party up. The fault may then have been the hub's own network,
    /// so the other parties that the hub has given up may be alive too.
    pub was_given_up: bool,
}

pub(super) enum State {
    /// The party waits to hear which group it belongs to.
    Placing(Waiter<Arc<Placement>>),
    Computing,
    /// The party has a request in the open round. Each repeat of the request adds a waiter.
    Calling(RoundRequest, Vec<Waiter<Outcome>>),
    Closing(Waiter<()>),
    Left,
}

pub(super) struct Party {
    pub caller: Caller,
    /// Its rank in its present group, by which errors name it.
    pub rank: usize,
    pub standing: Standing,
    pub state: State,
    pub timeouts: Timeouts,
    /// When it began to call or to close.
    pub waiting_since: Duration,
    /// The digest of its request in the last finished round.
    pub answered: Option<u64>,
    heard_at: Duration,
    pulse: u64,
    closed: bool,
    /// When it was last seen in a call.
    called_at: Duration,
    /// Whether the worker's connection ended at the time when gRPC closes an idle connection. That looks
    /// just like a death, but the worker dials again for its next call, so only the call timeout applies.
    is_idle: bool,
}

impl Party {
    pub fn new(caller: Caller, timeouts: Timeouts, now: Duration) -> Self {
        Self {
            rank: caller.rank,
            caller,
            standing: Standing::Placed(Arc::default()),
            state: State::Computing,
            timeouts,
            waiting_since: now,
            answered: None,
            heard_at: now,
            pulse: 0,
            closed: false,
            called_at: now,
            is_idle: false,
        }
    }

    /// Notes a request from this party, perhaps on a new connection.
    pub fn hear(&mut self, caller: Caller, now: Duration) {
        if !Arc::ptr_eq(&caller.connection, &self.caller.connection) {
            tracing::info!("rank {} came back from {}", caller.rank, caller.connection.peer);
            // Stock workers in one process share a connection, so others may still be using it.
            if caller.token.is_some() {
                self.caller.connection.abandoned.notify_one();
            }
        }
        (self.caller, self.heard_at, self.closed) = (caller, now, false);
        (self.called_at, self.is_idle) = (now, false);
    }

    /// Looks for signs of life. When a connection closes, the party gets a whole liveness timeout
    /// from that moment in which to come back.
    pub fn take_pulse(&mut self, rules: Rules, now: Duration) {
        let pulse = self.caller.connection.pulse.load(Ordering::Relaxed);
        let closed = !self.is_connected();
        let has_hung_up = closed && !self.closed && !self.is_lost(rules.liveness_timeout, now);
        if pulse != self.pulse || has_hung_up {
            self.heard_at = now;
        }
        if self.request().is_some() {
            self.called_at = now;
        }
        // The margin allows for the worker's clock, which may differ from ours.
        let was_quiet = now - self.called_at >= rules.idle_timeout.mul_f64(0.9);
        self.is_idle |= has_hung_up && was_quiet && self.caller.token.is_none();
        (self.pulse, self.closed) = (pulse, closed);
    }

    pub fn is_connected(&self) -> bool {
        !self.caller.connection.closed.load(Ordering::Relaxed)
    }

    pub fn is_lost(&self, liveness_timeout: Duration, now: Duration) -> bool {
        let answers_late = self.caller.token.is_none() && !self.closed && !self.is_awaiting();
        let grace = if answers_late { STOCK_PING_DELAY } else { Duration::ZERO };
        let is_watched = !self.is_idle && !matches!(self.state, State::Left);
        is_watched && now - self.heard_at > liveness_timeout + grace
    }

    /// Whether it has neither left nor been lost.
    pub fn is_present(&self, liveness_timeout: Duration, now: Duration) -> bool {
        !matches!(self.state, State::Left) && !self.is_lost(liveness_timeout, now)
    }

    pub fn is_placed(&self) -> bool {
        matches!(self.standing, Standing::Placed(_))
    }

    /// Whether its place is in a job that starts afresh.
    pub fn is_founder(&self) -> bool {
        matches!(&self.standing, Standing::Placed(placement) if placement.parties.is_empty())
    }

    pub fn application(&self) -> Option<&Application> {
        match &self.standing {
            Standing::Applicant(application) => Some(application),
            _ => None,
        }
    }

    /// Gives the party its group, and tells it if it is waiting to hear.
    pub fn place(&mut self, placement: Arc<Placement>) {
        if let State::Placing(waiter) = std::mem::replace(&mut self.state, State::Computing) {
            answer([waiter], Ok(placement.clone()));
        }
        self.standing = Standing::Placed(placement);
    }

    pub fn request(&self) -> Option<&RoundRequest> {
        match &self.state {
            State::Calling(request, _) => Some(request),
            _ => None,
        }
    }

    /// Whether it is in the open round and still listens for the reply.
    pub fn is_awaiting(&self) -> bool {
        matches!(&self.state, State::Calling(_, waiters) if waiters.iter().any(|w| !w.is_closed()))
    }

    /// Whether it will make no more calls.
    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Closing(_) | State::Left)
    }

    /// Whether the party is known to be at work, so that nobody else may have its rank. A stock worker
    /// never says when it has finished, so only an open call shows that it is at work.
    pub fn holds_its_rank(&self, liveness_timeout: Duration, now: Duration) -> bool {
        let at_work = self.is_awaiting() || (self.caller.token.is_some() && !self.is_done());
        // Pings come more often than this, so a longer silence means a broken connection.
        at_work && self.is_connected() && now - self.heard_at <= liveness_timeout / 2
    }

    /// Answers the party's open request with `result`. The party then counts as having left.
    pub fn dismiss(&mut self, result: Result<()>) {
        match (std::mem::replace(&mut self.state, State::Left), result) {
            (State::Calling(_, waiters), Err(error)) => answer(waiters, Err(error)),
            (State::Placing(waiter), Err(error)) => answer([waiter], Err(error)),
            (State::Closing(waiter), result) => answer([waiter], result),
            _ => {}
        }
    }
}

/// Sends `result` to each waiter. A waiter that has hung up is ignored, because its party will repeat the
/// request or be found lost.
pub(super) fn answer<T: Clone>(waiters: impl IntoIterator<Item = Waiter<T>>, result: Result<T>) {
    for waiter in waiters {
        let _ = waiter.send(result.clone());
    }
}
