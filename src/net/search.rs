//! Finds the coordinator at which a rank applies to join or to recover.
//!
//! A recovering rank prefers its group's coordinator, if that still answers. Otherwise it asks the
//! deputies in a fixed order to start a new coordinator. All ranks use the same order, so they end up at
//! the same coordinator.

use std::cell::{Cell, RefCell};
use std::future::pending;
use std::io::{self, ErrorKind::ConnectionRefused};
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;

use super::credentials::Credentials;
use super::environment::Environment;
use super::framing::{read_first_message, write_message};
use super::listening::resolve;
use super::redial::DialError;
use crate::config::Config;
use crate::error::Result;
use crate::protocol::control::{Past, Relocation, Welcome, deputies, takeover_delay};
use crate::protocol::handshake::{Answer, Hello, Purpose};
use crate::runtime::Backoff;
use crate::succession::{Attempt, Voter};
use crate::transport::Stream;

pub(super) const LONGEST_RETRY: Duration = Duration::from_millis(250);
/// The least time that an attempt to connect gets. Each new attempt looks the address up again.
const MIN_DIAL_TIMEOUT: Duration = Duration::from_secs(10);
/// How long we wait for one deputy before we also ask the next deputy, unless the first fails sooner.
const STAGGER: Duration = Duration::from_millis(250);
const FIRST_WARNING: Duration = Duration::from_secs(3);
const WARNING_PERIOD: Duration = Duration::from_secs(60);

/// The group that a rank comes from.
pub(crate) struct Earlier {
    pub past: Past,
    pub welcome: Welcome,
    pub coordinator_ip: Option<IpAddr>,
    pub loss: Arc<OnceLock<Loss>>,
    /// Set when the group's coordinator hands over, which it may do while we search.
    pub relocation: Arc<Mutex<Option<Relocation>>>,
    pub voter: Arc<Mutex<Voter>>,
    pub attempt: Attempt,
    /// Tells the earlier group's coordinator that this rank detaches.
    pub detach: Box<dyn Fn() -> BoxFuture<'static, Result<()>> + Send>,
}

impl Earlier {
    /// The rank in whose process the group's coordinator runs, if it is part of a rank.
    pub fn host(&self) -> Option<usize> {
        self.relocation.lock().as_ref().map(|it| it.host.0).or(self.welcome.host)
    }
}

/// The end of a rank's connection to its coordinator.
pub(crate) struct Loss {
    pub at: Duration,
    /// The connection broke, but was not closed in an orderly way, so an outage may be the cause.
    pub was_reset: bool,
}

/// A connection to a coordinator, after the handshake.
pub(super) struct Connection {
    /// The deputy that started this coordinator, or `None` for the coordinator at the address that we know.
    pub deputy: Option<usize>,
    pub address: String,
    pub stream: Box<dyn Stream>,
}

pub(super) struct Search<'a> {
    pub address: &'a str,
    pub earlier: Option<Earlier>,
    pub config: &'a Config,
    pub env: &'a Environment,
    pub credentials: Credentials,
    /// Why the last attempt to reach a coordinator failed.
    pub last_error: RefCell<Option<io::Error>>,
    /// Whether the last attempt found nothing listening at the known address.
    pub was_refused: Cell<bool>,
}

