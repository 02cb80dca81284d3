//! Moves a rank from one group to the next, for `recover` and `admit`.
//!
//! The next group is a new [`Session`], which shares no link, thread or counter with the old session. The
//! old session lives on until the new group has formed, so that the coordinator can tell which ranks are
//! still to come.

use std::sync::Arc;

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::BoxFuture;
use tracing::warn;

use super::params::{JoinParams, LostLink};
use super::session::Session;
use crate::actors::rank::{RankCommand, Survey};
use crate::call::{Occasion, OwnFault};
use crate::engine::Input;
use crate::engine::data_plane::DataPlane;
use crate::error::{Error, ErrorKind, Result};
use crate::net::join::refused;
use crate::net::search::Earlier;
use crate::protocol::control::{Origin, Past, ToCoordinator, Welcome};

/// How many other ranks each end of a lost link dials, to show which end is cut off.
const WITNESSES: usize = 4;

/// The parameters that an attempt has taken from its session. Dropping this puts them back, unless the
/// rank has entered the next group. It also abandons the attempt, whose thread may run on for a moment.
struct Borrowed<'a> {
    session: &'a Session,
    params: Option<JoinParams>,
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        self.session.voter.lock().abandon();
        *self.session.params.lock() = self.params.take();
    }
}

pub(super) async fn regroup(
    world: Arc<DataPlane>,
    session: Arc<Session>,
    occasion: Occasion,
) -> Result<Arc<Session>> {
    let Some(mut params) = session.params.lock().take() else {
        let rank = world.members.rank;
        let text = format!("rank {rank} has closed this communicator, or is replacing it already");
        return Err(Error::blaming(ErrorKind::RankLeft, [rank], text));
    };
    let mut borrowed = Borrowed { session: &session, params: Some(params.clone()) };
    let attempt = session.voter.lock().begin().map_err(refused)?;
    let hosted = params.hosted.clone();
    session.send(RankCommand::StandBy);

    let (mut cause, mut unreachable) = (None, Vec::new());
    let last_lost_link = params.lost_link.take();
    if matches!(occasion, Occasion::Recovery) {
        let verdict = cause.insert(await_verdict(&world, &session).await);
        world.cancel(verdict.clone());
        if let Some(peer) = other_end(verdict, &session.welcome) {
            let (survey, now) = (survey(peer, &session).await, params.env.clock.now());
            let is_repeat = |it: LostLink| Some(it.peer) == survey.identity && now < it.until;
            let repeat = last_lost_link.is_some_and(is_repeat).then_some(peer);
            let until = now + params.config.liveness_timeout + params.config.recovery_timeout;
            params.lost_link = survey.identity.map(|peer| LostLink { peer, until });
            unreachable.extend(survey.unreachable.into_iter().chain(repeat));
        }
    }
    let Session { welcome, coordinator_ip, observers, .. } = &*session;
    let Welcome { job, lineage, size, rank, host, .. } = *welcome;
    let (origin, admits) = (Origin { rank, finished: world.stats().calls }, cause.is_none());
    let earlier = Earlier {
        past: Past {
            job,
            lineage,
            size,
            origin,
            admits,
            unreachable,
            host,
            voted_epoch: lineage.epoch,
        },
        welcome: welcome.clone(),
        coordinator_ip: *coordinator_ip,
        loss: observers.loss.clone(),
        relocation: observers.relocation.clone(),
        voter: session.voter.clone(),
        attempt,
        detach: Box::new(detacher(&session)),
    };
    let next = Session::start(params, Some(earlier)).await;
    hosted.settle(next.as_ref().ok().map(|next| &next.welcome));
    let next = next?;
    // Only rank 0 logs the recovery, so that it appears once.
    if let Some(cause) = cause.filter(|_| next.welcome.rank == 0) {
        warn!("recovered with {} of {size} ranks; the cause was: {cause}", next.welcome.size);
    }
    borrowed.params = None;
    session.threads.hand_on();
    session.observers.listing.lock().take();
    // Posted here, so that no call can slip into the old group after we return.
    world.post(Input::Leave { wait: false });
    session.send(RankCommand::Depart { wait: false });
    Ok(next)
}

/// Says that this rank detaches, on both connections by which its coordinator could learn of its end.
fn detacher(session: &Session) -> impl Fn() -> BoxFuture<'static, Result<()>> + Send + use<> {
    let (actor, monitor) = (session.threads.actor.clone(), session.monitor.clone());
    move || {
        let (done, is_said) = oneshot::channel();
        let _ = actor.unbounded_send(RankCommand::Tell(Box::new(ToCoordinator::Detach)));
        let _ = monitor.unbounded_send(done);
        is_said.map(|said| said.map_err(Error::unanswered)).boxed()
    }
}

/// Fails the group, unless it has failed already, so that every rank comes to recover.
async fn await_verdict(world: &DataPlane, session: &Session) -> Error {
    let own = world.members.blame_self(OwnFault::aborted("it called recover"));
    let (aborter, verdict) = oneshot::channel();
    session.send(RankCommand::Recover(own.clone(), aborter));
    verdict.await.unwrap_or(own)
}

/// The rank at the other end, if the verdict is that one of our links was lost.
fn other_end(verdict: &Error, &Welcome { rank, size, .. }: &Welcome) -> Option<usize> {
    let other = verdict.ranks().iter().copied().find(|&end| end != rank && end < size);
    other.filter(|_| verdict.kind() == ErrorKind::LinkLost && verdict.ranks().contains(&rank))
}

async fn survey(peer: usize, session: &Session) -> Survey {
    let Welcome { rank, size, .. } = session.welcome;
    let spread = (0..size).step_by(size.div_ceil(WITNESSES));
    let witnesses = spread.filter(|&witness| witness != rank && witness != peer).collect();
    let (reply, survey) = oneshot::channel();
    session.send(RankCommand::Survey { peer, witnesses, reply });
    survey.await.unwrap_or_default()
}
