//! Accepts connections, shakes hands, and serves HTTP/2 on each until the hub stops.

use std::cell::Cell;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use actix::Actor;
use futures::future::select;
use futures::{FutureExt, StreamExt, stream};
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tonic::Code;
use tonic::body::Body;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use super::HubConfig;
use super::router::route;
use super::services::{Services, Shared};
use crate::actors::hub::{Connection, HubActor, HubMessage, STOCK_PING_DELAY};
use crate::config::Config;
use crate::error::{Error, ErrorKind};
use crate::federated::heartbeat;
use crate::federated::socket::{FRAME_BYTES, Socket, Stream, WINDOW_BYTES};
use crate::federated::tls::{self, Identity};
use crate::net::Environment;
use crate::net::acceptor::{Accepted, accept_with};
use crate::protocol::grpc::{SERVICE, status};

/// How long the last replies may take to go out.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);
/// The first byte of every TLS handshake.
const TLS_HANDSHAKE_RECORD: u8 = 0x16;
/// Allows for a ping that waits behind a socket's worth of data on a slow link.
const PING_BACKLOG: Duration = Duration::from_secs(60);
const NEEDS_TLS: &str = "the hub needs TLS: set federated_server_cert_path, \
                         federated_client_key_path and federated_client_cert_path";
/// How long a refused connection stays open, so that its other end can learn why it was refused.
const LINGER: Duration = Duration::from_secs(5);

/// Serves until `stop` ends. It must run on a `LocalSet`.
pub(super) async fn serve(
    listener: TcpListener,
    config: HubConfig,
    tls: Option<TlsAcceptor>,
    stop: impl Future,
) {
    let (announce_stop, stopping) = watch::channel(false);
    let hub = Arc::new(Shared {
        actor: HubActor::new(config.rules).start(),
        memory: Arc::new(Semaphore::new(config.max_memory_bytes.min(Semaphore::MAX_PERMITS))),
        health: HealthReporter::new(),
        config,
        stopping,
    });
    report_health(&hub.health, ServingStatus::Serving).await;

    let admit = async move |(stream, from), has_greeted: Rc<_>| {
        shake_hands(stream, from, &tls, &has_greeted).await
    };
    let env = Environment::between_processes(&Config::default());
    let (acceptor, accepted) = accept_with(move |cx| listener.poll_accept(cx), admit, &env);
    let numbered = accepted.zip(stream::iter(0..));
    let mut connections =
        pin!(numbered.for_each_concurrent(None, |(it, number)| serve_connection(&hub, it, number)));
    select(pin!(stop), &mut connections).await;

    drop(acceptor);
    report_health(&hub.health, ServingStatus::NotServing).await;
    // The calls in progress must have their answers before their connections wind down.
    let _ = hub.actor.send(HubMessage::Stop).await;
    announce_stop.send_replace(true);
    let _ = timeout(STOP_TIMEOUT, connections).await;
}

async fn report_health(health: &HealthReporter, status: ServingStatus) {
    for service in ["", SERVICE] {
        health.set_service_status(service, status).await;
    }
}

async fn serve_connection(
    hub: &Arc<Shared>,
    accepted: Accepted<(Box<dyn Stream>, SocketAddr, Identity)>,
    number: u64,
) {
    let Accepted::Admitted((stream, from, Identity { name, rank })) = accepted else { return };
    let peer = name.map_or(from.to_string(), |name| format!("{from} ({name})"));
    let connection = Arc::new(Connection { peer, number, ..Connection::default() });
    let rules = hub.config.rules;
    let services =
        Arc::new(Services { hub: hub.clone(), connection: connection.clone(), named_rank: rank });
    let socket = TokioIo::new(Socket::new(stream, connection.pulse.clone()));
    let http = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(heartbeat::period(rules.liveness_timeout))
        // The actor decides when a silent party is lost. This timeout only clears away a connection
        // that the actor has already given up on.
        .keep_alive_timeout(2 * (rules.liveness_timeout + STOCK_PING_DELAY) + PING_BACKLOG)
        .initial_connection_window_size(WINDOW_BYTES)
        .initial_stream_window_size(WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        // Stock workers in one process share a connection.
        .max_concurrent_streams(rules.world_size as u32 + 16)
        .auto_date_header(false)
        .serve_connection(socket, service_fn(move |request| route(services.clone(), request)));
    let (mut http, mut stopping) = (pin!(http), hub.stopping.clone());
    let ended = tokio::select! {
        biased;
        ended = &mut http => ended,
        () = connection.abandoned.notified() => Ok(()),
        () = stopping.wait_for(|&stopping| stopping).map(drop) => {
            http.as_mut().graceful_shutdown();
            http.await
        }
    };
    connection.closed.store(true, Ordering::Relaxed);
    tracing::debug!("the connection from {} ended: {ended:?}", connection.peer);
}

/// Checks that the other end agrees with us on whether to use TLS, and makes any TLS handshake. If
/// the connection is refused, this logs the cause and returns `None`.
async fn shake_hands(
    stream: TcpStream,
    from: SocketAddr,
    tls: &Option<TlsAcceptor>,
    has_greeted: &Cell<bool>,
) -> Option<(Box<dyn Stream>, SocketAddr, Identity)> {
    stream.set_nodelay(true).ok()?;
    let mut first = [0];
    // A load balancer's probe connects and leaves, which is not worth a line in the log.
    stream.peek(&mut first).await.ok().filter(|&count| count > 0)?;
    has_greeted.set(true);
    match (tls, first == [TLS_HANDSHAKE_RECORD]) {
        (None, false) => return Some((Box::new(stream), from, Identity::default())),
        (None, true) => {
            refuse(from, "it speaks TLS, but the hub has no certificate");
            explain(stream, "the hub does not use TLS").await;
        }
        (Some(_), false) => {
            refuse(from, "it speaks plaintext, so its TLS settings are missing or misspelt");
            explain(stream, NEEDS_TLS).await;
        }
        (Some(acceptor), true) => match acceptor.accept(stream).into_fallible().await {
            Ok(stream) => {
                let chain = stream.get_ref().1.peer_certificates().unwrap_or_default();
                let identity = chain.first().map(Identity::of).unwrap_or_default();
                return Some((Box::new(stream), from, identity));
            }
            Err((error, mut stream)) => {
                let hung_up =
                    || format!("it hung up ({error}); does it trust the hub's certificate?");
                refuse(from, &tls::failure(&error).unwrap_or_else(hung_up));
                // Closing with input unread would reset the connection, and could lose the alert.
                let _ = timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
            }
        },
    }
    None
}

fn refuse(from: SocketAddr, cause: &str) {
    tracing::warn!("refused the handshake of {from}: {cause}");
}

/// Answers every request with a status that gives `reason`, in plaintext. A stock worker raises an
/// error when it gets a status, whereas it would redial a closed connection for ever.
async fn explain(stream: TcpStream, reason: &'static str) {
    let refusal = service_fn(|_| async move {
        let status = status::encode_as(Code::Unauthenticated, &Error::new(ErrorKind::Join, reason));
        Ok::<_, Infallible>(status.into_http::<Body>())
    });
    let http = http2::Builder::new(TokioExecutor::new());
    let _ = timeout(LINGER, http.serve_connection(TokioIo::new(stream), refusal)).await;
}
