//! A rank's way into a group: dial the coordinator, apply, and wait for the others.

use std::cell::Cell;
use std::io::{self, ErrorKind::ConnectionRefused};
use std::net::IpAddr;
use std::pin::pin;
use std::time::Duration;

use humantime::format_duration;
use tokio::io::AsyncRead;
use tracing::warn;

use super::credentials::{Credentials, is_refusal};
use super::environment::Environment;
use super::framing::{read_message, write_message};
use super::listening::Listening;
use super::redial::{DialError, redial};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result, printable};
use crate::protocol::control::{Application, Past, Steering, ToCoordinator, ToRank, Welcome};
use crate::transport::{Listener, Stream, descriptor_shortage, explain};

const LONGEST_RETRY: Duration = Duration::from_millis(250);
/// The least that one attempt to connect gets. The next looks the address up again.
const MIN_DIAL_TIMEOUT: Duration = Duration::from_secs(10);
/// How long to wait, after giving up, to be told who is missing.
const GIVE_UP_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Admission {
    pub stream: Box<dyn Stream>,
    pub listeners: Vec<Box<dyn Listener>>,
    pub credentials: Credentials,
    pub welcome: Welcome,
}

impl From<io::Error> for DialError {
    fn from(error: io::Error) -> Self {
        if is_refusal(&error) || descriptor_shortage(&error).is_some() {
            Error::new(ErrorKind::Join, explain(&error)).into()
        } else {
            Self::Passing(error)
        }
    }
}

fn timed_out() -> io::Error {
    io::ErrorKind::TimedOut.into()
}

/// Keeps trying the coordinator at `address`: until the join timeout, or for a rank with a `past`
/// until the recovery timeout. Without `awaits_restart`, it gives up if nothing listens there.
pub(crate) async fn apply(
    address: &str,
    awaits_restart: bool,
    config: &Config,
    env: &Environment,
    past: Option<Past>,
) -> Result<Admission> {
    let (timeout, kind, aim) = match past {
        None => (config.join_timeout, ErrorKind::Join, "join the group"),
        Some(_) => (config.recovery_timeout, ErrorKind::CoordinatorLost, "form the next group"),
    };
    let (credentials, deadline) =
        (Credentials::load(config)?, Cell::new(env.clock.now() + timeout));
    let (has_applied, wildcard) = Default::default();
    let applicant =
        Applicant { address, config, env, credentials, past, deadline, has_applied, wildcard };
    let attempt = async || loop {
        match applicant.attempt().await {
            Err(DialError::Passing(error))
                if !awaits_restart && error.kind() == ConnectionRefused =>
            {
                return Err(Error::new(kind, "the coordinator has stopped").into());
            }
            Ok(None) => {}
            Ok(Some(admission)) => return Ok(admission),
            Err(error) => return Err(error),
        }
    };
    let error = match redial(&*env.clock, LONGEST_RETRY, || applicant.time_left(), attempt).await {
        Ok(admission) => return Ok(admission),
        Err(DialError::Final(error)) => error,
        Err(DialError::Passing(error)) => {
            let (timeout, hint) = (format_duration(timeout), "is ALLHANDS_COORDINATOR right?");
            Error::new(kind, format!("no coordinator answered within {timeout}: {error}; {hint}"))
        }
    };
    Err(error.context(format_args!("cannot {aim} at {address}")))
}

struct Applicant<'a> {
    address: &'a str,
    config: &'a Config,
    env: &'a Environment,
    credentials: Credentials,
    past: Option<Past>,
    deadline: Cell<Duration>,
    has_applied: Cell<bool>,
    /// Where the coordinator has told us to listen.
    wildcard: Cell<Option<IpAddr>>,
}

impl Applicant<'_> {
    fn time_left(&self) -> Duration {
        self.deadline.get().saturating_sub(self.env.clock.now())
    }

    /// `None` if we must apply again, listening elsewhere.
    async fn attempt(&self) -> Result<Option<Admission>, DialError> {
        let Self { config, env, .. } = *self;
        let limit = self.time_left().min(MIN_DIAL_TIMEOUT.max(config.liveness_timeout));
        let dial = self.credentials.dial(&*env.network, self.address, env);
        let mut stream = env.timeout(limit, dial).await.ok_or_else(timed_out)??;

        let listening =
            Listening::start(stream.route(), self.wildcard.get(), config, &self.credentials, env)
                .await?;
        let application = Box::new(self.application(&listening));
        write_message(&mut stream, &ToCoordinator::Join(application)).await?;
        if self.past.is_some() && !self.has_applied.replace(true) {
            // The coordinator now keeps the time, so ours must run out after its.
            self.deadline.set(env.clock.now() + config.recovery_timeout + config.liveness_timeout);
        }

        match self.await_answer(&mut stream).await? {
            ToRank::Welcome(welcome) if welcome.rank < welcome.roster.len() => {
                let (listeners, credentials) = (listening.listeners, self.credentials.clone());
                Ok(Some(Admission { stream, listeners, credentials, welcome }))
            }
            ToRank::ListenOn(wildcard) if listening.may_widen => {
                self.wildcard.set(Some(wildcard));
                Ok(None)
            }
            ToRank::Refused(cause) => Err(Error::from(cause).into()),
            _ => Err(Error::new(ErrorKind::Join, "the coordinator's answer makes no sense").into()),
        }
    }

    async fn await_answer(&self, stream: &mut Box<dyn Stream>) -> io::Result<ToRank> {
        let (reader, mut writer) = tokio::io::split(stream);
        let mut answer = pin!(read_answer(reader));
        if let Some(answer) = self.env.timeout(self.time_left(), &mut answer).await {
            return answer;
        }
        write_message(&mut writer, &ToCoordinator::GiveUp).await?;
        self.env.timeout(GIVE_UP_TIMEOUT, answer).await.ok_or_else(timed_out)?
    }

    fn application(&self, listening: &Listening) -> Application {
        let config = self.config;
        Application {
            rank: config.in_memory_rank.or(config.rank),
            world_size: config.in_memory_world_size.or(config.world_size),
            contact: listening.contact.clone(),
            steering: Steering::of(config),
            liveness_timeout: config.liveness_timeout,
            call_timeout: config.call_timeout,
            recovery_timeout: config.recovery_timeout,
            min_ranks: config.min_ranks,
            may_listen_widely: listening.may_widen,
            past: self.past.clone(),
        }
    }
}

async fn read_answer(mut stream: impl AsyncRead + Unpin) -> io::Result<ToRank> {
    loop {
        match read_message(&mut stream).await? {
            ToRank::Warning(text) => warn!("{}", printable(&text)),
            answer => return Ok(answer),
        }
    }
}
