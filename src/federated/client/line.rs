//! A *line* is one connection to the server. This module dials it, sends requests on it, and notices when
//! it is dead.

use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures::future::{BoxFuture, FutureExt, pending};
use hyper::body::Incoming;
use hyper::client::conn::http2::{self, SendRequest};
use hyper::header::{CONTENT_TYPE, TE};
use hyper::{Request, Response, Uri};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::metadata::GRPC_CONTENT_TYPE;

use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::federated::heartbeat::{self, BEATS_PER_LIVENESS_TIMEOUT};
use crate::federated::socket::{FRAME_BYTES, Socket, Stream, WINDOW_BYTES};
use crate::federated::tls::{self, Pem};
use crate::federated::unary;
use crate::net::redial::DialError;
use crate::protocol::grpc::framing::{self, Field};
use crate::protocol::grpc::membership::membership_client::MembershipClient;
use crate::protocol::grpc::{AnyReply, AnyRequest, MAX_MESSAGE_BYTES, Method, SERVICE, status};
use crate::transport::{close_on_fork, tcp};

/// Where the server is, and how to prove who we are.
pub(super) struct Dialer {
    pub address: String,
    origin: Uri,
    tls: Option<(TlsConnector, ServerName<'static>)>,
}

impl Dialer {
    /// Reads the TLS files, if any.
    pub fn new(config: &Config) -> Result<Self> {
        let address =
            config.federated_server_address.clone().expect("the settings have been checked");
        let [trusted, key, certificate] =
            config.federated_tls().map(|(role, path)| Some(Pem { role, path: path.as_deref()? }));
        let unusable = |why: &dyn std::error::Error| {
            let text = format!("federated_server_address {address:?} cannot be used: {why}");
            Error::new(ErrorKind::Config, text)
        };
        let scheme = if trusted.is_some() { "https" } else { "http" };
        let origin: Uri = format!("{scheme}://{address}").parse().map_err(|e| unusable(&e))?;
        let tls =
            certificate.zip(key).zip(trusted).map(|((certificate, key), trusted)| -> Result<_> {
                let host = origin.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
                let connector = tls::connector(certificate, key, trusted)?;
                Ok((connector, host.try_into().map_err(|e| unusable(&e))?))
            });
        Ok(Self { tls: tls.transpose()?, address, origin })
    }

    pub fn uses_tls(&self) -> bool {
        self.tls.is_some()
    }

    pub fn refusal(&self, cause: &str) -> DialError {
        let text = format!("no TLS connection to the server at {}: {cause}", self.address);
        Error::new(ErrorKind::Join, text).into()
    }

    pub async fn dial(&self) -> Result<Line, DialError> {
        let dial_error = |error: io::Error| match tls::failure(&error) {
            Some(cause) => self.refusal(&cause),
            None => DialError::Passing(error),
        };
        let tcp = tcp::dial(self.address.clone()).await.map_err(dial_error)?;
        let _plug =
            Plug(close_on_fork(tcp.as_fd().try_clone_to_owned().map_err(dial_error)?).into());
        let (stream, certificate): (Box<dyn Stream>, _) = match &self.tls {
            Some((tls, host)) => {
                let stream = tls.connect(host.clone(), tcp).await.map_err(dial_error)?;
                let certificate =
                    stream.get_ref().1.peer_certificates().and_then(<[_]>::first).cloned();
                (Box::new(stream), certificate)
            }
            None => (Box::new(tcp), None),
        };
        let pulse = Arc::new(AtomicU64::new(0));
        let socket = Socket::new(stream, pulse.clone());
        let tls_failure = socket.tls_failure.clone();
        // We send no pings, since XGBoost's server hangs up on a client that pings it.
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .initial_connection_window_size(WINDOW_BYTES)
            .initial_stream_window_size(WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .handshake(TokioIo::new(socket))
            .await
            .map_err(|error| DialError::Passing(io::Error::other(error)))?;
        let task = tokio::spawn(connection.map(drop));
        let channel = Channel { sender, origin: self.origin.clone(), held_call: None };
        let (silence, last_word) = (pending().boxed(), Arc::default());
        Ok(Line { channel, certificate, tls_failure, task, pulse, silence, last_word, _plug })
    }
}

/// Ends the connection when dropped. hyper's own tasks would wait on a silent server for ever.
struct Plug(std::net::TcpStream);

impl Drop for Plug {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

/// A handle for sending requests on a line.
#[derive(Clone)]
pub(super) struct Channel {
    sender: SendRequest<Body>,
    origin: Uri,
    /// The call whose request the hub already had when this connection was made.
    pub held_call: Option<u64>,
}

impl Channel {
    pub fn membership(self) -> MembershipClient<Self> {
        MembershipClient::with_origin(self.clone(), self.origin)
    }

