//! Joins a rank to a group: finds the coordinator, applies to it, and waits for the other ranks.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::future::pending;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use futures::StreamExt;
use humantime::format_duration;
use tracing::warn;

use super::credentials::Credentials;
use super::environment::Environment;
use super::framing::closed;
use super::listening::{Listening, resolve};
use super::outage::Redialer;
use super::redial::{DialError, redial};
use super::resumable::Conversation;
use super::search::{Connection, Earlier, LONGEST_RETRY, Search};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result, printable};
use crate::protocol::control::{
    Application, Past, Proposal, Steering, ToCoordinator, ToRank, Welcome, heartbeat_period,
    takeover_delay,
};
use crate::succession::{Refusal, Vote};
use crate::transport::Listener;

/// How long a rank that has given up waits for the coordinator to say which ranks are missing.
const GIVE_UP_TIMEOUT: Duration = Duration::from_secs(2);
pub(super) const MAX_REDIRECTS: usize = 4;

pub(crate) struct Admission {
    /// The coordinator's address.
    pub address: String,
    pub conversation: Conversation,
    pub listeners: Vec<Box<dyn Listener>>,
    pub credentials: Credentials,
    pub welcome: Welcome,
}

fn timed_out() -> io::Error {
    io::ErrorKind::TimedOut.into()
}

fn senseless() -> Error {
    Error::new(ErrorKind::Join, "the coordinator's answer makes no sense")
}

pub(crate) fn refused(refusal: Refusal) -> Error {
    Error::new(ErrorKind::Join, refusal.to_string())
}

/// Keeps applying to the coordinator at `address` until the join timeout. A rank of an `earlier` group
/// has the liveness timeout plus the recovery timeout instead, and may turn to that group's deputies.
pub(crate) async fn apply(
    address: &str,
    config: &Config,
    env: &Environment,
    earlier: Option<Earlier>,
) -> Result<Admission> {
    let (timeout, kind, aim) = match earlier {
        None => (config.join_timeout, ErrorKind::Join, "join the group"),
        Some(_) => (
            config.liveness_timeout + config.recovery_timeout,
            ErrorKind::CoordinatorLost,
            "form the next group",
        ),
    };
    let (credentials, (last_error, was_refused)) = (Credentials::load(config)?, Default::default());
    let search = Search { address, earlier, config, env, credentials, last_error, was_refused };
    let (applied_to, has_accepted) = Default::default();
    let deadline = Cell::new(env.clock.now() + timeout);
    let applicant = Applicant { search, deadline, applied_to, has_accepted };
    let attempt = async || applicant.attempt().await;
    let error = match redial(&*env.clock, LONGEST_RETRY, || applicant.time_left(), attempt).await {
        Ok(admission) => return Ok(admission),
        Err(DialError::Final(error)) => error,
        Err(DialError::Passing(error)) => {
            let (timeout, hint) = (format_duration(timeout), applicant.search.hint());
            let text = format!("no coordinator answered within {timeout}: {error}{hint}");
            Error::new(kind, format!("{text}; is ALLHANDS_COORDINATOR right?"))
        }
    };
    Err(error.context(format_args!("cannot {aim} at {address}")))
}

struct Applicant<'a> {
    search: Search<'a>,
    deadline: Cell<Duration>,
    /// The coordinators that we have applied to, each named by the deputy that started it. `None` is
    /// the coordinator at our address.
    applied_to: RefCell<BTreeSet<Option<usize>>>,
    /// Whether we have accepted a proposal on the present connection. If so, we stay with its
    /// coordinator.
    has_accepted: Cell<bool>,
}

