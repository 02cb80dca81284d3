//! A party's session with the server. It numbers the party's requests, and dials again when a connection
//! drops.

use std::error::Error as _;
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tokio::time::{Instant, timeout, timeout_at};
use tonic::{Code, Response, Status};

use super::line::{Channel, Dialer, Line};
use crate::call::{Meter, OwnFault};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result, printable};
use crate::net::redial::{DialError, redial};
use crate::protocol::grpc::federated::Origin;
use crate::protocol::grpc::membership::membership_client::MembershipClient;
use crate::protocol::grpc::membership::*;
use crate::protocol::grpc::{AnyRequest, Method, status};
use crate::protocol::handshake::TrafficClass;
use crate::runtime::TokioClock;

const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// The longest that one attempt to connect may take.
const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
/// If this many connections fail while they carry the same request, that request will never get
/// through.
const MAX_SENDS: usize = 32;

/// Which server answered our first `Join`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Server {
    Hub,
    /// XGBoost's own server. We never repeat a request to it, because it would count the request
    /// twice.
    Stock,
}

pub(super) struct Session {
    pub rank: usize,
    pub size: usize,
    party: Party,
    sequence: u64,
    meter: Arc<Meter>,
    dialer: Dialer,
    line: Option<Line>,
    server: Option<Server>,
    /// Used while there is no line: when to stop dialling, and why the last attempt failed.
    outage: (Instant, String),
    /// The error with which the hub ended the last line. It may arrive a moment after that line has
    /// broken.
    last_word: Arc<OnceLock<Error>>,
    /// Set while we leave or abort. We then dial only once, because a goodbye is not worth waiting
    /// for a server that does not answer.
    is_parting: bool,
    join_timeout: Duration,
    call_timeout: Duration,
    /// Our own setting at first, and the hub's setting once the hub has told us.
    liveness_timeout: Duration,
}

impl Session {
    /// Reads the TLS files and dials once.
    pub async fn open(config: &Config, meter: Arc<Meter>) -> Result<Self> {
        let place = config.federated_rank.zip(config.federated_world_size);
        let (rank, size) = place.expect("the settings have been checked");
        let token = getrandom::u64().map_err(|error| {
            Error::new(ErrorKind::Join, format!("the system gave no random number: {error}"))
        })?;
        let mut session = Self {
            rank,
            size,
            party: Party { rank: rank as i32, token },
            sequence: 0,
            meter,
            dialer: Dialer::new(config)?,
            line: None,
            server: None,
            outage: (Instant::now() + config.join_timeout, "no answer".to_owned()),
            last_word: Arc::default(),
            is_parting: false,
            join_timeout: config.join_timeout,
            call_timeout: config.call_timeout,
            liveness_timeout: config.liveness_timeout,
        };
        match session.try_connect().await {
            Err(DialError::Final(error)) => Err(error),
            _ => Ok(session),
        }
    }

    /// Dials once, unless connected.
    async fn try_connect(&mut self) -> Result<Server, DialError> {
        if self.line.is_none() {
            // A hub that is started again can take over a job only before its first call.
            if let Some(error) = self.last_word.get().filter(|_| self.sequence > 0) {
                return Err(error.clone().into());
            }
            match timeout_at(self.outage.0.min(Instant::now() + DIAL_TIMEOUT), self.greet()).await {
                Ok(Err(DialError::Passing(why))) if why.to_string() != self.outage.1 => {
                    tracing::info!("waiting for the server at {}: {why}", self.dialer.address);
                    self.outage.1 = why.to_string();
                }
                Ok(Err(DialError::Passing(_))) | Err(_) => {}
                Ok(line) => self.line = Some(line?),
            }
        }
        let server = self.server.filter(|_| self.line.is_some());
        server.ok_or_else(|| DialError::Passing(io::Error::other(self.outage.1.clone())))
    }

    /// Dials until connected, or until the server has been away for too long.
    pub async fn connect(&mut self) -> Result<Server> {
        let now = Instant::now();
        let deadline = if self.is_parting { now } else { self.outage.0 };
        let (clock, pause) = (TokioClock(now.into()), LONGEST_PAUSE.min(self.liveness_timeout / 8));
        let time_left = || deadline - Instant::now();
        let why = match redial(&clock, pause, time_left, async || self.try_connect().await).await {
            Ok(server) => return Ok(server),
            Err(DialError::Final(error)) => return Err(error),
            Err(DialError::Passing(why)) => why,
        };
        self.last_word.get().cloned().map_or(Ok(()), Err)?;
        let (kind, what, limit) = match self.server {
            None => (ErrorKind::Join, "did not come up", self.join_timeout),
            Some(_) => (ErrorKind::CoordinatorLost, "did not return", self.liveness_timeout),
        };
        let (address, limit) = (&self.dialer.address, humantime::format_duration(limit));
        Err(Error::new(kind, format!("the server at {address} {what} within {limit}: {why}")))
    }

