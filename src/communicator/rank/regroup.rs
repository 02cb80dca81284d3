//! A rank's way from one group to the next, for `recover` and `admit`.
//!
//! The next group is a new [`Session`], which shares no link, thread or counter with the old one.
//! The old one lives on until then, so that the coordinator can tell who is still to come.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;

use super::params::{JoinParams, LostLink};
use super::session::Session;
use crate::actors::rank::Command;
use crate::call::{Occasion, OwnFault, Replacement, ReportGone};
use crate::engine::Input;
use crate::engine::data_plane::DataPlane;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::control::{Contact, Origin, Past, Welcome};
use crate::runtime::Backoff;

/// How many other ranks the two ends of a lost link try, to show which of them is cut off.
const WITNESSES: usize = 4;
const LONGEST_SURVEY_PAUSE: Duration = Duration::from_millis(500);

fn identity(contact: &Contact) -> (u64, u32) {
    (contact.host_id, contact.process)
}

/// A session's parameters, which go back unless the rank has moved on.
struct Borrowed<'a> {
    session: &'a Session,
    params: Option<JoinParams>,
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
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

    let (mut lost_peer, mut unreachable) = (None, Vec::new());
    params.awaits_restart = !matches!(occasion, Occasion::HostedRecovery(_));
    let (admits, mut watch) = (matches!(occasion, Occasion::Admission), None);
    if !admits {
        let verdict = await_verdict(&world, &session).await;
        lost_peer = other_end(&verdict, &world);
        world.cancel(verdict.clone());
        let lost = if verdict.kind() == ErrorKind::RankLost { verdict.ranks() } else { &[] };
        let has_lost_host = session.welcome.host.is_some_and(|host| lost.contains(&host));
        match occasion {
            Occasion::HostedRecovery(None) if has_lost_host => {
                return Err(Error::new(ErrorKind::CoordinatorLost, verdict.to_string()));
            }
            Occasion::HostedRecovery(Some(Replacement { address, report_gone })) => {
                params.address = address;
                watch = report_gone.map(|report| (report, lost.to_vec()));
            }
            _ => {}
        }
    }
    if let Some(peer) = lost_peer {
        unreachable = unreachable_ranks(peer, &world, &session, &params).await;
    }
    let past = Past {
        job: session.welcome.job,
        lineage: session.welcome.lineage,
        size: world.members.roster.len(),
        origin: Origin { rank: world.members.rank, finished: world.stats().calls },
        admits,
        unreachable,
    };
    let window = params.config.liveness_timeout + params.config.recovery_timeout;
    params.lost_link = lost_peer.map(|peer| LostLink {
        peer: identity(&world.members.roster[peer]),
        until: params.env.clock.now() + window,
    });

    let watch = async {
        match watch {
            Some((report, lost)) => keep_reporting(report, lost, &session).await,
            None => std::future::pending().await,
        }
    };
    let next = tokio::select! {
        biased;
        next = Session::start(params, Some(past)) => next?,
        never = watch => match never {},
    };
    borrowed.params = None;
    // Posted here, so that no call can slip into the old group after we return.
    world.post(Input::Leave { wait: false });
    session.send(Command::Depart { wait: false });
    Ok(next)
}

/// Fails the group, unless it has failed already, so that every rank comes to recover.
async fn await_verdict(world: &DataPlane, session: &Session) -> Error {
    let own = world.members.blame_self(OwnFault::aborted("it called recover"));
    let (aborter, verdict) = oneshot::channel();
    session.send(Command::Recover(own.clone(), aborter));
    verdict.await.unwrap_or(own)
}

/// The other end, if the verdict is on a link of ours.
fn other_end(verdict: &Error, world: &DataPlane) -> Option<usize> {
    let (rank, size) = (world.members.rank, world.members.roster.len());
    let other = verdict.ranks().iter().copied().find(|&end| end != rank && end < size);
    other.filter(|_| verdict.kind() == ErrorKind::LinkLost && verdict.ranks().contains(&rank))
}

async fn unreachable_ranks(
    peer: usize,
    world: &DataPlane,
    session: &Session,
    params: &JoinParams,
) -> Vec<usize> {
    let (rank, roster) = (world.members.rank, &world.members.roster);
    let spread = (0..roster.len()).step_by(roster.len().div_ceil(WITNESSES));
    let peers = spread.filter(|&witness| witness != rank && witness != peer).chain([peer]);
    let (reply, unreachable) = oneshot::channel();
    session.send(Command::Survey { peers: peers.collect(), pause: Duration::ZERO, reply });
    let mut unreachable = unreachable.await.unwrap_or_default();
    let is_repeat = |lost_link: LostLink| {
        lost_link.peer == identity(&roster[peer]) && params.env.clock.now() < lost_link.until
    };
    unreachable.extend(params.lost_link.is_some_and(is_repeat).then_some(peer));
    unreachable
}

/// Reports the ranks that are gone, as more may go while the others wait for them.
async fn keep_reporting(report: ReportGone, mut gone: Vec<usize>, session: &Session) -> Infallible {
    let Welcome { rank, roster, .. } = &session.welcome;
    let mut backoff = Backoff::default();
    loop {
        report(gone.clone());
        let others = (0..roster.len()).filter(|other| other != rank && !gone.contains(other));
        let (reply, unreachable) = oneshot::channel();
        let pause = backoff.next(LONGEST_SURVEY_PAUSE);
        session.send(Command::Survey { peers: others.collect(), pause, reply });
        match unreachable.await {
            Ok(unreachable) => gone.extend(unreachable),
            Err(_) => return std::future::pending().await,
        }
    }
}
