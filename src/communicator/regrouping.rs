//! Takes a rank from each group to the next: by admission, by recovery, or by joining again. The `Group`
//! actor and the training loop both go through here.
//!
//! They differ only in when they give up. A fleet runs for ever, so its members keep trying. A job ends, and
//! its launcher may wait for every process, so its ranks try to join again only while it is running.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{Either, LocalBoxFuture, select};

use super::Communicator;
use super::join::join_for_handle;
use super::rank::JoinParams;
use crate::call::Occasion;
use crate::error::{Error, Result};
use crate::net::recorder::{Recorder, Recording};
use crate::protocol::status::{RankState, Status};

/// The pause between attempts to join again.
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// How long an attempt at the last coordinator lasts. A running fleet admits a member at once.
const SHORT_ATTEMPT: Duration = Duration::from_secs(2);
/// The longest attempt to join again, and the longest pause before the first attempt.
const LONGEST_WAIT: Duration = Duration::from_mins(1);
/// How often in a row a job's rank comes back, if it keeps losing its place.
const MOST_RETURNS: u32 = 3;
/// How often a rank that waits to join its job again asks whether the job is still running.
const WATCH_PERIOD: Duration = Duration::from_secs(1);

type Attempt = LocalBoxFuture<'static, Result<Communicator>>;

pub(crate) enum Change {
    Formed(Communicator),
    /// The rank has lost its place, or an attempt to join again has failed, and it will try as a newcomer.
    /// The caller must let go of the old group.
    Rejoining(Error),
    /// The rank has given up. A member of a fleet never does.
    Failed(Error),
}

#[derive(Default)]
pub(crate) struct Regrouping {
    /// A rank without parameters cannot join again.
    params: Option<JoinParams>,
    /// The group that the rank comes from, until the rank has entered the next group or lost its place.
    old: Option<Communicator>,
    next: Option<Attempt>,
    /// The address of the coordinator of the group in which the rank last lost its place.
    last_address: String,
    /// The attempts to join again since then.
    attempts: u32,
    /// When that was, and how often in a row it has happened within a short time.
    losses: (Duration, u32),
}

impl Regrouping {
    pub fn new(params: Option<JoinParams>) -> Self {
        Self { params, ..Self::default() }
    }

    /// Starts to form the group that takes over from `comm`.
    pub fn begin(&mut self, comm: &Communicator, occasion: Occasion) {
        let name = if occasion == Occasion::Recovery { "recover" } else { "regroup" };
        let recording = Recording::begin(&self.params.as_ref().and_then(recorder), name);
        self.next = Some(recording.of(comm.clone().regroup(occasion)).boxed_local());
        self.old = Some(comm.clone());
    }

    pub fn is_under_way(&self) -> bool {
        self.next.is_some()
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Change> {
        let Some(next) = &mut self.next else { return Poll::Pending };
        let (outcome, old) = (ready!(next.poll_unpin(cx)), self.old.take());
        self.next = outcome.as_ref().err().and_then(|error| self.rejoin(old, error));
        Poll::Ready(match outcome {
            Ok(comm) => Change::Formed(comm),
            Err(error) if self.is_under_way() => Change::Rejoining(error),
            Err(error) => Change::Failed(error),
        })
    }

    /// The next attempt to join as a newcomer, if there should be one. Only the first has an `old` group.
    fn rejoin(&mut self, old: Option<Communicator>, error: &Error) -> Option<Attempt> {
        let kept = self.params.as_mut()?;
        let (now, mut pause) = (kept.env.clock.now(), RETRY_PAUSE);
        if let Some(old) = &old {
            self.last_address = old.backend.place().coordinator_address().unwrap_or_default();
            // A rank with a broken link fails each group that admits it, so it comes back ever more slowly.
            let repeats = if now < self.losses.0 + 2 * LONGEST_WAIT { self.losses.1 } else { 0 };
            (pause, self.losses) = (doubled(RETRY_PAUSE, 2 * repeats), (now, repeats + 1));
            self.attempts = 0;
        }
        self.attempts += 1;
        let attempt = if let Some(stay) = &mut kept.config.stay {
            stay.serial += 1;
            stay.earlier_size = old.map(|it| it.world_size()).or(stay.earlier_size);
            // The fleet may be at either address. Only the first address is known to all members, so attempts
            // there grow longer, until members that must start the fleet afresh are all waiting together.
            let mut params = kept.afresh();
            params.config.join_timeout = doubled(SHORT_ATTEMPT, self.attempts / 2);
            if self.attempts % 2 == 1 && self.last_address != params.address {
                (params.address, params.config.join_timeout) =
                    (self.last_address.clone(), SHORT_ATTEMPT);
            }
            join(params).boxed_local()
        } else {
            let root = root(&old.filter(|_| self.losses.1 <= MOST_RETURNS)?)?;
            let (joining, error) =
                (join_job(kept.afresh(), self.last_address.clone(), root), error.clone());
            joining.map(|comm| comm.ok_or(error)).boxed_local()
        };
        Some(kept.env.clock.sleep(pause).then(|()| attempt).boxed_local())
    }
}

pub(crate) async fn join(params: JoinParams) -> Result<Communicator> {
    let backend = match params.config.stay {
        Some(_) => Recording::begin(&recorder(&params), "join").of(params.join()).await,
        None => join_for_handle(params).await,
    };
    Ok(Communicator::new(backend?, true))
}

/// Joins the job whose groups descend from `lineage_root`, at its last address or else at its first. Gives
/// up as soon as no job is running there.
async fn join_job(mut params: JoinParams, last: String, lineage_root: u64) -> Option<Communicator> {
    let JoinParams { address: first, config, env, .. } = params.clone();
    let is_running = async |address: &str| {
        use RankState::{Computing, Failed, InCall, Recovering};
        let status = Status::fetch_in(env.clone(), address.to_owned(), config.clone()).await;
        let mut states = status.into_iter().flat_map(|it| it.ranks).map(|rank| rank.state);
        states.any(|state| matches!(state, Computing | InCall | Failed | Recovering))
    };
    if is_running(&last).await {
        params.address = last;
    } else if last == first || !is_running(&first).await {
        return None;
    }
    let address = params.address.clone();
    let ended = async {
        loop {
            env.clock.sleep(WATCH_PERIOD).await;
            if !is_running(&address).await {
                break;
            }
        }
    };
    let Either::Left((joined, _)) = select(pin!(join(params)), pin!(ended)).await else {
        return None;
    };
    // A job that has started afresh at the same address must not take our state for its own.
    joined.ok().filter(|comm| root(comm) == Some(lineage_root))
}

/// Only a fleet's members record their own regroupings. A handle's back end records those of a job.
fn recorder(params: &JoinParams) -> Option<Arc<dyn Recorder>> {
    params.config.stay.and(params.env.recorder.clone())
}

fn root(comm: &Communicator) -> Option<u64> {
    comm.backend.place().welcome.as_ref().map(|welcome| welcome.lineage.root)
}

fn doubled(time: Duration, times: u32) -> Duration {
    time.saturating_mul(1 << times.min(16)).min(LONGEST_WAIT)
}
