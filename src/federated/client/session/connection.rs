//! Keeps a session connected: dials the server, greets it, and dials again when the connection drops.

use std::error::Error as _;
use std::io;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};
use tonic::{Code, Status};

use super::{Outage, Server, Session};
use crate::actors::hub::runs_without;
use crate::error::{Error, ErrorKind, Result, printable};
use crate::federated::client::line::Line;
use crate::federated::client::placement;
use crate::net::redial::{DialError, redial};
use crate::protocol::grpc::membership::{JoinReply, JoinRequest, Standing};
use crate::protocol::grpc::status;
use crate::runtime::TokioClock;

const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// The longest that one attempt to connect may take.
const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
/// The hub tells us its liveness timeout, but it may not make us wait for ever.
const LONGEST_LIVENESS_TIMEOUT: Duration = Duration::from_hours(1);

impl Session {
    /// Dials once, unless connected.
    pub(super) async fn try_connect(&mut self) -> Result<Server, DialError> {
        if self.line.is_none() {
            // A hub that is started again can take over a job only before its first call.
            if let Some(error) = self.last_word.get().filter(|_| self.sequence > 0) {
                return Err(error.clone().into());
            }
            match timeout_at(self.outage.deadline.min(Instant::now() + DIAL_TIMEOUT), self.greet())
                .await
            {
                Ok(Err(DialError::Passing(why))) if why.to_string() != self.outage.why => {
                    tracing::info!("waiting for the server at {}: {why}", self.dialer.address);
                    self.outage.why = why.to_string();
                }
                Ok(Err(DialError::Passing(_))) | Err(_) => {}
                Ok(line) => self.line = Some(line?),
            }
        }
        let server = self.server.filter(|_| self.line.is_some());
        server.ok_or_else(|| DialError::Passing(io::Error::other(self.outage.why.clone())))
    }

    /// Dials until connected, or until the server has been away for too long.
    pub async fn connect(&mut self) -> Result<Server> {
        let now = Instant::now();
        let deadline = if self.is_parting { now } else { self.outage.deadline };
        let (clock, pause) = (TokioClock(now.into()), LONGEST_PAUSE.min(self.liveness_timeout / 8));
        let time_left = || deadline - Instant::now();
        let why = match redial(&clock, pause, time_left, async || self.try_connect().await).await {
            Ok(server) => return Ok(server),
            Err(DialError::Final(error)) => return Err(error),
            Err(DialError::Passing(why)) => why,
        };
        self.last_word.get().cloned().map_or(Ok(()), Err)?;
        let (kind, what) = match self.server.is_none() && self.predecessor.is_none() {
            true => (ErrorKind::Join, "did not come up"),
            false => (ErrorKind::CoordinatorLost, "did not return"),
        };
        let (address, limit) =
            (&self.dialer.address, humantime::format_duration(self.outage.limit));
        Err(Error::new(kind, format!("the server at {address} {what} within {limit}: {why}")))
    }

    async fn greet(&mut self) -> Result<Line, DialError> {
        let mut line = self.dialer.dial().await?;
        let request = JoinRequest {
            party: Some(self.party),
            world_size: placement::seat(&self.config).1 as u64,
            sequence_number: self.sequence,
            join_timeout_ms: self.config.join_timeout.as_millis() as u64,
            call_timeout_ms: self.config.call_timeout.as_millis() as u64,
            standing: self.standing.into(),
            predecessor: self.predecessor.clone(),
        };
        let status = match line.channel.clone().membership().join(request).await {
            Ok(reply) => {
                let JoinReply { liveness_timeout_ms, has_request, has_exchange, is_unplaced } =
                    reply.into_inner();
                if !has_exchange {
                    self.accept_server_without_exchange("an allhands hub of an earlier release")?;
                }
                // The hub has heard an earlier `Join`, whose answer was lost, and has not made us a founder.
                if is_unplaced && self.standing == Standing::Founder && self.server.is_none() {
                    return Err(runs_without(self.rank).into());
                }
                self.liveness_timeout =
                    Duration::from_millis(liveness_timeout_ms).min(LONGEST_LIVENESS_TIMEOUT);
                (self.server, self.is_unplaced) = (Some(Server::Hub), is_unplaced);
                self.server_certificate = line.certificate.clone();
                line.channel.held_call = has_request.then_some(self.sequence);
                line.start_heartbeat(self.liveness_timeout);
                self.last_word = line.last_word.clone();
                return Ok(line);
            }
            Err(status) => status,
        };
        if status.code() == Code::Unimplemented && self.server != Some(Server::Hub) {
            self.accept_server_without_exchange("XGBoost's server")?;
            self.server = Some(Server::Stock);
            Ok(line)
        } else if !is_dropped(&status) {
            Err(status::decode("Join", &status).into())
        } else if let Some(cause) = line.tls_failure.get() {
            Err(self.dialer.refusal(cause))
        } else if self.server.is_some() || status.source().is_none() {
            Err(DialError::Passing(io::Error::other(printable(status.message()))))
        } else if self.dialer.uses_tls() {
            // This is all that XGBoost's server says of a certificate that it does not trust.
            Err(self
                .dialer
                .refusal("it hung up after the handshake, probably over our certificate"))
        } else {
            Err(DialError::Passing(io::Error::other("it hung up at once; does it need TLS?")))
        }
    }

    /// Such a server can neither pass on sealed data nor change a job's members.
    fn accept_server_without_exchange(&self, what: &str) -> Result<()> {
        let (kind, problem) = if !self.config.federated_trust_server {
            let text = "needs this party's data in the clear. Set federated_trust_server if it may \
                        read all of that, or else use `allhands hub`";
            (ErrorKind::Config, text)
        } else if self.predecessor.is_some() {
            (ErrorKind::Unsupported, "supports neither recovery nor admission")
        } else {
            return Ok(());
        };
        Err(Error::new(
            kind,
            format!("the server at {} is {what}, which {problem}", self.dialer.address),
        ))
    }

    pub(super) fn hang_up(&mut self, why: String) {
        tracing::info!("lost the connection to {}: {why}", self.dialer.address);
        self.line = None;
        self.outage = Outage::new(self.liveness_timeout, why);
    }

    /// Stays connected between calls, which is how the hub knows that we are busy and not dead.
    /// This returns only if the connection is lost for good.
    pub async fn keep_alive(&mut self) -> Error {
        loop {
            if let Err(error) = self.connect().await {
                return error;
            }
            let why = self.line.as_mut().expect("just connected").broken().await;
            self.hang_up(why.to_owned());
        }
    }
}

/// Whether the request was lost on the way, rather than answered. tonic gives a status a source
/// only when it made it from a broken connection, and a proxy says `Unavailable`.
fn is_dropped(status: &Status) -> bool {
    !status::is_verdict(status) && (status.source().is_some() || status.code() == Code::Unavailable)
}
