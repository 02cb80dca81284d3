//! One connection to the server, from dialling to finding it dead.

use std::convert::Infallible;
use std::net::Shutdown;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures::future::{BoxFuture, FutureExt};
use futures::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::http2::{self, SendRequest};
use hyper::{Request, Response, Uri};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpStream;
use tokio::task::JoinHandle;
use tokio::time::{Interval, MissedTickBehavior, interval};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;
use tonic::body::Body;
use tonic::codegen::Service;

use crate::config::federated::Federation;
use crate::error::{Error, ErrorKind, Result};
use crate::federated::heartbeat::{self, BEATS_PER_LIVENESS_TIMEOUT};
use crate::federated::socket::{FRAME_BYTES, Socket, Stream, WINDOW_BYTES};
use crate::federated::tls::{self, Pem};
use crate::protocol::grpc::framing::{self, Field, PREFIX_BYTES};
use crate::protocol::grpc::membership::membership_client::MembershipClient;

/// Why there is no connection.
pub(super) enum DialError {
    /// The server may yet answer.
    Unreachable(String),
    /// It has answered, and the answer is no.
    Refused(Error),
}

/// Where the server is, and how to prove who we are.
pub(super) struct Dialer {
    pub address: String,
    pub origin: Uri,
    tls: Option<(TlsConnector, ServerName<'static>)>,
}

impl Dialer {
    /// Reads the TLS files, if any.
    pub fn new(federation: &Federation<'_>) -> Result<Self> {
        let address = federation.server_address.to_owned();
        let unusable = |why: &dyn std::error::Error| {
            let text = format!("federated_server_address {address:?} cannot be used: {why}");
            Error::new(ErrorKind::Config, text)
        };
        let scheme = if federation.tls.is_some() { "https" } else { "http" };
        let origin: Uri = format!("{scheme}://{address}").parse().map_err(|e| unusable(&e))?;
        let tls = federation.tls.map(|[trusted, key, certificate]| -> Result<_> {
            let host = origin.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
            let connector = tls::connector(
                Pem { role: "federated_client_cert_path", path: certificate },
                Pem { role: "federated_client_key_path", path: key },
                Pem { role: "federated_server_cert_path", path: trusted },
            )?;
            Ok((connector, host.try_into().map_err(|e| unusable(&e))?))
        });
        Ok(Self { tls: tls.transpose()?, address, origin })
    }

    pub fn uses_tls(&self) -> bool {
        self.tls.is_some()
    }

    pub fn refusal(&self, cause: &str) -> DialError {
        let text = format!("no TLS connection to the server at {}: {cause}", self.address);
        DialError::Refused(Error::new(ErrorKind::Join, text))
    }