    /// Sends `request` with `data` as its payload, and returns the reply's payload, which is read
    /// into `buffer`.
    pub async fn take_part(
        mut self,
        method: Method,
        request: &AnyRequest,
        data: &Bytes,
        buffer: &mut BytesMut,
    ) -> Result<Bytes, Status> {
        let head = framing::head(&request.encode_to_vec(), Field::SendBuffer, data.len());
        let request = Request::post(format!("{}{SERVICE}/{}", self.origin, method.name()))
            .header(CONTENT_TYPE, GRPC_CONTENT_TYPE)
            .header(TE, "trailers")
            .body(unary::body([head, data.clone()].into_iter(), None))
            .expect("the origin is valid");
        let reply = self.call(request).await.map_err(|error| Status::from_error(error.into()))?;
        unary::check(reply.headers())?;
        if !reply.status().is_success() {
            return Err(Status::unavailable(format!("the answer was HTTP {}", reply.status())));
        }
        let admit = |len| match len {
            ..=MAX_MESSAGE_BYTES => Ok(()),
            _ => Err(Status::out_of_range(format!("the reply has {len} bytes"))),
        };
        Ok(unary::read::<AnyReply>(reply.into_body(), buffer, admit).await?.receive_buffer)
    }
}

impl Service<Request<Body>> for Channel {
    type Response = Response<Incoming>;
    type Error = hyper::Error;
    type Future = BoxFuture<'static, hyper::Result<Self::Response>>;

    /// Always ready. On a closed connection the call itself fails. That is the better place to
    /// fail, because tonic keeps the source of a call's error but not of an error from here.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        self.sender.send_request(request).boxed()
    }
}

pub(super) struct Line {
    pub channel: Channel,
    /// The server's certificate.
    pub certificate: Option<CertificateDer<'static>>,
    pub tls_failure: Arc<OnceLock<String>>,
    task: JoinHandle<()>,
    pulse: Arc<AtomicU64>,
    /// Ends when the hub has fallen silent. The line must then be dropped.
    pub silence: BoxFuture<'static, ()>,
    /// Why the hub ended the line, if it said.
    pub last_word: Arc<OnceLock<Error>>,
    _plug: Plug,
}

impl Line {
    /// Starts to send heartbeats and to watch the hub's. Silence for half the liveness timeout then
    /// breaks the line, which leaves time to dial again before the hub gives up on us.
    pub fn start_heartbeat(&mut self, liveness_timeout: Duration) {
        let last_word = self.last_word.clone();
        let mut hub = self.channel.clone().membership();
        // The task ends with the connection.
        tokio::spawn(async move {
            if let Ok(beats) = hub.heartbeat(heartbeat::beats(liveness_timeout)).await
                && let Err(status) = heartbeat::drain(beats.into_inner()).await
                && status::is_verdict(&status)
            {
                last_word.get_or_init(|| status::decode("Heartbeat", &status));
            }
        });
        let (pulse, mut last, mut missed) = (self.pulse.clone(), 0, 0);
        self.silence = Box::pin(async move {
            // We count sleeps and do not read the clock, because time for which this process was
            // held up says nothing about the hub.
            while missed < BEATS_PER_LIVENESS_TIMEOUT / 2 {
                sleep(heartbeat::period(liveness_timeout)).await;
                let pulse = pulse.load(Ordering::Relaxed);
                missed = if pulse == std::mem::replace(&mut last, pulse) { missed + 1 } else { 0 };
            }
        });
    }

    /// Ends when the line is no longer usable, and says why. The line must then be dropped.
    pub async fn broken(&mut self) -> &'static str {
        tokio::select! {
            biased;
            _ = &mut self.task => "the connection closed",
            () = &mut self.silence => "the hub fell silent",
        }
    }
}