    async fn greet(&mut self) -> Result<Line, DialError> {
        let mut line = self.dialer.dial().await?;
        let request = JoinRequest {
            party: Some(self.party),
            world_size: self.size as u64,
            sequence_number: self.sequence,
            join_timeout_ms: self.join_timeout.as_millis() as u64,
            call_timeout_ms: self.call_timeout.as_millis() as u64,
        };
        let status = match line.channel.clone().membership().join(request).await {
            Ok(reply) => {
                self.liveness_timeout = Duration::from_millis(reply.get_ref().liveness_timeout_ms);
                self.server = Some(Server::Hub);
                line.channel.held_call = reply.get_ref().has_request.then_some(self.sequence);
                line.start_heartbeat(self.liveness_timeout);
                self.last_word = line.last_word.clone();
                return Ok(line);
            }
            Err(status) => status,
        };
        if status.code() == Code::Unimplemented && self.server != Some(Server::Hub) {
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

    fn hang_up(&mut self, why: String) {
        tracing::info!("lost the connection to {}: {why}", self.dialer.address);
        self.line = None;
        self.outage = (Instant::now() + self.liveness_timeout, why);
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

    /// How long to wait for an answer. An allhands hub enforces our timeouts itself, and names the
    /// ranks that are late. So with such a hub, this limit is only a last resort.
    fn answer_timeout(&self, server: Server) -> Duration {
        match server {
            Server::Hub => self.join_timeout + 2 * self.call_timeout + self.liveness_timeout,
            Server::Stock => self.call_timeout,
        }
    }

    /// Makes one request. If the server is an allhands hub, the request is repeated when its
    /// connection drops.
    async fn request<T>(
        &mut self,
        method: &str,
        mut send: impl AsyncFnMut(Channel) -> Result<T, Status>,
    ) -> Result<T> {
        let mut sends = 0;
        loop {
            let server = self.connect().await?;
            let limit = self.answer_timeout(server);
            let line = self.line.as_mut().expect("just connected");
            let sent = timeout(limit, send(line.channel.clone()));
            let status = tokio::select! {
                biased;
                answer = sent => match answer {
                    Ok(Ok(reply)) => return Ok(reply),
                    Ok(Err(status)) => status,
                    Err(_) => {
                        let limit = humantime::format_duration(limit);
                        let text = format!("{method} had no answer within {limit}");
                        return Err(Error::new(ErrorKind::Timeout, text));
                    }
                },
                () = &mut line.silence => Status::unavailable("the hub fell silent"),
            };
            sends += 1;
            if server == Server::Stock || status::is_verdict(&status) || sends == MAX_SENDS {
                return Err(status::decode(method, &status));
            }
            self.hang_up(printable(status.message()));
        }
    }

    /// Takes part in the next round. The reply is read into `buffer`.
    pub async fn exchange(
        &mut self,
        method: Method,
        purpose: &str,
        data: Bytes,
        buffer: &mut BytesMut,
    ) -> Result<Bytes> {
        let (sequence_number, Party { rank, token }) = (self.sequence, self.party);
        let (data_type, reduce_operation) = method.arguments();
        let send = async |channel: Channel| {
            let omits_payload = channel.held_call == Some(sequence_number);
            let payload = if omits_payload { Bytes::new() } else { data.clone() };
            let origin = Some(Origin { token, purpose: purpose.to_owned(), omits_payload });
            let send_buffer = Bytes::new();
            let request = AnyRequest {
                sequence_number,
                rank,
                send_buffer,
                data_type,
                reduce_operation,
                origin,
            };
            channel.take_part(method, &request, &payload, buffer).await
        };
        let start = Instant::now();
        let reply = self.request(method.name(), send).await;
        self.meter.waited_nanos.add(start.elapsed().as_nanos() as u64);
        let reply: Bytes = reply?;
        let traffic = self.meter.class(TrafficClass::Collectives);
        traffic.sent.add(data.len() as u64);
        traffic.received.add(reply.len() as u64);
        self.sequence += 1;
        Ok(reply)
    }

    /// Makes a request that only an allhands hub understands. With XGBoost's server there is
    /// nothing to do.
    async fn tell(
        &mut self,
        method: &str,
        send: impl AsyncFn(MembershipClient<Channel>) -> Result<Response<Done>, Status>,
    ) -> Result<()> {
        if self.server == Some(Server::Stock) || self.connect().await? == Server::Stock {
            return Ok(());
        }
        self.request(method, async |channel| send(channel.membership()).await).await.map(drop)
    }

    pub async fn close(&mut self) -> Result<()> {
        let party = self.party;
        self.tell("Close", async |mut hub| hub.close(party).await).await
    }

    pub async fn leave(mut self) -> Result<()> {
        let party = self.party;
        self.is_parting = true;
        self.tell("Leave", async |mut hub| hub.leave(party).await).await
    }

    pub async fn abort(mut self, fault: &OwnFault) -> Result<()> {
        self.is_parting = true;
        let (party, cause) = (Some(self.party), status::cause_of(fault.kind).into());
        let request = &AbortRequest { party, cause, reason: printable(&fault.reason) };
        self.tell("Abort", async |mut hub| hub.abort(request.clone()).await).await
    }
}

/// Whether the request was lost on the way, rather than answered. tonic gives a status a source
/// only when it made it from a broken connection, and a proxy says `Unavailable`.
fn is_dropped(status: &Status) -> bool {
    !status::is_verdict(status) && (status.source().is_some() || status.code() == Code::Unavailable)
}