    pub async fn dial(&self) -> Result<Line, DialError> {
        let dial_error = |error: std::io::Error| match tls::failure(&error) {
            Some(cause) => self.refusal(&cause),
            None => DialError::Unreachable(error.to_string()),
        };
        let (tcp, plug) = connect(&self.address).await.map_err(dial_error)?;
        let stream: Box<dyn Stream> = match &self.tls {
            Some((tls, host)) => {
                Box::new(tls.connect(host.clone(), tcp).await.map_err(dial_error)?)
            }
            None => Box::new(tcp),
        };
        let pulse = Arc::new(AtomicU64::new(0));
        let socket = Socket::new(stream, pulse.clone());
        let tls_failure = socket.tls_failure();
        // We send no pings, since XGBoost's server hangs up on a client that does.
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .initial_connection_window_size(WINDOW_BYTES)
            .initial_stream_window_size(WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .handshake(TokioIo::new(socket))
            .await
            .map_err(|error| DialError::Unreachable(error.to_string()))?;
        let task = tokio::spawn(connection.map(drop));
        Ok(Line { channel: Channel(sender), tls_failure, task, pulse, timer: None, _plug: plug })
    }
}

async fn connect(address: &str) -> std::io::Result<(TcpStream, Plug)> {
    let stream = TcpStream::connect(address).await?.into_std()?;
    // Dialling a free port of this host for long enough ends in a socket connected to itself.
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(std::io::ErrorKind::ConnectionRefused.into());
    }
    stream.set_nodelay(true)?;
    let plug = Plug(stream.try_clone()?);
    Ok((TcpStream::from_std(stream)?, plug))
}

/// Ends the connection when dropped. hyper's own tasks would wait on a silent server for ever.
struct Plug(std::net::TcpStream);

impl Drop for Plug {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

/// Rides in a request's extensions, to be sent as its `send_buffer` without a copy.
#[derive(Clone)]
pub(super) struct Attachment(pub Bytes);

impl Attachment {
    async fn append_to(self, message: Body) -> Body {
        let message = message.collect().await.expect("a few small fields always encode").to_bytes();
        let head = framing::head(&message[PREFIX_BYTES..], Field::SendBuffer, self.0.len());
        let data = [head, self.0].into_iter().filter(|part| !part.is_empty());
        Body::new(StreamBody::new(stream::iter(data.map(Frame::data).map(Ok::<_, Infallible>))))
    }
}

/// What tonic's clients send their requests through.
#[derive(Clone)]
pub(super) struct Channel(SendRequest<Body>);

impl Service<Request<Body>> for Channel {
    type Response = Response<Incoming>;
    type Error = hyper::Error;
    type Future = BoxFuture<'static, hyper::Result<Self::Response>>;

    /// On a closed connection the call itself fails, and tonic keeps the source of only that error.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let (mut sender, (mut head, mut body)) = (self.0.clone(), request.into_parts());
        async move {
            if let Some(attachment) = head.extensions.remove::<Attachment>() {
                body = attachment.append_to(body).await;
            }
            sender.send_request(Request::from_parts(head, body)).await
        }
        .boxed()
    }
}

struct SilenceTimer {
    ticks: Interval,
    pulse: Arc<AtomicU64>,
    last_pulse: u64,
    missed: u32,
}

impl SilenceTimer {
    async fn silence(timer: &mut Option<Self>) {
        let Some(timer) = timer else { return std::future::pending().await };
        while timer.missed < BEATS_PER_LIVENESS_TIMEOUT / 2 {
            timer.ticks.tick().await;
            let pulse = timer.pulse.load(Ordering::Relaxed);
            timer.missed = if pulse == timer.last_pulse { timer.missed + 1 } else { 0 };
            timer.last_pulse = pulse;
        }
    }
}

pub(super) struct Line {
    pub channel: Channel,
    pub tls_failure: Arc<OnceLock<String>>,
    task: JoinHandle<()>,
    pulse: Arc<AtomicU64>,
    timer: Option<SilenceTimer>,
    _plug: Plug,
}

impl Line {
    /// From now on silence breaks the line, early enough to be back within the hub's timeout.
    pub fn start_heartbeat(
        &mut self,
        mut hub: MembershipClient<Channel>,
        liveness_timeout: Duration,
    ) {
        // The task ends with the connection.
        tokio::spawn(async move {
            if let Ok(beats) = hub.heartbeat(heartbeat::beats(liveness_timeout)).await {
                heartbeat::drain(beats.into_inner()).await;
            }
        });
        let mut ticks = interval(heartbeat::period(liveness_timeout));
        // Time for which this process was held up says nothing about the hub.
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.timer =
            Some(SilenceTimer { ticks, pulse: self.pulse.clone(), last_pulse: 0, missed: 0 });
    }

    /// Ends when the hub has fallen silent.
    pub async fn silence(&mut self) {
        SilenceTimer::silence(&mut self.timer).await;
    }

    /// Ends when the line is no longer usable, and says why. The line must then be dropped.
    pub async fn broken(&mut self) -> &'static str {
        tokio::select! {
            biased;
            _ = &mut self.task => "the connection closed",
            () = SilenceTimer::silence(&mut self.timer) => "the hub fell silent",
        }
    }
}
