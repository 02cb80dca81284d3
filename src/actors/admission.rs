//! A rank's way into a group: dial the coordinator, apply, and wait for the others.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tracing::{debug, warn};

use super::Environment;
use super::connection::{check_exposure, read_message, shake_hands, write_message};
use crate::config::{Config, Transport};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::control::{Application, Contact, Steering, ToCoordinator, ToRank};
use crate::protocol::handshake::Side;
use crate::transport::{Listener, Stream};

const FIRST_RETRY: Duration = Duration::from_millis(5);
const LONGEST_RETRY: Duration = Duration::from_millis(250);
/// How long to wait, after giving up, to be told who is missing.
const GIVE_UP_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Admission {
    pub stream: Box<dyn Stream>,
    pub listeners: Vec<Box<dyn Listener>>,
    pub rank: usize,
    pub job: u64,
    pub roster: Arc<[Contact]>,
}

enum Setback {
    /// The coordinator may not be up yet, or may be restarting.
    Passing(io::Error),
    Final(Error),
}

impl From<io::Error> for Setback {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::InvalidData | io::ErrorKind::PermissionDenied => refusal(error).into(),
            _ => Self::Passing(error),
        }
    }
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

fn refusal(why: impl ToString) -> Error {
    Error::new(ErrorKind::Join, why.to_string())
}

/// Keeps trying the coordinator at `address` until the join timeout.
pub(super) async fn apply(address: &str, config: &Config, env: &Environment) -> Result<Admission> {
    let deadline = env.clock.now() + config.join_timeout;
    let applicant = Applicant { address, config, env, deadline };
    let mut pause = FIRST_RETRY;
    let error = loop {
        let error = match applicant.attempt().await {
            Ok(admission) => return Ok(admission),
            Err(Setback::Final(error)) => break error,
            Err(Setback::Passing(error)) => error,
        };
        debug!(%error, address, "no coordinator yet");
        env.clock.sleep(pause.min(applicant.time_left())).await;
        if applicant.time_left().is_zero() {
            let timeout = humantime::format_duration(config.join_timeout);
            break refusal(format!("no coordinator answered within {timeout}: {error}"));
        }
        pause = LONGEST_RETRY.min(2 * pause);
    };
    Err(error.context(format_args!("cannot join the group at {address}")))
}

struct Applicant<'a> {
    address: &'a str,
    config: &'a Config,
    env: &'a Environment,
    deadline: Duration,
}

impl Applicant<'_> {
    fn time_left(&self) -> Duration {
        self.deadline.saturating_sub(self.env.clock.now())
    }

    async fn attempt(&self) -> Result<Admission, Setback> {
        let Self { config, env, .. } = self;
        let timed_out = || io::Error::from(io::ErrorKind::TimedOut);
        let connect = async {
            let mut stream = env.network.dial(self.address).await?;
            shake_hands(&mut stream, Side::Dialler, &config.token.clone().unwrap_or_default(), env)
                .await?;
            io::Result::Ok(stream)
        };
        let mut stream = env.timeout(self.time_left(), connect).await.ok_or_else(timed_out)??;

        let listener = self.listen(&stream.return_address()?).await?;
        let nearby = self.listen_nearby().await?;
        let contact = Contact {
            host: env.host.clone(),
            host_id: env.host_id,
            process: env.process,
            address: listener.address().to_owned(),
            nearby_address: nearby.as_ref().map(|listener| listener.address().to_owned()),
        };
        write_message(&mut stream, &ToCoordinator::Join(self.application(contact))).await?;

        let answer = {
            let (mut reader, mut writer) = tokio::io::split(&mut stream);
            let mut answer = pin!(read_message(&mut reader));
            match env.timeout(self.time_left(), &mut answer).await {
                Some(answer) => answer?,
                None => {
                    write_message(&mut writer, &ToCoordinator::GiveUp).await?;
                    env.timeout(GIVE_UP_TIMEOUT, answer).await.ok_or_else(timed_out)??
                }
            }
        };
        match answer {
            ToRank::Welcome { rank, job, roster } if rank < roster.len() => {
                let listeners = [listener].into_iter().chain(nearby).collect();
                Ok(Admission { stream, listeners, rank, job, roster })
            }
            ToRank::Refused(cause) => Err(Error::from(cause).into()),
            _ => Err(refusal("the coordinator's answer makes no sense").into()),
        }
    }

    fn application(&self, contact: Contact) -> Application {
        let Config { algorithm, reproducible, liveness_timeout, call_timeout, .. } = *self.config;
        Application {
            rank: self.config.in_memory_rank.or(self.config.rank),
            world_size: self.config.in_memory_world_size.or(self.config.world_size),
            contact,
            steering: Steering { algorithm, reproducible },
            liveness_timeout,
            call_timeout,
        }
    }

    async fn listen(&self, address: &str) -> Result<Box<dyn Listener>> {
        let listener = self.env.network.listen(address).await;
        let listener =
            listener.map_err(|error| refusal(format!("cannot listen on {address}: {error}")))?;
        check_exposure(&*listener, self.config)?;
        Ok(listener)
    }

    async fn listen_nearby(&self) -> Result<Option<Box<dyn Listener>>> {
        let outcome = match &self.env.nearby {
            Some(nearby) => nearby.listen("").await,
            None => Err(io::Error::other("it needs Linux")),
        };
        match (outcome, self.config.transport) {
            (Ok(listener), _) => return Ok(Some(listener)),
            (Err(error), Transport::Shm) => {
                return Err(refusal(format!("cannot use shared memory: {error}")));
            }
            (Err(error), Transport::Auto) => {
                warn!("using TCP, as shared memory is unavailable: {error}")
            }
            (Err(_), Transport::Tcp) => {}
        }
        Ok(None)
    }
}
