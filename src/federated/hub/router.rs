//! Hands each HTTP request to its gRPC service, and keeps the hub's memory within its limit.
//!
//! Two things are done here, around tonic. A request's length is charged against the limit before
//! tonic allocates for it. And a round's reply is framed without being copied, where tonic would
//! make one copy for each party.

use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, stream};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::header::HeaderValue;
use hyper::{HeaderMap, Request, Response};
use tokio::sync::Semaphore;
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::server::NamedService;
use tonic::{Code, Status};
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};

use super::services::Services;
use crate::actors::hub::{Event, Outcome};
use crate::protocol::grpc::federated::federated_server::FederatedServer;
use crate::protocol::grpc::framing::{self, Field, PREFIX_BYTES};
use crate::protocol::grpc::membership::membership_server::MembershipServer;
use crate::protocol::grpc::status;

/// The limit for the two services that carry no payload.
const MAX_CONTROL_BYTES: usize = 64 << 10;

pub(super) type CollectiveServer = FederatedServer<Services>;

/// The bytes that the hub may still take in.
#[derive(Clone)]
pub(super) struct Memory {
    free: Arc<Semaphore>,
    limit_bytes: usize,
}

impl Memory {
    pub fn new(limit_bytes: usize) -> Self {
        let free = Arc::new(Semaphore::new(limit_bytes.min(Semaphore::MAX_PERMITS)));
        Self { free, limit_bytes }
    }
}

#[derive(Clone)]
pub(super) struct Router {
    pub services: Arc<Services>,
    pub memory: Memory,
    pub health: HealthReporter,
}

impl Router {
    pub async fn route(self, request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
        match request.uri().path().split('/').nth(1).unwrap_or_default() {
            CollectiveServer::NAME => self.collective(request).await,
            MembershipServer::<Services>::NAME => {
                let server = MembershipServer::from_arc(self.services);
                server.max_decoding_message_size(MAX_CONTROL_BYTES).call(request).await
            }
            HealthServer::<HealthService>::NAME => {
                let server = HealthServer::new(HealthService::from_health_reporter(self.health));
                server.max_decoding_message_size(MAX_CONTROL_BYTES).call(request).await
            }
            _ => Ok(Status::unimplemented("the hub has no such service").into_http()),
        }
    }

    async fn collective(self, request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
        let (request, len) = match self.admit(request).await {
            Ok(admitted) => admitted,
            Err(refusal) => return Ok(refusal.into_http()),
        };
        let server = CollectiveServer::from_arc(self.services);
        let mut response = server.max_decoding_message_size(len).call(request).await?;
        if let Some(outcome) = response.extensions_mut().remove::<Outcome>() {
            *response.body_mut() = reply(outcome);
        }
        Ok(response)
    }

    /// Reads as far as the message's length, and reserves that much. It does not wait for room,
    /// since what is held is freed only once this request has completed its round.
    async fn admit(&self, request: Request<Incoming>) -> Result<(Request<Body>, usize), Status> {
        let (mut head, mut body) = request.into_parts();
        let (mut prefix, mut frames) = (Vec::with_capacity(PREFIX_BYTES), Vec::new());
        while prefix.len() < PREFIX_BYTES {
            let frame = body.frame().await.and_then(|frame| frame.ok()?.into_data().ok());
            let data = frame.ok_or_else(|| Status::invalid_argument("the request is cut short"))?;
            prefix.extend(data.iter().take(PREFIX_BYTES - prefix.len()));
            frames.extend((!data.is_empty()).then(|| Ok(Frame::data(data))));
        }
        let len = u32::from_be_bytes([prefix[1], prefix[2], prefix[3], prefix[4]]);
        let max_message_bytes = self.services.rules.max_message_bytes;
        if len as usize > max_message_bytes {
            let over =
                format!("its {len} bytes exceed the hub's message limit of {max_message_bytes}");
            return Err(self.refuse(over).await);
        }
        let Ok(reservation) = self.memory.free.clone().try_acquire_many_owned(len) else {
            let limit = self.memory.limit_bytes;
            let over =
                format!("its {len} bytes would take the hub over its memory limit of {limit}");
            return Err(self.refuse(over).await);
        };
        head.extensions.insert(Arc::new(reservation));
        let body = StreamBody::new(stream::iter(frames).chain(BodyStream::new(body)));
        Ok((Request::from_parts(head, Body::new(body)), len as usize))
    }

    async fn refuse(&self, reason: String) -> Status {
        let connection = self.services.connection.clone();
        let refusal =
            self.services.ask(|waiter| Event::Refuse { connection, reason, waiter }).await;
        let error = refusal.expect_err("the actor answers a refusal with its error");
        status::encode_as(Code::ResourceExhausted, &error)
    }
}

/// Any of the four replies, which are all one field of bytes, and the trailers that say "OK".
fn reply(outcome: Outcome) -> Body {
    let head = framing::head(&[], Field::ReceiveBuffer, outcome.iter().map(Bytes::len).sum());
    let parts = (0..outcome.len()).map(move |index| outcome[index].clone());
    let data = [head].into_iter().chain(parts).filter(|part| !part.is_empty());
    let ok = HeaderMap::from_iter([(Status::GRPC_STATUS, HeaderValue::from_static("0"))]);
    let frames =
        stream::iter(data.map(Frame::data)).chain(stream::once(ready(Frame::trailers(ok))));
    Body::new(StreamBody::new(frames.map(Ok::<_, Infallible>)))
}