impl Applicant<'_> {
    fn time_left(&self) -> Duration {
        self.deadline.get().saturating_sub(self.search.env.clock.now())
    }

    fn past(&self) -> Option<&Past> {
        self.search.earlier.as_ref().map(|earlier| &earlier.past)
    }

    /// The size of the group, as far as this rank knows it.
    fn size(&self) -> usize {
        self.past().map(|past| past.size).or(self.search.config.world_size).unwrap_or(1)
    }

    /// Applies to the first coordinator that answers. It changes to another coordinator if that
    /// coordinator comes earlier in the order of preference.
    async fn attempt(&self) -> Result<Admission, DialError> {
        let search = &self.search;
        let found = search.env.timeout(self.time_left(), search.find()).await;
        let mut connection =
            found.ok_or_else(|| search.last_error.take().unwrap_or(timed_out()))??;
        loop {
            let deputy = connection.deputy;
            let better = async {
                match deputy {
                    Some(deputy) => match search.connect(deputy).await {
                        Ok(better) if !self.has_accepted.get() => better,
                        _ => pending().await,
                    },
                    None => pending().await,
                }
            };
            tokio::select! {
                biased;
                outcome = self.apply_on(connection) => return outcome,
                better = better => connection = better,
            }
        }
    }

    async fn apply_on(&self, connection: Connection) -> Result<Admission, DialError> {
        let Connection { deputy, mut address, mut stream } = connection;
        let (Search { config, env, credentials, .. }, mut wildcard) =
            (&self.search, None::<IpAddr>);
        for _ in 0..=MAX_REDIRECTS {
            self.has_accepted.set(false);
            let route = stream.route();
            let listening = Listening::start(route, wildcard, config, credentials, env).await?;
            let redialer = Redialer::new(
                (*env).clone(),
                credentials.clone(),
                self.size(),
                config.liveness_timeout,
            );
            let mut conversation = Conversation::start(stream, address.clone(), redialer);
            conversation.send(ToCoordinator::Join(Box::new(self.application(&listening))));
            if self.past().is_some() && self.applied_to.borrow_mut().insert(deputy) {
                // From here on the coordinator times the recovery. Our deadline must outlast the
                // coordinator's timeout, and leave time to replace the coordinator if it is lost.
                let margin = config.liveness_timeout + takeover_delay(config.liveness_timeout);
                self.deadline.set(env.clock.now() + config.recovery_timeout + margin);
            }
            match self.await_answer(&mut conversation).await? {
                ToRank::Welcome(welcome) if welcome.is_sane() => {
                    if let Some(Earlier { voter, attempt, .. }) = &self.search.earlier {
                        voter.lock().enter(*attempt).map_err(refused)?;
                    }
                    let (listeners, credentials) = (listening.listeners, credentials.clone());
                    return Ok(Admission {
                        address,
                        conversation,
                        listeners,
                        credentials,
                        welcome: *welcome,
                    });
                }
                ToRank::ListenOn(ip) if listening.may_widen => wildcard = Some(ip),
                ToRank::Redirect(to) => address = resolve(&to, route.map(|it| it.peer.ip())),
                ToRank::Refused(cause) => return Err(Error::from(cause).into()),
                _ => break,
            }
            stream = self.search.dial(&address).await?;
        }
        Err(senseless().into())
    }

    /// Waits for the coordinator's answer. The rank exchanges heartbeats meanwhile, so that it notices an
    /// outage and dials again. Only a recovering rank gives up on a silent coordinator, since it can turn
    /// to the deputies.
    async fn await_answer(&self, conversation: &mut Conversation) -> Result<ToRank, DialError> {
        let Search { config, env, .. } = self.search;
        let period = heartbeat_period(self.size(), config.liveness_timeout);
        let mut silence = Duration::ZERO;
        while !self.time_left().is_zero() {
            let limit = period.min(self.time_left());
            let Some(message) = env.timeout(limit, conversation.incoming.next()).await else {
                if limit < period {
                    break;
                }
                silence += period;
                if silence > config.liveness_timeout && self.past().is_some() {
                    return Err(timed_out().into());
                }
                conversation.send(ToCoordinator::Waiting);
                continue;
            };
            silence = Duration::ZERO;
            match message.unwrap_or_else(|| Err(closed()))? {
                ToRank::Warning(text) => warn!("{}", printable(&text)),
                ToRank::Heartbeat { .. } => {}
                ToRank::Propose(proposal) => {
                    self.vote(&proposal).await?;
                    conversation.send(ToCoordinator::Accept(proposal.serial));
                }
                answer => return Ok(answer),
            }
        }
        conversation.send(ToCoordinator::GiveUp);
        let last_word = async {
            loop {
                match conversation.incoming.next().await.unwrap_or_else(|| Err(closed()))? {
                    ToRank::Warning(_) | ToRank::Heartbeat { .. } | ToRank::Propose(_) => {}
                    answer => return Ok(answer),
                }
            }
        };
        env.timeout(GIVE_UP_TIMEOUT, last_word).await.ok_or_else(timed_out)?
    }

    /// Returns `Ok` if this rank accepts the proposal.
    async fn vote(&self, proposal: &Proposal) -> Result<()> {
        let Earlier { voter, attempt, detach, .. } =
            self.search.earlier.as_ref().ok_or_else(senseless)?;
        let vote = || voter.lock().vote(*attempt, proposal).map_err(refused);
        while vote()? == Vote::DetachFirst {
            detach().await?;
            voter.lock().detach();
        }
        self.has_accepted.set(true);
        Ok(())
    }

    fn application(&self, listening: &Listening) -> Application {
        let Search { config, env, .. } = self.search;
        Application {
            world_size: config.in_memory_world_size.or(config.world_size),
            contact: listening.contact.clone(),
            cores: env.cores.clone().unwrap_or_default(),
            steering: Steering::of(config),
            liveness_timeout: config.liveness_timeout,
            call_timeout: config.call_timeout,
            recovery_timeout: config.recovery_timeout,
            min_ranks: config.min_ranks,
            may_listen_widely: listening.may_widen,
            past: self.search.earlier.as_ref().map(|earlier| Past {
                voted_epoch: earlier.voter.lock().epoch(),
                host: earlier.host(),
                ..earlier.past.clone()
            }),
        }
    }
}
