//! Accepts connections, shakes hands, and serves HTTP/2 on each until the hub stops.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use actix::{Actor, Addr};
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tonic::Code;
use tonic::body::Body;
use tonic::server::NamedService;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use super::HubConfig;
use super::router::{CollectiveServer, Memory, Router};
use super::services::{Entitlement, Services};
use crate::actors::hub::{Connection, Event, HubActor, STOCK_PING_DELAY};
use crate::error::{Error, ErrorKind};
use crate::federated::heartbeat;
use crate::federated::socket::{FRAME_BYTES, Socket, Stream, WINDOW_BYTES};
use crate::federated::tls::{self, Identity};
use crate::protocol::grpc::status;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the last replies may take to go out.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);
/// The first byte of every TLS handshake.
const TLS_HANDSHAKE_RECORD: u8 = 0x16;
/// Allows for a ping that waits behind a socket's worth of data on a slow link.
const PING_BACKLOG: Duration = Duration::from_secs(60);
const NEEDS_TLS: &str = "the hub needs TLS: set federated_server_cert_path, \
                         federated_client_key_path and federated_client_cert_path";
/// How long a refused connection stays open for its other end to learn why.
const LINGER: Duration = Duration::from_secs(5);

struct Server {
    config: HubConfig,
    tls: Option<TlsAcceptor>,
    actor: Addr<HubActor>,
    memory: Memory,
    health: HealthReporter,
    stopping: watch::Receiver<bool>,
}

/// Serves until `stop` ends. It must run on a `LocalSet`.
pub(super) async fn serve(
    listener: TcpListener,
    config: HubConfig,
    tls: Option<TlsAcceptor>,
    stop: impl Future,
) {
    let (announce_stop, stopping) = watch::channel(false);
    let server = Rc::new(Server {
        actor: HubActor::new(config.rules).start(),
        memory: Memory::new(config.max_memory_bytes),
        health: HealthReporter::new(),
        config,
        tls,
        stopping,
    });
    server.report_health(ServingStatus::Serving).await;

    let mut connections = JoinSet::new();
    let mut stop = pin!(stop);
    for number in 0.. {
        tokio::select! {
            biased;
            _ = &mut stop => break,
            Some(_) = connections.join_next() => {}
            accepted = listener.accept() => match accepted {
                Ok((stream, from)) => {
                    connections.spawn_local(server.clone().greet(stream, from, number));
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    // Most likely out of descriptors, which only time can mend.
                    sleep(Duration::from_millis(100)).await;
                }
            },
        }
    }

    drop(listener);
    server.report_health(ServingStatus::NotServing).await;
    // The calls in progress must have their answers before their connections wind down.
    let _ = server.actor.send(Event::Stop).await;
    announce_stop.send_replace(true);
    let _ = timeout(STOP_TIMEOUT, async { while connections.join_next().await.is_some() {} }).await;
}

impl Server {
    async fn report_health(&self, status: ServingStatus) {
        for service in ["", CollectiveServer::NAME] {
            self.health.set_service_status(service, status).await;
        }
    }

    async fn stopping(&self) {
        let _ = self.stopping.clone().wait_for(|&stopping| stopping).await;
    }

    async fn greet(self: Rc<Self>, stream: TcpStream, from: SocketAddr, number: u64) {
        let handshake = tokio::select! {
            biased;
            () = self.stopping() => return,
            handshake = timeout(HANDSHAKE_TIMEOUT, self.shake_hands(stream, from)) => handshake,
        };
        match handshake {
            Ok(Some((stream, Identity { name, rank }))) => {
                let peer = name.map_or(from.to_string(), |name| format!("{from} ({name})"));
                self.serve(stream, Connection { peer, number, ..Connection::default() }, rank)
                    .await;
            }
            Ok(None) => {}
            Err(_) => refuse(from, &format!("it took more than {HANDSHAKE_TIMEOUT:?}")),
        }
    }

    /// `None` for a connection that was refused, with the cause in the log.
    async fn shake_hands(
        &self,
        stream: TcpStream,
        from: SocketAddr,
    ) -> Option<(Box<dyn Stream>, Identity)> {
        stream.set_nodelay(true).ok()?;
        let mut first = [0];
        // A load balancer's probe connects and leaves, which is not worth a line.
        stream.peek(&mut first).await.ok().filter(|&count| count > 0)?;
        match (&self.tls, first == [TLS_HANDSHAKE_RECORD]) {
            (None, false) => return Some((Box::new(stream), Identity::default())),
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
                    return Some((Box::new(stream), identity));
                }
                Err((error, mut stream)) => {
                    let hung_up =
                        || format!("it hung up ({error}); does it trust the hub's certificate?");
                    refuse(from, &tls::failure(&error).unwrap_or_else(hung_up));
                    linger(&mut stream).await;
                }
            },
        }
        None
    }

    async fn serve(
        &self,
        stream: Box<dyn Stream>,
        connection: Connection,
        named_rank: Option<usize>,
    ) {
        let connection = Arc::new(connection);
        let (rules, tied) = (self.config.rules, self.config.tie_ranks);
        let services = Arc::new(Services {
            actor: self.actor.clone(),
            connection: connection.clone(),
            entitlement: if tied { Entitlement::Only(named_rank) } else { Entitlement::Any },
            rules,
            stopping: self.stopping.clone(),
        });
        let router = Router { services, memory: self.memory.clone(), health: self.health.clone() };
        let socket = TokioIo::new(Socket::new(stream, connection.pulse.clone()));
        let http = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(heartbeat::period(rules.liveness_timeout))
            // The actor judges silence. This only clears away a connection that it has given up.
            .keep_alive_timeout(2 * (rules.liveness_timeout + STOCK_PING_DELAY) + PING_BACKLOG)
            .initial_connection_window_size(WINDOW_BYTES)
            .initial_stream_window_size(WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            // Stock workers in one process share a connection.
            .max_concurrent_streams(rules.world_size as u32 + 16)
            .auto_date_header(false)
            .serve_connection(socket, service_fn(move |request| router.clone().route(request)));
        let mut http = pin!(http);
        let ended = tokio::select! {
            biased;
            ended = &mut http => ended,
            () = self.stopping() => {
                http.as_mut().graceful_shutdown();
                http.await
            }
        };
        connection.closed.store(true, Ordering::Relaxed);
        tracing::debug!("the connection from {} ended: {ended:?}", connection.peer);
    }
}

fn refuse(from: SocketAddr, cause: &str) {
    tracing::warn!("refused the handshake of {from}: {cause}");
}

/// Answers in plaintext with nothing but `reason`. A stock worker raises on a status, whereas it
/// redials a closed connection for ever.
async fn explain(stream: TcpStream, reason: &'static str) {
    let refusal = service_fn(|_| async move {
        let status = status::encode_as(Code::Unauthenticated, &Error::new(ErrorKind::Join, reason));
        Ok::<_, Infallible>(status.into_http::<Body>())
    });
    let http = http2::Builder::new(TokioExecutor::new());
    let _ = timeout(LINGER, http.serve_connection(TokioIo::new(stream), refusal)).await;
}

/// Closing with input unread would reset the connection, and could lose the alert just sent.
async fn linger(stream: &mut TcpStream) {
    let _ = timeout(LINGER, tokio::io::copy(stream, &mut tokio::io::sink())).await;
}
