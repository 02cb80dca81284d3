//! Hands each HTTP request to its gRPC service, and keeps the hub's memory within its limit.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{HeaderMap, Request, Response};
use tokio::sync::OwnedSemaphorePermit;
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::metadata::GRPC_CONTENT_TYPE;
use tonic::server::NamedService;
use tonic::{Code, Status};
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::HealthService;

use super::services::{Services, Shared};
use crate::actors::hub::HubMessage;
use crate::federated::unary;
use crate::protocol::grpc::framing::{self, Field};
use crate::protocol::grpc::membership::membership_server::MembershipServer;
use crate::protocol::grpc::{AnyRequest, Method, SERVICE, status};

/// The largest message of the membership and health services, which carry no payload. An abort
/// has its reason, and some bytes for each party that can read it.
const MAX_CONTROL_BYTES: usize = 128 << 10;

pub(super) async fn route(
    services: Arc<Services>,
    request: Request<Incoming>,
) -> Result<Response<Body>, Infallible> {
    match request.uri().path().split('/').nth(1).unwrap_or_default() {
        SERVICE => Ok(collective(&services, request).await.unwrap_or_else(Status::into_http)),
        MembershipServer::<Services>::NAME => {
            let server = MembershipServer::from_arc(services);
            server.max_decoding_message_size(MAX_CONTROL_BYTES).call(request).await
        }
        HealthServer::<HealthService>::NAME => {
            let health = HealthService::from_health_reporter(services.hub.health.clone());
            HealthServer::new(health)
                .max_decoding_message_size(MAX_CONTROL_BYTES)
                .call(request)
                .await
        }
        _ => Ok(Status::unimplemented("the hub has no such service").into_http()),
    }
}

async fn collective(
    services: &Services,
    request: Request<Incoming>,
) -> Result<Response<Body>, Status> {
    let ((head, body), mut reservation) = (request.into_parts(), Ok(None));
    let admit = |len| {
        reservation = reserve(&services.hub, len).map(Some);
        reservation.as_ref().map(drop).map_err(Status::resource_exhausted)
    };
    let request = unary::read::<AnyRequest>(body, &mut BytesMut::new(), admit).await;
    let reservation = match reservation {
        Ok(reservation) => reservation,
        Err(reason) => return Err(refuse(services, reason).await),
    };
    let (request, name) = (request?, head.uri.path().rsplit('/').next().unwrap_or_default());
    let unknown = || Status::unimplemented("the hub has no such method");
    let method = Method::of(name, &request).ok_or_else(unknown)?;
    let outcome = services.take_part(method, request, reservation).await?;

    let head = framing::head(&[], Field::ReceiveBuffer, outcome.iter().map(Bytes::len).sum());
    let ok = HeaderMap::from_iter([(Status::GRPC_STATUS, HeaderValue::from_static("0"))]);
    let mut reply = Response::new(unary::body([head].iter().chain(&*outcome).cloned(), Some(ok)));
    reply.headers_mut().insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
    Ok(reply)
}

/// Reserves `len` bytes of the hub's memory for a request. Waiting for room would not help, because
/// the memory in use is freed only after this request has completed its round.
fn reserve(hub: &Shared, len: usize) -> Result<OwnedSemaphorePermit, String> {
    let (most, limit) = (hub.config.rules.max_message_bytes, hub.config.max_memory_bytes);
    if len > most {
        return Err(format!("its {len} bytes exceed the hub's message limit of {most}"));
    }
    let full = |_| format!("its {len} bytes would take the hub over its memory limit of {limit}");
    hub.memory.clone().try_acquire_many_owned(len as u32).map_err(full)
}

async fn refuse(services: &Services, reason: String) -> Status {
    let connection = services.connection.clone();
    let refusal = services.ask(|waiter| HubMessage::Refuse { connection, reason, waiter }).await;
    let error = refusal.expect_err("the actor answers a refusal with its error");
    status::encode_as(Code::ResourceExhausted, &error)
}
