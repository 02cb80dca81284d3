//! Keeps a member's present group, and what it reports while [`Regrouping`] takes it to the next.

use std::task::{Context, Poll};
use std::time::Duration;

use futures::StreamExt;
use futures::channel::mpsc::UnboundedReceiver;
use tracing::{info, warn};

use super::meters::{self, Traffic};
use crate::call::Occasion;
use crate::communicator::Communicator;
use crate::communicator::rank::JoinParams;
use crate::communicator::regrouping::{Change, Regrouping};
use crate::error::Error;
use crate::member_id::MemberId;
use crate::net::Environment;
use crate::protocol::control::Welcome;
use crate::protocol::event::Event;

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
    Change(Change),
}

pub(super) struct Membership {
    params: JoinParams,
    pub id: MemberId,
    pub stage: Stage,
    /// When the member last began or ceased to be [`Stage::Running`].
    pub since: Duration,
    /// The latest group. There is none while the member rejoins.
    pub comm: Option<Communicator>,
    events: Option<UnboundedReceiver<Event>>,
    regrouping: Regrouping,
    pub trouble: Option<Error>,
    pub recoveries: u64,
    traffic: Traffic,
}

impl Membership {
    /// The member is in no group until it [enters](Self::enter) one.
    pub fn new(params: JoinParams, id: MemberId) -> Self {
        Self {
            regrouping: Regrouping::new(Some(params.clone())),
            params,
            id,
            stage: Stage::Running,
            since: Duration::ZERO,
            comm: None,
            events: None,
            trouble: None,
            recoveries: 0,
            traffic: Traffic::default(),
        }
    }

    pub fn env(&self) -> &Environment {
        &self.params.env
    }

    pub fn welcome(&self) -> Option<&Welcome> {
        self.comm.as_ref()?.backend.place().welcome.as_ref()
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<News> {
        if self.regrouping.is_under_way() {
            return self.regrouping.poll(cx).map(News::Change);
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
        info!("member {} is rank {} of {}", self.id, comm.rank(), comm.world_size());
        self.recoveries += u64::from(self.trouble.take().is_some());
        // A new subscription repeats whatever has happened to this group while we were not listening.
        self.events = Some(comm.backend.events(true));
        self.replace(Some(comm));
        (self.stage, self.since) = (Stage::Running, now);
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
        let (stage, occasion) = match failure {
            Some(_) => (Stage::Recovering, Occasion::Recovery),
            None => (Stage::Regrouping, Occasion::Admission),
        };
        self.advance(stage);
        self.trouble = failure;
        self.comm.iter().for_each(|comm| self.regrouping.begin(comm, occasion));
    }

    /// Gives up the old group if that has not been done.
    pub fn note_rejoining(&mut self, error: Error) {
        if self.comm.is_some() {
            warn!("member {} has lost its fleet, and will join again: {error}", self.id);
            self.replace(None);
        }
        self.advance(Stage::Rejoining);
        (self.trouble, self.events) = (Some(error), None);
    }

    /// Leaves the group, and hands over any coordinator that this member runs.
    pub async fn leave(mut self) {
        self.regrouping = Regrouping::default();
        self.replace(None);
        let JoinParams { hosted, config, env, .. } = &self.params;
        // After a failure our coordinator probably has no members, so we wait less for it.
        let limit = config.liveness_timeout / if self.trouble.is_some() { 10 } else { 1 };
        hosted.retire(limit, env).await;
    }
}
