//! A party's session with the server, which lasts for one group. It numbers the party's requests, and dials again when a connection
//! drops.

use std::error::Error as _;
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_rustls::rustls::pki_types::CertificateDer;
use tonic::{Code, Response, Status};

use super::line::{Channel, Dialer, Line};
use super::placement;
use super::transcript::Transcript;
use crate::actors::hub::runs_without_founder;
use crate::call::{Meter, crossed};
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
/// The memory of a request and its reply is kept for the next call, unless either is larger than this.
const MAX_KEPT_BYTES: usize = 32 << 20;

/// Which server answered our first `Join`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Server {
    Hub,
    /// XGBoost's own server. We never repeat a request to it, because it would count the request
    /// twice.
    Stock,
}

/// A time without a connection.
struct Outage {
    /// When to stop dialling, which is `limit` after the outage began.
    deadline: Instant,
    limit: Duration,
    /// Why the last attempt failed.
    why: String,
}

impl Outage {
    fn new(limit: Duration, why: String) -> Self {
        Self { deadline: Instant::now() + limit, limit, why }
    }
}

pub(super) struct Session {
    pub rank: usize,
    pub size: usize,
    /// Lists every member, also in a job that has started afresh.
    pub group: Placement,
    pub party: Party,
    /// The number of the present call, and the text by which the hub compares it with the other parties'.
    pub call: u64,
    pub purpose: String,
    /// The buffers for a request and a reply. A buffer's memory is used again once its last message has
    /// been dropped.
    pub request: BytesMut,
    pub reply: BytesMut,
    /// The size of the present call's longest request or reply.
    longest_bytes: usize,
    pub transcript: Transcript,
    pub server_certificate: Option<CertificateDer<'static>>,
    standing: Standing,
    /// Set until a party that comes from another group has its place.
    predecessor: Option<Predecessor>,
    /// Whether the hub has said that we must ask for our place.
    is_unplaced: bool,
    sequence: u64,
    meter: Arc<Meter>,
    dialer: Dialer,
    line: Option<Line>,
    server: Option<Server>,
    /// Used while there is no line.
    outage: Outage,
    /// The error with which the hub ended the last line. It may arrive a moment after that line has
    /// broken.
    last_word: Arc<OnceLock<Error>>,
    /// Set while we leave or abort. We then dial only once, because a goodbye is not worth waiting
    /// for a server that does not answer.
    is_parting: bool,
    config: Config,
    /// Our own setting at first, and the hub's setting once the hub has told us.
    liveness_timeout: Duration,
}

impl Session {
    /// Opens the party's files. `predecessor` is set if the party comes from another group.
    pub fn new(
        config: Config,
        predecessor: Option<Predecessor>,
        meter: Arc<Meter>,
    ) -> Result<Self> {
        let (rank, size) = placement::seat(&config);
        let token = getrandom::u64().map_err(|error| {
            Error::new(ErrorKind::Join, format!("the system gave no random number: {error}"))
        })?;
        let patience =
            if predecessor.is_some() { config.recovery_timeout } else { config.join_timeout };
        Ok(Self {
            rank,
            size,
            group: placement::of_all_parties(&config),
            party: Party { rank: rank as i32, token },
            call: 0,
            purpose: String::new(),
            request: BytesMut::new(),
            reply: BytesMut::new(),
            longest_bytes: 0,
            dialer: Dialer::new(&config)?,
            transcript: Transcript::open(config.federated_transcript_path.as_deref())?,
            server_certificate: None,
            standing: Standing::Unplaced,
            predecessor,
            is_unplaced: false,
            sequence: 0,
            meter,
            line: None,
            server: None,
            outage: Outage::new(patience, "no answer".to_owned()),
            last_word: Arc::default(),
            is_parting: false,
            liveness_timeout: config.liveness_timeout,
            config,
        })
    }

    /// Learns this party's group and its rank there. A party that joins dials only once, and if the
    /// server is not up yet, it takes itself for a founder of the next job.
    pub async fn find_place(&mut self) -> Result<()> {
        if self.predecessor.is_some() {
            self.connect().await?;
        } else if let Err(DialError::Final(error)) = self.try_connect().await {
            return Err(error);
        }
        let group = match self.is_unplaced {
            true => self.await_place().await?,
            false => Placement::default(),
        };
        self.standing = Standing::Founder;
        if !group.parties.is_empty() || self.predecessor.is_some() {
            self.rank = placement::rank_in(&group, &self.config, self.predecessor.take().as_ref())?;
            (self.size, self.group, self.standing) = (group.parties.len(), group, Standing::Member);
        }
        Ok(())
    }

    async fn await_place(&mut self) -> Result<Placement> {
        let (party, limit, is_newcomer) =
            (self.party, self.config.join_timeout, self.predecessor.is_none());
        let placed = self.tell("Place", async |mut hub| hub.place(party).await);
        // The hub keeps the time for a party that recovers.
        if !is_newcomer {
            return placed.await;
        }
        tracing::info!("a job is running, so this party waits to be admitted");
        timeout(limit, placed).await.unwrap_or_else(|_| {
            let limit = humantime::format_duration(limit);
            let text =
                format!("the job that is running did not admit this party or end within {limit}");
            Err(Error::new(ErrorKind::Join, text))
        })
    }

