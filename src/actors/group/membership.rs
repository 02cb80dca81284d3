//! Takes a member from each group to the next: by admission, by recovery, or by joining again.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::channel::mpsc::UnboundedReceiver;
use futures::future::LocalBoxFuture;
use futures::{FutureExt, StreamExt};
use tracing::{info, warn};

use super::meters::{self, Traffic};
use crate::call::Occasion;
use crate::communicator::Communicator;
use crate::communicator::rank::JoinParams;
use crate::config::Stay;
use crate::error::{Error, Result};
use crate::net::Environment;
use crate::net::recorder::Recording;
use crate::protocol::control::Welcome;
use crate::protocol::event::Event;

/// The pause between attempts to join again.
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// How long an attempt at the last coordinator lasts. A running fleet admits a member at once.
const SHORT_ATTEMPT: Duration = Duration::from_secs(2);
/// The longest attempt to join again, and the longest pause before the first attempt.
const LONGEST_WAIT: Duration = Duration::from_mins(1);

/// How far a member is from one group to the next.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Running,
    /// The sequencer has ended the group as planned, and the last collectives are finishing.
    Draining,
    /// The next group is forming as planned. Requests still use the links of the old group.
    Regrouping,
    /// The same after a failure.
    Recovering,
    Rejoining,
}

pub(super) enum News {
    Event(Event),
    Formed(Result<Communicator>),
}

pub(super) struct Membership {
    params: JoinParams,
    pub stay: Stay,
    pub stage: Stage,
    /// When the member last began or ceased to be [`Stage::Running`].
    pub since: Duration,
    /// The latest group. There is none while the member rejoins.
    pub comm: Option<Communicator>,
    events: Option<UnboundedReceiver<Event>>,
    next: Option<LocalBoxFuture<'static, Result<Communicator>>>,
    pub trouble: Option<Error>,
    pub recoveries: u64,
    traffic: Traffic,
    /// The address of the latest group's coordinator.
    last_address: String,
    /// The attempts so far to join again.
    attempts: u32,
    /// When the member was last dropped, and how often in a row that has happened within a short time.
    drops: (Duration, u32),
}

impl Membership {
    /// The member is in no group until it [enters](Self::enter) one.
    pub fn new(params: JoinParams, stay: Stay) -> Self {
        Self {
            last_address: params.address.clone(),
            params,
            stay,
            stage: Stage::Running,
            since: Duration::ZERO,
            comm: None,
            events: None,
            next: None,
            trouble: None,
            recoveries: 0,
            traffic: Traffic::default(),
            attempts: 0,
            drops: (Duration::ZERO, 0),
        }
    }

    pub fn env(&self) -> &Environment {
        &self.params.env
    }