impl Search<'_> {
    fn known_address(&self) -> String {
        let relocation = self.earlier.as_ref().and_then(|it| it.relocation.lock().clone());
        relocation.map_or_else(|| self.address.to_owned(), |it| it.address)
    }

    /// Advice for a rank that finds no coordinator, and may have expected to run the coordinator itself.
    pub fn hint(&self) -> &'static str {
        let Config { rank, host_coordinator, stay, .. } = *self.config;
        if self.earlier.is_none() && !host_coordinator && (rank == Some(0) || stay.is_some()) {
            " (this rank starts no coordinator unless ALLHANDS_HOST_COORDINATOR is set)"
        } else {
            ""
        }
    }

    /// Keeps trying the known address, and the deputies below `below`, until one answers.
    pub async fn connect(&self, below: usize) -> Result<Connection> {
        tokio::select! {
            biased;
            outcome = self.redial() => outcome,
            connection = self.ask_deputies(below) => Ok(connection),
        }
    }

    /// Does what [`connect`](Self::connect) does, with every deputy. Meanwhile it warns the user now
    /// and then that it is still trying.
    pub async fn find(&self) -> Result<Connection> {
        let complain = async {
            for pause in [FIRST_WARNING].into_iter().chain(std::iter::repeat(WARNING_PERIOD)) {
                self.env.clock.sleep(pause).await;
                let why = self
                    .last_error
                    .borrow()
                    .as_ref()
                    .map_or("no answer".to_owned(), io::Error::to_string);
                tracing::warn!(
                    "cannot reach the coordinator at {} yet: {why}{}; still trying",
                    self.known_address(),
                    self.hint()
                );
            }
            pending().await
        };
        tokio::select! {
            biased;
            outcome = self.connect(usize::MAX) => outcome,
            never = complain => never,
        }
    }

    pub async fn dial(&self, address: &str) -> io::Result<Box<dyn Stream>> {
        let limit = MIN_DIAL_TIMEOUT.max(self.config.liveness_timeout);
        let dial = self.credentials.dial(&*self.env.network, address, self.env);
        self.env.timeout(limit, dial).await.ok_or(io::ErrorKind::TimedOut)?
    }

    async fn redial(&self) -> Result<Connection> {
        let mut backoff = Backoff::default();
        loop {
            let address = self.known_address();
            match self.dial(&address).await.map_err(DialError::from) {
                Ok(stream) => return Ok(Connection { deputy: None, address, stream }),
                Err(DialError::Final(error)) => return Err(error),
                Err(DialError::Passing(error)) => {
                    tracing::debug!(%error, "no answer yet");
                    self.was_refused.set(error.kind() == ConnectionRefused);
                    self.last_error.replace(Some(error));
                }
            }
            self.env.clock.sleep(backoff.next(LONGEST_RETRY)).await;
        }
    }

    /// Whether it is time to turn to the deputies. This only chooses between speed and patience: if the
    /// coordinator is alive after all, the [`Voter`] still allows only one group.
    fn may_replace(&self, earlier @ Earlier { welcome, loss, .. }: &Earlier) -> bool {
        let (Some(loss), timeout) = (loss.get(), self.config.liveness_timeout) else {
            return false;
        };
        let shares_host = welcome.monitor.is_some();
        let patience = if loss.was_reset && !shares_host {
            timeout
        } else if earlier.host().is_some() && self.was_refused.get() {
            // The coordinator seems to have died with the rank that hosted it, and so will not be back
            // soon.
            Duration::ZERO
        } else {
            takeover_delay(timeout)
        };
        self.env.clock.now() >= loss.at + patience
    }

    async fn ask_deputies(&self, below: usize) -> Connection {
        let Some(earlier) = self.earlier.as_ref().filter(|it| !it.welcome.founding.is_sole) else {
            return pending().await;
        };
        let mut backoff = Backoff::default();
        while !self.may_replace(earlier) {
            self.env.clock.sleep(backoff.next(LONGEST_RETRY)).await;
        }
        let (size, host) = (earlier.welcome.size, earlier.host());
        let mut unasked = deputies(size).filter(|&it| it < below && Some(it) != host);
        let ask = async |deputy, pause| {
            self.env.clock.sleep(pause).await;
            self.ask(earlier, deputy).await.ok_or(deputy)
        };
        let mut asking = FuturesUnordered::new();
        loop {
            asking.extend(unasked.next().map(|deputy| ask(deputy, Duration::ZERO)));
            match self.env.timeout(STAGGER, asking.next()).await {
                Some(Some(Ok(connection))) => return connection,
                Some(Some(Err(deputy))) => asking.push(ask(deputy, LONGEST_RETRY)),
                Some(None) => return pending().await,
                None => {}
            }
        }
    }

    async fn ask(&self, earlier: &Earlier, deputy: usize) -> Option<Connection> {
        let Earlier { welcome: Welcome { job, rank, contacts, .. }, coordinator_ip, .. } = earlier;
        let listener = resolve(&contacts.get(&deputy)?.address, *coordinator_ip);
        let mut stream = self.dial(&listener).await.ok()?;
        let hello = Hello { job: *job, from: *rank, to: deputy, purpose: Purpose::TakeOver };
        write_message(&mut stream, &hello).await.ok()?;
        let answer = self.env.timeout(MIN_DIAL_TIMEOUT, read_first_message(&mut stream)).await;
        let Some(Ok(Answer::Coordinator(address))) = answer else { return None };
        let address = resolve(&address, *coordinator_ip);
        Some(Connection { deputy: Some(deputy), stream: self.dial(&address).await.ok()?, address })
    }
}
