//! A party's session with the server, which lasts for one group. It numbers the party's requests, and dials again when a connection
//! drops.

mod connection;
mod membership;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tokio::time::{Instant, timeout};
use tokio_rustls::rustls::pki_types::CertificateDer;
use tonic::Status;

use super::line::{Channel, Dialer, Line};
use super::placement;
use super::transcript::Transcript;
use crate::call::crossed;
use crate::config::Config;
use crate::engine::SharedHistory;
use crate::error::{Error, ErrorKind, Result, printable};
use crate::protocol::grpc::federated::Origin;
use crate::protocol::grpc::membership::{Party, Placement, Predecessor, Standing};
use crate::protocol::grpc::{AnyRequest, Method, status};
use crate::protocol::handshake::TrafficClass;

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
    history: SharedHistory,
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
    pub config: Config,
    /// Our own setting at first, and the hub's setting once the hub has told us.
    liveness_timeout: Duration,
}

impl Session {
    /// Opens the party's files. `predecessor` is set if the party comes from another group.
    pub fn new(
        config: Config,
        predecessor: Option<Predecessor>,
        history: SharedHistory,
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
            history,
            line: None,
            server: None,
            outage: Outage::new(patience, "no answer".to_owned()),
            last_word: Arc::default(),
            is_parting: false,
            liveness_timeout: config.liveness_timeout,
            config,
        })
    }

    pub fn has_joined(&self) -> bool {
        self.server.is_some()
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
        let history = self.history.clone();
        let waiting = history.waiting();
        let reply = self.request(method.name(), send).await;
        drop(waiting);
        let reply: Bytes = reply?;
        let traffic = history.timer.meter.class(TrafficClass::Collectives);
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
}