    pub fn welcome(&self) -> Option<&Welcome> {
        self.comm.as_ref()?.backend.place().welcome.as_ref()
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<News> {
        if let Some(next) = &mut self.next {
            let outcome = ready!(next.poll_unpin(cx));
            self.next = None;
            return Poll::Ready(News::Formed(outcome));
        }
        match self.events.as_mut().map(|events| events.poll_next_unpin(cx)) {
            Some(Poll::Ready(Some(event))) => Poll::Ready(News::Event(event)),
            _ => Poll::Pending,
        }
    }

    pub fn enter(&mut self, comm: Communicator) {
        let now = self.env().clock.now();
        let cause = match self.stage {
            Stage::Running => None,
            Stage::Draining | Stage::Regrouping => Some("planned"),
            Stage::Recovering => Some("failure"),
            Stage::Rejoining => Some("rejoin"),
        };
        cause.inspect(|cause| meters::note_regrouping(cause, now - self.since));
        info!("member {} is rank {} of {}", self.stay.member, comm.rank(), comm.world_size());
        self.recoveries += u64::from(self.trouble.take().is_some());
        // A new subscription repeats whatever has happened to this group while we were not listening.
        self.events = Some(comm.backend.events(true));
        self.replace(Some(comm));
        (self.stage, self.since, self.attempts) = (Stage::Running, now, 0);
    }

    fn replace(&mut self, comm: Option<Communicator>) {
        self.report_traffic();
        if let Some(recorder) = &self.env().recorder {
            let [old, new] = [&self.comm, &comm].map(|it| it.as_ref().map(|it| it.backend.place()));
            recorder.change_group(old, new);
        }
        (self.comm, self.traffic) = (comm, Traffic::default());
    }

    pub fn report_traffic(&mut self) {
        self.comm.iter().for_each(|comm| self.traffic.report(comm.stats()));
    }

    pub fn advance(&mut self, stage: Stage) {
        if self.stage == Stage::Running {
            self.since = self.env().clock.now();
        }
        self.stage = stage;
    }

    /// Forms the next group, as planned or after a `failure`.
    pub fn regroup(&mut self, failure: Option<Error>) {
        let (stage, occasion, name) = match failure {
            Some(_) => (Stage::Recovering, Occasion::Recovery, "recover"),
            None => (Stage::Regrouping, Occasion::Admission, "regroup"),
        };
        self.advance(stage);
        self.trouble = failure;
        let recording = Recording::begin(&self.env().recorder, name);
        self.next = self.comm.clone().map(|it| recording.of(it.regroup(occasion)).boxed_local());
    }

    /// Gives up the old group if that has not been done, and makes one more attempt to join as a newcomer.
    pub fn rejoin(&mut self, error: Error) {
        let (now, mut pause) = (self.env().clock.now(), RETRY_PAUSE);
        if let Some(comm) = &self.comm {
            warn!("member {} has lost its fleet, and will join again: {error}", self.stay.member);
            self.stay.earlier_size = Some(comm.world_size());
            self.last_address = comm.backend.place().coordinator_address().unwrap_or_default();
            // A member with a broken link fails each group that admits it, so it comes back ever more slowly.
            let repeats = if now < self.drops.0 + 2 * LONGEST_WAIT { self.drops.1 } else { 0 };
            (pause, self.drops) = (doubled(RETRY_PAUSE, 2 * repeats), (now, repeats + 1));
            self.replace(None);
        }
        self.advance(Stage::Rejoining);
        (self.trouble, self.events) = (Some(error), None);
        (self.stay.serial, self.attempts) = (self.stay.serial + 1, self.attempts + 1);

        // The fleet may be at either address. Only the first address is known to all members, so attempts
        // there grow longer, until members that must start the fleet afresh are all waiting together.
        let mut params = self.params.afresh();
        params.config.stay = Some(self.stay);
        params.config.join_timeout = doubled(SHORT_ATTEMPT, self.attempts / 2);
        if self.attempts % 2 == 1 && self.last_address != params.address {
            (params.address, params.config.join_timeout) =
                (self.last_address.clone(), SHORT_ATTEMPT);
        }
        let pause = self.env().clock.sleep(pause);
        self.next = Some(pause.then(|()| join(params)).boxed_local());
    }

    /// Leaves the group, and hands over any coordinator that this member runs.
    pub async fn leave(mut self) {
        self.next = None;
        self.replace(None);
        let JoinParams { hosted, config, env, .. } = &self.params;
        // After a failure our coordinator probably has no members, so we wait less for it.
        let limit = config.liveness_timeout / if self.trouble.is_some() { 10 } else { 1 };
        hosted.retire(limit, env).await;
    }
}

pub(super) async fn join(params: JoinParams) -> Result<Communicator> {
    let recording = Recording::begin(&params.env.recorder, "join");
    Ok(Communicator::new(recording.of(params.join()).await?, true))
}

fn doubled(time: Duration, times: u32) -> Duration {
    time.saturating_mul(1 << times.min(16)).min(LONGEST_WAIT)
}