    pub fn has_joined(&self) -> bool {
        self.server.is_some()
    }

    /// Dials once, unless connected.
    async fn try_connect(&mut self) -> Result<Server, DialError> {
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
                    return Err(runs_without_founder().into());
                }
                self.liveness_timeout = Duration::from_millis(liveness_timeout_ms);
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

    fn hang_up(&mut self, why: String) {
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

    /// How long to wait for an answer. An allhands hub enforces our timeouts itself, and names the
    /// ranks that are late. So with such a hub, this limit is only a last resort.
    fn answer_timeout(&self, server: Server) -> Duration {
        let Config { join_timeout, call_timeout, recovery_timeout, .. } = self.config;
        match server {
            Server::Hub => {
                join_timeout.max(recovery_timeout) + 2 * call_timeout + self.liveness_timeout
            }
            Server::Stock => call_timeout,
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

    /// Takes part in the next round.
    pub async fn exchange(&mut self, method: Method, data: Bytes) -> Result<Bytes> {
        let (sequence_number, Party { rank, token }) = (self.sequence, self.party);
        let (purpose, call, mut buffer) =
            (self.purpose.clone(), Some(self.call), std::mem::take(&mut self.reply));
        let (data_type, reduce_operation) = method.arguments();
        let send = async |channel: Channel| {
            let omits_payload = channel.held_call == Some(sequence_number);
            let payload = if omits_payload { Bytes::new() } else { data.clone() };
            let origin = Some(Origin { token, purpose: purpose.clone(), omits_payload, call });
            let send_buffer = Bytes::new();
            let request = AnyRequest {
                sequence_number,
                rank,
                send_buffer,
                data_type,
                reduce_operation,
                origin,
            };
            channel.take_part(method, &request, &payload, &mut buffer).await
        };
        let start = Instant::now();
        let reply = self.request(method.name(), send).await;
        self.meter.waited_nanos.add(start.elapsed().as_nanos() as u64);
        let reply: Bytes = reply?;
        let traffic = self.meter.class(TrafficClass::Collectives);
        traffic.sent.add(data.len() as u64);
        traffic.received.add(reply.len() as u64);
        self.longest_bytes = self.longest_bytes.max(data.len()).max(reply.len());
        (self.sequence, self.reply) = (self.sequence + 1, buffer);
        Ok(reply)
    }

    pub fn end_call(&mut self) {
        if crossed("MAX_KEPT_BYTES", std::mem::take(&mut self.longest_bytes) > MAX_KEPT_BYTES) {
            (self.request, self.reply) = Default::default();
        }
    }

    /// Makes a request that only an allhands hub understands. With XGBoost's server there is
    /// nothing to do, and the answer is empty.
    async fn tell<T: Default>(
        &mut self,
        method: &str,
        send: impl AsyncFn(MembershipClient<Channel>) -> Result<Response<T>, Status>,
    ) -> Result<T> {
        if self.server == Some(Server::Stock) || self.connect().await? == Server::Stock {
            return Ok(T::default());
        }
        let answer = self.request(method, async |channel| send(channel.membership()).await).await;
        answer.map(Response::into_inner)
    }

    pub async fn newcomers(&mut self) -> Result<u64> {
        let party = self.party;
        Ok(self.tell("Newcomers", async |mut hub| hub.newcomers(party).await).await?.count)
    }

    pub async fn sealed_reason(&mut self) -> Result<Bytes> {
        let party = self.party;
        Ok(self.tell("Reason", async |mut hub| hub.reason(party).await).await?.sealed_reason)
    }

    pub async fn close(&mut self) -> Result<()> {
        let party = self.party;
        self.tell("Close", async |mut hub| hub.close(party).await).await.map(drop)
    }

    pub async fn leave(mut self) -> Result<()> {
        let party = self.party;
        self.is_parting = true;
        self.tell("Leave", async |mut hub| hub.leave(party).await).await.map(drop)
    }

    /// Fails the job. The hub can read `reason`.
    pub async fn abort(
        mut self,
        kind: ErrorKind,
        reason: &str,
        sealed_reason: Bytes,
    ) -> Result<()> {
        self.is_parting = true;
        let (party, cause) = (Some(self.party), status::cause_of(kind).into());
        let request = &AbortRequest { party, cause, reason: printable(reason), sealed_reason };
        self.tell("Abort", async |mut hub| hub.abort(request.clone()).await).await.map(drop)
    }
}

/// Whether the request was lost on the way, rather than answered. tonic gives a status a source
/// only when it made it from a broken connection, and a proxy says `Unavailable`.
fn is_dropped(status: &Status) -> bool {
    !status::is_verdict(status) && (status.source().is_some() || status.code() == Code::Unavailable)
}
